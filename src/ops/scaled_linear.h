#pragma once

#include "ops/multiply_rows.h"
#include "ops/quantized_matrix.h"

namespace tenon::ops {

struct ScaledLinear {
  static constexpr std::string_view kContract = R"(
    The operands of vLLM's cutlass_scaled_mm, with the weight as linear has it:
    out = (a * scale_a) * (b * scale_b)^T + bias, summed in float32 and rounded once.
    a [M, K] and b [N, K] are float8_e4m3fn, and b holds no NaN. The scales are float32. scale_b [N / B, K / G] has one
    for each B rows and G columns, where G is K or a multiple of 32. scale_a has 1 or M rows, and 1 or K / G columns.
    bias [N] and out [M, N] have one float dtype. Last strides are 1, but for the scales'.
  )";

  Tensor a;
  Tensor b;
  Tensor scale_a;
  Tensor scale_b;
  Tensor bias;
  Tensor out;

  static constexpr std::string_view kName = "scaled_linear";
  static constexpr auto fields() {
    using Op = ScaledLinear;
    return std::tuple(field::input("a", &Op::a), field::weight("b", &Op::b), field::input("scale_a", &Op::scale_a),
                      field::weight("scale_b", &Op::scale_b), field::input.optional("bias", &Op::bias),
                      field::output("out", &Op::out));
  }

  QuantizedMatrix matrix() const { return {b, scale_b}; }
  /// scale_a, for every row and every group of the weight.
  Tensor input_scales() const { return scale_a.broadcast_to({a.shape[0], matrix().groups()}); }

  void check() const {
    Operand("b", b).has_dtype(DType::kFloat8E4M3);
    Operand("scale_b", scale_b).has_dtype(DType::kFloat32);
    matrix().check(2, {"b", "scale_b"});
    Operand("a", a).has_rank(2).has_rows_like(b, {a.shape[0], b.shape[1]});
    Operand("scale_a", scale_a).has_dtype(DType::kFloat32).has_rank(2);
    Operand("scale_a", scale_a)
        .has_shape({scale_a.shape[0] == 1 ? 1 : a.shape[0], scale_a.shape[1] == 1 ? 1 : matrix().groups()});
    Operand("out", out).has_float_dtype().has_shape({a.shape[0], b.shape[0]}).is_unit_last();
    Operand("bias", bias).has_rows_like(out, {b.shape[0]});
  }

  void reference() const {
    const int64_t group_size = a.shape[1] / matrix().groups();
    std::vector<std::vector<double>> rows(a.shape[0]);
    for (int64_t row = 0; row < a.shape[0]; ++row) {
      rows[row] = get_all(a.row(row));
      const std::vector<double> scales = get_all(input_scales().row(row));
      for (int64_t k = 0; k < a.shape[1]; ++k) rows[row][k] *= scales[k / group_size];
    }
    multiply_rows(rows, [&](int64_t n) { return matrix().row(n); }, bias, out);
  }

  // Tensor cores for float8 truncate their short sums, by less than bfloat16 rounds.
  void tolerate(Accuracy& accuracy) const {
    accuracy.sum_length = accuracy.product_length = a.shape[1];
    accuracy.rounds_inside = out.dtype == DType::kBFloat16;
  }

  void measure(Meter& meter) const { meter.multiply_adds(static_cast<double>(out.numel()) * a.shape[1]); }
};

}  // namespace tenon::ops
