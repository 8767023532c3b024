#pragma once

#include "providers/cuda/kernel.cuh"

namespace tenon::cuda {

/// Bytes `kLow` and `kHigh` of a word, which are float8_e4m3fn, as one register of an mma fragment. Each byte's fields
/// are moved to their places in T, and a multiplication corrects the exponent's bias. That is exact, subnormal numbers
/// included, and needs no float8 instruction. NaN comes out as 480.
template <class T, int kLow, int kHigh>
__device__ uint32_t widen_float8(uint32_t word) {
#if __CUDA_ARCH__ >= 800
  constexpr int kSignOf = 8;  // In a selector of prmt, fills a byte with another's sign.
  constexpr uint32_t kNegativeZeros = 0x80008000;
  asm("prmt.b32 %0, %0, 0, %1;"
      : "+r"(word)
      : "n"(kLow | (kSignOf + kLow) << 4 | kHigh << 8 | (kSignOf + kHigh) << 12));
  if constexpr (std::is_same_v<T, __half>) {
    constexpr uint32_t kTwoToThe8 = 0x5C005C00;
    asm("fma.rn.f16x2 %0, %1, %2, %3;"
        : "=r"(word)
        : "r"(word << 7 & 0xBF80BF80), "r"(kTwoToThe8), "r"(kNegativeZeros));
  } else {
    constexpr uint32_t kTwoToThe120 = 0x7B807B80;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(word)
        : "r"(word << 4 & 0x87F087F0), "r"(kTwoToThe120), "r"(kNegativeZeros));
  }
#endif
  return word;
}

/// Eight consecutive elements.
template <class T>
__device__ uint4 widen_float8(uint2 words) {
  return {widen_float8<T, 0, 1>(words.x), widen_float8<T, 2, 3>(words.x), widen_float8<T, 0, 1>(words.y),
          widen_float8<T, 2, 3>(words.y)};
}

}  // namespace tenon::cuda
