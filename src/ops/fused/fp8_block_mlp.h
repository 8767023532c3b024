#pragma once

#include "ops/fused/quantized_projection.h"

namespace tenon::ops {

/// A gated quantized_projection, and another of its result. The weights are float8, and each input is quantised by the
/// groups of its weights. `out` may be `input`.
struct Fp8BlockMlp {
  Tensor input;
  Tensor residual;
  Tensor norm_weight;
  double epsilon = 0;
  bool gemma_norm = false;
  Tensor w1;
  Tensor w1_scale;
  Tensor w1_bias;
  std::string activation = "silu";
  Tensor w2;
  Tensor w2_scale;
  Tensor w2_bias;
  Tensor out;

  static constexpr std::string_view kName = "fp8_block_mlp";
  static constexpr auto fields() {
    using Op = Fp8BlockMlp;
    return std::tuple(field::in_out("input", &Op::input), field::in_out.optional("residual", &Op::residual),
                      field::input.optional("norm_weight", &Op::norm_weight), field::attribute("epsilon", &Op::epsilon),
                      field::attribute("gemma_norm", &Op::gemma_norm), field::weight("w1", &Op::w1),
                      field::weight("w1_scale", &Op::w1_scale), field::input.optional("w1_bias", &Op::w1_bias),
                      field::attribute("activation", &Op::activation), field::weight("w2", &Op::w2),
                      field::weight("w2_scale", &Op::w2_scale), field::input.optional("w2_bias", &Op::w2_bias),
                      field::output("out", &Op::out));
  }

  Dims activations_shape() const { return input.shape.with(-1, w2.shape[-1]); }

  QuantizedProjection gate_and_up(const Tensor& activations) const {
    QuantizedProjection call = product(input, w1, w1_scale, w1_bias, activations);
    call.residual = residual;
    call.norm_weight = norm_weight;
    call.epsilon = epsilon;
    call.gemma_norm = gemma_norm;
    call.gated = true;
    call.activation = activation;
    return call;
  }

  QuantizedProjection down(const Tensor& activations) const { return product(activations, w2, w2_scale, w2_bias, out); }

  void decompose(CallSink& sink) const {
    const Tensor activations = sink.temporary(out.dtype, activations_shape());
    sink.call(gate_and_up(activations));
    sink.call(down(activations));
  }

 private:
  static QuantizedProjection product(const Tensor& from, const Tensor& weight, const Tensor& scales, const Tensor& bias,
                                     const Tensor& to) {
    QuantizedProjection call;
    call.input = from;
    call.use_fp8_w8a8 = true;
    call.weight = weight;
    call.scales = scales;
    call.bias = bias;
    call.out = to;
    return call;
  }
};

}  // namespace tenon::ops
