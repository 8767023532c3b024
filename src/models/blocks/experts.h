#pragma once

#include "checkpoint/settings.h"
#include "models/blocks/projection.h"

namespace tenon {

struct ExpertsConfig {
  int64_t hidden_size = 0;
  int64_t num_experts = 0;
  int64_t experts_per_token = 0;
  int64_t expert_size = 0;
  bool renormalize = false;  ///< Whether the weights of a token's experts are scaled to sum to 1.
  Activation activation = Activation::kSilu;
};

/// Reads hidden_size, num_experts, `chosen_key`, moe_intermediate_size and norm_topk_prob (default: false).
/// Refuses more experts than the limits in docs/checkpoints.md. It does not look at hidden_act.
ExpertsConfig read_experts(const Settings& settings, const char* chosen_key = "num_experts_per_tok");

/// Gated MLPs, of which a router picks some for each token. Every rank holds a share of every expert.
class RoutedExperts {
 public:
  /// `experts` is the module that holds them.
  RoutedExperts(const Scope& experts, const ExpertsConfig& config);

  /// Replaces each row of `hidden` with the weighted sum of its experts' outputs, and returns `hidden`.
  Tensor operator()(CallSink& sink, const Tensor& hidden, const ops::SoftmaxRouting& softmax) const;

 private:
  ExpertsConfig config_;
  Shard shard_;
  std::shared_ptr<const QuantizedMixture> quantized_;  ///< In place of these two.
  const Tensor* gate_up_ = nullptr;                    ///< [E * 2 * expert_size, hidden_size]
  const Tensor* down_ = nullptr;                       ///< [E * hidden_size, expert_size]
};

/// A mixture of experts whose router is a linear layer and a softmax.
class Experts {
 public:
  Experts(const Scope& scope, const ExpertsConfig& config);

  Tensor operator()(CallSink& sink, BlockInput&& x) const;

 private:
  ExpertsConfig config_;
  Projection router_;
  RoutedExperts experts_;
};

}  // namespace tenon
