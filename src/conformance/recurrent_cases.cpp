#include <numeric>

#include "conformance/operands.h"
#include "ops/fused/conv_delta_rule_norm.h"

namespace tenon::conformance {
namespace {

using enum DType;

/// Sequences, the slots that they start from, and the tokens after which a state is stored.
struct Ragged {
  std::string name;
  std::vector<double> lengths;
  std::vector<double> initial;
  std::map<int64_t, double> stores;  ///< If empty, states are updated in place.
  int64_t num_slots;
  int64_t padding = 0;  ///< Tokens after the last sequence.

  std::vector<double> starts() const {
    std::vector<double> sums = {0};
    std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(sums));
    return sums;
  }
  int64_t tokens() const { return static_cast<int64_t>(starts().back()) + padding; }
  Tensor mapping(Operands& o) const {
    std::vector<double> slots(tokens(), -1);
    for (const auto& [token, slot] : stores) slots[token] = slot;
    return stores.empty() ? Tensor() : o.list(kInt32, slots);
  }
};

std::vector<Ragged> batches() {
  return {{"no sequence", {}, {}, {}, 1},
          {"decodes", {1, 1, 1}, {2, -1, 0}, {}, 3},
          {"in place", {2, 0, 19, 3, 4}, {1, 4, 3, 0, 2}, {}, 5, 2},
          // Two sequences resume from slot 0, one starts from zeros, and the last takes snapshots.
          {"snapshots", {1, 2, 5, 35}, {0, 0, -1, 1}, {{0, 2}, {2, 3}, {7, 4}, {9, 5}, {23, 6}, {42, 1}}, 7, 1},
          // Several rounds of chunks, with snapshots inside a chunk, at its ends and after neighbouring tokens.
          {"a long prompt", {1, 150}, {3, 0}, {{0, 3}, {16, 1}, {17, 2}, {70, 4}, {71, 5}, {150, 0}}, 6, 3}};
}

void add_convolutions(std::vector<Case>& cases) {
  for (const Ragged& batch : batches()) {
    for (const auto& [channels, width] : {std::pair<int64_t, int64_t>(72, 4), {37, 3}, {8, 2}, {1048, 4}}) {
      const auto make = [=, channels = channels, width = width](Operands& o) {
        const Dims shape = {batch.tokens(), channels};
        return ops::CausalConv1dUpdate{
            .x = o.normal(shape),
            .conv_state = o.normal({batch.num_slots, width - 1, channels}).move_axis(1, 2),
            .weight = o.normal({channels, width}),
            .bias = width == 3 ? o.normal({channels}) : Tensor(),
            .activation = width == 2 ? "" : "silu",
            .conv_state_indices = o.list(kInt32, batch.initial),
            .query_start_loc = batch.name == "decodes" && width == 3 ? Tensor() : o.list(kInt32, batch.starts()),
            .slot_mapping = batch.mapping(o),
            .out = o.blank(shape)};
      };
      cases.push_back({text("{}, {} channels, width {}", batch.name, channels, width), make});
    }
  }
}

struct DeltaHeads {
  int64_t keys;
  int64_t values;
  int64_t key_dim;
  int64_t value_dim;
  bool is_transposed;  ///< Whether the value channels have stride 1 in the state.
  bool is_unusual = false;
};

void add_delta_rules(std::vector<Case>& cases) {
  for (const Ragged& batch : batches()) {
    for (const DeltaHeads& heads :
         {DeltaHeads{1, 2, 128, 128, false}, DeltaHeads{1, 1, 128, 128, true}, DeltaHeads{2, 4, 16, 8, false},
          DeltaHeads{1, 1, 40, 72, false}, DeltaHeads{10, 30, 32, 16, false}, DeltaHeads{10, 30, 64, 16, false},
          DeltaHeads{10, 30, 128, 8, false}, DeltaHeads{1, 3, 5, 70, true, true},
          // Enough heads for a GPU's block to take three, or two.
          DeltaHeads{10, 30, 8, 120, false, true}, DeltaHeads{10, 20, 8, 120, false, true}}) {
      const auto make = [=](Operands& o) {
        const Dims keys = {1, batch.tokens(), heads.keys, heads.key_dim};
        const Dims values = {1, batch.tokens(), heads.values, heads.value_dim};
        const Dims gates = {batch.tokens(), heads.values};
        const auto floats = [&](const Dims& shape) { return o.filled(o.blank(kFloat32, shape)); };
        // Keys that are not normalised must be short, or the state grows without bound.
        const double key_size = heads.is_unusual ? 0.3 : 1;
        return ops::GatedDeltaRule{
            .a_log = floats({heads.values}),
            .a = o.normal(gates, heads.is_unusual ? 40 : 2),
            .b = o.normal(gates, heads.is_unusual ? 40 : 2),
            .dt_bias = floats({heads.values}),
            .q = o.normal(keys),
            .k = o.normal(keys, key_size),
            .v = o.normal(values),
            .beta = heads.is_unusual ? 0.5 : 1,
            .scale = heads.is_unusual ? std::optional(0.7) : std::nullopt,
            .initial_state =
                heads.is_transposed
                    ? floats({batch.num_slots, heads.values, heads.key_dim, heads.value_dim}).move_axis(2, 3)
                    : floats({batch.num_slots, heads.values, heads.value_dim, heads.key_dim}),
            .cu_seqlens = o.list(kInt32, batch.starts()),
            .ssm_state_indices = o.list(kInt32, batch.initial),
            .use_qk_l2norm_in_kernel = !heads.is_unusual,
            .slot_mapping = batch.mapping(o),
            .out = o.blank(values)};
      };
      cases.push_back({text("{}, {} and {} heads of {} by {}, transposed {}", batch.name, heads.keys, heads.values,
                            heads.key_dim, heads.value_dim, heads.is_transposed),
                       make});
    }
  }
}

/// Multiples of a half, whose few sums are far from any tie in rounding. The state is held to float32's precision, so
/// it would show a convolution that rounded the other way.
Tensor halves(Operands& o, const Dims& shape) {
  const Tensor tensor = o.normal(shape);
  std::vector<double> values = get_all(tensor);
  for (double& value : values) value = std::round(2 * value) / 2;
  set_all(tensor, values);
  return tensor;
}

void add_fused_steps(std::vector<Case>& cases) {
  constexpr double kRoundings = 2;
  for (const Ragged& batch :
       {Ragged{"decodes", {1, 1, 1}, {2, -1, 0}, {}, 3},
        Ragged{"drafts", {1, 0, 4, 2}, {0, -1, 1, -1}, {{0, 0}, {1, 2}, {2, 3}, {4, 1}, {6, 4}}, 5},
        Ragged{"many drafts", {11, 3}, {0, 1}, {{0, 0}, {7, 2}, {8, 3}, {10, 4}, {13, 1}}, 5}}) {
    for (const auto& [heads, width] : {std::pair(DeltaHeads{2, 6, 128, 128, false}, 4),
                                       {DeltaHeads{2, 2, 128, 128, false}, 4},
                                       {DeltaHeads{3, 6, 20, 70, false}, 3},
                                       {DeltaHeads{1, 1, 8, 8, false}, 2}}) {
      const auto make = [=, heads = heads, width = width](Operands& o) {
        const Dims values = {batch.tokens(), heads.values * heads.value_dim};
        const int64_t channels = 2 * heads.keys * heads.key_dim + values[1];
        const auto floats = [&](const Dims& shape) { return o.filled(o.blank(kFloat32, shape)); };
        ops::ConvDeltaRuleNorm op{.x = halves(o, {batch.tokens(), channels}),
                                  .conv_state = halves(o, {batch.num_slots, width - 1, channels}).move_axis(1, 2),
                                  .conv_weight = halves(o, {channels, width}),
                                  .a_log = floats({heads.values}),
                                  .a = o.normal({batch.tokens(), heads.values}, 2),
                                  .b = o.normal({batch.tokens(), heads.values}, 2),
                                  .dt_bias = floats({heads.values}),
                                  .state = floats({batch.num_slots, heads.values, heads.value_dim, heads.key_dim}),
                                  .z = o.normal(values, 2),
                                  .norm_weight = floats({heads.value_dim}),
                                  .epsilon = 1e-6,
                                  .cu_seqlens = o.list(kInt32, batch.starts()),
                                  .state_indices = o.list(kInt32, batch.initial),
                                  .slot_mapping = batch.mapping(o),
                                  .max_seqlen = static_cast<int64_t>(std::ranges::max(batch.lengths)),
                                  .mixed = o.blank({batch.tokens(), channels}),
                                  .out = o.blank(values)};
        op.state_indices.immutable = width == 4;
        return op;
      };
      cases.push_back({text("{}, {} and {} heads of {} by {}, width {}", batch.name, heads.keys, heads.values,
                            heads.key_dim, heads.value_dim, width),
                       make, kRoundings});
    }
  }
}

void add_gated_norms(std::vector<Case>& cases) {
  for (const Dims& shape : {Dims{0, 8}, Dims{3, 37}, Dims{5, 7, 128}, Dims{2, 328}}) {
    for (const char* activation : {"swish", "sigmoid"}) {
      const auto make = [=](Operands& o) {
        return ops::GatedRmsNorm{.x = o.normal(shape),
                                 .weight = o.filled(o.blank(kFloat32, {shape[-1]})),
                                 .z = o.normal(shape, shape[-1] == 37 ? 60 : 2),
                                 .eps = 0.01,
                                 .activation = activation,
                                 .out = o.blank(shape)};
      };
      cases.push_back({text("{}, {}", shape, activation), make});
    }
  }
}

}  // namespace

std::vector<Case> recurrent_cases() {
  std::vector<Case> cases;
  add_convolutions(cases);
  add_delta_rules(cases);
  add_gated_norms(cases);
  add_fused_steps(cases);
  return cases;
}

}  // namespace tenon::conformance
