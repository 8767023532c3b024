#pragma once

#include <optional>

#include "core/tensor.h"

namespace tenon::conformance {

/// One unit in the last place for the half types. For float32 it covers sums of a few thousand terms. 0 for integers.
double precision_of(DType dtype);

struct Difference {
  Dims index;
  double got;
  double wanted;
  double allowed;  ///< The error that this element may have.

  /// "element [1, 3] is 2.5, not 2: off by 0.5, where 0.03 is allowed"
  std::string describe() const;
};

/// The element of a host tensor that is furthest past its allowed error, if any is. An error counts against the
/// element's own size plus the tensor's typical one, since sums may cancel. With `skip_unwritten`, elements of
/// `expected` that have all bits set are not compared.
std::optional<Difference> worst_difference(const Tensor& actual, const Tensor& expected, double tolerance,
                                           bool skip_unwritten = false);

}  // namespace tenon::conformance
