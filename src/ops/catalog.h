#pragma once

#include "ops/add.h"
#include "ops/argmax.h"
#include "ops/compute_topk_logprobs.h"
#include "ops/embedding.h"
#include "ops/flash_attn_varlen_func.h"
#include "ops/flash_attn_with_kvcache.h"
#include "ops/fused_add_rms_norm.h"
#include "ops/index_select.h"
#include "ops/linear.h"
#include "ops/reshape_and_cache_flash.h"
#include "ops/rms_norm.h"
#include "ops/rotary_embedding.h"
#include "ops/silu_and_mul.h"

namespace tenon::ops {

template <class... Operators>
struct List {
  static constexpr std::array<std::string_view, sizeof...(Operators)> kNames = {Operators::kName...};
};

/// The operators that users can call, and choose providers for.
using Canonical =
    List<Add, Argmax, ComputeTopkLogprobs, Embedding, FlashAttnVarlenFunc, FlashAttnWithKvcache, FusedAddRmsNorm,
         IndexSelect, Linear, ReshapeAndCacheFlash, RmsNorm, RotaryEmbedding, SiluAndMul>;

}  // namespace tenon::ops
