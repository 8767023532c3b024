#pragma once

#include "ops/call.h"

namespace tenon {

/// The tokens of one step, and where their sequences' keys and values are kept. All tensors are on the device.
/// First come S sequences that decode a single token each, then the chunks of P prompts.
struct Batch {
  int64_t num_decodes() const { return seqlens_k.shape[0]; }
  int64_t num_prompts() const { return block_table.shape[0] - num_decodes(); }

  Tensor token_ids;     ///< int64 [T]
  Tensor positions;     ///< int64 [T]
  Tensor slot_mapping;  ///< int64 [T]. -1 for padding.
  Tensor seqlens_k;     ///< int32 [S], this step's token included.
  Tensor cu_seqlens_q;  ///< int32 [P + 1], counted from token S.
  Tensor cu_seqlens_k;  ///< int32 [P + 1]
  Tensor block_table;   ///< int32 [S + P, pages]
  int64_t max_seqlen_q = 0;
  int64_t max_seqlen_k = 0;
  Tensor cos_sin_cache;    ///< float32 [max_model_len, D]
  Tensor vocabulary_rows;  ///< int32 [vocab_size], only with several ranks. See Shard.
  Tensor kv_cache;         ///< [layers, 2, blocks, block_size, Hk, D]
};

/// The heads of one layer's queries, keys and values, with the weights that normalise the first two, if any.
struct AttentionInputs {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor query_norm;
  Tensor key_norm;
  double epsilon = 0;
  std::optional<int64_t> window;  ///< A token attends to this many, itself included.
};

/// Rotates, writes the cache and attends causally. Returns [T, H * D].
Tensor attend(CallSink& sink, const Batch& batch, int layer, const AttentionInputs& inputs);

}  // namespace tenon
