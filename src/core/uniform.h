#pragma once

#include "core/integer.h"

namespace tenon {

/// One step of SplitMix64.
TENON_HOST_DEVICE constexpr uint64_t mix_bits(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

/// A number in [0, 1) that depends on nothing but its arguments, so every device draws the same one.
TENON_HOST_DEVICE constexpr double uniform(int64_t seed, int64_t offset, int64_t row) {
  const uint64_t bits = mix_bits(mix_bits(mix_bits(seed) + offset) + row);
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

}  // namespace tenon
