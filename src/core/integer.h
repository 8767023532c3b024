#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__MACACC__)
#define TENON_HOST_DEVICE __host__ __device__
#else
#define TENON_HOST_DEVICE
#endif

namespace tenon {

template <class Int, class Divisor>
TENON_HOST_DEVICE constexpr Int ceil_div(Int value, Divisor divisor) {
  return (value + static_cast<Int>(divisor) - 1) / static_cast<Int>(divisor);
}

template <class Int, class Multiple>
TENON_HOST_DEVICE constexpr Int round_up(Int value, Multiple multiple) {
  return ceil_div(value, multiple) * static_cast<Int>(multiple);
}

}  // namespace tenon
