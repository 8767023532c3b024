#include "models/quantization/scaled_quantization.h"

#include <algorithm>
#include <numeric>

#include "checkpoint/stored_float.h"
#include "models/quantization/recipes.h"
#include "models/quantization/scaled_products.h"
#include "ops/quantized_matrix.h"

namespace tenon {
namespace {

/// The greatest block that divides a stored one, the modules, and each rank's share of them.
HeldBlock held_block(const Layout& layout, std::span<const LinearModule> modules) {
  const int64_t inputs = modules.front().shape[1];
  const bool has_groups = layout.grid(modules.front().shape)[1] > 1;
  Dims block = {std::max<int64_t>(layout.block_rows, 1), has_groups ? layout.group_size : inputs};
  for (const LinearModule& module : modules) {
    for (int axis = 0; axis < (has_groups ? 2 : 1); ++axis) {
      block[axis] = std::gcd(block[axis], module.shape[axis]);
      if (!module.share || module.share_axis != axis) continue;
      block[axis] = std::gcd(block[axis], std::gcd(module.share->start, module.share->padded_length));
    }
  }
  const LinearModule& first = modules.front();
  const int64_t multiple = has_groups ? ops::QuantizedMatrix::kGroupMultiple : layout.values ? 8 : 1;
  const int64_t held = first.held_shape()[1];
  require(block[1] % multiple == 0 && held % multiple == 0,
          "{} has {} inputs{} in groups of {}, but Tenon runs this format on multiples of {}", first.name, inputs,
          held != inputs ? text(", {} for each rank of tensor_parallel_size,", held) : "",
          has_groups ? layout.group_size : inputs, multiple);
  return {block[0], block[1]};
}

/// Gives `part` the module's share, where one of its elements stands for this many weights.
Weight::Part shared_as(const LinearModule& module, Weight::Part part, HeldBlock per_element) {
  if (!module.share) return part;
  const int64_t size = module.share_axis == 0 ? per_element.rows : per_element.columns;
  part.share = {module.share->start / size, module.share->length / size, module.share->padded_length / size};
  part.share_axis = module.share_axis;
  return part;
}

/// Scales keep the dtype that they are stored in, since another would round them.
DType scale_dtype(const Layout& layout, const LinearModule& module, const StoredWeights* stored) {
  if (!layout.values) return DType::kFloat32;
  if (stored == nullptr) return DType::kFloat16;
  const StoredFloat* type = StoredFloat::named(stored->at(module.tensor(layout.scales)).type);
  return type != nullptr ? type->dtype.value_or(DType::kFloat32) : DType::kFloat32;
}

/// Each `modules_per_order` neighbours share the order of their inputs.
ScaledWeights declare_weights(const Scope& scope, const Layout& layout, const StoredWeights* stored,
                              std::span<const LinearModule> modules, size_t modules_per_order,
                              const std::optional<Weight::Part>& stacked = {}) {
  const Recipes recipes(layout, stored);
  const HeldBlock block = held_block(layout, modules);
  const bool has_groups = block.columns < modules.front().shape[1];
  const HeldBlock per_value{1, ops::QuantizedMatrix::per_element(layout.held_dtype())};
  DType of_scales = scale_dtype(layout, modules.front(), stored);
  std::vector<Weight::Part> values;
  std::vector<Weight::Part> scales;
  std::vector<Weight::Part> zeros;
  std::vector<Weight::Part> orders;
  for (size_t i = 0; i < modules.size(); ++i) {
    const LinearModule& module = modules[i];
    const bool cuts_inputs = module.share_axis == 1;
    const auto by_block = [&](Weight::Part part) {
      return cuts_inputs && !has_groups ? part : shared_as(module, std::move(part), block);
    };
    values.push_back(shared_as(module, recipes.values(module), per_value));
    scales.push_back(by_block(recipes.scales(module, block)));
    if (scale_dtype(layout, module, stored) != of_scales) of_scales = DType::kFloat32;
    if (layout.zeros) zeros.push_back(by_block(recipes.zeros(module, block)));
    if (!layout.scatters_groups || i % modules_per_order != 0) continue;
    orders.push_back(recipes.order(modules.subspan(i, modules_per_order)));
    if (cuts_inputs) orders.back() = shared_as(module, orders.back(), {1, 1});
  }
  ScaledWeights weights{.name = modules.front().name, .input = layout.input};
  weights.values = scope.weight(layout.held_dtype(), std::move(values), layout.scales.empty() ? stacked : std::nullopt);
  weights.scales = scope.weight(of_scales, std::move(scales));
  if (layout.zeros) weights.zeros = scope.weight(DType::kInt8, std::move(zeros));
  if (layout.scatters_groups) weights.order = scope.weight(DType::kInt32, std::move(orders));
  if (layout.input == InputScaling::kFixed) {
    weights.input_scale = scope.weight(DType::kFloat32, {recipes.input_scale(modules)});
  }
  return weights;
}

std::vector<int32_t> read_groups(const StoredWeights& stored, const LinearModule& module, std::string_view tensor) {
  stored.expect(module.tensor(tensor), {module.shape[1]}, DType::kInt32);
  return read_vector<int32_t>(stored, module.tensor(tensor), DType::kInt32, module.shape[1]);
}

/// Where a gate and its up were quantised as one matrix, a block may span both.
void refuse_shared_blocks(const StoredWeights& stored, const Layout& layout, const LinearModule& gate,
                          const LinearModule& up) {
  if (layout.block_rows <= 1 || gate.shape[0] % layout.block_rows == 0) return;
  const StoredTensor& scales = stored.at(gate.tensor(layout.scales));
  require(scales.name != stored.at(up.tensor(layout.scales)).name,
          "{}: tensor {} stacks gates and ups of {} rows, which are not whole blocks of {}", scales.source->file,
          scales.name, gate.shape[0], layout.block_rows);
}

std::string format_without_order(const std::optional<Layout>& layout) {
  if (!layout) return {};
  return text("{} {} {} {} {} {} {} {} {}", layout->held_dtype(), layout->zeros.has_value(), layout->scales,
              layout->block_rows, layout->group_size, layout->group_indices, layout->weight_shape,
              static_cast<int>(layout->input), layout->input_scale);
}

}  // namespace

std::string ScaledQuantization::format_of(const LinearModule& module) const {
  const std::optional<Layout> layout = layout_of(module);
  std::string format = format_without_order(layout);
  if (layout && layout->scatters_groups && stored_ != nullptr) {
    const std::vector<int32_t> groups = read_groups(*stored_, module, layout->group_indices);
    format.append(reinterpret_cast<const char*>(groups.data()), groups.size() * sizeof(int32_t));
  }
  return format;
}

std::shared_ptr<const QuantizedLinear> ScaledQuantization::declare(const Scope& scope,
                                                                   std::span<const LinearModule> modules) const {
  const Layout layout = layout_of(modules.front()).value();
  LinearModule first = modules.front();
  if (!layout.scatters_groups || first.share_axis == 0 || scope.shard().num_ranks() == 1) {
    return scaled_linear(declare_weights(scope, layout, stored_, modules, modules.size()), /*gathered_from=*/{});
  }
  // A rank's inputs lie in all the groups. So it gets whole groups instead, and their inputs from the other ranks.
  first.share = scope.shard().cut(first.shape[1]);
  return scaled_linear(declare_weights(scope, layout, stored_, {&first, 1}, 1), scope.shard());
}

// Every expert must be stored as the first is. One that is not lacks a tensor, or has one that is not read.
std::shared_ptr<const QuantizedMixture> ScaledQuantization::declare(const Scope& scope,
                                                                    const ExpertModules& gates_and_ups,
                                                                    const ExpertModules& downs) const {
  const std::optional<Layout> gate = layout_of(gates_and_ups.modules[0]);
  const std::optional<Layout> up = layout_of(gates_and_ups.modules[1]);
  const std::optional<Layout> down = layout_of(downs.modules[0]);
  if (!gate && !up && !down) return nullptr;
  require(gate && down && format_without_order(gate) == format_without_order(up) && gate->input == down->input,
          "{} is not quantised as the other two modules of its expert are, which Tenon does not run",
          gates_and_ups.modules[0].name);
  require(!down->scatters_groups || scope.shard().num_ranks() == 1,
          "{} has scattered groups (desc_act, or actorder group), so experts need tensor_parallel_size=1",
          downs.modules[0].name);
  if (stored_ != nullptr) refuse_shared_blocks(*stored_, *gate, gates_and_ups.modules[0], gates_and_ups.modules[1]);
  const ScaledWeights first = declare_weights(scope, *gate, stored_, gates_and_ups.modules, 2, gates_and_ups.stacked);
  return scaled_mixture(downs.num_experts, first,
                        declare_weights(scope, *down, stored_, downs.modules, 1, downs.stacked));
}

bool ScaledQuantization::has(const LinearModule& module, std::string_view tensor) const {
  return stored_ != nullptr && stored_->contains(module.tensor(tensor));
}

bool ScaledQuantization::has_narrow_weight(const LinearModule& module) const {
  return has(module, "weight") && stored_->at(module.tensor("weight")).type.starts_with("F8");
}

bool ScaledQuantization::scatters_groups(const LinearModule& module, std::string_view group_indices) const {
  return has(module, group_indices) && !std::ranges::is_sorted(read_groups(*stored_, module, group_indices));
}

void ScaledQuantization::keep_whole(int64_t size) {
  constexpr int64_t kLargestGranule = 1024;
  if (size > 0 && std::lcm(granule_, size) <= kLargestGranule) granule_ = std::lcm(granule_, size);
}

bool is_usually_quantized(const LinearModule& module) {
  return module.name.ends_with("_proj") || module.name.ends_with("_proj_qkv") || module.name.ends_with("_proj_z");
}

}  // namespace tenon
