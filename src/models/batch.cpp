#include "models/batch.h"

#include "ops/flash_attn_varlen_func.h"
#include "ops/fused/rope_cache_attention.h"

namespace tenon {

Tensor attend(CallSink& sink, const Batch& batch, int layer, const AttentionInputs& inputs) {
  const Tensor& query = inputs.query;
  const Tensor key_cache = batch.kv_cache.select(0, layer).select(0, 0);
  const Tensor value_cache = batch.kv_cache.select(0, layer).select(0, 1);
  const Tensor out = sink.temporary(query.dtype, query.shape);
  const ops::Window window = inputs.window ? ops::Window{*inputs.window - 1, 0} : ops::Window{-1, -1};
  // In one call, every single token would get as much of a kernel's grid as the longest chunk.
  const int64_t decodes = batch.num_decodes();
  ops::RopeCacheAttention decoding{query,
                                   inputs.key,
                                   inputs.value,
                                   inputs.query_norm,
                                   inputs.key_norm,
                                   inputs.epsilon,
                                   batch.positions,
                                   batch.cos_sin_cache,
                                   key_cache,
                                   value_cache,
                                   batch.slot_mapping,
                                   batch.seqlens_k,
                                   batch.block_table.narrow(0, 0, decodes),
                                   window,
                                   out.narrow(0, 0, decodes)};
  if (batch.num_prompts() == 0) {
    sink.call(decoding);
  } else {
    sink.call(decoding.rotation());
    decoding.query = query.narrow(0, 0, decodes);
    if (decodes > 0) sink.call(decoding.attention());
    const int64_t prompt_tokens = query.shape[0] - decodes;
    sink.call(ops::FlashAttnVarlenFunc{.q = query.narrow(0, decodes, prompt_tokens),
                                       .k = key_cache,
                                       .v = value_cache,
                                       .cu_seqlens_q = batch.cu_seqlens_q,
                                       .cu_seqlens_k = batch.cu_seqlens_k,
                                       .max_seqlen_q = batch.max_seqlen_q,
                                       .max_seqlen_k = batch.max_seqlen_k,
                                       .causal = true,
                                       .window_size = window,
                                       .block_table = batch.block_table.narrow(0, decodes, batch.num_prompts()),
                                       .out = out.narrow(0, decodes, prompt_tokens)});
  }
  return out.view({query.shape[0], query.shape[1] * query.shape[2]});
}

}  // namespace tenon
