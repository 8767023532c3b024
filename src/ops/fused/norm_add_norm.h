#pragma once

#include "ops/call.h"
#include "ops/mul.h"
#include "ops/rms_norm.h"

namespace tenon::ops {

/// The end of a block whose output is normalised before it joins the residual stream. Each step is rounded:
///   if other is given, input = rms_norm(input, input_weight) + rms_norm(other, other_weight);
///   input = rms_norm(input, weight), and residual += input;
///   if scale [1] is given, residual *= scale;
///   if next_weight is given, input = rms_norm(residual, next_weight).
struct NormAddNorm {
  Tensor input;
  Tensor residual;
  Tensor weight;
  double epsilon = 0;
  Tensor input_weight;
  Tensor other;
  Tensor other_weight;
  Tensor scale;
  Tensor next_weight;

  static constexpr std::string_view kName = "norm_add_norm";
  static constexpr auto fields() {
    using Op = NormAddNorm;
    return std::tuple(
        field::in_out("input", &Op::input), field::in_out("residual", &Op::residual),
        field::input("weight", &Op::weight), field::attribute("epsilon", &Op::epsilon),
        field::input.optional("input_weight", &Op::input_weight), field::input.optional("other", &Op::other),
        field::input.optional("other_weight", &Op::other_weight), field::input.optional("scale", &Op::scale),
        field::input.optional("next_weight", &Op::next_weight));
  }

  void decompose(CallSink& sink) const {
    if (other) {
      const Tensor normed = sink.temporary(other.dtype, other.shape);
      sink.call(RmsNorm{input, input, input_weight, epsilon});
      sink.call(RmsNorm{normed, other, other_weight, epsilon});
      sink.call(Add{input, normed, 1, input});
    }
    sink.call(RmsNorm{input, input, weight, epsilon});
    sink.call(Add{residual, input, 1, residual});
    if (scale) sink.call(Mul{residual, scale, residual});
    if (next_weight) sink.call(RmsNorm{input, residual, next_weight, epsilon});
  }
};

}  // namespace tenon::ops
