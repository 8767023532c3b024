#include "models/blocks/experts.h"

#include "models/config.h"
#include "ops/fused/routed_experts.h"

namespace tenon {
namespace {

constexpr int64_t kMaxExpertSize = 1 << 16;
// The table of weights names each one.
constexpr int64_t kMaxExpertsInAll = 1 << 17;

const Tensor* declare_plain(const Scope& scope, const ExpertModules& experts) {
  std::vector<Weight::Part> parts;
  parts.reserve(experts.modules.size());
  for (const LinearModule& module : experts.modules) parts.push_back(module.plain_weight());
  return scope.weight(std::move(parts), experts.stacked);
}

}  // namespace

ExpertsConfig read_experts(const Settings& settings, const char* chosen_key) {
  const int64_t most = std::min(kMaxModuleCount, kMaxExpertsInAll / read_num_layers(settings));
  const int64_t num_experts = settings.size("num_experts", {}, most);
  return {.hidden_size = settings.size("hidden_size"),
          .num_experts = num_experts,
          .experts_per_token = settings.size(chosen_key, {}, num_experts),
          .expert_size = settings.size("moe_intermediate_size", {}, kMaxExpertSize),
          .renormalize = settings.flag("norm_topk_prob")};
}

RoutedExperts::RoutedExperts(const Scope& experts, const ExpertsConfig& config)
    : config_(config), shard_(experts.shard()) {
  const int64_t count = config.num_experts;
  const int64_t hidden = config.hidden_size;
  const int64_t inner = config.expert_size;
  const Share share = shard_.cut(inner);
  ExpertModules gates_and_ups{count, {}, {experts.name("gate_up_proj"), {count, 2 * inner, hidden}}};
  ExpertModules downs{count, {}, {experts.name("down_proj"), {count, hidden, inner}}};
  for (int64_t index = 0; index < count; ++index) {
    const Scope expert = experts / index;
    gates_and_ups.modules.push_back({expert.name("gate_proj"), {inner, hidden}, share});
    gates_and_ups.modules.push_back({expert.name("up_proj"), {inner, hidden}, share});
    downs.modules.push_back({expert.name("down_proj"), {hidden, inner}, share, /*share_axis=*/1});
  }
  if (experts.quantization() != nullptr) quantized_ = experts.quantization()->declare(experts, gates_and_ups, downs);
  if (quantized_) return;
  gate_up_ = declare_plain(experts, gates_and_ups);
  down_ = declare_plain(experts, downs);
}

Tensor RoutedExperts::operator()(CallSink& sink, const Tensor& hidden, const ops::SoftmaxRouting& softmax) const {
  const Dims choices = {hidden.shape[0], config_.experts_per_token};
  const Routing routing{softmax, sink.temporary(DType::kFloat32, choices), sink.temporary(DType::kInt32, choices)};
  if (quantized_) {
    quantized_->mix(sink, hidden, routing, config_.activation);
  } else {
    const ops::FusedExperts experts{.hidden_states = hidden,
                                    .w1 = gate_up_->unflatten(0, gate_up_->shape[0] / config_.num_experts),
                                    .w2 = down_->unflatten(0, config_.hidden_size),
                                    .topk_weights = routing.weights,
                                    .topk_ids = routing.ids,
                                    .inplace = true,
                                    .activation = std::string(name_of(config_.activation)),
                                    .out = hidden};
    sink.call(ops::Routed<ops::FusedExperts>{experts, softmax});
  }
  shard_.sum(sink, hidden);
  return hidden;
}

Experts::Experts(const Scope& scope, const ExpertsConfig& config)
    : config_(config),
      router_(
          Projection::column_parallel(scope, config.hidden_size, {{"gate", config.num_experts}}, /*has_bias=*/false)),
      experts_(scope / "experts", config) {}

Tensor Experts::operator()(CallSink& sink, BlockInput&& x) const {
  const Tensor logits = router_(sink, x);
  return experts_(sink, x.computed(sink), {logits, config_.renormalize});
}

}  // namespace tenon
