#include "models/quantization/scaled_products.h"

#include "ops/fused/fp8_block_mlp.h"
#include "ops/fused/routed_experts.h"
#include "ops/index_select.h"

namespace tenon {
namespace {

class Linear final : public QuantizedLinear {
 public:
  Linear(ScaledWeights weights, std::optional<Shard> gathered_from)
      : weights_(std::move(weights)), gathered_from_(gathered_from) {}

  void multiply(CallSink& sink, const Tensor& input, const Tensor& bias, const Tensor& out) const override {
    project(sink, /*around=*/{}, input, bias, out);
  }

  void project(CallSink& sink, const Surroundings& around, const Tensor& input, const Tensor& bias,
               const Tensor& out) const override {
    const AwaitedNorm norm = around.norm.value_or(AwaitedNorm());
    ops::QuantizedProjection call{.input = input,
                                  .residual = norm.residual,
                                  .norm_weight = norm.weight,
                                  .epsilon = norm.epsilon,
                                  .gemma_norm = norm.gemma_norm,
                                  .use_fp8_w8a8 = weights_.input != InputScaling::kNone,
                                  .per_act_token_quant = weights_.input == InputScaling::kPerToken,
                                  .input_scale = tensor_or_none(weights_.input_scale),
                                  .weight = *weights_.values,
                                  .scales = *weights_.scales,
                                  .zeros = tensor_or_none(weights_.zeros),
                                  .perm = weights_.order != nullptr ? weights_.order->select(0, 0) : Tensor(),
                                  .bias = bias,
                                  .gated = around.gating.has_value(),
                                  .activation = std::string(name_of(around.gating.value_or(Activation::kSilu))),
                                  .out = out};
    if (gathered_from_) {  // Such a product is row-parallel, and so follows no norm.
      call.input = sink.temporary(input.dtype, {input.shape[0], call.perm.numel()});
      sink.call(ops::IndexSelect{gathered_from_->side_by_side(sink, input, input.shape[1]), 1, call.perm, call.input});
      call.perm = {};
    }
    sink.call(call);
  }

  std::optional<Call> fused_mlp(const Surroundings& around, const Tensor& input, const Tensor& bias,
                                const QuantizedLinear& down, const Tensor& down_bias,
                                const Tensor& out) const override {
    const auto* second = dynamic_cast<const Linear*>(&down);
    if (second == nullptr || !quantizes_by_group() || !second->quantizes_by_group()) return {};
    const AwaitedNorm norm = around.norm.value_or(AwaitedNorm());
    return ops::Fp8BlockMlp{.input = input,
                            .residual = norm.residual,
                            .norm_weight = norm.weight,
                            .epsilon = norm.epsilon,
                            .gemma_norm = norm.gemma_norm,
                            .w1 = *weights_.values,
                            .w1_scale = *weights_.scales,
                            .w1_bias = bias,
                            .activation = std::string(name_of(around.gating.value_or(Activation::kSilu))),
                            .w2 = *second->weights_.values,
                            .w2_scale = *second->weights_.scales,
                            .w2_bias = down_bias,
                            .out = out};
  }

  void look_up(CallSink& /*sink*/, const Tensor& /*rows*/, const Tensor& /*out*/) const override {
    refuse("{} is quantised, but Tenon runs this format with plain embeddings", weights_.name);
  }

 private:
  bool quantizes_by_group() const { return weights_.input == InputScaling::kPerGroup; }

  ScaledWeights weights_;
  std::optional<Shard> gathered_from_;
};

class Mixture final : public QuantizedMixture {
 public:
  Mixture(int64_t num_experts, ScaledWeights gates_and_ups, ScaledWeights downs)
      : num_experts_(num_experts), first_(std::move(gates_and_ups)), second_(std::move(downs)) {}

  void mix(CallSink& sink, const Tensor& hidden, const Routing& routing, Activation activation) const override {
    const ops::QuantizedExperts experts{.hidden_states = hidden,
                                        .w1 = stack(first_.values),
                                        .w2 = stack(second_.values),
                                        .topk_weights = routing.weights,
                                        .topk_ids = routing.ids,
                                        .activation = std::string(name_of(activation)),
                                        .use_fp8_w8a8 = first_.input != InputScaling::kNone,
                                        .per_act_token_quant = first_.input == InputScaling::kPerToken,
                                        .w1_scale = stack(first_.scales),
                                        .w2_scale = stack(second_.scales),
                                        .w1_zp = stack(first_.zeros),
                                        .w2_zp = stack(second_.zeros),
                                        .a1_scale = tensor_or_none(first_.input_scale),
                                        .a2_scale = tensor_or_none(second_.input_scale),
                                        .w1_perm = tensor_or_none(first_.order),
                                        .w2_perm = tensor_or_none(second_.order),
                                        .out = hidden};
    sink.call(ops::Routed<ops::QuantizedExperts>{experts, routing.softmax});
  }

 private:
  Tensor stack(const Tensor* rows) const {
    return rows != nullptr ? rows->unflatten(0, rows->shape[0] / num_experts_) : Tensor();
  }

  int64_t num_experts_;
  ScaledWeights first_;
  ScaledWeights second_;
};

}  // namespace

std::shared_ptr<const QuantizedLinear> scaled_linear(const ScaledWeights& weights, std::optional<Shard> gathered_from) {
  return std::make_shared<const Linear>(weights, gathered_from);
}

std::shared_ptr<const QuantizedMixture> scaled_mixture(int64_t num_experts, const ScaledWeights& gates_and_ups,
                                                       const ScaledWeights& downs) {
  return std::make_shared<const Mixture>(num_experts, gates_and_ups, downs);
}

}  // namespace tenon
