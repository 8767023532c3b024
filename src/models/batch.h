#pragma once

#include "ops/call.h"

namespace tenon {

/// Where a step's tokens and sequences are in the pages of one cache group.
struct PageAddresses {
  Tensor slot_mapping;  ///< int64 [T]. -1 for padding.
  Tensor block_table;   ///< int32 [S + P, pages]
};

/// One layer's keys and values.
struct PagedCache {
  Tensor keys;  ///< [pages, page_size, Hk, D]
  Tensor values;
  PageAddresses addresses;
  std::optional<int64_t> window;  ///< A token attends to this many, itself included.
};

/// Where a step's sequences find and leave their recurrent states. A negative slot is none.
struct StateAddresses {
  Tensor cu_seqlens;    ///< int32 [S + P + 1]
  Tensor slots;         ///< int32 [S + P]. The state that a sequence starts from.
  Tensor slot_mapping;  ///< int32 [T]. Where the state goes after a token.
};

/// One layer's recurrent states.
struct StateCache {
  Tensor convolution;  ///< [slots, channels, width - 1]
  Tensor matrices;     ///< float32 [slots, heads, value_dim, key_dim]
  StateAddresses addresses;
};

/// The tokens of one step, and where their sequences' keys and values are kept. All tensors are on the device.
/// First come S sequences that decode a single token each, then the chunks of P prompts. In a step that verifies
/// drafts, those chunks are decodes with their drafts instead, and each has exactly max_seqlen_q tokens.
struct Batch {
  int64_t num_decodes() const { return seqlens_k.shape[0]; }
  int64_t num_prompts() const { return cu_seqlens_q.shape[0] - 1; }

  Tensor token_ids;          ///< int64 [T]
  Tensor positions;          ///< int64 [T]
  Tensor seqlens_k;          ///< int32 [S], this step's token included.
  Tensor cu_seqlens_q;       ///< int32 [P + 1], counted from token S.
  Tensor cu_seqlens_k;       ///< int32 [P + 1]. Not for a step that verifies drafts.
  Tensor drafted_seqlens_k;  ///< int32 [P], the drafts included. None unless the step verifies drafts.
  Tensor read_tokens;        ///< int32 [R], the only tokens whose final states will be read. None means all.
  int64_t max_seqlen_q = 0;
  int64_t max_seqlen_k = 0;
  std::vector<PagedCache> caches;  ///< One for each of the model's `layer_caches()`.
  std::vector<StateCache> states;  ///< One for each of its `layer_states()`.
};

}  // namespace tenon
