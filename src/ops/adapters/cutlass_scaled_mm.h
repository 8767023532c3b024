#pragma once

#include "ops/call.h"
#include "ops/scaled_linear.h"

namespace tenon::adapters {

struct CutlassScaledMm {
  static constexpr std::string_view kContract = R"(
    scaled_linear, with b [K, N] and scale_b transposed. So b must be column-major. A scale with fewer than two
    dimensions is one for the whole tensor, or one for each row of a or column of b. Unless a has groups, a
    scale_b of [N, 1], as checkpoints store it, is also one for each column.
  )";

  Tensor a;
  Tensor b;
  Tensor scale_a;
  Tensor scale_b;
  std::string out_dtype;
  Tensor bias;
  Tensor out;

  static constexpr std::string_view kName = "cutlass_scaled_mm";
  static constexpr auto fields() {
    using Op = CutlassScaledMm;
    return std::tuple(field::input("a", &Op::a), field::input("b", &Op::b), field::input("scale_a", &Op::scale_a),
                      field::input("scale_b", &Op::scale_b), field::attribute("out_dtype", &Op::out_dtype),
                      field::input.optional("bias", &Op::bias), field::output("out", &Op::out));
  }

  void decompose(CallSink& sink) const {
    Operand("b", b).has_rank(2);
    require(b.move_axis(0, 1).is_unit_last(), "b must be column-major, got strides {}", b.strides);
    const bool has_groups = scale_a.rank() == 2 && scale_a.shape[1] > 1;
    const bool is_as_stored = !has_groups && scale_b.shape == Dims{b.shape[1], 1};
    sink.call(ops::ScaledLinear{a, b.move_axis(0, 1), scale_a.rank() < 2 ? transposed(scale_a) : scale_a,
                                is_as_stored ? scale_b : transposed(scale_b), bias, out});
  }

  void complete(Completion& make) {
    Operand("a", a).has_rank(2);
    Operand("b", b).has_rank(2);
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      if (name_of(dtype) == out_dtype) return make.result(out, dtype, {a.shape[0], b.shape[1]});
    }
    refuse("out_dtype must be float32, float16 or bfloat16, got {}", out_dtype);
  }

 private:
  static Tensor transposed(const Tensor& scale) {
    return (scale.rank() < 2 ? scale.broadcast_to({1, scale.numel()}) : scale).move_axis(0, 1);
  }
};

}  // namespace tenon::adapters
