#pragma once

#include "providers/cuda/nvidia/few_choices.cuh"

// The top-k and the sort of a decode's batch in one kernel, since memory idles while they run.
namespace tenon::cuda {

constexpr int kChooseThreads = 512;      ///< One for each choice.
constexpr int kMostChoosingTokens = 32;  ///< With more, two kernels are quicker.

inline Grid grid_to_choose(const Router& router) {
  return {static_cast<unsigned>(router.experts + 1 + router.choices / router.count), kChooseThreads};
}

/// As in experts_route_kernel, a block sorts the choices of one expert, and the next empties the tiles that are left
/// over. Each of those ranks every token's logits itself. A further block for each token records its choices.
template <class T>
__global__ void __launch_bounds__(kChooseThreads, 2)
    experts_choose_kernel(Tile* tiles, int* sorted_choices, const __grid_constant__ Router router,
                          const __grid_constant__ FewChoices<T> choices) {
  __shared__ int experts[kChooseThreads];
  __shared__ int filled;
  const auto expert = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  const int tokens = router.choices / router.count;
  await_earlier_kernels();
  if (const int token = expert - router.experts - 1; token >= 0) {
    choices.share_experts(token);
    choices.share_weights(token, /*records=*/true);
    return;
  }
  if (thread == 0) filled = 0;
#pragma unroll 1
  for (int token = warp_uniform(thread / kWarpSize); token < tokens; token += kChooseThreads / kWarpSize) {
    const int id = choices.made_id(token);
    if (thread % kWarpSize < router.count) experts[token * router.count + thread % kWarpSize] = router.expert_with(id);
  }
  __syncthreads();
  const int other = thread < router.choices ? experts[thread] : router.experts;
  const bool is_own = other == expert && expert < router.experts;
  const int first = __syncthreads_count(other < expert ? 1 : 0);
  const int rows = __syncthreads_count(is_own ? 1 : 0);
  if (is_own) sorted_choices[first + atomicAdd(&filled, 1)] = thread;

  const int first_tile = router.first_tile(expert, first);
  const int end_tile = expert < router.experts ? router.first_tile(expert + 1, first + rows) : router.num_tiles();
  const int done = thread * router.tile_rows;
  if (first_tile + thread < end_tile) {
    tiles[first_tile + thread] = {expert, first + done, max(0, min(router.tile_rows, rows - done))};
  }
}

}  // namespace tenon::cuda
