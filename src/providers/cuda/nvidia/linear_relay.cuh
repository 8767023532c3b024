#pragma once

#include "providers/cuda/nvidia/hopper.cuh"

namespace tenon::cuda {

/// Carries a warp's float32 sums to a warp of another block, through global memory. Each lane's sums go to the same
/// lane. A slot serves one such pair of warps in a launch.
struct Relay {
  static int64_t bytes(int64_t slots, int sums_of_lane) { return slots * kWarpSize * sums_of_lane * sizeof(float); }

  template <int kCount>
  __device__ void pass(int slot, const float (&sums)[kCount]) const {
    float4* const target = place<kCount>(slot);
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      __stcg(target + i * kWarpSize, {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
    }
    __syncwarp();
    if (lane_index() == 0) asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(is_full + slot) : "memory");
  }

  template <int kCount>
  __device__ void take(int slot, float (&sums)[kCount]) const {
    while (!has_arrived(slot)) {
    }
    __syncwarp();
    if (lane_index() == 0) is_full[slot] = 0;
    const float4* const source = place<kCount>(slot);
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const float4 four = __ldcg(source + i * kWarpSize);
      sums[4 * i] = four.x, sums[4 * i + 1] = four.y, sums[4 * i + 2] = four.z, sums[4 * i + 3] = four.w;
    }
  }

  float4* slots;
  unsigned* is_full;  ///< Tickets, one for each slot.

 private:
  __device__ bool has_arrived(int slot) const {
    unsigned seen = 0;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(is_full + slot) : "memory");
    return seen != 0;
  }

  template <int kCount>
  __device__ float4* place(int slot) const {
    return slots + slot * (kCount / 4 * kWarpSize) + lane_index();
  }
};

}  // namespace tenon::cuda
