#pragma once

#include <algorithm>
#include <cstring>

#include "core/packing.h"

// The layout that products read. A panel holds 16 rows of a matrix, transposed, so that a vector load gets the same
// column of neighbouring rows. bfloat16 keeps columns in pairs: a shift and a mask then widen both to float32, and it
// is the layout that the bfloat16 dot-product instructions take. Padding is zero.
namespace tenon::cpu {

constexpr int64_t kPanelRows = 16;

/// Neighbouring columns that stay together.
template <class T>
constexpr int64_t kGroup = std::is_same_v<T, BFloat16> ? 2 : 1;

template <class T>
constexpr int64_t panel_elements(int64_t columns) {
  return kPanelRows * round_up(columns, kGroup<T>);
}

template <class T>
constexpr int64_t index_in_panel(int64_t row, int64_t column) {
  return (column / kGroup<T> * kPanelRows + row) * kGroup<T> + column % kGroup<T>;
}

/// Fills `panel` from the first `count` of `rows`, each `columns` contiguous elements.
template <class T>
void pack_panel(T* panel, const T* const* rows, int64_t count, int64_t columns) {
  using Quad = uint32_t __attribute__((vector_size(16), aligned(1), may_alias));
  int64_t column = 0;
  if constexpr (sizeof(T) * kGroup<T> == sizeof(uint32_t)) {
    // Transposes four rows by four groups at a time. Attention does this to every key that it reads.
    const int64_t quads = count == kPanelRows ? columns / (4 * kGroup<T>) : 0;
    for (int64_t row = 0; row < kPanelRows && quads > 0; row += 4) {
      const auto source = [&](int64_t i) { return reinterpret_cast<const Quad*>(rows[row + i]); };
      const Quad *a = source(0), *b = source(1), *c = source(2), *d = source(3);
      auto* out = reinterpret_cast<Quad*>(panel + index_in_panel<T>(row, 0));
      for (int64_t i = 0; i < quads; ++i, out += kPanelRows) {
        const Quad low_ab = __builtin_shufflevector(a[i], b[i], 0, 4, 1, 5);
        const Quad high_ab = __builtin_shufflevector(a[i], b[i], 2, 6, 3, 7);
        const Quad low_cd = __builtin_shufflevector(c[i], d[i], 0, 4, 1, 5);
        const Quad high_cd = __builtin_shufflevector(c[i], d[i], 2, 6, 3, 7);
        out[0] = __builtin_shufflevector(low_ab, low_cd, 0, 1, 4, 5);
        out[4] = __builtin_shufflevector(low_ab, low_cd, 2, 3, 6, 7);
        out[8] = __builtin_shufflevector(high_ab, high_cd, 0, 1, 4, 5);
        out[12] = __builtin_shufflevector(high_ab, high_cd, 2, 3, 6, 7);
      }
    }
    column = quads * 4 * kGroup<T>;
  }
  for (; column < round_up(columns, kGroup<T>); ++column) {
    for (int64_t row = 0; row < kPanelRows; ++row) {
      panel[index_in_panel<T>(row, column)] = row < count && column < columns ? rows[row][column] : T{};
    }
  }
}

/// Packs the panel of `matrix` that starts at `first_row`.
template <class T>
void pack_panel(T* panel, const Tensor& matrix, int64_t first_row) {
  const T* rows[kPanelRows] = {};
  const int64_t count = std::min(kPanelRows, matrix.shape[0] - first_row);
  for (int64_t row = 0; row < count; ++row) rows[row] = matrix.data<T>() + (first_row + row) * matrix.strides[0];
  const int64_t columns = matrix.shape[1];
  if (matrix.is_unit_last()) return pack_panel(panel, rows, count, columns);
  const int64_t step = matrix.strides[1];
  for (int64_t column = 0; column < round_up(columns, kGroup<T>); ++column) {
    for (int64_t row = 0; row < kPanelRows; ++row) {
      panel[index_in_panel<T>(row, column)] = row < count && column < columns ? rows[row][column * step] : T{};
    }
  }
}

/// Packs the panels that cover `rows` rows of `matrix`, one after another.
template <class T>
void pack_panels(T* panels, const Tensor& matrix, int64_t first_row, int64_t rows) {
  for (int64_t row = 0; row < rows; row += kPanelRows) {
    pack_panel(panels + row / kPanelRows * panel_elements<T>(matrix.shape[1]), matrix, first_row + row);
  }
}

const Packing& panel_packing();

}  // namespace tenon::cpu
