#pragma once

#include "core/packing.h"

// The layout that products read. A panel holds 32 rows of a matrix, transposed, so that a vector load gets the same
// column of neighbouring rows. Its depth is padded with zeros to whole runs. A stack of matrices is packed as one.
namespace tenon::cpu {

constexpr int64_t kPanelRows = 32;
/// The depth of one AMX instruction.
constexpr int64_t kRun = 32;

constexpr int64_t padded_depth(int64_t depth) { return depth > 0 ? round_up(depth, kRun) : kRun; }

constexpr int64_t kCacheLineBytes = 64;
constexpr int64_t kLineColumns = 4;

/// Where the parts of a packed matrix lie. A line is four columns of a panel, and lines are numbered panel after panel.
/// Each of four planes has a quarter of every line, since a core reads several streams faster than one.
/// In float32 and float16 a quarter is a column. coded_lines.h has bfloat16, which also has a tag for each line.
class Planes {
 public:
  /// Readers may look this many tags past the last.
  static constexpr int64_t kTagsAhead = 16;

  explicit Planes(const Tensor& matrix)
      : data_(matrix.data()),
        lines_per_panel_(padded_depth(matrix.shape[-1]) / kLineColumns),
        lines_(ceil_div(matrix.num_rows(), kPanelRows) * lines_per_panel_),
        stride_(lines_ * kPanelRows * size_of(matrix.dtype) + kSkewBytes) {}

  int64_t bytes() const { return kLineColumns * stride_ + lines_ + kTagsAhead; }
  int64_t stride_bytes() const { return stride_; }
  int64_t line_of(int64_t panel, int64_t column) const { return panel * lines_per_panel_ + column / kLineColumns; }

  template <class T>
  T* quarter(int64_t line, int64_t plane) const {
    return reinterpret_cast<T*>(data_ + plane * stride_) + line * kPanelRows;
  }
  uint8_t* tags() const { return reinterpret_cast<uint8_t*>(data_ + kLineColumns * stride_); }

 private:
  /// Keeps the planes out of one another's cache sets.
  static constexpr int64_t kSkewBytes = 17 * kCacheLineBytes;

  std::byte* data_;
  int64_t lines_per_panel_;
  int64_t lines_;
  int64_t stride_;
};

const Packing& panel_packing();

}  // namespace tenon::cpu
