#pragma once

#include "ops/call.h"
#include "ops/index_select.h"
#include "ops/mul.h"
#include "ops/topk_softmax.h"

namespace tenon::ops {

/// topk_softmax that renormalises, and then multiplies each weight by its expert's entry in expert_scales (float32
/// [E]).
struct ScaledTopkSoftmax {
  Tensor topk_weights;
  Tensor topk_ids;
  Tensor token_expert_indices;
  Tensor gating_output;
  Tensor expert_scales;

  static constexpr std::string_view kName = "scaled_topk_softmax";
  static constexpr auto fields() {
    using Op = ScaledTopkSoftmax;
    return std::tuple(field::output("topk_weights", &Op::topk_weights), field::output("topk_ids", &Op::topk_ids),
                      field::output("token_expert_indices", &Op::token_expert_indices),
                      field::input("gating_output", &Op::gating_output),
                      field::input("expert_scales", &Op::expert_scales));
  }

  TopkSoftmax routing() const {
    return {topk_weights, topk_ids, token_expert_indices, gating_output, /*renormalize=*/true};
  }

  void decompose(CallSink& sink) const {
    const Dims choices = {topk_ids.numel()};
    const Tensor chosen = sink.temporary(DType::kFloat32, choices);
    sink.call(routing());
    sink.call(IndexSelect{expert_scales, 0, topk_ids.view(choices), chosen});
    sink.call(Mul{topk_weights, chosen.view(topk_weights.shape), topk_weights});
  }
};

}  // namespace tenon::ops
