#include "core/host_features.h"
#include "core/kernel_tier.h"
#include "providers/cpu/tile.h"

namespace tenon::cpu {

bool is_usable(Unit unit) {
  if (unit == Unit::kAmx) return kernel_tier() >= KernelTier::kAmx && enable_amx();
  return unit == Unit::kVector || (kernel_tier() >= KernelTier::kAvx512Bf16 && has_avx512_bfloat16());
}

}  // namespace tenon::cpu
