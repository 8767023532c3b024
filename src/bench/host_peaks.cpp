#include <array>
#include <chrono>
#include <cstring>
#include <vector>

#include "bench/peaks.h"
#include "core/device.h"
#include "core/host_features.h"
#include "core/thread_pool.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tenon::bench {
namespace {

constexpr int64_t kTaskBytes = 8 << 20;
constexpr int kChains = 12;  // Enough independent sums to hide an instruction's latency.
constexpr int64_t kSteps = 2'000'000;

volatile float sink = 0;

using Floats4 = float __attribute__((vector_size(16)));
using Floats8 = float __attribute__((vector_size(32)));
using Floats16 = float __attribute__((vector_size(64)));

template <class Vector>
struct Loops {
  /// How many streams a core reads best at once differs from one processor to the next.
  template <int kStreams>
  [[gnu::always_inline]] static float read(const std::byte* memory) {
    constexpr int64_t kLength = kTaskBytes / sizeof(Vector) / kStreams;
    const auto* data = reinterpret_cast<const Vector*>(memory);
    Vector sums[4][2] = {};
    for (int64_t i = 0; i < kLength; i += 2) {
#pragma GCC unroll 16
      for (int stream = 0; stream < kStreams; ++stream) {
        sums[stream % 4][0] += data[stream * kLength + i];
        sums[stream % 4][1] += data[stream * kLength + i + 1];
      }
    }
    Vector total = {};
    for (const auto& pair : sums) total += pair[0] + pair[1];
    return total[0];
  }

  [[gnu::always_inline]] static float read(const std::byte* memory, int streams) {
    if (streams <= 2) return streams == 1 ? read<1>(memory) : read<2>(memory);
    return streams == 4 ? read<4>(memory) : read<16>(memory);
  }

  [[gnu::always_inline]] static float multiply() {
    const Vector factor = Vector{} + 0.5F + sink * 0;
    Vector sums[kChains];
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = factor * static_cast<float>(chain);
    for (int64_t i = 0; i < kSteps; ++i) {
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = sum * factor + factor;
    }
    Vector total = {};
    for (const Vector& sum : sums) total += sum;
    return total[0];
  }
};

struct InstructionSet {
  float (*read)(const std::byte* memory, int streams);
  float (*multiply)();
  int flops_per_instruction;
  int64_t instructions = kSteps * kChains;
};

float read_base(const std::byte* memory, int streams) { return Loops<Floats4>::read(memory, streams); }
float multiply_base() { return Loops<Floats4>::multiply(); }

#ifdef __x86_64__
[[gnu::target("avx2,fma")]] float read_avx2(const std::byte* memory, int streams) {
  return Loops<Floats8>::read(memory, streams);
}
[[gnu::target("avx2,fma")]] float multiply_avx2() { return Loops<Floats8>::multiply(); }
[[gnu::target("avx512f")]] float read_avx512(const std::byte* memory, int streams) {
  return Loops<Floats16>::read(memory, streams);
}
[[gnu::target("avx512f")]] float multiply_avx512() { return Loops<Floats16>::multiply(); }

[[gnu::target("avx512f,avx512bf16")]] float multiply_bfloat16() {
  const __m512 factor = _mm512_set1_ps(0.5F + sink * 0);
  const auto pairs = reinterpret_cast<__m512bh>(factor);
  __m512 sums[kChains];
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = factor * static_cast<float>(chain);
  for (int64_t i = 0; i < kSteps; ++i) {
#pragma GCC unroll 12
    for (__m512& sum : sums) sum = _mm512_dpbf16_ps(sum, pairs, pairs);
  }
  __m512 total = {};
  for (const __m512& sum : sums) total += sum;
  return total[0];
}

constexpr int64_t kAmxInstructions = 400'000;

/// The operands are not zeros, on which the unit draws less power and keeps a higher clock.
[[gnu::target("amx-tile,amx-bf16")]] float multiply_amx() {
  alignas(64) uint8_t shapes[64] = {1};
  for (int tile = 0; tile < 8; ++tile) {
    shapes[16 + 2 * tile] = 64;
    shapes[48 + tile] = 16;
  }
  uint16_t operands[16][32];
  for (int i = 0; i < 16 * 32; ++i) operands[i / 32][i % 32] = 0x3C00 | (i * 40503 & 0x81FF);
  float sums[16][16];
  asm volatile("ldtilecfg %0" : : "m"(shapes), "m"(operands));
  _tile_loadd(4, operands, 64);
  _tile_loadd(5, operands, 64);
  for (int64_t i = 0; i < kAmxInstructions; i += 4) {
    _tile_dpbf16ps(0, 4, 5);
    _tile_dpbf16ps(1, 4, 5);
    _tile_dpbf16ps(2, 4, 5);
    _tile_dpbf16ps(3, 4, 5);
  }
  _tile_stored(0, sums, 64);
  _tile_release();
  return sums[0][0];
}
#endif

std::vector<InstructionSet> widest_instruction_sets() {
#ifdef __x86_64__
  const InstructionSet avx512 = {read_avx512, multiply_avx512, 32};
  if (enable_amx()) return {{read_avx512, multiply_amx, 2 * 16 * 16 * 32, kAmxInstructions}};
  if (has_avx512_bfloat16()) return {avx512, {read_avx512, multiply_bfloat16, 64}};
  if (__builtin_cpu_supports("avx512f")) return {avx512};
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return {{read_avx2, multiply_avx2, 16}};
#endif
  return {{read_base, multiply_base, 8}};
}

/// The median of several passes, since an engine must sustain its rate and a shared machine's varies.
template <class Body>
double sustained_rate(double amount_per_task, int64_t tasks, const Body& body) {
  std::array<double, 15> rates{};
  std::vector<float> results(tasks);
  for (double& rate : rates) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(tasks, [&](int64_t task, int /*thread*/) { results[task] = body(task); });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rate = amount_per_task * static_cast<double>(tasks) / seconds.count();
    sink = results[0];
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

}  // namespace

Peaks measure_host_peaks() {
  const Buffer memory = host_device().allocate(1 << 30);
  std::memset(memory.data(), 0x3F, memory.bytes());
  const std::vector<InstructionSet> sets = widest_instruction_sets();
  Peaks peaks{};
  for (const int streams : {1, 2, 4, 16}) {
    const auto read = [&](int64_t task) { return sets[0].read(memory.data() + task * kTaskBytes, streams); };
    peaks.bytes_per_second =
        std::max(peaks.bytes_per_second, sustained_rate(kTaskBytes, memory.bytes() / kTaskBytes, read));
  }
  for (const InstructionSet& set : sets) {
    const double rate = sustained_rate(static_cast<double>(set.instructions) * set.flops_per_instruction,
                                       4 * int64_t{thread_count()}, [&](int64_t /*task*/) { return set.multiply(); });
    peaks.flops_per_second = std::max(peaks.flops_per_second, rate);
  }
  return peaks;
}

}  // namespace tenon::bench
