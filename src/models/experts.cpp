#include "models/experts.h"

#include "ops/fused_experts.h"
#include "ops/topk_softmax.h"

namespace tenon {

WeightTable Experts::weight_table(const ModelConfig& config, const Share& share, const std::string& prefix) {
  const int64_t count = config.num_experts;
  const int64_t hidden = config.hidden_size;
  const int64_t inner = config.expert_size;

  Weight gates_and_ups{&gate_up, {}, Weight::Part{prefix + ".experts.gate_up_proj", {count, 2 * inner, hidden}}};
  Weight downs{&down, {}, Weight::Part{prefix + ".experts.down_proj", {count, hidden, inner}}};
  for (int64_t expert = 0; expert < count; ++expert) {
    const auto name = [&](const char* part) { return text("{}.experts.{}.{}.weight", prefix, expert, part); };
    gates_and_ups.parts.push_back({name("gate_proj"), {inner, hidden}, share});
    gates_and_ups.parts.push_back({name("up_proj"), {inner, hidden}, share});
    downs.parts.push_back({name("down_proj"), {hidden, inner}, share, /*share_axis=*/1});
  }
  return {{&router, {{prefix + ".gate.weight", {count, hidden}}}}, gates_and_ups, downs};
}

void Experts::mix(CallSink& sink, const ModelConfig& config, const Tensor& router_logits, const Tensor& hidden) const {
  const Dims choices = {hidden.shape[0], config.experts_per_token};
  const Tensor weights = sink.temporary(DType::kFloat32, choices);
  const Tensor ids = sink.temporary(DType::kInt32, choices);
  sink.call(ops::TopkSoftmax{.topk_weights = weights,
                             .topk_ids = ids,
                             .token_expert_indices = sink.temporary(DType::kInt32, choices),
                             .gating_output = router_logits,
                             .renormalize = config.renormalize_routing});
  sink.call(ops::FusedExperts{.hidden_states = hidden,
                              .w1 = gate_up.unflatten(0, gate_up.shape[0] / config.num_experts),
                              .w2 = down.unflatten(0, config.hidden_size),
                              .topk_weights = weights,
                              .topk_ids = ids,
                              .inplace = true,
                              .out = hidden});
}

}  // namespace tenon
