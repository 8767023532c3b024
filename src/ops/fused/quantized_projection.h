#pragma once

#include "ops/gelu_tanh_and_mul.h"
#include "ops/gemma_rms_norm.h"
#include "ops/per_token_group_quant_fp8.h"
#include "ops/scaled_fp8_quant.h"
#include "ops/scaled_linear.h"
#include "ops/weight_only_linear.h"

namespace tenon::ops {

/// add_norm_linear for a quantised weight. The norm is optional: without `residual`, `input` is only read. The product
/// is weight_only_linear or, with `use_fp8_w8a8`, a quantiser and scaled_linear. The quantiser is chosen as in
/// quantized_experts: by `input_scale`, by `per_act_token_quant`, or else by the weight's groups.
struct QuantizedProjection {
  Tensor input;
  Tensor residual;
  Tensor norm_weight;
  double epsilon = 0;
  bool gemma_norm = false;
  bool use_fp8_w8a8 = false;
  bool per_act_token_quant = false;
  Tensor input_scale;
  Tensor weight;
  Tensor scales;
  Tensor zeros;
  Tensor perm;
  Tensor bias;
  bool gated = false;
  std::string activation = "silu";
  Tensor out;

  static constexpr std::string_view kName = "quantized_projection";
  static constexpr auto fields() {
    using Op = QuantizedProjection;
    return std::tuple(field::in_out("input", &Op::input), field::in_out.optional("residual", &Op::residual),
                      field::input.optional("norm_weight", &Op::norm_weight), field::attribute("epsilon", &Op::epsilon),
                      field::attribute("gemma_norm", &Op::gemma_norm),
                      field::attribute("use_fp8_w8a8", &Op::use_fp8_w8a8),
                      field::attribute("per_act_token_quant", &Op::per_act_token_quant),
                      field::input.optional("input_scale", &Op::input_scale), field::weight("weight", &Op::weight),
                      field::weight("scales", &Op::scales), field::weight.optional("zeros", &Op::zeros),
                      field::input.optional("perm", &Op::perm), field::input.optional("bias", &Op::bias),
                      field::attribute("gated", &Op::gated), field::attribute("activation", &Op::activation),
                      field::output("out", &Op::out));
  }

  QuantizedMatrix matrix() const { return {weight, scales, zeros, perm}; }

  /// Nothing if the input is not quantised.
  std::optional<Fp8Scaling> scaling() const {
    if (!use_fp8_w8a8) return {};
    return is_scaled_by_group() ? Fp8Scaling::per_group(matrix().groups()) : Fp8Scaling::per_token(input_scale);
  }

  void decompose(CallSink& sink) const {
    const Tensor projected = gated ? sink.temporary(out.dtype, input.shape.with(-1, weight.shape[0])) : out;
    if (residual) call_norm(sink, FusedAddRmsNorm{input, residual, norm_weight, epsilon}, gemma_norm);
    if (use_fp8_w8a8) {
      const Tensor quantized = sink.temporary(DType::kFloat8E4M3, input.shape);
      const Tensor input_scales = quantize(sink, quantized);
      sink.call(ScaledLinear{quantized, weight, input_scales, scales, bias, projected});
    } else {
      sink.call(WeightOnlyLinear{input, weight, bias, scales, zeros, perm, projected});
    }
    if (gated) call_gated(sink, activation_named(activation), out, projected);
  }

 private:
  bool is_scaled_by_group() const { return !input_scale && !per_act_token_quant; }

  /// Returns the scales.
  Tensor quantize(CallSink& sink, const Tensor& quantized) const {
    if (input_scale) {
      sink.call(ScaledFp8Quant{.input = input, .scale = input_scale, .output = quantized});
      return input_scale.view({1, 1});
    }
    const int64_t groups = is_scaled_by_group() ? matrix().groups() : 1;
    const Tensor found = sink.temporary(DType::kFloat32, {input.shape[0], groups});
    if (is_scaled_by_group()) {
      sink.call(
          PerTokenGroupQuantFp8{.x = input, .group_size = input.shape[1] / groups, .out_q = quantized, .out_s = found});
    } else {
      sink.call(
          ScaledFp8Quant{.input = input, .use_per_token_if_dynamic = true, .output = quantized, .output_scale = found});
    }
    return found;
  }
};

}  // namespace tenon::ops
