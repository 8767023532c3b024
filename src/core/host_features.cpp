#include "core/host_features.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace tenon {

#ifdef __x86_64__
bool has_avx512_bfloat16() { return static_cast<bool>(__builtin_cpu_supports("avx512bf16")); }

bool has_int8_dot_product(int vector_bits) {
  if (vector_bits == 512) return static_cast<bool>(__builtin_cpu_supports("avx512vnni"));
  constexpr unsigned kAvxVnni = 1U << 4;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  return vector_bits == 256 && (features & kAvxVnni) != 0;
}

bool enable_amx() {
  // Older system headers have no names for these.
  constexpr unsigned kInt8TilesAndBFloat16 = 1U << 25 | 1U << 24 | 1U << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kInt8TilesAndBFloat16) == kInt8TilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#else
bool has_avx512_bfloat16() { return false; }
bool enable_amx() { return false; }
#ifdef __aarch64__
bool has_int8_dot_product(int vector_bits) { return vector_bits == 128 && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#else
bool has_int8_dot_product(int /*vector_bits*/) { return false; }
#endif
#endif

}  // namespace tenon
