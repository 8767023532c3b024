#pragma once

#include "ops/fused/scaled_topk_softmax.h"
#include "ops/quantized_experts.h"

namespace tenon::ops {

/// The inputs of topk_softmax or, with `expert_scales`, of scaled_topk_softmax, which always renormalises.
struct SoftmaxRouting {
  Tensor gating_output;
  bool renormalize = false;
  Tensor expert_scales = {};

  void choose(CallSink& sink, const Tensor& weights, const Tensor& ids) const {
    const Tensor sources = sink.temporary(DType::kInt32, ids.shape);
    if (expert_scales) return sink.call(ScaledTopkSoftmax{weights, ids, sources, gating_output, expert_scales});
    sink.call(TopkSoftmax{weights, ids, sources, gating_output, renormalize});
  }
};

/// The routing, which writes topk_weights and topk_ids, and then fused_experts or quantized_experts.
template <class Experts>
struct Routed : Experts, SoftmaxRouting {
  static constexpr std::string_view kContract = {};
  static constexpr std::string_view kName =
      std::is_same_v<Experts, FusedExperts> ? "routed_experts" : "routed_quantized_experts";
  static constexpr auto fields() {
    const auto with_role = [](auto of_experts) {
      if (of_experts.name == "topk_weights" || of_experts.name == "topk_ids") of_experts.role = Role::kOutput;
      return of_experts;
    };
    return std::apply(
        [&](auto... of_experts) {
          return std::tuple(field::input("gating_output", &Routed::gating_output),
                            field::attribute("renormalize", &Routed::renormalize),
                            field::input.optional("expert_scales", &Routed::expert_scales), with_role(of_experts)...);
        },
        Experts::fields());
  }

  void decompose(CallSink& sink) const {
    choose(sink, this->topk_weights, this->topk_ids);
    sink.call(static_cast<const Experts&>(*this));
  }
};

}  // namespace tenon::ops
