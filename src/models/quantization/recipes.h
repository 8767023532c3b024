#pragma once

#include "checkpoint/stored_weights.h"
#include "models/quantization/layout.h"

namespace tenon {

/// The weights that share a scale in memory. They divide a stored block, whose scale is repeated if they are fewer.
struct HeldBlock {
  int64_t rows;
  int64_t columns;
};

/// Turns the tensors of modules in one Layout into the operands of weight_only_linear or scaled_linear. Each function
/// gives the part for a whole module, with no share.
class Recipes {
 public:
  /// Without `stored`, the parts hold random values.
  Recipes(const Layout& layout, const StoredWeights* stored)
      : layout_(std::make_shared<const Layout>(layout)), stored_(stored) {}

  Weight::Part values(const LinearModule& module) const;
  Weight::Part scales(const LinearModule& module, HeldBlock block) const;
  Weight::Part zeros(const LinearModule& module, HeldBlock block) const;
  /// [1, inputs]: the inputs, sorted by group. The modules must agree on it.
  Weight::Part order(std::span<const LinearModule> modules) const;
  /// [1]: the greatest of the modules'.
  Weight::Part input_scale(std::span<const LinearModule> modules) const;

 private:
  /// One number may be stored with any rank, and a column of them as a vector.
  Recipe::Ingredient floats(const std::string& name, const Dims& shape) const;

  std::shared_ptr<const Layout> layout_;
  const StoredWeights* stored_;
};

/// A whole tensor, or its first `count` elements.
template <class T>
std::vector<T> read_vector(const WeightSource& source, const std::string& name, DType dtype, int64_t count) {
  std::vector<T> values(count);
  source.read(name, 0, Tensor::contiguous(host_device(), values.data(), dtype, {count}));
  return values;
}

/// Of a tensor that holds a shape, which writers save as int64 or as int32.
DType dtype_of_sizes(const StoredWeights& stored, const std::string& name);
Dims read_sizes(const WeightSource& source, const std::string& name, DType dtype, int count);

}  // namespace tenon
