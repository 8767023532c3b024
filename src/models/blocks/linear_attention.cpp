#include "models/blocks/linear_attention.h"

#include "models/config.h"
#include "ops/fused/conv_delta_rule_norm.h"

namespace tenon {
namespace {

constexpr int64_t kMaxValueDim = 1024;

Share channels_of(const Share& heads, int64_t head_dim, int64_t offset = 0) {
  return {offset + heads.start * head_dim, heads.length * head_dim, heads.length * head_dim};
}

const Tensor* declare_convolution(const Scope& scope, const Dims& shape, const std::array<Share, 3>& shares) {
  const std::string name = scope.name("weight");
  return scope.weight({{name, shape, shares[0]}, {name, shape, shares[1]}, {name, shape, shares[2]}});
}

}  // namespace

LinearAttentionConfig read_linear_attention(const Settings& settings) {
  for (const char* key : {"hidden_act", "output_gate_type"}) {
    const std::string activation = settings.word(key, "silu");
    settings.refuse_if(activation != "silu" && activation != "swish", key, "silu");
  }
  const LinearAttentionConfig config{
      .hidden_size = settings.size("hidden_size"),
      .num_key_heads = settings.size("linear_num_key_heads", {}, kMaxModuleCount),
      .num_value_heads = settings.size("linear_num_value_heads", {}, kMaxModuleCount),
      .key_dim = settings.size("linear_key_head_dim", {}, ops::GatedDeltaRule::kMaxKeyDim),
      .value_dim = settings.size("linear_value_head_dim", {}, kMaxValueDim),
      .conv_width = settings.size("linear_conv_kernel_dim", {}, ops::CausalConv1dUpdate::kMaxWidth),
      .norm_eps = read_rms_norm_eps(settings)};
  settings.expect(config.num_value_heads % config.num_key_heads == 0, "linear_num_key_heads",
                  "a divisor of linear_num_value_heads");
  settings.expect(config.conv_width >= 2, "linear_conv_kernel_dim", "at least 2");
  return config;
}

LinearAttention::Shares::Shares(const Shard& shard, const LinearAttentionConfig& config) {
  const auto [value_heads, key_heads] = shard.cut_heads(config.num_value_heads, config.num_key_heads, /*head_dim=*/1);
  const int64_t all_keys = config.num_key_heads * config.key_dim;
  heads = value_heads;
  values = channels_of(value_heads, config.value_dim);
  num_mixed = 2 * all_keys + config.num_value_heads * config.value_dim;
  mixed = {channels_of(key_heads, config.key_dim), channels_of(key_heads, config.key_dim, all_keys),
           channels_of(value_heads, config.value_dim, 2 * all_keys)};
}

LinearAttention::LinearAttention(const Scope& scope, const LinearAttentionConfig& config)
    : config_(config),
      shares_(scope.shard(), config),
      input_(Projection::column_parallel(scope, config.hidden_size,
                                         {{"in_proj_qkv", shares_.num_mixed, shares_.mixed[0]},
                                          {"in_proj_qkv", shares_.num_mixed, shares_.mixed[1]},
                                          {"in_proj_qkv", shares_.num_mixed, shares_.mixed[2]},
                                          {"in_proj_z", config.num_value_heads * config.value_dim, shares_.values},
                                          {"in_proj_b", config.num_value_heads, shares_.heads},
                                          {"in_proj_a", config.num_value_heads, shares_.heads}},
                                         /*has_bias=*/false)),
      convolution_(declare_convolution(scope / "conv1d", {shares_.num_mixed, 1, config.conv_width}, shares_.mixed)),
      a_log_(scope.weight(DType::kFloat32, {{scope.name("A_log"), {config.num_value_heads}, shares_.heads}})),
      dt_bias_(scope.weight(DType::kFloat32, {{scope.name("dt_bias"), {config.num_value_heads}, shares_.heads}})),
      norm_(scope.weight(DType::kFloat32, {{scope.name("norm.weight"), {config.value_dim}}})),
      output_(Projection::row_parallel(scope, {"out_proj", config.num_value_heads * config.value_dim, shares_.values},
                                       config.hidden_size, /*has_bias=*/false)),
      state_(scope.state({.conv_channels = 2 * shares_.mixed[0].length + shares_.values.length,
                          .conv_tokens = config.conv_width - 1,
                          .num_heads = shares_.heads.length,
                          .value_dim = config.value_dim,
                          .key_dim = config.key_dim})) {}

Tensor LinearAttention::operator()(CallSink& sink, BlockInput&& x, const Batch& batch) const {
  const StateCache& state = batch.states[state_];
  const int64_t keys = shares_.mixed[0].length;
  const int64_t values = shares_.values.length;
  const int64_t heads = shares_.heads.length;
  const int64_t channels = 2 * keys + values;
  const Tensor projected = input_(sink, x);
  const int64_t tokens = projected.shape[0];
  const Tensor recalled = sink.temporary(projected.dtype, {tokens, values});
  sink.call(ops::ConvDeltaRuleNorm{.x = projected.narrow(1, 0, channels),
                                   .conv_state = state.convolution,
                                   .conv_weight = convolution_->select(1, 0),
                                   .a_log = *a_log_,
                                   .a = projected.narrow(1, channels + values + heads, heads),
                                   .b = projected.narrow(1, channels + values, heads),
                                   .dt_bias = *dt_bias_,
                                   .state = state.matrices,
                                   .z = projected.narrow(1, channels, values),
                                   .norm_weight = *norm_,
                                   .epsilon = config_.norm_eps,
                                   .cu_seqlens = state.addresses.cu_seqlens,
                                   .state_indices = state.addresses.slots,
                                   .slot_mapping = state.addresses.slot_mapping,
                                   .max_seqlen = std::max<int64_t>(batch.max_seqlen_q, 1),
                                   .mixed = sink.temporary(projected.dtype, {tokens, channels}),
                                   .out = recalled});
  return output_(sink, recalled, /*out=*/x.buffer());
}

}  // namespace tenon
