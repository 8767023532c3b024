#pragma once

#include "ops/call.h"
#include "ops/mul.h"
#include "ops/sigmoid.h"

namespace tenon::ops {

/// input *= sigmoid(gate), which is rounded first, and broadcast as in mul.
struct MulSigmoid {
  Tensor input;
  Tensor gate;

  static constexpr std::string_view kName = "mul_sigmoid";
  static constexpr auto fields() {
    return std::tuple(field::in_out("input", &MulSigmoid::input), field::input("gate", &MulSigmoid::gate));
  }

  void decompose(CallSink& sink) const {
    const Tensor factors = sink.temporary(gate.dtype, gate.shape);
    sink.call(Sigmoid{gate, factors});
    sink.call(Mul{input, factors, input});
  }
};

}  // namespace tenon::ops
