#pragma once

#include "ops/cache_append.h"
#include "ops/flash_attn_varlen_func.h"
#include "providers/cuda/kernel.cuh"

namespace tenon::cuda {

using Problem = ops::AttentionProblem;

void append_to_cache(const ops::CacheAppend& work, const Launch& launch);

template <class Attention>
using AfterAppend = ops::AfterAppend<Attention, append_to_cache>;

/// Applies softcap and ALiBi to a scaled score.
__device__ inline float adjust_score(const Problem& p, float score, float slope, int distance) {
  if (p.softcap > 0) score = p.softcap * tanhf(score / p.softcap);
  return fmaf(-slope, fabsf(static_cast<float>(distance)), score);
}

/// What a running softmax subtracts from its scores. While it has seen no key, that must not be -inf.
__device__ inline float shift_for(float largest) { return largest == -INFINITY ? 0 : largest; }

inline Refusal fits_grid(const Problem& problem) {
  return problem.batch <= kMaxGridHeight && problem.num_heads <= kMaxGridHeight
             ? Refusal()
             : text("takes at most {} sequences and heads", kMaxGridHeight);
}

}  // namespace tenon::cuda
