#pragma once

#include "providers/cuda/kernel.cuh"

namespace tenon::cuda {

/// __syncthreads for one of a block's teams of kWarps consecutive warps. Each team names its barrier by a constant,
/// since with a variable the block would reserve all 16.
template <int kWarps, int kMostTeams>
__device__ void sync_team() {
  constexpr int kThreads = kWarps * kWarpSize;
  if (static_cast<int>(threadIdx.x) >= (kMostTeams - 1) * kThreads) {
    asm volatile("bar.sync %0, %1;" ::"n"(kMostTeams), "n"(kThreads) : "memory");
  } else if constexpr (kMostTeams > 1) {
    sync_team<kWarps, kMostTeams - 1>();
  }
}

}  // namespace tenon::cuda
