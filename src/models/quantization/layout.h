#pragma once

#include "models/quantization/quantization.h"

// The formats of safetensors all hold a weight as (q - zero) * scale. They differ in how they arrange those three.
namespace tenon {

/// A matrix of unsigned integers, of which several share an int32, lowest bits first.
struct PackedIntegers {
  std::string tensor;
  int packed_axis = 1;          ///< Of [outputs, inputs], however it is stored.
  bool is_interleaved = false;  ///< The nibbles hold elements 0, 2, 4, 6, 1, 3, 5, 7.
  uint32_t addend = 0;          ///< To each int32.

  bool operator==(const PackedIntegers&) const = default;
};

/// How the input of a product is quantised to float8.
enum class InputScaling : uint8_t { kNone, kFixed, kPerToken, kPerGroup };

/// How a checkpoint holds a module. Tensors go by the last part of their names, and an empty name means none.
struct Layout {
  int bits = 8;
  std::optional<PackedIntegers> values = {};  ///< Nothing means a "weight" of float8.
  std::optional<PackedIntegers> zeros = {};
  std::string scales = {};         ///< If there are none, a plain "weight" is quantised as it loads.
  bool is_transposed = false;      ///< Whether those three have the inputs on their first axis.
  int64_t block_rows = 1;          ///< The outputs that share a scale; 0 means all.
  int64_t group_size = 0;          ///< The inputs that do; 0 means all.
  std::string group_indices = {};  ///< Has the group of each input.
  bool scatters_groups = false;    ///< Whether a group's inputs may lie apart.
  std::string weight_shape = {};   ///< Repeats the module's shape.
  InputScaling input = InputScaling::kNone;
  std::string input_scale = {};

  bool operator==(const Layout&) const = default;
  DType held_dtype() const { return !values ? DType::kFloat8E4M3 : bits == 4 ? DType::kInt32 : DType::kUInt8; }
  /// How many scales are stored along each axis of a weight of this shape. The last may cover less than the others.
  Dims grid(const Dims& shape) const {
    return {block_rows > 0 ? ceil_div(shape[0], block_rows) : 1, group_size > 0 ? ceil_div(shape[1], group_size) : 1};
  }
};

}  // namespace tenon
