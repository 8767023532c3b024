#pragma once

#include "checkpoint/settings.h"
#include "models/blocks/projection.h"
#include "models/quantization/cache_scales.h"
#include "ops/fused/rope_cache_attention.h"

namespace tenon {

/// Where attention's values come from.
enum class ValueSource : uint8_t {
  kProjection,
  kNormedProjection,  ///< Each head is RMS-normalised, without a weight.
  kNormedKeys,        ///< The same of the keys' projection, before their own norm. There is no v_proj.
};

struct AttentionConfig {
  int64_t hidden_size = 0;
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;  ///< Whether each head's query and key are RMS-normalised before RoPE.
  double qk_norm_eps = 0;
  NormWeight qk_norm_weight = NormWeight::kPlain;
  ValueSource values = ValueSource::kProjection;
  bool output_gate =
      false;  ///< Whether q_proj gives each head a query and then a gate, whose sigmoid scales its output.
  std::optional<double> softmax_scale;  ///< Nothing means 1 / sqrt(head_dim).
  double softcap = 0;                   ///< Of the scores. 0 means none.
};

/// Reads hidden_size, num_attention_heads, num_key_value_heads (default: the same), head_dim (default: hidden_size over
/// the heads) and rms_norm_eps (default: 1e-6). Refuses a false is_causal. The family sets the rest.
AttentionConfig read_attention(const Settings& settings);

/// A token attends to this many, itself included. Nothing means to all before it.
using Window = std::optional<int64_t>;

/// Each layer's window. If the model `slides`, sliding_window is that of the layers that layer_types names, or without
/// layer_types, of those from `first_sliding_layer` on. There are num_hidden_layers of them. Refuses any layer type but
/// full_attention and, where a window is in use, sliding_attention.
std::vector<Window> read_windows(const Settings& settings, bool slides, int64_t first_sliding_layer = 0);

/// Whether each of the num_hidden_layers layers is full_attention, by layer_types. The others must be `other_type`.
/// Without layer_types, the last of every `period` layers is.
std::vector<bool> read_full_layers(const Settings& settings, std::string_view other_type, int64_t period);

/// Causal grouped-query attention with RoPE. It keeps a key and a value for each token in its window.
class Attention {
 public:
  Attention(const Scope& scope, const AttentionConfig& config, const Tensor* rope_table, Window window);
  /// A layer that keeps nothing, and attends to the keys and values of an earlier one with the same heads.
  Attention(const Scope& scope, const AttentionConfig& config, const Attention& earlier);

  Tensor operator()(CallSink& sink, BlockInput&& x, const Batch& batch) const;
  /// Only writes the tokens' keys and values.
  void remember(CallSink& sink, BlockInput&& x, const Batch& batch) const;

 private:
  struct Projected {
    Tensor query;
    Tensor gate;  ///< None without an output_gate.
    Tensor keys_and_values;
  };

  Projected project(CallSink& sink, BlockInput& x) const;
  /// Over all of the step's tokens, so only its rotation is a valid call as it stands.
  ops::RopeCacheAttention decoding_call(const Batch& batch, const Projected& heads, const Tensor& out) const;
  void attend(CallSink& sink, const Batch& batch, const Tensor& query, const Tensor& out) const;
  void attend_to_shared(CallSink& sink, const Batch& batch, const Tensor& query, const Tensor& out) const;

  AttentionConfig config_;
  Shard::Heads heads_;
  Projection qkv_;
  const Tensor* query_norm_;
  const Tensor* key_norm_;
  Projection output_;
  const Tensor* rope_table_;
  CacheScales scales_;
  int cache_;
  bool shares_cache_ = false;
};

}  // namespace tenon
