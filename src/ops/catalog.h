#pragma once

#include "ops/add.h"
#include "ops/adjust_logits.h"
#include "ops/all_gather.h"
#include "ops/all_reduce.h"
#include "ops/argmax.h"
#include "ops/compute_topk_logprobs.h"
#include "ops/copy.h"
#include "ops/embedding.h"
#include "ops/flash_attn_varlen_func.h"
#include "ops/flash_attn_with_kvcache.h"
#include "ops/fused_add_rms_norm.h"
#include "ops/fused_experts.h"
#include "ops/gemm.h"
#include "ops/index_select.h"
#include "ops/linear.h"
#include "ops/reshape_and_cache_flash.h"
#include "ops/rms_norm.h"
#include "ops/rotary_embedding.h"
#include "ops/sample_tokens.h"
#include "ops/silu_and_mul.h"
#include "ops/top_k_top_p_quantile.h"
#include "ops/top_k_top_p_sampling_from_logits.h"
#include "ops/topk_softmax.h"

namespace tenon::ops {

template <class... Operators>
struct List {
  static constexpr std::array<std::string_view, sizeof...(Operators)> kNames = {Operators::kName...};
};

/// The operators that users can call, and choose providers for.
using Canonical =
    List<Add, AdjustLogits, AllGather, AllReduce, Argmax, ComputeTopkLogprobs, Copy, Embedding, FlashAttnVarlenFunc,
         FlashAttnWithKvcache, FusedAddRmsNorm, FusedExperts, Gemm, IndexSelect, Linear, ReshapeAndCacheFlash, RmsNorm,
         RotaryEmbedding, SampleTokens, SiluAndMul, TopKTopPQuantile, TopKTopPSamplingFromLogits, TopkSoftmax>;

}  // namespace tenon::ops
