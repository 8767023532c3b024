#include "providers/cpu/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "providers/cpu/tile.cpp"
#include <hwy/foreach_target.h>

#include "providers/cpu/units-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE {
namespace {

constexpr int kSumRegisters = kLanes == 16 || HWY_ARCH_ARM_A64 ? 24 : 12;
constexpr int kUnrolled = 4;

/// Fewer rows take more of the panel at once, to keep the multiply-add units busy.
constexpr int vectors_for(int rows) {
  int vectors = std::min(kPanelVectors, 4);
  while (rows * vectors > kSumRegisters) vectors /= 2;
  return vectors;
}

template <class Math, int kRows, int kVectors, class Element>
HWY_INLINE void add_column(Vec (&sums)[kRows][kVectors], const Element* left, const Element* panel) {
  // Whichever of the two operands has fewer vectors is held, and the other passes through one register.
  constexpr bool kHoldsRows = kRows < kVectors;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int row = kHoldsRows ? i % kRows : i / kVectors;
    const int v = kHoldsRows ? i / kRows : i % kVectors;
    sums[row][v] = Math::add(sums[row][v], left + row * kRun, Math::get(panel, 0, v));
  }
}

template <class Math, int kRows, class Element>
HWY_NOINLINE void multiply_rows(const Tile<Element>& tile) {
  constexpr int kVectors = vectors_for(kRows);
  constexpr int kStep = std::is_same_v<Element, float> ? 1 : 2;  // The columns of one instruction.
  const auto turns = static_cast<int>(kPanelVectors / kVectors * tile.depth / (kUnrolled * kStep));
  Lookahead ahead = tile.ahead;
  const int64_t ahead_step = std::min<int64_t>(ahead.bytes / turns, kCacheLineBytes);
  // Prefetching an address that is not mapped is slow.
  if (ahead.next == nullptr) ahead.next = reinterpret_cast<const std::byte*>(tile.panel);
  for (int first = 0; first < kPanelVectors; first += kVectors) {
    float* const out = tile.sums + first * kLanes;
    Vec sums[kRows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      const float* sum = out + i / kVectors * tile.sums_stride + i % kVectors * kLanes;
      sums[i / kVectors][i % kVectors] = tile.accumulate ? load(sum) : splat(0);
    }
    const Element* panel = tile.panel + first * kLanes * kStep;
    const Element* run = tile.left.data;
    for (int64_t runs = tile.depth / kRun; runs > 0; --runs, run += tile.left.stride) {
#pragma GCC unroll 1
      for (const Element* left = run; left < run + kRun; ahead.next += ahead_step) {
        ahead.prefetch();
#pragma GCC unroll 4
        for (int i = 0; i < kUnrolled; ++i, left += kStep, panel += kStep * kPanelRows) {
          add_column<Math>(sums, left, panel);
        }
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      store(out + i / kVectors * tile.sums_stride + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
    }
  }
}

template <class Math, int kRows = Math::kTileRows, class Element>
HWY_INLINE void multiply_tile(const Tile<Element>& tile) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return multiply_tile<Math, kRows - 1>(tile);
  }
  multiply_rows<Math, kRows>(tile);
}

}  // namespace

void Arithmetic<Unit::kVector>::multiply(const Tile<float>& tile) { multiply_tile<Arithmetic>(tile); }

#if HWY_TARGET <= HWY_AVX3
void Arithmetic<Unit::kDotProduct>::multiply(const Tile<BFloat16>& tile) { multiply_tile<Arithmetic>(tile); }
#endif

}  // namespace tenon::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
