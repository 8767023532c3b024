#pragma once

#include "ops/gemma_rms_norm.h"
#include "ops/reshape_and_cache_flash.h"
#include "ops/rotary_embedding.h"

namespace tenon::ops {

/// rms_norm of each head of query and key [T, heads, size] in place, where a weight is given; then NeoX
/// rotary_embedding; then reshape_and_cache_flash. With `gemma_norm`, the norms are gemma_rms_norm.
/// With `value_norm`, the cache gets the rms_norm of each value head, without a weight. value may then be key, whose
/// heads are read before they change.
struct QkNormRopeCache {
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
  bool gemma_norm = false;
  Tensor k_scale;  ///< For a float8 cache.
  Tensor v_scale;
  bool value_norm = false;

  static constexpr std::string_view kName = "qk_norm_rope_cache";
  static constexpr auto fields() {
    using Op = QkNormRopeCache;
    return std::tuple(
        field::in_out("query", &Op::query), field::in_out("key", &Op::key), field::input("value", &Op::value),
        field::input.optional("query_norm_weight", &Op::query_norm_weight),
        field::input.optional("key_norm_weight", &Op::key_norm_weight), field::attribute("epsilon", &Op::epsilon),
        field::input("positions", &Op::positions), field::input("cos_sin_cache", &Op::cos_sin_cache),
        field::in_out.cache("key_cache", &Op::key_cache), field::in_out("value_cache", &Op::value_cache),
        field::input("slot_mapping", &Op::slot_mapping), field::attribute("gemma_norm", &Op::gemma_norm),
        field::input.optional("k_scale", &Op::k_scale), field::input.optional("v_scale", &Op::v_scale),
        field::attribute("value_norm", &Op::value_norm));
  }

  ReshapeAndCacheFlash cache_write(const Tensor& values) const {
    return {key,         values,       key_cache,
            value_cache, slot_mapping, key_cache.dtype == DType::kFloat8E4M3 ? "fp8" : "auto",
            k_scale,     v_scale};
  }

  void decompose(CallSink& sink) const {
    const Tensor values = value_norm ? sink.temporary(value.dtype, value.shape) : value;
    if (value_norm) sink.call(RmsNorm{values, value, /*weight=*/{}, epsilon});
    if (query_norm_weight) call_norm(sink, RmsNorm{query, query, query_norm_weight, epsilon}, gemma_norm);
    if (key_norm_weight) call_norm(sink, RmsNorm{key, key, key_norm_weight, epsilon}, gemma_norm);
    sink.call(RotaryEmbedding{positions, query, key, query.shape[-1], cos_sin_cache, /*is_neox=*/true});
    sink.call(cache_write(values));
  }
};

}  // namespace tenon::ops
