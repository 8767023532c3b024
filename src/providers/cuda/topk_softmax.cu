#include "ops/fused/scaled_topk_softmax.h"
#include "providers/cuda/topk_softmax.cuh"

// MoE routing: a softmax, then top-k. A warp routes one token.
namespace tenon::cuda {
namespace {

struct Routing {
  __device__ float scale_of(int expert) const { return scales != nullptr ? scales[expert] : 1; }

  float* weights;
  Index ids;
  int32_t* sources;
  const float* bias;
  const float* scales;
  const uint8_t* is_padding;
  int64_t tokens;
  int experts;
  int count;
  bool renormalize;
};

template <class T, int kHeld>
__global__ void topk_softmax_kernel(const T* gating, Routing r) {
  await_earlier_kernels();
  const int64_t token = thread_in_grid() / kWarpSize;
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  if (token >= r.tokens) return;
  ExpertRanking<T, kHeld> ranking(gating + token * r.experts, r.experts, r.bias);
  const bool is_padding = r.is_padding != nullptr && r.is_padding[token] != 0;
  const int64_t first = token * r.count;
  float chosen_total = 0;
  for (int round = 0; round < r.count; round += kWarpSize) {
    const int expert = ranking.next(min(r.count - round, kWarpSize));
    const int j = round + lane;
    const float weight = j < r.count ? ranking.probability_of(expert) : 0;
    chosen_total += warp_reduce(weight, Sum());
    if (j >= r.count) continue;
    const bool is_final = r.renormalize && r.count <= kWarpSize && chosen_total > 0;
    r.weights[first + j] = (is_final ? weight / chosen_total : weight) * r.scale_of(expert);
    r.ids.set(first + j, is_padding ? -1 : expert);
    r.sources[first + j] = static_cast<int32_t>(j * r.tokens + token);
  }
  if (!r.renormalize || r.count <= kWarpSize || chosen_total <= 0) return;
  for (int j = lane; j < r.count; j += kWarpSize) r.weights[first + j] /= chosen_total;
}

void route(const ops::TopkSoftmax& args, const Tensor& scales, const Launch& launch) {
  const Routing routing{args.topk_weights.data<float>(),
                        Index(args.topk_ids),
                        args.token_expert_indices.data<int32_t>(),
                        args.e_score_correction_bias.data<float>(),
                        scales.data<float>(),
                        args.is_padding.data<uint8_t>(),
                        args.gating_output.shape[0],
                        static_cast<int>(args.gating_output.shape[1]),
                        static_cast<int>(args.topk_weights.shape[1]),
                        args.renormalize};
  visit_float_type(args.gating_output.dtype, [&](auto element) {
    using T = decltype(element);
    const auto kernel = routing.experts <= 4 * kWarpSize ? topk_softmax_kernel<T, 4> : topk_softmax_kernel<T, 8>;
    launch_kernel(kernel, Grid::covering(routing.tokens * kWarpSize, 128), launch, args.gating_output.data<T>(),
                  routing);
  });
}

struct TopkSoftmax : Kernel<ops::TopkSoftmax> {
  static constexpr std::string_view kName = "topk_softmax_kernel";
  static void run(const Op& args, const Launch& launch) { route(args, /*scales=*/{}, launch); }
};

struct ScaledTopkSoftmax : Kernel<ops::ScaledTopkSoftmax> {
  static constexpr std::string_view kName = "topk_softmax_kernel";

  static Refusal supports(const Op& args) {
    if (args.topk_ids.shape[1] > kWarpSize) return text("chooses at most {} experts", kWarpSize);
    return refusal_for_expert_scales(args.expert_scales, args.gating_output.shape[1]);
  }

  static void run(const Op& args, const Launch& launch) { route(args.routing(), args.expert_scales, launch); }
};

}  // namespace

void add_topk_softmax(Registry& registry) { registry.add_native<TopkSoftmax, ScaledTopkSoftmax>(kDevice); }

}  // namespace tenon::cuda
