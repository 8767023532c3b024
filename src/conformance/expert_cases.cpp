#include "conformance/operands.h"
#include "ops/fused/routed_experts.h"

namespace tenon::conformance {
namespace {

using enum DType;

// The experts round four times, and one flipped rounding carries on.
constexpr double kExpertsAllowance = 4;

/// The first rows have ties, infinities and a NaN.
Tensor gating(Operands& o, int64_t tokens, int64_t experts) {
  const Tensor logits = o.filled(o.dense_blank(o.dtype(), {tokens, experts}), 2);
  if (tokens < 6) return logits;
  set_all(logits.row(0), std::vector<double>(experts, 1.5));
  set_all(logits.row(1), std::vector<double>(experts, -INFINITY));
  set(logits.row(2), experts / 2, NAN);
  set(logits.row(3), experts - 1, INFINITY);
  set(logits.row(4), 0, -INFINITY);
  for (const int64_t expert : {experts / 2, experts - 1}) set(logits.row(5), expert, 9);
  return logits;
}

void add_routing(std::vector<Case>& cases) {
  for (const Dims& size : {Dims{1, 10, 7}, {7, 1, 1}, {0, 8, 2}, {70, 64, 6}, {9, 257, 8}, {6, 40, 40}}) {
    for (const DType id_type : {kInt32, kUInt32, kInt64}) {
      cases.push_back({text("tokens, experts and k {}, {} ids", size, id_type), [=](Operands& o) {
                         const Dims choices = size.without(1);
                         ops::TopkSoftmax op{o.dense_blank(kFloat32, choices), o.dense_blank(id_type, choices),
                                             o.dense_blank(kInt32, choices), gating(o, size[0], size[1]),
                                             /*renormalize=*/id_type != kUInt32};
                         if (id_type == kInt32) return op;
                         op.e_score_correction_bias = o.filled(o.blank(kFloat32, {size[1]}), 0.05);
                         op.is_padding = o.filled(o.blank(id_type == kInt64 ? kBool : kUInt8, {size[0]}));
                         for (int64_t t = 0; t < size[0]; ++t) set_int(op.is_padding, t, t % 7 == 6 ? 1 : 0);
                         return op;
                       }});
    }
    cases.push_back({text("tokens, experts and k {}", size), [=](Operands& o) {
                       const Dims choices = size.without(1);
                       return ops::ScaledTopkSoftmax{o.dense_blank(kFloat32, choices), o.dense_blank(kInt32, choices),
                                                     o.dense_blank(kInt32, choices), gating(o, size[0], size[1]),
                                                     o.filled(o.blank(kFloat32, {size[1]}))};
                     }});
  }
}

struct ExpertsSetup {
  int64_t tokens;
  int64_t size;
  int64_t inner;
  int64_t experts;
  int64_t count;
};

ops::FusedExperts experts(Operands& o, const ExpertsSetup& s, DType id_type, int64_t global_experts) {
  const auto scaled = [&](const Dims& shape) { return o.normal(shape, 1 / std::sqrt(shape[2] + 1)); };
  const Tensor ids = o.blank(id_type, {s.tokens, s.count});
  // From -1 on, and with repeats within a token.
  std::vector<double> values = o.shuffled(ids.numel());
  for (double& value : values) value = std::fmod(value + 1, global_experts + 1) - 1;
  set_all(ids, values);
  return {.hidden_states = o.normal({s.tokens, s.size}),
          .w1 = scaled({s.experts, 2 * s.inner, s.size}),
          .w2 = scaled({s.experts, s.size, s.inner}),
          .topk_weights = o.filled(o.blank(kFloat32, ids.shape), 0.7),
          .topk_ids = ids,
          .out = o.blank({s.tokens, s.size})};
}

void add_experts(std::vector<Case>& cases) {
  for (const ExpertsSetup& s : {ExpertsSetup{1, 264, 40, 6, 2},
                                {4, 456, 280, 3, 8},
                                {1, 1224, 24, 3, 8},  // More of K than a GEMV's pipeline holds.
                                {2, 72, 648, 3, 3},
                                {5, 33, 7, 3, 3},
                                {37, 72, 48, 4, 2},
                                {150, 8, 8, 2, 2},
                                {20, 136, 136, 4, 2},
                                {90, 136, 72, 2, 4},
                                {30, 264, 8, 1, 1},
                                {700, 8, 8, 150, 4},  // More tiles than a GPU has multiprocessors.
                                {0, 8, 8, 2, 2},
                                {3, 8, 0, 2, 1},
                                {3, 0, 8, 2, 1},
                                {3, 8, 8, 2, 0}}) {
    const std::string name =
        text("{} tokens of {}, {} of {} experts of {}", s.tokens, s.size, s.count, s.experts, s.inner);
    cases.push_back({name, [=](Operands& o) { return experts(o, s, kInt32, s.experts); }, kExpertsAllowance});
    cases.push_back({name + ", in place, weighted on input",
                     [=](Operands& o) {
                       ops::FusedExperts op = experts(o, s, kInt64, s.experts);
                       op.inplace = op.apply_router_weight_on_input = true;
                       op.out = op.hidden_states;
                       return op;
                     },
                     kExpertsAllowance});
  }
  for (const ExpertsSetup& s : {ExpertsSetup{1, 264, 40, 6, 2}, {20, 136, 136, 4, 2}, {37, 72, 48, 4, 2}}) {
    cases.push_back({text("{} tokens, gelu_tanh", s.tokens),
                     [=](Operands& o) {
                       ops::FusedExperts op = experts(o, s, kInt32, s.experts);
                       op.activation = "gelu_tanh";
                       return op;
                     },
                     kExpertsAllowance});
  }
  cases.push_back({"mapped, with NaNs in one token and in an expert that is never chosen",
                   [](Operands& o) {
                     ops::FusedExperts op = experts(o, {9, 16, 24, 3, 2}, kInt32, 5);
                     op.global_num_experts = 5;
                     op.expert_map = o.list(kInt32, {2, -1, 0, -1, 2});
                     set(op.w1.select(0, 1), 0, NAN);
                     set(op.hidden_states.row(4), 3, NAN);
                     return op;
                   },
                   kExpertsAllowance});
}

/// Beside the greatest, the logits differ but their float32 probabilities do not. The first token's vanish, and the
/// last one's round to the same.
void tie_probabilities(const Tensor& logits) {
  const int64_t experts = logits.shape[1];
  if (logits.shape[0] > 1) set(logits.row(0), experts - 1, 500);
  for (int64_t i = 0; i < experts; ++i)
    set(logits.row(logits.shape[0] - 1), i, i == 0 ? 1 : static_cast<double>(i) * 0x1p-50);
}

void add_routed_experts(std::vector<Case>& cases) {
  for (const ExpertsSetup& s : {ExpertsSetup{1, 136, 40, 128, 8},
                                {2, 40, 16, 7, 3},
                                {1, 8, 8, 300, 6},
                                {7, 16, 8, 9, 1},
                                {31, 16, 8, 13, 4},
                                {6, 8, 8, 200, 8}}) {
    for (const std::string_view variant : {"plain", "renormalised", "scaled", "tied"}) {
      const auto make = [=](Operands& o) {
        ops::Routed<ops::FusedExperts> op{experts(o, s, kInt32, s.experts),
                                          {gating(o, s.tokens, s.experts), variant != "plain"}};
        op.topk_weights = o.dense_blank(kFloat32, op.topk_ids.shape);
        op.topk_ids = o.dense_blank(kInt32, op.topk_ids.shape);
        if (variant == "tied") tie_probabilities(op.gating_output);
        if (variant == "scaled") op.expert_scales = o.filled(o.dense_blank(kFloat32, {s.experts}));
        return op;
      };
      cases.push_back(
          {text("{} tokens, {} of {} experts, {}", s.tokens, s.count, s.experts, variant), make, kExpertsAllowance});
    }
  }
}

}  // namespace

std::vector<Case> expert_cases() {
  std::vector<Case> cases;
  add_routing(cases);
  add_experts(cases);
  add_routed_experts(cases);
  return cases;
}

}  // namespace tenon::conformance
