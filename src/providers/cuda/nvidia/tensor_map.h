#pragma once

#include <cuda.h>

#include <initializer_list>

#include "core/tensor.h"

namespace tenon::cuda {

/// A TMA descriptor: a tensor's layout, and the box that one load moves.
using TensorMap = CUtensorMap;

constexpr int kSwizzleBytes = 128;

struct MapAxis {
  int64_t size;
  int64_t stride;  ///< In elements: 1 on the first axis, and a multiple of 16 bytes on the others.
  int box;         ///< At most 256.
};

/// Whether a map can describe the tensor: it is not empty, and its rows are aligned to 16 bytes and step forward.
bool is_mappable(const Tensor& tensor);

/// The L2 promotion size: 128 or 256 bytes. The larger suits consecutive boxes that advance along the rows.
enum class Fetch : uint8_t { kOneLine, kTwoLines };

/// For elements of one or two bytes at an address that is a multiple of 16, with two to five axes, innermost first,
/// none empty. A box's first axis is kSwizzleBytes long, or half that, and it lands in shared memory as a swizzled
/// tile.
TensorMap swizzled_map(const void* data, DType dtype, std::initializer_list<MapAxis> axes,
                       Fetch fetch = Fetch::kOneLine);

}  // namespace tenon::cuda
