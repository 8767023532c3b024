#include "models/quantization/recipes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/thread_pool.h"
#include "ops/fp8_scaling.h"
#include "ops/quantized_matrix.h"

namespace tenon {
namespace {

using enum DType;
using Ingredients = std::vector<Recipe::Ingredient>;

constexpr int kWordBits = 32;
// AWQ's int32 hold 8 outputs each, so a task reads whole cache lines of them.
constexpr int64_t kRowsPerTask = 128;

Weight::Part made(std::string name, const Dims& shape, Ingredients ingredients, decltype(Recipe::make) make) {
  return {.name = std::move(name),
          .shape = shape,
          .recipe = std::make_shared<const Recipe>(Recipe{std::move(ingredients), std::move(make)})};
}

Dims as_stored(const Layout& layout, const Dims& shape) {
  return layout.is_transposed ? Dims{shape[1], shape[0]} : shape;
}

Recipe::Ingredient words_of(const Layout& layout, const PackedIntegers& packed, const LinearModule& module,
                            const Dims& shape) {
  const Dims words = shape.with(packed.packed_axis, ceil_div(shape[packed.packed_axis], kWordBits / layout.bits));
  return {module.tensor(packed.tensor), as_stored(layout, words), kInt32};
}

/// Stored integers, by output and input.
class Unpacked {
 public:
  Unpacked(const WeightSource& source, const Layout& layout, const PackedIntegers& packed,
           const Recipe::Ingredient& stored)
      : words_(read_vector<uint32_t>(source, stored.name, kInt32, stored.shape.product())),
        row_stride_(layout.is_transposed ? 1 : stored.shape[1]),
        column_stride_(layout.is_transposed ? stored.shape[1] : 1),
        bits_(layout.bits),
        shift_(std::countr_zero(static_cast<unsigned>(kWordBits / layout.bits))),
        packs_rows_(packed.packed_axis == 0),
        is_interleaved_(packed.is_interleaved),
        addend_(packed.addend) {}

  uint32_t at(int64_t row, int64_t column) const {
    int64_t place = (packs_rows_ ? row : column) & ((1 << shift_) - 1);
    if (is_interleaved_) place = place / 2 + place % 2 * 4;
    const uint32_t all = packs_rows_ ? word(row >> shift_, column) : word(row, column >> shift_);
    return all >> place * bits_ & ((1U << bits_) - 1);
  }

  /// The int32 number `index` of a row whose columns come in this order.
  uint32_t repacked(int64_t row, int64_t index, const std::vector<int32_t>& order, bool is_in_order) const {
    if (is_in_order && !packs_rows_) return word(row, index);
    uint32_t result = 0;
    for (int i = 0; i < 1 << shift_; ++i) result |= at(row, order[(index << shift_) + i]) << i * bits_;
    return result;
  }

 private:
  uint32_t word(int64_t row, int64_t column) const {
    return words_[row * row_stride_ + column * column_stride_] + addend_;
  }

  std::vector<uint32_t> words_;
  int64_t row_stride_;
  int64_t column_stride_;
  int bits_;
  int shift_;
  bool packs_rows_;
  bool is_interleaved_;
  uint32_t addend_;
};

Recipe::Ingredient group_indices(const Layout& layout, const LinearModule& module) {
  return {module.tensor(layout.group_indices), {module.shape[1]}, kInt32};
}

std::vector<int32_t> read_order(const WeightSource& source, const Layout& layout, const LinearModule& module) {
  const int64_t inputs = module.shape[1];
  std::vector<int32_t> order(inputs);
  std::iota(order.begin(), order.end(), 0);
  if (layout.group_indices.empty()) return order;
  const std::string name = module.tensor(layout.group_indices);
  const auto groups = read_vector<int32_t>(source, name, kInt32, inputs);
  require(layout.scatters_groups || std::ranges::is_sorted(groups),
          "tensor {} scatters its groups, but that of the first expert does not", name);
  std::ranges::stable_sort(order, {}, [&](int32_t input) { return groups[input]; });
  const int64_t size = layout.group_size > 0 ? layout.group_size : inputs;
  for (int64_t k = 0; k < inputs; ++k) {
    require(groups[order[k]] == k / size, "tensor {} must give each of its groups {} inputs", name, size);
  }
  return order;
}

void check_weight_shape(const WeightSource& source, const Recipe::Ingredient& stored, const LinearModule& module) {
  const Dims sizes = read_sizes(source, stored.name, stored.dtype.value(), 2);
  require(sizes == module.shape, "tensor {} says {}, but config.json implies {}", stored.name, sizes, module.shape);
}

/// Calls `use(row, values, scale)` for each row of a plain weight, with the scale that makes float8 just hold it.
void scale_rows(const WeightSource& source, const LinearModule& module,
                const std::function<void(int64_t, const std::vector<float>&, float)>& use) {
  const std::string name = module.tensor("weight");
  const int64_t inputs = module.shape[1];
  const ops::Fp8Scaling scaling = ops::Fp8Scaling::per_group(1);
  parallel_rows(module.shape[0], inputs, [&](int64_t row) {
    std::vector<float> values(inputs);
    source.read(name, row * inputs, Tensor::contiguous(host_device(), values.data(), kFloat32, {inputs}));
    // As integers, magnitudes keep their order, and a NaN is the greatest.
    uint32_t greatest = 0;
    for (const float value : values) greatest = std::max(greatest, std::bit_cast<uint32_t>(std::abs(value)));
    const auto magnitude = std::bit_cast<float>(greatest);
    require(std::isfinite(magnitude), "tensor {} holds {}, so it cannot be quantised", name, magnitude);
    use(row, values, scaling.scale_for(magnitude));
  });
}

/// Kernels take float8's NaN for a number.
void read_float8(const WeightSource& source, const std::string& name, const Tensor& whole) {
  parallel_for(ceil_div(whole.shape[0], kRowsPerTask), [&](int64_t task, int /*thread*/) {
    const int64_t first = task * kRowsPerTask;
    const Tensor rows = whole.narrow(0, first, std::min(kRowsPerTask, whole.shape[0] - first));
    source.read(name, first * whole.shape[1], rows);
    const auto holds = [&](int byte) { return std::memchr(rows.data(), byte, rows.bytes()) != nullptr; };
    require(!holds(0x7F) && !holds(0xFF), "tensor {} holds a NaN", name);
  });
}

void write_floats(const Tensor& whole, const std::function<float(int64_t row, int64_t column)>& value_at) {
  const int64_t columns = whole.shape[1];
  visit_float(whole.dtype, [&]<class T>(T) {
    parallel_rows(whole.shape[0], columns, [&](int64_t row) {
      for (int64_t i = 0; i < columns; ++i) whole.data<T>()[row * columns + i] = T(value_at(row, i));
    });
  });
}

Dims held_grid(const LinearModule& module, HeldBlock block) {
  return {module.shape[0] / block.rows, module.shape[1] / block.columns};
}

/// The stored block, of `size` along this axis, in which the held one number `index` lies.
int64_t stored_index(int64_t index, int64_t held_size, int64_t size) { return size > 0 ? index * held_size / size : 0; }

/// Of random bits, as weights of each dtype.
float deviation_of(DType dtype) { return dtype == kInt32 ? 4.6F : dtype == kUInt8 ? 74 : 100; }

}  // namespace

DType dtype_of_sizes(const StoredWeights& stored, const std::string& name) {
  return stored.at(name).type == "I32" ? kInt32 : kInt64;
}

Dims read_sizes(const WeightSource& source, const std::string& name, DType dtype, int count) {
  Dims sizes;
  if (dtype == kInt32) {
    for (const int32_t size : read_vector<int32_t>(source, name, dtype, count)) sizes.push_back(size);
  } else {
    for (const int64_t size : read_vector<int64_t>(source, name, dtype, count)) sizes.push_back(size);
  }
  return sizes;
}

Recipe::Ingredient Recipes::floats(const std::string& name, const Dims& shape) const {
  const Dims& stored = stored_->at(name).shape;
  const auto ones = std::ranges::count(stored, 1);
  const bool is_flat = (ones == stored.size() && shape.product() == 1) || (stored == Dims{shape[0]} && shape[1] == 1);
  return {name, is_flat ? stored : shape};
}

Weight::Part Recipes::values(const LinearModule& module) const {
  const std::string name = module.tensor("weight");
  const Dims shape = {module.shape[0], module.shape[1] / ops::QuantizedMatrix::per_element(layout_->held_dtype())};
  if (stored_ == nullptr) return {name, shape};
  if (layout_->scales.empty()) {
    return made(name, shape, {{name, shape}}, [module](const WeightSource& source, const Tensor& whole) {
      scale_rows(source, module, [&](int64_t row, const std::vector<float>& values, float scale) {
        std::ranges::transform(values, whole.row(row).data<Float8E4M3>(),
                               [&](float value) { return Float8E4M3(value / scale); });
      });
    });
  }
  if (!layout_->values) {
    return made(name, shape, {{name, shape, kFloat8E4M3}},
                [name](const WeightSource& source, const Tensor& whole) { read_float8(source, name, whole); });
  }
  const Recipe::Ingredient words = words_of(*layout_, *layout_->values, module, module.shape);
  Ingredients ingredients = {words};
  if (!layout_->group_indices.empty()) ingredients.push_back(group_indices(*layout_, module));
  std::optional<Recipe::Ingredient> sizes;
  if (!layout_->weight_shape.empty()) {
    const std::string tensor = module.tensor(layout_->weight_shape);
    sizes = ingredients.emplace_back(Recipe::Ingredient{tensor, {2}, dtype_of_sizes(*stored_, tensor)});
  }
  const auto make = [layout = layout_, packed = *layout_->values, module, words, sizes](const WeightSource& source,
                                                                                        const Tensor& whole) {
    if (sizes) check_weight_shape(source, *sizes, module);
    const std::vector<int32_t> order = read_order(source, *layout, module);
    const bool is_in_order = std::ranges::is_sorted(order);
    const Unpacked stored(source, *layout, packed, words);
    const int64_t width = module.shape[1] * layout->bits / kWordBits;
    parallel_for(ceil_div(whole.shape[0], kRowsPerTask), [&](int64_t task, int /*thread*/) {
      constexpr int64_t kTileWidth = 16;
      const int64_t end = std::min(whole.shape[0], (task + 1) * kRowsPerTask);
      for (int64_t first = 0; first < width; first += kTileWidth) {
        for (int64_t row = task * kRowsPerTask; row < end; ++row) {
          for (int64_t i = first; i < std::min(width, first + kTileWidth); ++i) {
            whole.data<uint32_t>()[row * width + i] = stored.repacked(row, i, order, is_in_order);
          }
        }
      }
    });
  };
  return made(words.name, shape, std::move(ingredients), make);
}

Weight::Part Recipes::scales(const LinearModule& module, HeldBlock block) const {
  const Dims shape = held_grid(module, block);
  if (stored_ == nullptr) {
    const std::string name = module.tensor("weight_scale");
    const float deviation = deviation_of(layout_->held_dtype());
    return made(name, shape, {}, [=](const WeightSource& source, const Tensor& whole) {
      const auto normal = read_vector<float>(source, name, kFloat32, shape.product());
      write_floats(whole, [&](int64_t row, int64_t column) { return normal[row * shape[1] + column] / deviation; });
    });
  }
  if (layout_->scales.empty()) {
    const std::string name = module.tensor("weight");
    return made(name, shape, {{name, module.shape}}, [module](const WeightSource& source, const Tensor& whole) {
      scale_rows(source, module,
                 [&](int64_t row, const std::vector<float>& /*values*/, float s) { whole.data<float>()[row] = s; });
    });
  }
  const Dims grid = layout_->grid(module.shape);
  const std::string name = module.tensor(layout_->scales);
  const auto make = [layout = layout_, name, grid, block](const WeightSource& source, const Tensor& whole) {
    const auto stored = read_vector<float>(source, name, kFloat32, grid.product());
    require(std::ranges::all_of(stored, [](float scale) { return std::isfinite(scale); }),
            "tensor {} holds a scale that is not finite", name);
    write_floats(whole, [&](int64_t row, int64_t column) {
      const int64_t i = stored_index(row, block.rows, layout->block_rows);
      const int64_t j = stored_index(column, block.columns, layout->group_size);
      return stored[layout->is_transposed ? j * grid[0] + i : i * grid[1] + j];
    });
  };
  return made(name, shape, {floats(name, as_stored(*layout_, grid))}, make);
}

Weight::Part Recipes::zeros(const LinearModule& module, HeldBlock block) const {
  const PackedIntegers packed = layout_->zeros.value();
  const Dims shape = held_grid(module, block);
  if (stored_ == nullptr) return {module.tensor(packed.tensor), shape};
  const Recipe::Ingredient words = words_of(*layout_, packed, module, layout_->grid(module.shape));
  const auto make = [layout = layout_, packed, words, shape, block](const WeightSource& source, const Tensor& whole) {
    const Unpacked stored(source, *layout, packed, words);
    parallel_rows(shape[0], shape[1], [&](int64_t row) {
      for (int64_t i = 0; i < shape[1]; ++i) {
        const uint32_t zero = stored.at(stored_index(row, block.rows, layout->block_rows),
                                        stored_index(i, block.columns, layout->group_size));
        whole.data<int8_t>()[row * shape[1] + i] = static_cast<int8_t>(zero - (1U << (layout->bits - 1)));
      }
    });
  };
  return made(words.name, shape, {words}, make);
}

Weight::Part Recipes::order(std::span<const LinearModule> modules) const {
  const std::string name = modules.front().tensor(layout_->group_indices);
  const int64_t inputs = modules.front().shape[1];
  if (stored_ == nullptr) {
    return made(name, {1, inputs}, {}, [=](const WeightSource& source, const Tensor& whole) {
      const auto keys = read_vector<uint32_t>(source, name, kInt32, inputs);
      const std::span<int32_t> order(whole.data<int32_t>(), inputs);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {}, [&](int32_t input) { return keys[input]; });
    });
  }
  Ingredients ingredients;
  for (const LinearModule& module : modules) ingredients.push_back(group_indices(*layout_, module));
  const auto make = [layout = layout_, all = std::vector(modules.begin(), modules.end())](const WeightSource& source,
                                                                                          const Tensor& whole) {
    const std::vector<int32_t> order = read_order(source, *layout, all.front());
    for (const LinearModule& other : std::span(all).subspan(1)) {
      require(read_order(source, *layout, other) == order, "{} and {} must have the same {}", all.front().name,
              other.name, layout->group_indices);
    }
    std::ranges::copy(order, whole.data<int32_t>());
  };
  return made(name, {1, inputs}, std::move(ingredients), make);
}

Weight::Part Recipes::input_scale(std::span<const LinearModule> modules) const {
  // Dummy activations stay within 448 of these.
  constexpr float kDummyScale = 0.05F;
  Ingredients ingredients;
  for (size_t i = 0; stored_ != nullptr && i < modules.size(); ++i) {
    ingredients.push_back(floats(modules[i].tensor(layout_->input_scale), {1, 1}));
  }
  const auto make = [ingredients](const WeightSource& source, const Tensor& whole) {
    float greatest = ingredients.empty() ? kDummyScale : 0;
    for (const Recipe::Ingredient& stored : ingredients) {
      const float scale = read_vector<float>(source, stored.name, kFloat32, 1).front();
      require(std::isfinite(scale) && scale >= 0, "tensor {} must be a positive scale, got {}", stored.name, scale);
      greatest = std::max(greatest, scale);
    }
    require(greatest > 0, "tensor {} is 0, so it was never calibrated", ingredients.empty() ? "" : ingredients[0].name);
    *whole.data<float>() = greatest;
  };
  return made(modules.front().tensor(layout_->input_scale), {1}, ingredients, make);
}

}  // namespace tenon
