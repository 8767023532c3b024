// The product at the heart of linear and attention: rows of float32 times panels.
// Every result is one chain of multiply-adds in order of depth, whatever tile it falls in. So its bits do not
// depend on the number of rows or threads.
#if defined(TENON_CPU_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TENON_CPU_PRODUCT_INL_H
#undef TENON_CPU_PRODUCT_INL_H
#else
#define TENON_CPU_PRODUCT_INL_H
#endif

#include "providers/cpu/panels.h"
#include "providers/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE {

// With 16 registers, 6 rows by 2 vectors of sums leave two for weights, one for a broadcast and one for a mask.
// AVX-512 has room for twice the sums. Fewer rows take more panels, to keep the multiply-add units busy.
constexpr int kTileRows = 6;
constexpr int kTilePanels = 4;
constexpr int64_t kTileColumns = kTilePanels * kPanelRows;
constexpr int kVectorsPerPanel = kPanelRows / kLanes;
constexpr int kSumRegisters = kLanes == 16 ? 24 : 12;

constexpr int panels_per_tile(int rows) {
  int panels = kTilePanels;
  while (panels > 1 && rows * panels * kVectorsPerPanel > kSumRegisters) panels /= 2;
  return panels;
}

/// The padding keeps the rows of a tile out of one another's cache sets, and has room to complete an odd last pair.
constexpr int64_t left_stride_for(int64_t depth) { return round_up(depth, 32) + 16; }

/// out[row][16 * panel + i] (+)= sum over k of left[row][k] * panels[panel][i][k]
template <class T>
struct Product {
  const float* left;
  int64_t left_stride;
  const T* panels;
  int64_t panel_stride;
  int64_t depth;  ///< A multiple of kGroup<T>.
  float* out;
  int64_t out_stride;
  bool accumulate;
};

/// Column `kInGroup` of a group, for the rows of the panel that one vector covers.
template <int kInGroup, class T>
HWY_INLINE Vec load_column(const T* group) {
  if constexpr (kGroup<T> == 1) {
    return load(group);
  } else {
    const auto pairs = hn::LoadU(kBits, reinterpret_cast<const uint32_t*>(group));
    return hn::BitCast(kFloats, kInGroup == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(kBits, 0xFFFF0000)));
  }
}

/// Without this, GCC moves a sum to another register between the two columns of a group, runs out, and spills.
HWY_INLINE void keep_in_place([[maybe_unused]] Vec& sum) {
#if HWY_TARGET <= HWY_AVX2
  asm volatile("" : "+v"(sum.raw));
#endif
}

template <int kInGroup, int kRows, int kVectors, class T>
HWY_INLINE void multiply_column(Vec (&sums)[kRows][kVectors], const float* left, int64_t left_stride, const T* group,
                                int64_t panel_stride) {
  // Whichever of the two operands has fewer vectors is held, and the other passes through one register.
  constexpr bool kHoldsRows = kRows < kVectors;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int row = kHoldsRows ? i % kRows : i / kVectors;
    const int v = kHoldsRows ? i / kRows : i % kVectors;
    const T* weights = group + v / kVectorsPerPanel * panel_stride + v % kVectorsPerPanel * kLanes * kGroup<T>;
    sums[row][v] = hn::MulAdd(splat(left[row * left_stride + kInGroup]), load_column<kInGroup>(weights), sums[row][v]);
    keep_in_place(sums[row][v]);
  }
}

template <int kRows, int kPanels, class T>
HWY_NOINLINE void multiply_tile(const Product<T> p) {
  constexpr int kVectors = kPanels * kVectorsPerPanel;
  constexpr int kPrefetchElements = 512 / sizeof(T);
  Vec sums[kRows][kVectors];
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v)
      sums[row][v] = p.accumulate ? load(p.out + row * p.out_stride + v * kLanes) : splat(0);
  }
  for (int64_t k = 0; k < p.depth; k += kGroup<T>) {
    const T* group = p.panels + k * kPanelRows;
    if constexpr (kRows < kTileRows) {  // Bound by memory, not by arithmetic.
#pragma GCC unroll 4
      for (int panel = 0; panel < kPanels; ++panel)
        __builtin_prefetch(group + panel * p.panel_stride + kPrefetchElements);
    }
    multiply_column<0>(sums, p.left + k, p.left_stride, group, p.panel_stride);
    if constexpr (kGroup<T> == 2) multiply_column<1>(sums, p.left + k, p.left_stride, group, p.panel_stride);
  }
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) store(p.out + row * p.out_stride + v * kLanes, sums[row][v]);
  }
}

/// `rows` is at most kTileRows.
template <class T, int kRows = kTileRows>
HWY_INLINE void multiply(Product<T> p, int64_t rows, int64_t panels) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply<T, kRows - 1>(p, rows, panels);
  }
  constexpr int kPanels = panels_per_tile(kRows);
  while (panels > 0) {
    const int64_t done = panels >= kPanels ? kPanels : 1;
    done == kPanels ? multiply_tile<kRows, kPanels>(p) : multiply_tile<kRows, 1>(p);
    p.panels += done * p.panel_stride;
    p.out += done * kPanelRows;
    panels -= done;
  }
}

/// Multiplies any number of rows by at most kTilePanels adjoining panels, and calls `finish(row, sums)` for each.
template <class T, class Finish>
HWY_INLINE void multiply_rows(const float* left, int64_t rows, int64_t depth, const T* panels, int64_t num_panels,
                              const Finish& finish) {
  const int64_t stride = left_stride_for(depth);
  HWY_ALIGN float sums[kTileRows][kTileColumns];
  for (int64_t row = 0; row < rows; row += kTileRows) {
    const int64_t height = std::min<int64_t>(kTileRows, rows - row);
    multiply(Product<T>{left + row * stride, stride, panels, panel_elements<T>(depth), round_up(depth, kGroup<T>),
                        sums[0], kTileColumns, /*accumulate=*/false},
             height, num_panels);
    for (int64_t i = 0; i < height; ++i) finish(row + i, sums[i]);
  }
}

}  // namespace tenon::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
