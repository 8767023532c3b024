#pragma once

#include <initializer_list>
#include <string>

#include "core/dtype.h"
#include "core/integer.h"

namespace tenon {

constexpr int kMaxRank = 6;

/// A shape, strides or an index. A negative axis counts from the end.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) {
    for (const int64_t value : values) push_back(value);
  }

  int size() const { return size_; }
  int64_t& operator[](int axis) { return values_[axis < 0 ? axis + size_ : axis]; }
  int64_t operator[](int axis) const { return values_[axis < 0 ? axis + size_ : axis]; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + size_; }

  void push_back(int64_t value) {
    require(size_ < kMaxRank, "a tensor may have at most {} dimensions", kMaxRank);
    values_[size_++] = value;
  }

  int64_t product() const;
  Dims appended(int64_t value) const;
  Dims with(int axis, int64_t value) const;
  Dims without(int axis) const;

 private:
  int64_t values_[kMaxRank] = {};
  int size_ = 0;
};

bool operator==(const Dims& left, const Dims& right);
inline bool operator!=(const Dims& left, const Dims& right) { return !(left == right); }
std::string to_string(const Dims& dims);

/// Maps a row-major position in a shape to an element offset. Kernels take it by value.
class IndexMap {
 public:
  IndexMap(const Dims& shape, const Dims& strides);

  TENON_HOST_DEVICE int64_t operator()(int64_t position) const {
    int64_t offset = 0;
    // Constant bounds let a GPU unroll the loop, and keep the arrays out of local memory.
    for (int axis = kMaxRank - 1; axis > 0 && rank_ > 1; --axis) {
      if (axis >= rank_) continue;
      offset += position % shape_[axis] * strides_[axis];
      position /= shape_[axis];
    }
    return offset + position * strides_[0];
  }

  /// Whether one stride leads from every position to the next.
  bool is_uniform() const { return rank_ == 1; }
  int64_t uniform_stride() const { return strides_[0]; }

 private:
  int64_t shape_[kMaxRank] = {1};
  int64_t strides_[kMaxRank] = {};
  int rank_ = 1;
};

}  // namespace tenon

template <>
struct fmt::formatter<tenon::Dims> : tenon::FormatAsString<tenon::Dims> {};
