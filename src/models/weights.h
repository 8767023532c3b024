#pragma once

#include <optional>
#include <vector>

#include "checkpoint/weight_source.h"
#include "core/device.h"

namespace tenon {

/// The stretch of one axis of a stored tensor that a rank holds, followed by zeros up to `padded_length`.
struct Share {
  int64_t start = 0;
  int64_t length = 0;
  int64_t padded_length = 0;
};

/// Makes a tensor that the checkpoint holds in another form.
struct Recipe {
  struct Ingredient {
    std::string name;
    Dims shape;
    std::optional<DType> dtype = {};  ///< Nothing means any floating-point type.
  };

  std::vector<Ingredient> ingredients;
  /// Fills `whole`, which is contiguous on the host.
  std::function<void(const WeightSource& source, const Tensor& whole)> make;
};

/// One row of a model's table of weights: a tensor, and the stored tensors whose rows are concatenated to make it.
struct Weight {
  struct Part {
    std::string name;
    Dims shape;                       ///< As stored, or as the recipe makes it.
    std::optional<Share> share = {};  ///< Nothing means all of it.
    int share_axis = 0;               ///< 0 or 1.
    std::shared_ptr<const Recipe> recipe = {};

    Dims held_shape() const { return share ? shape.with(share_axis, share->padded_length) : shape; }
  };

  Tensor* tensor;
  std::vector<Part> parts;
  /// One tensor that a checkpoint may hold in place of all the parts, with the same values in the same order.
  std::optional<Part> stacked = {};
  std::optional<DType> dtype = {};  ///< Nothing means the model's.
  bool is_trained = true;           ///< Else a trainer's parameters lack it, and so no sleep discards it.

  Dims shape() const;
  /// The stored tensors that one of its parts reads.
  std::vector<Recipe::Ingredient> ingredients(const Part& part) const;
};

using WeightTable = std::vector<Weight>;

/// Called with the bytes done and the bytes in all.
using Progress = std::function<void(int64_t, int64_t)>;

/// The memory that the table's tensors need. Each must have its dtype, shape and packing.
int64_t bytes_of(const WeightTable& table);

/// A weight is written through staging memory, in pieces of this many rows and bytes.
int64_t rows_per_piece(const Tensor& weight);
int64_t piece_bytes(const Tensor& weight);
/// Packs or copies one such piece, which is contiguous on the host or as `pack` allows, and waits for the stream.
void store_rows(const Tensor& weight, int64_t first_row, const Tensor& rows, Stream& stream);

/// Places the table's tensors in one new buffer of zeros on their device.
Buffer place_weights(const WeightTable& table);
/// The same, and fills them.
Buffer load_weights(const WeightTable& table, const WeightSource& source, Stream& stream, const Progress& progress);

}  // namespace tenon
