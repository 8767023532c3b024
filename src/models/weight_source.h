#pragma once

#include <memory>

#include "core/tensor.h"

namespace tenon {

/// Where the values of named tensors come from.
class WeightSource {
 public:
  virtual ~WeightSource() = default;
  /// Throws InvalidInput unless the tensor can be read in this shape.
  virtual void expect(const std::string& name, const Dims& shape) const = 0;
  /// Fills `values`, contiguous on the host and of any float dtype, from element `first` of the tensor on.
  /// Safe to call from several threads.
  virtual void read(const std::string& name, int64_t first, const Tensor& values) const = 0;
};

/// Seeded values for any name: matrices and biases normal with deviation 0.02, norm weights 1 with deviation 0.1.
std::unique_ptr<WeightSource> dummy_weights(uint64_t seed);

}  // namespace tenon
