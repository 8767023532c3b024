#pragma once

#include "ops/gelu_tanh_and_mul.h"
#include "ops/gemma_rms_norm.h"
#include "ops/ggml_mul_mat_a8.h"

namespace tenon::ops {

/// add_norm_linear with ggml_mul_mat_a8 for its product. Without a `residual`, it has no norm.
struct GgmlProjection {
  Tensor input;
  Tensor residual;
  Tensor norm_weight;
  double epsilon = 0;
  Tensor W;
  int64_t quant_type = 0;
  Tensor bias;
  bool gated = false;
  Tensor out;
  std::string activation = "silu";
  bool gemma_norm = false;

  static constexpr std::string_view kName = "ggml_projection";
  static constexpr auto fields() {
    using Op = GgmlProjection;
    return std::tuple(field::in_out("input", &Op::input), field::in_out.optional("residual", &Op::residual),
                      field::input.optional("norm_weight", &Op::norm_weight), field::attribute("epsilon", &Op::epsilon),
                      field::weight("W", &Op::W), field::attribute("quant_type", &Op::quant_type),
                      field::input.optional("bias", &Op::bias), field::attribute("gated", &Op::gated),
                      field::output("out", &Op::out), field::attribute("activation", &Op::activation),
                      field::attribute("gemma_norm", &Op::gemma_norm));
  }

  /// For a kernel that gates as it writes: if `gated`, its out is half as wide as the product's would be.
  GgmlMulMatA8 product() const { return {W, input, quant_type, bias, out}; }

  void decompose(CallSink& sink) const {
    const Tensor projected = gated ? sink.temporary(out.dtype, input.shape.with(-1, W.shape[0])) : out;
    if (residual) call_norm(sink, FusedAddRmsNorm{input, residual, norm_weight, epsilon}, gemma_norm);
    sink.call(GgmlMulMatA8{W, input, quant_type, bias, projected});
    if (gated) call_gated(sink, activation_named(activation), out, projected);
  }
};

}  // namespace tenon::ops
