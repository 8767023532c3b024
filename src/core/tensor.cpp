#include "core/tensor.h"

#include <algorithm>

#include "core/packing.h"

namespace tenon {
namespace {

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

}  // namespace

Tensor Tensor::contiguous(Device& device, void* data, DType dtype, const Dims& shape) {
  return {.base = static_cast<std::byte*>(data),
          .dtype = dtype,
          .shape = shape,
          .strides = contiguous_strides(shape),
          .device = &device};
}

int64_t Tensor::span_bytes() const {
  if (packing != nullptr) return packing->bytes(*this);
  if (numel() == 0) return 0;
  int64_t last = 0;
  for (int axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return (last + 1) * size_of(dtype);
}

bool Tensor::is_contiguous() const {
  const IndexMap map = element_map();
  return numel() <= 1 || (map.is_uniform() && map.uniform_stride() == 1);
}

bool Tensor::has_aligned_rows(int64_t bytes) const {
  if (!*this) return true;
  const int64_t elements = std::max<int64_t>(bytes / size_of(dtype), 1);
  for (int axis = 0; axis + 1 < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] % elements != 0) return false;
  }
  return is_unit_last() && shape[-1] % elements == 0 && (reinterpret_cast<intptr_t>(base) + offset_bytes) % bytes == 0;
}

Tensor Tensor::row(int64_t index) const {
  Tensor result = *this;
  result.offset_bytes += row_map()(index) * size_of(dtype);
  result.shape = {shape[-1]};
  result.strides = {strides[-1]};
  return result;
}

Tensor Tensor::narrow(int axis, int64_t start, int64_t length) const {
  require(start >= 0 && length >= 0 && start + length <= shape[axis], "[{}, {}) lies outside axis {} of {}", start,
          start + length, axis, shape);
  Tensor result = *this;
  result.offset_bytes += start * strides[axis] * size_of(dtype);
  result.shape[axis] = length;
  return result;
}

Tensor Tensor::select(int axis, int64_t index) const {
  Tensor result = narrow(axis, index, 1);
  result.shape = shape.without(axis);
  result.strides = strides.without(axis);
  return result;
}

Tensor Tensor::move_axis(int from, int to) const {
  Tensor result = *this;
  for (const int step = from < to ? 1 : -1; from != to; from += step) {
    std::swap(result.shape[from], result.shape[from + step]);
    std::swap(result.strides[from], result.strides[from + step]);
  }
  return result;
}

Tensor Tensor::unflatten(int axis, int64_t inner) const {
  require(inner > 0 && shape[axis] % inner == 0, "axis {} of {} is no multiple of {}", axis, shape, inner);
  Tensor result = *this;
  result.shape = result.strides = {};
  for (int source = 0; source < rank(); ++source) {
    const bool splits = source == axis || source == axis + rank();
    if (splits) {
      result.shape.push_back(shape[source] / inner);
      result.strides.push_back(strides[source] * inner);
    }
    result.shape.push_back(splits ? inner : shape[source]);
    result.strides.push_back(strides[source]);
  }
  return result;
}

Tensor Tensor::view(const Dims& new_shape) const {
  require(is_contiguous() && new_shape.product() == numel(), "{} with strides {} cannot be viewed as {}", shape,
          strides, new_shape);
  Tensor result = *this;
  result.shape = new_shape;
  result.strides = contiguous_strides(new_shape);
  return result;
}

Tensor Tensor::broadcast_to(const Dims& new_shape) const {
  require(rank() <= new_shape.size(), "{} does not broadcast to {}", shape, new_shape);
  Tensor result = *this;
  result.shape = result.strides = new_shape;
  for (int axis = -new_shape.size(); axis < 0; ++axis) {
    const bool repeats = axis < -rank() || shape[axis] == 1;
    require(repeats || shape[axis] == new_shape[axis], "{} does not broadcast to {}", shape, new_shape);
    result.strides[axis] = repeats ? 0 : strides[axis];
  }
  return result;
}

}  // namespace tenon
