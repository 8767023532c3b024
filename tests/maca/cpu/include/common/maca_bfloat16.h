#pragma once

#include <mcr/mc_runtime.h>

struct __maca_bfloat16 {
  __maca_bfloat16() = default;
  __host__ __device__ explicit __maca_bfloat16(float wide) {
    const auto all = __builtin_bit_cast(uint32_t, wide);
    bits = __builtin_isnan(wide) ? 0x7FFF : (all + 0x7FFF + (all >> 16 & 1)) >> 16;
  }
  __host__ __device__ explicit operator float() const { return __builtin_bit_cast(float, uint32_t{bits} << 16); }

  uint16_t bits;
};
