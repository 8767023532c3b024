#pragma once

#include <cuda_fp8.h>

#include "providers/cuda/float8.cuh"
#include "providers/cuda/norm.cuh"
#include "providers/cuda/nvidia/quantized_call.cuh"

// The arithmetic on the input of a quantised product, shared so that every kernel gives the same bits. A thread holds
// packs of 8 neighbouring elements, so that 16 lanes hold a step.
namespace tenon::cuda::quantized {

constexpr int kPackSize = 8;
constexpr int kStepLanes = kStepDepth / kPackSize;
constexpr int kNormedPacks = 2;  ///< That a thread holds.
constexpr int kMostNormedDepth = kMaxBlockThreads * kNormedPacks * kPackSize;

template <class T>
struct NormParams {
  explicit NormParams(const AddedNorm& norm)
      : residual(norm.residual.data<T>()),
        residual_stride(norm.residual.strides[0]),
        weight(norm.weight.data<T>()),
        epsilon(norm.epsilon),
        adds_one(norm.adds_one),
        is_immutable(norm.weight.immutable) {}

  /// The whole block must call it, once. Thread t has the packs t and t + blockDim.x, or zeros. The order of summation
  /// does not depend on the size of the block.
  __device__ float scale_for(const WidePack<T> (&sums)[kNormedPacks], int depth) const {
    __shared__ float of_warps[kMaxBlockThreads * kNormedPacks / kWarpSize];
#pragma unroll
    for (int n = 0; n < kNormedPacks; ++n) {
      float squares = 0;
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) squares = fmaf(sums[n][j], sums[n][j], squares);
      squares = warp_reduce(squares, Sum());
      if (lane_index() == 0) of_warps[(n * blockDim.x + threadIdx.x) / kWarpSize] = squares;
    }
    __syncthreads();
    float total = 0;
#pragma unroll 8
    for (int i = 0; i < ceil_div(depth, kWarpSize * kPackSize); ++i) total += of_warps[i];
    return rsqrtf(total / static_cast<float>(depth) + epsilon);
  }

  __device__ WidePack<T> normalized(WidePack<T> values, float scale, const WidePack<T>& w) const {
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) values.set(j, values[j] * scale * (adds_one ? 1 + w[j] : w[j]));
    return values;
  }

  T* residual;  ///< Null without a norm.
  int64_t residual_stride;
  const T* weight;
  float epsilon;
  bool adds_one;
  bool is_immutable;
};

/// It passes over NaNs.
template <class T>
__device__ float magnitude(const WidePack<T>& values) {
  std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162> pairs[kPackSize / 2];
  memcpy(static_cast<void*>(pairs), &values, sizeof pairs);
  const auto greatest =
      __hmax2(__hmax2(__habs2(pairs[0]), __habs2(pairs[1])), __hmax2(__habs2(pairs[2]), __habs2(pairs[3])));
  return fmaxf(fmaxf(static_cast<float>(greatest.x), static_cast<float>(greatest.y)), 0);
}

/// The values over `divisor`, in float8. No quotient overflows if the divisor comes from their own magnitude.
template <bool kMayOverflow = true, class T>
__device__ uint2 narrowed(const WidePack<T>& values, float divisor) {
  // A correction by the remainder gives the quotient of a division, without its branches and its slow path for zeros.
  const float reciprocal = __frcp_rn(divisor);
  const auto divided = [&](float value) {
    const float estimate = value * reciprocal;
    return kMayOverflow && isinf(estimate) ? estimate : fmaf(fmaf(-estimate, divisor, value), reciprocal, estimate);
  };
  uint32_t pairs[kPackSize / 2];
#pragma unroll
  for (int j = 0; j < kPackSize; j += 2) {
    const float2 pair{divided(values[j]), divided(values[j + 1])};
#if __CUDA_ARCH__ >= 890
    pairs[j / 2] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
#else
    pairs[j / 2] = to_float8(pair.x) | uint32_t{to_float8(pair.y)} << 8;
#endif
  }
  return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

/// The first elements of two words, and their second ones.
__device__ inline uint32_t lows(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); }
__device__ inline uint32_t highs(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); }

/// Pairs the elements j and j + 4 of a pack, since one mask takes those weights from a word of nibbles.
__device__ inline uint4 paired_for_nibbles(const uint4& pack) {
  return {lows(pack.x, pack.z), highs(pack.x, pack.z), lows(pack.y, pack.w), highs(pack.y, pack.w)};
}

}  // namespace tenon::cuda::quantized
