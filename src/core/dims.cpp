#include "core/dims.h"

#include <algorithm>
#include <numeric>

namespace tenon {

int64_t Dims::product() const { return std::accumulate(begin(), end(), int64_t{1}, std::multiplies<>()); }

Dims Dims::appended(int64_t value) const {
  Dims result = *this;
  result.push_back(value);
  return result;
}

Dims Dims::with(int axis, int64_t value) const {
  Dims result = *this;
  result[axis] = value;
  return result;
}

Dims Dims::without(int axis) const {
  Dims result;
  for (int kept = 0; kept < size_; ++kept) {
    if (kept != axis && kept != axis + size_) result.push_back(values_[kept]);
  }
  return result;
}

bool operator==(const Dims& left, const Dims& right) {
  return std::equal(left.begin(), left.end(), right.begin(), right.end());
}

std::string to_string(const Dims& dims) { return text("[{}]", joined(dims)); }

// Axes that continue one another are merged, so that the usual tensor costs no division.
IndexMap::IndexMap(const Dims& shape, const Dims& strides) {
  if (shape.product() == 0) return;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    const bool continues = shape_[rank_ - 1] == 1 || strides_[rank_ - 1] == shape[axis] * strides[axis];
    if (!continues) shape_[rank_++] = 1;
    shape_[rank_ - 1] *= shape[axis];
    strides_[rank_ - 1] = strides[axis];
  }
}

}  // namespace tenon
