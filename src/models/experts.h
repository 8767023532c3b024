#pragma once

#include "models/config.h"
#include "models/weights.h"
#include "ops/call.h"

namespace tenon {

/// The mixture of experts that takes the place of a layer's MLP in Qwen3-MoE.
struct Experts {
  /// The rows of the model's table, for the block whose tensors are named `prefix`.*. They point into this object.
  /// Every rank holds `share` of every expert.
  WeightTable weight_table(const ModelConfig& config, const Share& share, const std::string& prefix);

  /// Replaces each row of `hidden` with the weighted sum of the experts that its row of `router_logits` chooses.
  void mix(CallSink& sink, const ModelConfig& config, const Tensor& router_logits, const Tensor& hidden) const;

  Tensor router;   ///< [E, hidden_size]
  Tensor gate_up;  ///< [E * 2 * expert_size, hidden_size]
  Tensor down;     ///< [E * hidden_size, expert_size]
};

}  // namespace tenon
