#pragma once

#include "ops/round_rows_to_int8.h"
#include "providers/cuda/kernel.cuh"

namespace tenon::cuda {

/// A block rounds one row as round_rows_to_int8 does, but to codes within `most_code`. It calls `store(i, code)` for
/// each element, and every thread gets the measures.
template <class T, class Store>
__device__ ops::RoundedVector round_row(const T* values, int64_t size, float most_code, const Store& store) {
  float greatest = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < size; i += blockDim.x) {
    greatest = fmaxf(greatest, fabsf(static_cast<float>(values[i])));
  }
  const float scale = ops::RoundedVector::scale_for(block_reduce(greatest, Max()), most_code);
  float errors = 0;
  float squares = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < size; i += blockDim.x) {
    const float units = static_cast<float>(values[i]) / scale;
    const float code = ops::RoundedVector::code_of(units);
    store(i, static_cast<int>(code));
    errors += (units - code) * (units - code);
    squares += units * units;
  }
  return {scale, scale * sqrtf(block_reduce(errors, Sum())), scale * sqrtf(block_reduce(squares, Sum()))};
}

}  // namespace tenon::cuda
