#pragma once

#include "ops/call.h"

namespace tenon {

/// The tokens of one step, and where their sequences' keys and values are kept. All tensors are on the device.
struct Batch {
  bool is_decode = false;  ///< One token a sequence.
  Tensor token_ids;        ///< int32 [T]
  Tensor positions;        ///< int64 [T]
  Tensor slot_mapping;     ///< int64 [T]. -1 for padding.
  Tensor cu_seqlens_q;     ///< int32 [B + 1]
  Tensor cu_seqlens_k;     ///< int32 [B + 1]
  Tensor seqlens_k;        ///< int32 [B], this step's tokens included.
  Tensor block_table;      ///< int32 [B, pages]
  int64_t max_seqlen_q = 0;
  int64_t max_seqlen_k = 0;
  Tensor cos_sin_cache;  ///< float32 [max_model_len, D]
  Tensor kv_cache;       ///< [layers, 2, blocks, block_size, Hk, D]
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
