#pragma once

#include "providers/cuda/kernel.cuh"

namespace tenon::cuda {

constexpr uint32_t kNegativeZeros = 0x80008000;

/// a * b + c, for two T in each word.
template <class T>
__device__ uint32_t fma_pairs(uint32_t a, [[maybe_unused]] uint32_t b, [[maybe_unused]] uint32_t c) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, __half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
#endif
  return a;
}

/// Bytes `kLow` and `kHigh` of a word, which are float8_e4m3fn, as one register of an mma fragment. Each byte's fields
/// are moved to their places in T, and a multiplication corrects the exponent's bias. That is exact, subnormal numbers
/// included, and needs no float8 instruction. It is for weights, since a NaN comes out as 480.
template <class T, int kLow, int kHigh>
__device__ uint32_t widen_finite_float8(uint32_t word) {
  constexpr bool kIsHalf = std::is_same_v<T, __half>;
  constexpr int kSignOf = 8;  // In a selector of prmt, fills a byte with another's sign.
  constexpr uint32_t kRebias = kIsHalf ? 0x5C005C00 : 0x7B807B80;  // 2^8, or 2^120.
  asm("prmt.b32 %0, %0, 0, %1;"
      : "+r"(word)
      : "n"(kLow | (kSignOf + kLow) << 4 | kHigh << 8 | (kSignOf + kHigh) << 12));
  return fma_pairs<T>(kIsHalf ? word << 7 & 0xBF80BF80 : word << 4 & 0x87F087F0, kRebias, kNegativeZeros);
}

/// Likewise, and a NaN stays one.
template <class T, int kLow, int kHigh>
__device__ uint32_t widen_float8(uint32_t word) {
  constexpr uint32_t kOverflow = std::is_same_v<T, __half> ? 0x58605860 : 0x7B107B10;  // 140, or 1.125 * 2^119.
  const uint32_t values = widen_finite_float8<T, kLow, kHigh>(word);
  // Only 480 overflows when multiplied by kOverflow, and infinity times zero is NaN again.
  return fma_pairs<T>(fma_pairs<T>(values, kOverflow, kNegativeZeros), 0, values);
}

/// Eight consecutive elements.
template <class T>
__device__ uint4 widen_float8(uint2 words) {
  return {widen_float8<T, 0, 1>(words.x), widen_float8<T, 2, 3>(words.x), widen_float8<T, 0, 1>(words.y),
          widen_float8<T, 2, 3>(words.y)};
}

}  // namespace tenon::cuda
