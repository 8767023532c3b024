#pragma once

#include "ops/call.h"
#include "ops/causal_conv1d_update.h"
#include "ops/gated_delta_rule.h"
#include "ops/rmsnorm_fn.h"

namespace tenon::ops {

/// What Gated DeltaNet does between its projections: causal_conv1d_update of x with SiLU, into `mixed`; the gated delta
/// rule on the normalised queries, the normalised keys and the values that lie side by side there; then rmsnorm_fn of
/// each head, gated by z. x and mixed are [T, channels], and z and out [T, HV * V]. Every token is in a sequence, or
/// else its row of out is undefined. If state_indices is immutable, so are the other indices, and no running kernel
/// writes the states or the weights.
struct ConvDeltaRuleNorm {
  Tensor x;
  Tensor conv_state;
  Tensor conv_weight;
  Tensor a_log;
  Tensor a;
  Tensor b;
  Tensor dt_bias;
  Tensor state;
  Tensor z;
  Tensor norm_weight;
  double epsilon = 0;
  Tensor cu_seqlens;
  Tensor state_indices;
  Tensor slot_mapping;
  int64_t max_seqlen = 0;  ///< It only chooses the kernel.
  Tensor mixed;
  Tensor out;

  static constexpr std::string_view kName = "conv_delta_rule_norm";
  static constexpr auto fields() {
    using Op = ConvDeltaRuleNorm;
    return std::tuple(field::input("x", &Op::x), field::in_out("conv_state", &Op::conv_state),
                      field::input("conv_weight", &Op::conv_weight), field::input("A_log", &Op::a_log),
                      field::input("a", &Op::a), field::input("b", &Op::b), field::input("dt_bias", &Op::dt_bias),
                      field::in_out("state", &Op::state), field::input("z", &Op::z),
                      field::input("norm_weight", &Op::norm_weight), field::attribute("epsilon", &Op::epsilon),
                      field::input("cu_seqlens", &Op::cu_seqlens), field::input("state_indices", &Op::state_indices),
                      field::input.optional("slot_mapping", &Op::slot_mapping),
                      field::attribute("max_seqlen", &Op::max_seqlen), field::output("mixed", &Op::mixed),
                      field::output("out", &Op::out));
  }

  CausalConv1dUpdate convolution() const {
    return {.x = x,
            .conv_state = conv_state,
            .weight = conv_weight,
            .activation = "silu",
            .conv_state_indices = state_indices,
            .query_start_loc = cu_seqlens,
            .slot_mapping = slot_mapping,
            .out = mixed};
  }

  GatedDeltaRule delta_rule() const {
    const int64_t values = out.shape[1];
    const int64_t keys = (mixed.shape[1] - values) / 2;
    // As [1, T, heads, head_dim], which is how the delta rule takes a ragged batch.
    const auto by_head = [](const Tensor& rows, int64_t head_dim) {
      return rows.unflatten(1, head_dim).unflatten(0, rows.shape[0]);
    };
    return {.a_log = a_log,
            .a = a,
            .b = b,
            .dt_bias = dt_bias,
            .q = by_head(mixed.narrow(1, 0, keys), state.shape[3]),
            .k = by_head(mixed.narrow(1, keys, keys), state.shape[3]),
            .v = by_head(mixed.narrow(1, 2 * keys, values), state.shape[2]),
            .initial_state = state,
            .cu_seqlens = cu_seqlens,
            .ssm_state_indices = state_indices,
            .use_qk_l2norm_in_kernel = true,
            .slot_mapping = slot_mapping,
            .out = by_head(out, state.shape[2])};
  }

  GatedRmsNorm norm() const {
    const Tensor heads = out.unflatten(1, state.shape[2]);
    return {.x = heads, .weight = norm_weight, .z = z.unflatten(1, state.shape[2]), .eps = epsilon, .out = heads};
  }

  void decompose(CallSink& sink) const {
    sink.call(convolution());
    sink.call(delta_rule());
    sink.call(norm());
  }
};

}  // namespace tenon::ops
