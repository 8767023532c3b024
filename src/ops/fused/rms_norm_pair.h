#pragma once

#include "ops/call.h"
#include "ops/mul.h"
#include "ops/rms_norm.h"

namespace tenon::ops {

/// Two rms_norms of one input, each with its own weight. The first is then multiplied by first_scale.
struct RmsNormPair {
  Tensor input;
  double epsilon = 0;
  Tensor first_weight;
  double first_scale = 1;
  Tensor first;
  Tensor second_weight;
  Tensor second;

  static constexpr std::string_view kName = "rms_norm_pair";
  static constexpr auto fields() {
    using Op = RmsNormPair;
    return std::tuple(field::input("input", &Op::input), field::attribute("epsilon", &Op::epsilon),
                      field::input("first_weight", &Op::first_weight),
                      field::attribute("first_scale", &Op::first_scale), field::output("first", &Op::first),
                      field::input("second_weight", &Op::second_weight), field::output("second", &Op::second));
  }

  void decompose(CallSink& sink) const {
    const auto factor = static_cast<float>(first_scale);
    sink.call(RmsNorm{first, input, first_weight, epsilon});
    sink.call(Mul{first, sink.constant(DType::kFloat32, {1}, &factor), first});
    sink.call(RmsNorm{second, input, second_weight, epsilon});
  }
};

}  // namespace tenon::ops
