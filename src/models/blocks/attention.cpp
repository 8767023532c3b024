#include "models/blocks/attention.h"

#include "models/config.h"
#include "ops/flash_attn_varlen_func.h"
#include "ops/fused/mul_sigmoid.h"

namespace tenon {
namespace {

const Tensor* declare_head_norm(const Scope& scope, const AttentionConfig& config) {
  return config.qk_norm ? scope.weight("weight", {config.head_dim}) : nullptr;
}

ops::Window window_of(const PagedCache& cache) {
  return cache.window ? ops::Window{*cache.window - 1, 0} : ops::Window{-1, -1};
}

Share in_heads(const Share& columns, int64_t head_dim) {
  return {columns.start / head_dim, columns.length / head_dim, columns.padded_length / head_dim};
}

Projection declare_inputs(const Scope& scope, const AttentionConfig& config, const Shard::Heads& heads, bool has_keys) {
  const int64_t times = config.output_gate ? 2 : 1;
  const Share queries{times * heads.queries.start, times * heads.queries.length, times * heads.queries.padded_length};
  std::vector<Projection::Part> parts = {{"q_proj", times * config.num_heads * config.head_dim, queries}};
  const int64_t key_width = config.num_kv_heads * config.head_dim;
  if (has_keys) parts.push_back({"k_proj", key_width, heads.keys});
  if (has_keys && config.values != ValueSource::kNormedKeys) parts.push_back({"v_proj", key_width, heads.keys});
  return Projection::column_parallel(scope, config.hidden_size, parts, config.qkv_bias);
}

Projection declare_output(const Scope& scope, const AttentionConfig& config, const Shard::Heads& heads) {
  return Projection::row_parallel(scope, {"o_proj", config.num_heads * config.head_dim, heads.queries},
                                  config.hidden_size, config.output_bias);
}

/// Neighbouring sequences of a step that decode equally many tokens.
struct Decodes {
  Tensor sequences_in(const Tensor& all) const { return all.narrow(0, first, seqlens_k.shape[0]); }
  Tensor tokens_in(const Tensor& all) const { return all.narrow(0, first, seqlens_k.shape[0] * tokens_each); }

  int64_t first;  ///< Sequence, and also token.
  Tensor seqlens_k;
  int64_t tokens_each;
};

/// Those without drafts and those with, where the step has any.
std::vector<Decodes> decodes_of(const Batch& batch) {
  std::vector<Decodes> all;
  if (batch.num_decodes() > 0) all.push_back({0, batch.seqlens_k, 1});
  if (batch.drafted_seqlens_k) all.push_back({batch.num_decodes(), batch.drafted_seqlens_k, batch.max_seqlen_q});
  return all;
}

ops::RopeCacheAttention narrowed(ops::RopeCacheAttention op, const Decodes& decodes) {
  for (Tensor* tensor : {&op.query, &op.key, &op.value, &op.positions, &op.slot_mapping, &op.out, &op.gate}) {
    if (*tensor) *tensor = decodes.tokens_in(*tensor);
  }
  op.cache_seqlens = decodes.seqlens_k;
  op.block_table = decodes.sequences_in(op.block_table);
  return op;
}

}  // namespace

AttentionConfig read_attention(const Settings& settings) {
  settings.refuse_if(!settings.flag("is_causal", true), "is_causal", "causal attention");
  AttentionConfig config{.hidden_size = settings.size("hidden_size"),
                         .num_heads = settings.size("num_attention_heads", {}, kMaxModuleCount),
                         .qk_norm_eps = read_rms_norm_eps(settings)};
  config.num_kv_heads = settings.size("num_key_value_heads", config.num_heads, kMaxModuleCount);
  settings.expect(config.num_heads % config.num_kv_heads == 0, "num_key_value_heads",
                  "a divisor of num_attention_heads");
  config.head_dim = settings.size("head_dim", config.hidden_size / config.num_heads);
  require(config.head_dim >= 2 && config.head_dim <= ops::kMaxHeadDim && config.head_dim % 2 == 0,
          "{}: the head size must be even and at most {}, got {}", settings.file(), ops::kMaxHeadDim, config.head_dim);
  return config;
}

std::vector<Window> read_windows(const Settings& settings, bool slides, int64_t first_sliding_layer) {
  const Window window = slides && settings.has("sliding_window") ? Window(settings.size("sliding_window")) : Window();
  const std::vector<std::string> types = settings.words("layer_types");
  std::vector<Window> windows(read_num_layers(settings));
  settings.expect(types.empty() || types.size() >= windows.size(), "layer_types", "given for every layer");
  for (int64_t layer = 0; layer < std::ssize(windows); ++layer) {
    if (types.empty() ? layer < first_sliding_layer : types[layer] == "full_attention") continue;
    settings.refuse_if(!types.empty() && (types[layer] != "sliding_attention" || !window), "layer_types",
                       "full_attention, and sliding_attention where a sliding_window is in use");
    windows[layer] = window;
  }
  return windows;
}

std::vector<bool> read_full_layers(const Settings& settings, std::string_view other_type, int64_t period) {
  const std::vector<std::string> types = settings.words("layer_types");
  std::vector<bool> is_full(read_num_layers(settings));
  settings.expect(types.empty() || types.size() >= is_full.size(), "layer_types", "given for every layer");
  for (int64_t layer = 0; layer < std::ssize(is_full); ++layer) {
    is_full[layer] = types.empty() ? (layer + 1) % period == 0 : types[layer] == "full_attention";
    settings.refuse_if(!types.empty() && !is_full[layer] && types[layer] != other_type, "layer_types",
                       text("full_attention and {} in this family", other_type));
  }
  return is_full;
}

Attention::Attention(const Scope& scope, const AttentionConfig& config, const Tensor* rope_table, Window window)
    : config_(config),
      heads_(scope.shard().cut_heads(config.num_heads, config.num_kv_heads, config.head_dim)),
      qkv_(declare_inputs(scope, config, heads_, /*has_keys=*/true)),
      query_norm_(declare_head_norm(scope / "q_norm", config)),
      key_norm_(declare_head_norm(scope / "k_norm", config)),
      output_(declare_output(scope, config, heads_)),
      rope_table_(rope_table),
      scales_(declare_cache_scales(scope, config.num_kv_heads, in_heads(heads_.keys, config.head_dim))),
      cache_(scope.cache({heads_.keys.length / config.head_dim, config.head_dim, window})) {}

Attention::Attention(const Scope& scope, const AttentionConfig& config, const Attention& earlier)
    : config_(config),
      heads_(earlier.heads_),
      qkv_(declare_inputs(scope, config, heads_, /*has_keys=*/false)),
      query_norm_(declare_head_norm(scope / "q_norm", config)),
      key_norm_(nullptr),
      output_(declare_output(scope, config, heads_)),
      rope_table_(earlier.rope_table_),
      scales_(earlier.scales_),
      cache_(earlier.cache_),
      shares_cache_(true) {}

Attention::Projected Attention::project(CallSink& sink, BlockInput& x) const {
  const Tensor heads = qkv_(sink, x).unflatten(1, config_.head_dim);
  const int64_t times = config_.output_gate ? 2 : 1;
  const int64_t from_q_proj = times * heads_.queries.length / config_.head_dim;
  const Tensor queries_and_gates = heads.narrow(1, 0, from_q_proj).unflatten(1, times);
  return {queries_and_gates.select(2, 0), config_.output_gate ? queries_and_gates.select(2, 1) : Tensor(),
          heads.narrow(1, from_q_proj, heads.shape[1] - from_q_proj)};
}

Tensor Attention::operator()(CallSink& sink, BlockInput&& x, const Batch& batch) const {
  const Projected heads = project(sink, x);
  const Tensor out = sink.temporary(heads.query.dtype, heads.query.shape);
  if (!shares_cache_ && (batch.num_prompts() == 0 || batch.drafted_seqlens_k)) {
    for (const Decodes& decodes : decodes_of(batch)) sink.call(narrowed(decoding_call(batch, heads, out), decodes));
  } else {
    if (shares_cache_) {
      attend_to_shared(sink, batch, heads.query, out);
    } else {
      sink.call(decoding_call(batch, heads, out).rotation());
      attend(sink, batch, heads.query, out);
    }
    if (heads.gate) sink.call(ops::MulSigmoid{out, heads.gate});
  }
  const Tensor attended = out.view({out.shape[0], heads_.queries.length});
  return output_(sink, attended, /*out=*/x.buffer());
}

void Attention::remember(CallSink& sink, BlockInput&& x, const Batch& batch) const {
  const Projected heads = project(sink, x);
  sink.call(decoding_call(batch, heads, /*out=*/heads.query).rotation());
}

ops::RopeCacheAttention Attention::decoding_call(const Batch& batch, const Projected& heads, const Tensor& out) const {
  const auto& [query, gate, keys_and_values] = heads;
  const int64_t kv_heads = heads_.keys.length / config_.head_dim;
  const Tensor key = keys_and_values.narrow(1, 0, kv_heads);
  const Tensor value = config_.values == ValueSource::kNormedKeys ? key : keys_and_values.narrow(1, kv_heads, kv_heads);
  const PagedCache& cache = batch.caches[cache_];
  return {query,
          key,
          value,
          tensor_or_none(query_norm_),
          tensor_or_none(key_norm_),
          config_.qk_norm_eps,
          batch.positions,
          *rope_table_,
          cache.keys,
          cache.values,
          cache.addresses.slot_mapping,
          batch.seqlens_k,
          cache.addresses.block_table,
          window_of(cache),
          out,
          config_.qk_norm_weight == NormWeight::kOnePlus,
          config_.softmax_scale,
          config_.softcap,
          tensor_or_none(scales_.keys),
          tensor_or_none(scales_.values),
          config_.values != ValueSource::kProjection,
          gate};
}

// Attends to a cache that already holds this step's tokens. Decoding tokens get a call of their own, since each would
// otherwise get as much of a kernel's grid as the longest chunk.
void Attention::attend(CallSink& sink, const Batch& batch, const Tensor& query, const Tensor& out) const {
  const PagedCache& cache = batch.caches[cache_];
  const Tensor k_scale = tensor_or_none(scales_.keys);
  const Tensor v_scale = tensor_or_none(scales_.values);
  const int64_t decodes = batch.num_decodes();
  const int64_t prompt_tokens = query.shape[0] - decodes;
  for (const Decodes& even : decodes_of(batch)) {
    const int64_t sequences = even.seqlens_k.shape[0];
    sink.call(ops::FlashAttnWithKvcache{.q = even.tokens_in(query).unflatten(0, even.tokens_each),
                                        .k_cache = cache.keys,
                                        .v_cache = cache.values,
                                        .cache_seqlens = even.seqlens_k,
                                        .block_table = even.sequences_in(cache.addresses.block_table),
                                        .softmax_scale = config_.softmax_scale,
                                        .causal = true,
                                        .window_size = window_of(cache),
                                        .softcap = config_.softcap,
                                        .out = even.tokens_in(out).unflatten(0, even.tokens_each),
                                        .k_descale = ops::for_each_sequence(k_scale, sequences),
                                        .v_descale = ops::for_each_sequence(v_scale, sequences)});
  }
  if (batch.num_prompts() == 0 || batch.drafted_seqlens_k) return;
  sink.call(ops::FlashAttnVarlenFunc{.q = query.narrow(0, decodes, prompt_tokens),
                                     .k = cache.keys,
                                     .v = cache.values,
                                     .cu_seqlens_q = batch.cu_seqlens_q,
                                     .cu_seqlens_k = batch.cu_seqlens_k,
                                     .max_seqlen_q = batch.max_seqlen_q,
                                     .max_seqlen_k = batch.max_seqlen_k,
                                     .softmax_scale = config_.softmax_scale,
                                     .causal = true,
                                     .window_size = window_of(cache),
                                     .softcap = config_.softcap,
                                     .block_table = cache.addresses.block_table.narrow(0, decodes, batch.num_prompts()),
                                     .out = out.narrow(0, decodes, prompt_tokens),
                                     .k_descale = ops::for_each_sequence(k_scale, batch.num_prompts()),
                                     .v_descale = ops::for_each_sequence(v_scale, batch.num_prompts())});
}

void Attention::attend_to_shared(CallSink& sink, const Batch& batch, const Tensor& query, const Tensor& out) const {
  if (query_norm_ != nullptr) {
    ops::call_norm(sink, ops::RmsNorm{query, query, *query_norm_, config_.qk_norm_eps},
                   config_.qk_norm_weight == NormWeight::kOnePlus);
  }
  sink.call(ops::RotaryEmbedding{batch.positions, query, /*key=*/{}, config_.head_dim, *rope_table_, /*is_neox=*/true});
  attend(sink, batch, query, out);
}

}  // namespace tenon
