#pragma once

#include "ops/state_slots.h"

namespace tenon::ops {

struct GatedDeltaRule {
  static constexpr std::string_view kContract = R"(
    vLLM's fused_sigmoid_gating_delta_rule_update, on a ragged batch. For each token and value head, in float32:
      S *= exp(-exp(A_log) * softplus(a + dt_bias, beta, threshold));  S += sigmoid(b) * outer(v - S k, k);
      out = scale * S q.
    With use_qk_l2norm_in_kernel, q and k are first divided by sqrt(sum of squares + 1e-6). scale defaults to K^-0.5.
    q and k are [1, T, H, K] with K at most 128, v and out [1, T, HV, V], and a and b [T, HV], in one float dtype.
    Neighbouring value heads share a key head. A_log and dt_bias are float32 [HV]. All their last strides are 1.
    initial_state is float32 [slots, HV, V, K], with any strides. A CPU is fastest if V has stride 1, and a GPU if K has.
    The indices are int32. Sequence n is the tokens from cu_seqlens[n] to cu_seqlens[n + 1]. It starts from the state in
    slot ssm_state_indices[n], or from zeros if that is negative, and leaves its own there.
    With Tenon's slot_mapping [T], the state after token t goes to slot_mapping[t] instead, unless that is negative.
    A slot may be written once, and be read too only by the sequence that writes it. Tokens outside every sequence are
    not written. num_accepted_tokens, is_kda and a false inplace_final_state are refused.
    With a batch-invariant provider, results do not depend on how a sequence is cut into calls.
  )";
  static constexpr int kMaxKeyDim = 128;
  static constexpr double kNormEpsilon = 1e-6;

  Tensor a_log;
  Tensor a;
  Tensor b;
  Tensor dt_bias;
  Tensor q;
  Tensor k;
  Tensor v;
  double beta = 1;
  double threshold = 20;
  std::optional<double> scale;
  Tensor initial_state;
  bool inplace_final_state = true;
  Tensor cu_seqlens;
  Tensor ssm_state_indices;
  Tensor num_accepted_tokens;
  bool use_qk_l2norm_in_kernel = false;
  bool is_kda = false;
  Tensor slot_mapping;
  Tensor out;

  static constexpr std::string_view kName = "fused_sigmoid_gating_delta_rule_update";
  static constexpr auto fields() {
    using Op = GatedDeltaRule;
    return std::tuple(
        field::input("A_log", &Op::a_log), field::input("a", &Op::a), field::input("b", &Op::b),
        field::input("dt_bias", &Op::dt_bias), field::input("q", &Op::q), field::input("k", &Op::k),
        field::input("v", &Op::v), field::attribute("beta", &Op::beta), field::attribute("threshold", &Op::threshold),
        field::attribute("scale", &Op::scale), field::in_out("initial_state", &Op::initial_state),
        field::attribute("inplace_final_state", &Op::inplace_final_state), field::input("cu_seqlens", &Op::cu_seqlens),
        field::input("ssm_state_indices", &Op::ssm_state_indices),
        field::input.optional("num_accepted_tokens", &Op::num_accepted_tokens),
        field::attribute("use_qk_l2norm_in_kernel", &Op::use_qk_l2norm_in_kernel),
        field::attribute("is_kda", &Op::is_kda), field::input.optional("slot_mapping", &Op::slot_mapping),
        field::output("out", &Op::out));
  }

  StateSlots slots() const { return {cu_seqlens, ssm_state_indices, slot_mapping, q.shape[1], initial_state.shape[0]}; }
  int64_t heads_per_key() const { return v.shape[2] / k.shape[2]; }
  double output_scale() const { return scale.value_or(1 / std::sqrt(static_cast<double>(k.shape[3]))); }

  void check() const {
    require(inplace_final_state, "inplace_final_state must be true");
    require(!is_kda, "is_kda is not supported");
    require(!num_accepted_tokens, "num_accepted_tokens is not supported; give each draft a slot in slot_mapping");
    require(beta > 0, "beta must be positive, got {}", beta);
    Operand("q", q).has_float_dtype().has_rank(4).has_shape(q.shape.with(0, 1)).is_unit_last();
    Operand("k", k).has_rows_like(q, q.shape);
    Operand("v", v).has_rank(4).has_rows_like(q, {1, q.shape[1], v.shape[2], v.shape[3]});
    Operand("out", out).has_rows_like(v, v.shape);
    const int64_t heads = v.shape[2];
    require(k.shape[2] > 0 && heads % k.shape[2] == 0, "{} value heads cannot share {} key heads", heads, k.shape[2]);
    require(k.shape[3] >= 1 && k.shape[3] <= kMaxKeyDim, "keys must be 1 to {} wide, got {}", kMaxKeyDim, k.shape[3]);
    Operand("a", a).has_rows_like(q, {q.shape[1], heads});
    Operand("b", b).has_rows_like(q, a.shape);
    Operand("A_log", a_log).has_dtype(DType::kFloat32).has_shape({heads}).is_unit_last();
    Operand("dt_bias", dt_bias).has_rows_like(a_log, {heads});
    Operand("initial_state", initial_state)
        .has_dtype(DType::kFloat32)
        .has_rank(4)
        .has_shape({initial_state.shape[0], heads, v.shape[3], k.shape[3]});
    StateSlots::check_list("ssm_state_indices", ssm_state_indices, ssm_state_indices.numel());
    StateSlots::check_list("cu_seqlens", cu_seqlens, ssm_state_indices.numel() + 1);
    StateSlots::check_list("slot_mapping", slot_mapping, q.shape[1]);
  }

  void reference() const {
    const StateSlots batch = slots();
    batch.check_values(kName);
    for (int n = 0; n < batch.num_sequences(); ++n) {
      for (int64_t head = 0; head < v.shape[2]; ++head) {
        const auto state_in = [&](int slot) { return initial_state.select(0, slot).select(0, head); };
        std::vector<double> state(v.shape[3] * k.shape[3]);
        if (batch.initial(n) >= 0) state = get_all(state_in(batch.initial(n)));
        for (int token = batch.start(n); token < batch.start(n + 1); ++token) {
          take_in(token, head, state);
          if (batch.after(n, token) >= 0) set_all(state_in(batch.after(n, token)), state);
        }
      }
    }
  }

  void complete(Completion& make) { make.result(out, v.dtype, v.shape); }

  // The state is rounded after every token.
  void tolerate(Accuracy& accuracy) const { accuracy.float32_loss = 4 * std::sqrt(static_cast<double>(q.shape[1])); }

  void measure(Meter& meter) const {
    measure_states(meter, initial_state, ssm_state_indices.numel());
    meter.multiply_adds(3 * static_cast<double>(v.numel()) * static_cast<double>(k.shape[3]));
  }

 private:
  std::vector<double> key_head(const Tensor& heads, int64_t token, int64_t head) const {
    std::vector<double> values = get_all(heads.row(token * k.shape[2] + head / heads_per_key()));
    double squares = kNormEpsilon;
    for (const double value : values) squares += value * value;
    for (double& value : values) value /= use_qk_l2norm_in_kernel ? std::sqrt(squares) : 1;
    return values;
  }

  void take_in(int64_t token, int64_t head, std::vector<double>& state) const {
    const int64_t row = token * v.shape[2] + head;
    const double time_step = get(a, row) + get(dt_bias, head);
    const double softplus = beta * time_step > threshold ? time_step : std::log1p(std::exp(beta * time_step)) / beta;
    const double decay = std::exp(-std::exp(get(a_log, head)) * softplus);
    const double rate = 1 / (1 + std::exp(-get(b, row)));
    const std::vector<double> query = key_head(q, token, head);
    const std::vector<double> key = key_head(k, token, head);
    std::vector<double> values = get_all(v.row(row));
    double* memory = state.data();
    for (double& value : values) {
      double recalled = 0;
      for (size_t i = 0; i < key.size(); ++i) recalled += decay * memory[i] * key[i];
      const double delta = rate * (value - recalled);
      value = 0;
      for (size_t i = 0; i < key.size(); ++i, ++memory) {
        *memory = rounded(DType::kFloat32, decay * *memory + delta * key[i]);
        value += *memory * query[i];
      }
      value *= output_scale();
    }
    set_all(out.row(row), values);
  }
};

}  // namespace tenon::ops
