#pragma once

#include "ops/flash_attn_with_kvcache.h"
#include "ops/fused/qk_norm_rope_cache.h"
#include "ops/mul.h"
#include "ops/sigmoid.h"

namespace tenon::ops {

/// A step of decoding: qk_norm_rope_cache of the new tokens, then causal flash_attn_with_kvcache. The sequences
/// have equally many new tokens, which follow each other: one, or more if the step verifies drafts.
/// If there is a `gate` of out's shape, it then becomes its own sigmoid and multiplies out.
/// The new tokens are a sequence's last rows. A token's slot is negative, or else its own row and none of another
/// sequence. If cache_seqlens is immutable, no running kernel writes the earlier rows either.
struct RopeCacheAttention {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor query_norm_weight;
  Tensor key_norm_weight;
  double epsilon = 0;
  Tensor positions;
  Tensor cos_sin_cache;
  Tensor key_cache;
  Tensor value_cache;
  Tensor slot_mapping;
  Tensor cache_seqlens;
  Tensor block_table;
  Window window_size = {-1, -1};
  Tensor out;
  bool gemma_norm = false;
  std::optional<double> softmax_scale;
  double softcap = 0;
  Tensor k_scale;  ///< [Hk], for a float8 cache.
  Tensor v_scale;
  bool value_norm = false;
  Tensor gate;

  static constexpr std::string_view kName = "rope_cache_attention";
  static constexpr auto fields() {
    using Op = RopeCacheAttention;
    return std::tuple(
        field::in_out("query", &Op::query), field::in_out("key", &Op::key), field::input("value", &Op::value),
        field::input.optional("query_norm_weight", &Op::query_norm_weight),
        field::input.optional("key_norm_weight", &Op::key_norm_weight), field::attribute("epsilon", &Op::epsilon),
        field::input("positions", &Op::positions), field::input("cos_sin_cache", &Op::cos_sin_cache),
        field::in_out.cache("key_cache", &Op::key_cache), field::in_out("value_cache", &Op::value_cache),
        field::input("slot_mapping", &Op::slot_mapping), field::input("cache_seqlens", &Op::cache_seqlens),
        field::input("block_table", &Op::block_table), field::attribute("window_size", &Op::window_size),
        field::output("out", &Op::out), field::attribute("gemma_norm", &Op::gemma_norm),
        field::attribute("softmax_scale", &Op::softmax_scale), field::attribute("softcap", &Op::softcap),
        field::input.optional("k_scale", &Op::k_scale), field::input.optional("v_scale", &Op::v_scale),
        field::attribute("value_norm", &Op::value_norm), field::in_out.optional("gate", &Op::gate));
  }

  QkNormRopeCache rotation() const {
    return {query,     key,         value,        query_norm_weight, key_norm_weight, epsilon, positions, cos_sin_cache,
            key_cache, value_cache, slot_mapping, gemma_norm,        k_scale,         v_scale, value_norm};
  }

  FlashAttnWithKvcache attention() const {
    const int64_t sequences = cache_seqlens.numel();
    const int64_t tokens_each = std::max<int64_t>(query.shape[0] / std::max<int64_t>(sequences, 1), 1);
    return {.q = query.unflatten(0, tokens_each),
            .k_cache = key_cache,
            .v_cache = value_cache,
            .cache_seqlens = cache_seqlens,
            .block_table = block_table,
            .softmax_scale = softmax_scale,
            .causal = true,
            .window_size = window_size,
            .softcap = softcap,
            .out = out.unflatten(0, tokens_each),
            .k_descale = for_each_sequence(k_scale, sequences),
            .v_descale = for_each_sequence(v_scale, sequences)};
  }

  void decompose(CallSink& sink) const {
    sink.call(rotation());
    sink.call(attention());
    if (!gate) return;
    sink.call(Sigmoid{gate, gate});
    sink.call(Mul{out, gate, out});
  }
};

}  // namespace tenon::ops
