#pragma once

#include "ops/fused/routed_experts.h"
#include "providers/cuda/experts.cuh"
#include "providers/cuda/topk_softmax.cuh"

namespace tenon::cuda {

struct Choice {
  int expert;  ///< -1 for none.
  float weight;
};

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

  /// Returns the token's choices in shared memory, where the block's last warp leaves them for the next barrier. If it
  /// makes them, one block `records` them.
  __device__ const Choice* share(int token, bool records) const {
    __shared__ Choice choices[kMostCount];
    if (threadIdx.x + kWarpSize < blockDim.x) return choices;
    const auto j = static_cast<int>(threadIdx.x % kWarpSize);
    if (logits_ != nullptr) {
      const Choice own = num_logits_ <= 4 * kWarpSize ? choose<4>(token) : choose<8>(token);
      if (j < count()) choices[j] = local(own.expert, own.weight);
      if (j < count() && records) {
        ids_.template at<int32_t>(token, j) = own.expert;
        weights_.template at<float>(token, j) = own.weight;
      }
    } else if (j < count()) {
      const int64_t id =
          router_.ids.is_wide ? ids_.template at<int64_t>(token, j) : ids_.template at<int32_t>(token, j);
      choices[j] = local(id, weights_.template at<float>(token, j));
    }
    return choices;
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

  __device__ Choice local(int64_t id, float weight) const {
    const int expert = router_.expert_with(id);
    return {expert < router_.experts ? expert : -1, weight};
  }

  /// Lane j gets choice j.
  template <int kHeld>
  __device__ Choice choose(int token) const {
    ExpertRanking<T, kHeld> ranking(logits_ + token * num_logits_, num_logits_, /*bias=*/nullptr);
    const int expert = ranking.next(count());
    const float weight = static_cast<int>(threadIdx.x % kWarpSize) < count() ? ranking.probability_of(expert) : 0;
    const float total = warp_reduce<kMostCount>(weight, Sum());
    return {expert, (renormalize_ && total > 0 ? weight / total : weight) * (scales_ != nullptr ? scales_[expert] : 1)};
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
