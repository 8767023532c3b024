#include "core/host_features.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tenon {

#ifdef __x86_64__
bool has_avx512_bfloat16() { return static_cast<bool>(__builtin_cpu_supports("avx512bf16")); }

bool enable_amx() {
  // Older system headers have no names for these.
  constexpr unsigned kTilesAndBFloat16 = 1U << 24 | 1U << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#else
bool has_avx512_bfloat16() { return false; }
bool enable_amx() { return false; }
#endif

}  // namespace tenon
