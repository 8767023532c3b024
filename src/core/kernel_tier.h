#pragma once

#include <cstdint>

namespace tenon {

/// A GPU tier leaves the CPU uncapped, and the reverse.
enum class KernelTier : uint8_t { kPortable, kSse4, kAvx2, kAvx512, kAvx512Bf16, kAmx, kAmpere, kBest };

/// The cap that TENON_KERNELS puts on the native kernels.
KernelTier kernel_tier();

}  // namespace tenon
