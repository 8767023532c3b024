#pragma once

#include "providers/cuda/order.cuh"

namespace tenon::cuda {

/// One token's experts, from the most probable down, by rounds of argmax. The whole warp must call every member. Each
/// lane keeps kHeld experts in registers and recomputes any others in each round, so no number of experts needs shared
/// memory or a workspace. The results do not depend on kHeld.
template <class T, int kHeld>
class ExpertRanking {
 public:
  /// `bias` may be null.
  __device__ ExpertRanking(const T* logits, int experts, const float* bias)
      : logits_(logits), bias_(bias), experts_(experts) {
    float held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = static_cast<float>(logits[min(held_expert(i), experts - 1)]);
#pragma unroll
    for (const float logit : held) largest_ = fmaxf(largest_, logit);
    for_each_other([&](int /*expert*/, float logit) { largest_ = fmaxf(largest_, logit); });
    largest_ = warp_reduce(largest_, Max());
#pragma unroll
    for (int i = 0; i < kHeld; ++i) total_ += held[i] = held_expert(i) < experts ? power_of(held[i]) : 0;
    for_each_other([&](int /*expert*/, float logit) { total_ += power_of(logit); });
    total_ = warp_reduce(total_, Sum());
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      keys_[i] = held_expert(i) < experts ? key_for(held_expert(i), held[i]) : 0;
#pragma unroll
      for (int j = i; j > 0; --j) {
        const Key greater = max(keys_[j - 1], keys_[j]);
        keys_[j] = min(keys_[j - 1], keys_[j]);
        keys_[j - 1] = greater;
      }
    }
  }

  /// Gives each of the first `count` lanes one of the next experts, so that nothing but the search itself is serial.
  __device__ int next(int count) { return experts_ > kHeld * kWarpSize ? search<true>(count) : search<false>(count); }

  __device__ float probability_of(int expert) const {
    return probability(power_of(static_cast<float>(logits_[expert])));
  }

 private:
  __device__ static int held_expert(int i) { return static_cast<int>(threadIdx.x % kWarpSize) + i * kWarpSize; }

  template <class Visit>
  __device__ void for_each_other(const Visit& visit) const {
#pragma unroll 1
    for (int expert = held_expert(kHeld); expert < experts_; expert += kWarpSize) {
      visit(expert, static_cast<float>(logits_[expert]));
    }
  }

  template <bool kHasOthers>
  __device__ int search(int count) {
    int expert = 0;
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      Key best = keys_[0];
      if constexpr (kHasOthers) {
        for_each_other([&](int other, float logit) {
          const Key key = key_for(other, power_of(logit));
          best = key <= limit_ ? max(best, key) : best;
        });
      }
      best = warp_max(best);
      limit_ = best - 1;
      const bool was_own = index_of(best) == index_of(keys_[0]);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) keys_[i] = !was_own ? keys_[i] : i + 1 < kHeld ? keys_[i + 1] : 0;
      if (j == held_expert(0)) expert = static_cast<int>(index_of(best));
    }
    return expert;
  }

  __device__ float power_of(float logit) const { return expf(logit - largest_); }
  __device__ float probability(float power) const { return isnan(total_) ? 0.0F : power / total_; }
  __device__ Key key_for(int expert, float power) const {
    return key_of(probability(power) + (bias_ != nullptr ? bias_[expert] : 0.0F), expert);
  }

  const T* logits_;
  const float* bias_;
  int experts_;
  float largest_ = -INFINITY;
  float total_ = 0;
  Key keys_[kHeld];  ///< Of those not yet chosen, from the greatest down.
  Key limit_ = ~Key{0};
};

/// Why a kernel cannot apply these `scales`, of scaled_topk_softmax.
inline Refusal refusal_for_expert_scales(const Tensor& scales, int64_t experts) {
  return scales.is_contiguous() && scales.numel() >= experts ? Refusal() : "needs a contiguous scale for each expert";
}

}  // namespace tenon::cuda
