#pragma once

#include "providers/cuda/nvidia/wgmma.cuh"

namespace tenon::cuda {

/// Stands for a 16-bit T in `gated`, which then leaves the rounding to its caller.
struct Unrounded {
  __device__ explicit Unrounded(float number) : value(number) {}
  __device__ explicit operator float() const { return value; }

  float value;
};

/// `gated` for two T in each word, with the same bits. A conversion of one number shares its slow unit with the
/// exponential and the division, but that of a pair does not.
template <class T>
__device__ uint32_t gated_pair(Activation activation, uint32_t gate_pair, uint32_t up_pair) {
  const float2 gates = unpack_pair<T>(gate_pair);
  const float2 ups = unpack_pair<T>(up_pair);
  const float2 activated =
      unpack_pair<T>(pack_pair<T>(gated<Unrounded>(activation, gates.x, 1), gated<Unrounded>(activation, gates.y, 1)));
  return pack_pair<T>(activated.x * ups.x, activated.y * ups.y);
}

}  // namespace tenon::cuda
