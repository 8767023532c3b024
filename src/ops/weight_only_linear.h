#pragma once

#include "ops/multiply_rows.h"
#include "ops/quantized_matrix.h"

namespace tenon::ops {

struct WeightOnlyLinear {
  static constexpr std::string_view kContract = R"(
    The operands of vLLM's marlin_gemm, in the plain layout of compressed-tensors: out = a * W^T + b_bias, summed in
    float32. a [M, K], b_bias [N] and out [M, N] have one float dtype. W [N, K] is (q - zero) * scale, and the dtype
    of b_q_weight says what q is:
      int32 [N, K / 8]: a nibble less 8, the lowest nibble first;
      uint8 [N, K]: a byte less 128;
      float8_e4m3fn [N, K]: its value, which must not be NaN.
    b_scales [N / B, K / G], of any float dtype, has a scale for each B rows and G columns. G is K or a multiple of 32.
    b_zeros (int8) has the same shape. It is only for integers, and for nibbles is -8 to 8. With perm (int32 [K]),
    column k of W multiplies column perm[k] of a. Last strides are 1, but for the scales' and the zeros'.
  )";

  Tensor a;
  Tensor b_q_weight;
  Tensor b_bias;
  Tensor b_scales;
  Tensor b_zeros;
  Tensor perm;
  Tensor out;

  static constexpr std::string_view kName = "weight_only_linear";
  static constexpr auto fields() {
    using Op = WeightOnlyLinear;
    return std::tuple(field::input("a", &Op::a), field::weight("b_q_weight", &Op::b_q_weight),
                      field::input.optional("b_bias", &Op::b_bias), field::weight("b_scales", &Op::b_scales),
                      field::weight.optional("b_zeros", &Op::b_zeros), field::input.optional("perm", &Op::perm),
                      field::output("out", &Op::out));
  }

  QuantizedMatrix matrix() const { return {b_q_weight, b_scales, b_zeros, perm}; }

  void check() const {
    matrix().check(2, {"b_q_weight", "b_scales", "b_zeros", "perm"});
    Operand("a", a).has_float_dtype().has_rank(2).has_shape({a.shape[0], matrix().depth()}).is_unit_last();
    Operand("b_bias", b_bias).has_rows_like(a, {matrix().rows()});
    Operand("out", out).has_rows_like(a, {a.shape[0], matrix().rows()});
  }

  void reference() const {
    std::vector<std::vector<double>> rows(a.shape[0]);
    for (int64_t row = 0; row < a.shape[0]; ++row) rows[row] = get_all(a.row(row));
    multiply_rows(rows, [&](int64_t n) { return matrix().row(n); }, b_bias, out);
  }

  void complete(Completion& make) {
    Operand("a", a).has_rank(2);
    Operand("b_q_weight", b_q_weight).has_rank(2);
    make.result(out, a.dtype, {a.shape[0], matrix().rows()});
  }

  // A kernel for tensor cores may round W to the dtype.
  void tolerate(Accuracy& accuracy) const {
    accuracy.roundings = 2;
    accuracy.product_length = a.shape[1];
  }

  void measure(Meter& meter) const { meter.multiply_adds(static_cast<double>(out.numel()) * a.shape[1]); }
};

}  // namespace tenon::ops
