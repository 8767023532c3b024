#pragma once

#include "providers/cuda/kernel.cuh"

// A 16-byte load gives a lane 8 neighbouring elements, but an mma fragment spreads them over the four lanes of a quad.
namespace tenon::cuda {

/// Half of the transposition: one bit of a word's index trades places with one of the lane's.
template <int kIndexBit, int kLaneBit>
__device__ void trade_in_quad(uint32_t (&words)[4]) {
  const bool is_upper = (threadIdx.x & kLaneBit) != 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if ((i & kIndexBit) != 0) continue;
    const uint32_t got = __shfl_xor_sync(kAllLanes, is_upper ? words[i] : words[i + kIndexBit], kLaneBit);
    words[i] = is_upper ? got : words[i];
    words[i + kIndexBit] = is_upper ? words[i + kIndexBit] : got;
  }
}

/// Word i of a quad's lane j becomes word j of its lane i. The whole warp must call it.
__device__ inline uint4 transposed_in_quad(const uint4& own) {
  uint32_t words[4] = {own.x, own.y, own.z, own.w};
  trade_in_quad<1, 1>(words);
  trade_in_quad<2, 2>(words);
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace tenon::cuda
