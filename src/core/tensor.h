#pragma once

#include <cstddef>

#include "core/dims.h"

namespace tenon {

class Device;
class Packing;

/// A strided view of memory that something else owns. A default-constructed one stands for "no tensor".
struct Tensor {
  static constexpr int kPlaced = -1;

  std::byte* base = nullptr;
  int64_t offset_bytes = 0;
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;  ///< In elements.
  Device* device = nullptr;
  const Packing* packing = nullptr;  ///< If set, the bytes are in this form and the strides say nothing.
  bool immutable = false;            ///< No kernel writes it, so it may be read while earlier kernels still run.
  int placeholder = kPlaced;         ///< In a recording: the buffer that will supply `base`.

  static Tensor contiguous(Device& device, void* data, DType dtype, const Dims& shape);

  explicit operator bool() const { return device != nullptr; }

  /// Null for "no tensor".
  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(base + offset_bytes);
  }

  int rank() const { return shape.size(); }
  int64_t numel() const { return shape.product(); }
  int64_t bytes() const { return numel() * size_of(dtype); }
  /// From the first element to the end of the last, gaps included.
  int64_t span_bytes() const;
  bool is_contiguous() const;
  bool is_unit_last() const { return rank() == 0 || shape[-1] <= 1 || strides[-1] == 1 || numel() == 0; }
  /// Whether every row starts and ends on a multiple of `bytes`. True for "no tensor".
  bool has_aligned_rows(int64_t bytes) const;

  /// A row runs along the last axis. Rows are numbered through all the other axes.
  int64_t num_rows() const { return shape.without(-1).product(); }
  IndexMap row_map() const { return {shape.without(-1), strides.without(-1)}; }
  IndexMap element_map() const { return {shape, strides}; }
  Tensor row(int64_t index) const;

  Tensor narrow(int axis, int64_t start, int64_t length) const;
  Tensor select(int axis, int64_t index) const;
  /// Moves axis `from` to place `to`, both counted from 0.
  Tensor move_axis(int from, int to) const;
  /// Splits one axis in two, the second of size `inner`.
  Tensor unflatten(int axis, int64_t inner) const;
  /// Another shape for a contiguous tensor.
  Tensor view(const Dims& new_shape) const;
  /// Repeats the tensor along new and size-one axes, aligned to the right.
  Tensor broadcast_to(const Dims& new_shape) const;
};

}  // namespace tenon
