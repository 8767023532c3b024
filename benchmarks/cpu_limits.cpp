// Prints the memory read rate and the arithmetic rate that Tenon's threads can sustain on this CPU, as JSON.
#include <array>
#include <chrono>
#include <cstdio>
#include <cstring>

#include "core/check.h"
#include "core/device.h"
#include "core/thread_pool.h"

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

namespace tenon {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
using Vector = float __attribute__((vector_size(kVectorBytes)));

volatile float sink = 0;

/// The median of several passes, since an engine must sustain its rate and a shared machine's varies.
template <class Body>
double sustained_rate(double amount_per_task, int64_t tasks, const Body& body) {
  std::array<double, 15> rates{};
  for (double& rate : rates) {
    const auto start = std::chrono::steady_clock::now();
    parallel_for(tasks, [&](int64_t task, int /*thread*/) { sink = body(task); });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rate = amount_per_task * static_cast<double>(tasks) / seconds.count();
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

/// How many streams a core reads best at once differs from one processor to the next.
template <int kStreams>
double read_rate(const Buffer& memory) {
  constexpr int64_t kTaskBytes = 8 << 20;
  constexpr int64_t kLength = kTaskBytes / kVectorBytes / kStreams;
  return sustained_rate(kTaskBytes, memory.bytes() / kTaskBytes, [&](int64_t task) {
    const auto* data = reinterpret_cast<const Vector*>(memory.data() + task * kTaskBytes);
    Vector sums[kStreams][2] = {};
    for (int64_t i = 0; i < kLength; i += 2) {
      for (int stream = 0; stream < kStreams; ++stream) {
        sums[stream][0] += data[stream * kLength + i];
        sums[stream][1] += data[stream * kLength + i + 1];
      }
    }
    Vector total = {};
    for (const auto& pair : sums) total += pair[0] + pair[1];
    return total[0];
  });
}

template <class Step>
double arithmetic_rate(int operations_per_lane, const Step& step) {
  constexpr int kChains = 12;
  constexpr int64_t kSteps = 2'000'000;
  constexpr double kLaneSteps = double{kSteps} * kChains * kVectorBytes / sizeof(float);
  return sustained_rate(kLaneSteps * operations_per_lane, 4 * int64_t{thread_count()}, [&](int64_t /*task*/) {
    const Vector factor = Vector{} + 0.5F + sink * 0;
    Vector sums[kChains];
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = factor * static_cast<float>(chain);
    for (int64_t i = 0; i < kSteps; ++i) {
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = step(sum, factor);
    }
    Vector total = {};
    for (const Vector& sum : sums) total += sum;
    return total[0];
  });
}

void measure() {
  const Buffer memory = host_device().allocate(1 << 30);
  std::memset(memory.data(), 0x3F, memory.bytes());
  const double bytes = std::max({read_rate<1>(memory), read_rate<2>(memory), read_rate<4>(memory)});
  double flops = arithmetic_rate(2, [](Vector sum, Vector factor) { return sum * factor + factor; });
#if defined(__AVX512BF16__)
  flops =
      std::max(flops, arithmetic_rate(4, [](Vector sum, Vector factor) -> Vector {
                 return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(factor), reinterpret_cast<__m512bh>(factor));
               }));
#endif
  std::puts(text(R"({{"bytes_per_s": {:.4g}, "flops_per_s": {:.4g}}})", bytes, flops).c_str());
}

}  // namespace
}  // namespace tenon

int main() { tenon::measure(); }
