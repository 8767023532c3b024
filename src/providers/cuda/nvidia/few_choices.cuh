#pragma once

#include "ops/fused/routed_experts.h"
#include "providers/cuda/experts.cuh"
#include "providers/cuda/topk_softmax.cuh"

namespace tenon::cuda {

/// The routing, for kernels of experts with so few (token, expert) choices that they are not worth sorting. It reads
/// the choices, or else makes them from the router's logits. Every block then repeats the work of topk_softmax_kernel,
/// which is quicker than waiting for that kernel.
template <class T>
class FewChoices {
 public:
  static constexpr int kMostCount = 8;  ///< Of a token.

  static Refusal refusal(const ops::FusedExperts& args, const ops::SoftmaxRouting& routing) {
    if (args.topk_ids.numel() == 0) return "needs choices";
    if (args.topk_ids.shape[1] > kMostCount) return text("is for at most {} experts for each token", kMostCount);
    if (routing.gating_output &&
        (routing.gating_output.dtype != args.out.dtype || args.topk_ids.dtype != DType::kInt32)) {
      return "needs logits of the experts' dtype, and int32 ids";
    }
    return routing.expert_scales ? refusal_for_expert_scales(routing.expert_scales, routing.gating_output.shape[1])
                                 : Refusal();
  }

  FewChoices(const ops::FusedExperts& args, const ops::SoftmaxRouting& routing)
      : router_(router_of(args, /*tile_rows=*/1)),
        ids_(args.topk_ids),
        weights_(args.topk_weights),
        logits_(routing.gating_output.data<T>()),
        scales_(routing.expert_scales.data<float>()),
        num_logits_(static_cast<int>(routing.gating_output.shape[1])),
        renormalize_(routing.renormalize || routing.expert_scales) {}

  __host__ __device__ int count() const { return router_.count; }

  /// From the logits. The whole warp must call it, and lane j gets choice j.
  __device__ int made_id(int token) const {
    const int id = num_logits_ <= 4 * kWarpSize ? chosen_by_logit<4>(token) : chosen_by_logit<8>(token);
    return id >= 0 ? id : ranking_of(token).next(count());
  }

  /// Returns the token's experts in shared memory, where the block's last warp leaves them for the next barrier. -1
  /// stands for none.
  __device__ const int* share_experts(int token) const {
    __shared__ int experts[kMostCount];
    if (!is_in_last_warp()) return experts;
    int64_t id = 0;
    if (logits_ != nullptr) {
      id = made_id(token);
    } else if (lane() < count()) {
      id = router_.ids.is_wide ? ids_.template at<int64_t>(token, lane()) : ids_.template at<int32_t>(token, lane());
    }
    const int expert = router_.expert_with(id);
    if (lane() < count()) experts[lane()] = expert < router_.experts ? expert : -1;
    if (lane() < count() && logits_ != nullptr) shared_ids()[lane()] = static_cast<int>(id);
    return experts;
  }

  /// Likewise for their weights, which take longer and are needed later. It follows share_experts. If it makes the
  /// choices, one block `records` them.
  __device__ const float* share_weights(int token, bool records) const {
    __shared__ float weights[kMostCount];
    if (!is_in_last_warp()) return weights;
    if (logits_ == nullptr) {
      if (lane() < count()) weights[lane()] = weights_.template at<float>(token, lane());
      return weights;
    }
    const int expert = lane() < count() ? shared_ids()[lane()] : 0;
    const float of_expert = ranking_of(token).probability_of(expert);
    const float probability = lane() < count() ? of_expert : 0;
    const float total = warp_reduce<kMostCount>(probability, Sum());
    const float weight =
        (renormalize_ && total > 0 ? probability / total : probability) * (scales_ != nullptr ? scales_[expert] : 1);
    if (lane() < count()) weights[lane()] = weight;
    if (lane() < count() && records) {
      ids_.template at<int32_t>(token, lane()) = expert;
      weights_.template at<float>(token, lane()) = weight;
    }
    return weights;
  }

 private:
  /// Index and Elements would do, but their divisions make the code far longer.
  struct Table {
    explicit Table(const Tensor& tensor) : data(tensor.data()), strides{tensor.strides[0], tensor.strides[1]} {}

    template <class Value>
    __device__ Value& at(int token, int j) const {
      return reinterpret_cast<Value*>(data)[token * strides[0] + j * strides[1]];
    }

    std::byte* data;
    int64_t strides[2];
  };

  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
  __device__ static bool is_in_last_warp() { return threadIdx.x + kWarpSize >= blockDim.x; }

  /// Before any map of experts.
  __device__ static int* shared_ids() {
    __shared__ int ids[kMostCount];
    return ids;
  }

  __device__ ExpertRanking<T, 4> ranking_of(int token) const {
    return {logits_ + token * num_logits_, num_logits_, /*bias=*/nullptr};
  }

  /// Memory idles until the experts are known, so this ranks the logits themselves, as 32-bit keys. Their float32
  /// probabilities are in the same order, unless a chosen one is so near zero that it and its neighbour could round to
  /// one probability, or so small that its own could vanish. Then, or with too many logits, every lane gets -1.
  template <int kHeld>
  __device__ int chosen_by_logit(int token) const {
    constexpr uint32_t kIdBits = 0xFF;
    constexpr float kLeastMagnitude = std::is_same_v<T, __half> ? 0x1p-4F : 0x1p-7F;  // A step of T is then 2^-15.
    constexpr float kMostBelowGreatest = 64;
    const T* logits = logits_ + token * num_logits_;
    uint32_t keys[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int id = lane() + i * kWarpSize;
      const auto order = static_cast<uint32_t>(key_of(static_cast<float>(logits[min(id, num_logits_ - 1)]), 0) >> 32);
      keys[i] = id < num_logits_ ? (order | kIdBits) - id : 0;
    }
    uint32_t own = 0;
#pragma unroll
    for (int j = 0; j < kMostCount; ++j) {
      uint32_t best = 0;
#pragma unroll
      for (const uint32_t key : keys) best = max(best, key);
      best = warp_max(best);
#pragma unroll
      for (uint32_t& key : keys) key = key == best ? 0 : key;
      if (j == min(lane(), count() - 1)) own = best;
    }
    const float logit = __uint_as_float((own >> 31 != 0 ? own ^ 0x80000000 : ~own) & ~kIdBits);
    const float greatest = __shfl_sync(kAllLanes, logit, 0);
    const bool is_clear = fabsf(logit) >= kLeastMagnitude && greatest - logit <= kMostBelowGreatest;
    return __all_sync(kAllLanes, is_clear) && num_logits_ <= kHeld * kWarpSize ? static_cast<int>(~own & kIdBits) : -1;
  }

  __device__ static uint32_t warp_max(uint32_t key) {
#if defined(GPU_WARP_MAX)
    return GPU_WARP_MAX(key);
#else
    return warp_reduce(key, Max());
#endif
  }

  Router router_;
  Table ids_;
  Table weights_;
  const T* logits_;
  const float* scales_;
  int num_logits_;
  bool renormalize_;
};

/// With no logits, unless the operator is ops::Routed.
template <class Op>
ops::SoftmaxRouting routing_of([[maybe_unused]] const Op& args) {
  if constexpr (std::is_base_of_v<ops::SoftmaxRouting, Op>) {
    return args;
  } else {
    return {};
  }
}

}  // namespace tenon::cuda
