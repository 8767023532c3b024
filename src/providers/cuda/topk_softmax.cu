#include "ops/fused/scaled_topk_softmax.h"
#include "providers/cuda/order.cuh"

// MoE routing: a softmax, then top-k by k rounds of argmax. A warp routes one token. Each lane keeps kHeld experts in
// registers and recomputes any others in each round, so no number of experts needs shared memory or a workspace.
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
  const T* logits = gating + token * r.experts;
  float held_logits[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held_logits[i] = static_cast<float>(logits[min(lane + i * kWarpSize, r.experts - 1)]);
  const auto for_each_held = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (lane + i * kWarpSize < r.experts) visit(i, lane + i * kWarpSize);
    }
  };
  const auto for_each_other = [&](const auto& visit) {
    for (int e = lane + kHeld * kWarpSize; e < r.experts; e += kWarpSize) visit(e, static_cast<float>(logits[e]));
  };
  const auto for_each = [&](const auto& visit) {
    for_each_held([&](int i, int e) { visit(e, held_logits[i]); });
    for_each_other(visit);
  };
  float largest = -INFINITY;
  for_each([&](int /*e*/, float logit) { largest = fmaxf(largest, logit); });
  largest = warp_reduce(largest, Max());
  float total = 0;
  for_each([&](int /*e*/, float logit) { total += expf(logit - largest); });
  total = warp_reduce(total, Sum());
  const auto p = [&](float logit) { return isnan(total) ? 0.0F : expf(logit - largest) / total; };
  const auto key_for = [&](int e, float logit) { return key_of(p(logit) + (r.bias != nullptr ? r.bias[e] : 0.0F), e); };
  Key held_keys[kHeld] = {};
  for_each_held([&](int i, int e) { held_keys[i] = key_for(e, held_logits[i]); });

  const bool is_padding = r.is_padding != nullptr && r.is_padding[token] != 0;
  const int64_t first = token * r.count;
  Key limit = ~Key{0};
  float chosen_total = 0;
  // A lane keeps one choice of each round, so that nothing but the search itself is serial.
  for (int round = 0; round < r.count; round += kWarpSize) {
    int expert = 0;
    for (int j = round; j < min(r.count, round + kWarpSize); ++j) {
      Key best = 0;
      const auto consider = [&](Key key) { best = key <= limit ? max(best, key) : best; };
#pragma unroll
      for (const Key key : held_keys) consider(key);
      for_each_other([&](int e, float logit) { consider(key_for(e, logit)); });
      best = warp_max(best);
      limit = best - 1;
      if (j - round == lane) expert = static_cast<int>(index_of(best));
    }
    const int j = round + lane;
    const float weight = j < r.count ? p(static_cast<float>(logits[expert])) : 0;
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
    const bool has_all =
        args.expert_scales.is_contiguous() && args.expert_scales.numel() >= args.gating_output.shape[1];
    return has_all ? Refusal() : "needs a contiguous scale for each expert";
  }

  static void run(const Op& args, const Launch& launch) { route(args.routing(), args.expert_scales, launch); }
};

}  // namespace

void add_topk_softmax(Registry& registry) { registry.add_native<TopkSoftmax, ScaledTopkSoftmax>(kDevice); }

}  // namespace tenon::cuda
