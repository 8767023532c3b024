#pragma once

#include <optional>
#include <vector>

#include "core/device.h"
#include "models/weight_source.h"

namespace tenon {

/// One row of a model's table of weights: a tensor, and the stored tensors whose rows are concatenated to make it.
struct Weight {
  struct Part {
    std::string name;
    Dims shape;
  };

  Tensor* tensor;
  std::vector<Part> parts;
  /// One tensor that a checkpoint may hold in place of all the parts, with the same values in the same order.
  std::optional<Part> stacked = {};

  Dims shape() const;
};

using WeightTable = std::vector<Weight>;

/// Called with the bytes done and the bytes in all.
using Progress = std::function<void(int64_t, int64_t)>;

/// The memory that the table's tensors need. Each must have its dtype, shape and packing.
int64_t bytes_of(const WeightTable& table);

/// Places the table's tensors in one new buffer on their device and fills them.
Buffer load_weights(const WeightTable& table, const WeightSource& source, Stream& stream, const Progress& progress);

}  // namespace tenon
