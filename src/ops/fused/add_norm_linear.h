#pragma once

#include "ops/call.h"
#include "ops/fused_add_rms_norm.h"
#include "ops/linear.h"
#include "ops/silu_and_mul.h"

namespace tenon::ops {

/// fused_add_rms_norm, then linear on the result; if `gated`, then silu_and_mul on that.
struct AddNormLinear {
  Tensor input;
  Tensor residual;
  Tensor norm_weight;
  double epsilon = 0;
  Tensor weight;
  Tensor bias;
  bool gated = false;
  Tensor out;

  static constexpr std::string_view kName = "add_norm_linear";
  static constexpr auto fields() {
    using Op = AddNormLinear;
    return std::tuple(field::in_out("input", &Op::input), field::in_out("residual", &Op::residual),
                      field::input("norm_weight", &Op::norm_weight), field::attribute("epsilon", &Op::epsilon),
                      field::weight("weight", &Op::weight), field::input.optional("bias", &Op::bias),
                      field::attribute("gated", &Op::gated), field::output("out", &Op::out));
  }

  FusedAddRmsNorm norm() const { return {input, residual, norm_weight, epsilon}; }
  /// For a kernel that gates as it writes: if `gated`, its out is half as wide as linear's would be.
  Linear product() const { return {input, weight, bias, out}; }

  void decompose(CallSink& sink) const {
    const Tensor projected = gated ? sink.temporary(out.dtype, input.shape.with(-1, weight.shape[0])) : out;
    sink.call(norm());
    sink.call(Linear{input, weight, bias, projected});
    if (gated) sink.call(SiluAndMul{out, projected});
  }
};

}  // namespace tenon::ops
