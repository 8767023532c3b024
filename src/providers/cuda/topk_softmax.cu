#include "ops/topk_softmax.h"
#include "providers/cuda/order.cuh"

// A warp routes one token. It works the softmax out again for each choice, so any number of experts needs no memory.
namespace tenon::cuda {
namespace {

struct Routing {
  float* weights;
  Index ids;
  int32_t* sources;
  const float* bias;
  const uint8_t* is_padding;
  int64_t tokens;
  int experts;
  int count;
  bool renormalize;
};

template <class T>
__global__ void topk_softmax_kernel(const T* gating, Routing r) {
  await_earlier_kernels();
  const int64_t token = thread_in_grid() / kWarpSize;
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  if (token >= r.tokens) return;
  const T* logits = gating + token * r.experts;
  float largest = -INFINITY;
  for (int e = lane; e < r.experts; e += kWarpSize) largest = fmaxf(largest, static_cast<float>(logits[e]));
  largest = warp_reduce(largest, Max());
  float total = 0;
  for (int e = lane; e < r.experts; e += kWarpSize) total += expf(static_cast<float>(logits[e]) - largest);
  total = warp_reduce(total, Sum());
  const auto p = [&](int e) { return isnan(total) ? 0.0F : expf(static_cast<float>(logits[e]) - largest) / total; };

  const bool is_padding = r.is_padding != nullptr && r.is_padding[token] != 0;
  const int64_t first = token * r.count;
  Key limit = ~Key{0};
  float chosen_total = 0;
  for (int j = 0; j < r.count; ++j) {
    Key best = 0;
    for (int e = lane; e < r.experts; e += kWarpSize) {
      const Key key = key_of(p(e) + (r.bias != nullptr ? r.bias[e] : 0.0F), e);
      if (key <= limit) best = max(best, key);
    }
    best = warp_reduce(best, Max());
    limit = best - 1;
    const auto expert = static_cast<int>(index_of(best));
    const float weight = p(expert);
    chosen_total += weight;
    // The lane that writes a weight is the one that later divides it.
    if (j % kWarpSize != lane) continue;
    r.weights[first + j] = weight;
    r.ids.set(first + j, is_padding ? -1 : expert);
    r.sources[first + j] = static_cast<int32_t>(j * r.tokens + token);
  }
  if (!r.renormalize || chosen_total <= 0) return;
  for (int j = lane; j < r.count; j += kWarpSize) r.weights[first + j] /= chosen_total;
}

struct TopkSoftmax : Kernel<ops::TopkSoftmax> {
  static constexpr std::string_view kName = "topk_softmax_kernel";

  static void run(const Op& args, const Launch& launch) {
    const Routing routing{args.topk_weights.data<float>(),
                          Index(args.topk_ids),
                          args.token_expert_indices.data<int32_t>(),
                          args.e_score_correction_bias.data<float>(),
                          args.is_padding.data<uint8_t>(),
                          args.gating_output.shape[0],
                          static_cast<int>(args.gating_output.shape[1]),
                          static_cast<int>(args.topk_weights.shape[1]),
                          args.renormalize};
    visit_float_type(args.gating_output.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(topk_softmax_kernel<T>, Grid::covering(routing.tokens * kWarpSize, 128), launch,
                    args.gating_output.data<T>(), routing);
    });
  }
};

}  // namespace

void add_topk_softmax(Registry& registry) { registry.add_native<TopkSoftmax>(kDevice); }

}  // namespace tenon::cuda
