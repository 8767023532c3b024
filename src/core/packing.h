#pragma once

#include <string_view>

#include "core/tensor.h"

namespace tenon {

class Stream;

/// A provider's own layout for a weight matrix, or for a stack of them. Rows are counted along the first axis.
class Packing {
 public:
  /// `pack` is given pieces that start on a multiple of this many rows.
  static constexpr int64_t kRowMultiple = 256;

  virtual ~Packing() = default;
  virtual std::string_view name() const = 0;
  virtual int64_t bytes(const Tensor& matrix) const = 0;
  /// The least that a product reads of it.
  virtual int64_t bytes_read(const Tensor& matrix) const { return matrix.bytes(); }
  /// Stores contiguous `rows` as those of `packed` from `first_row` on. They are on the host, or floats may be on the
  /// device of `packed`.
  virtual void pack(const Tensor& packed, int64_t first_row, const Tensor& rows, Stream& stream) const = 0;
  /// Fills `rows` from the rows of `packed` from `first_row` on. Both are on the host.
  virtual void unpack(const Tensor& packed, int64_t first_row, const Tensor& rows) const = 0;
};

}  // namespace tenon
