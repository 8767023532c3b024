// The format of llm-compressor. Each of its config_groups gives a scheme to the modules that its targets name.
#include <algorithm>
#include <map>

#include "models/quantization/methods.h"
#include "models/quantization/module_patterns.h"
#include "models/quantization/scaled_quantization.h"
#include "models/quantization/stacked_experts.h"

namespace tenon {
namespace {

constexpr std::string_view kRegexMark = "re:";

void read_strategy(const Settings& weights, Layout& layout) {
  const std::string strategy = read_choice(weights, "strategy", {"tensor", "channel", "group", "block"});
  if (strategy == "tensor") layout.block_rows = 0;
  if (strategy == "group") layout.group_size = weights.size("group_size");
  if (strategy != "block") return;
  const Dims block = read_block(weights, "block_structure");
  layout.block_rows = block[0];
  layout.group_size = block[1];
}

InputScaling read_input_scaling(const Settings& group, const Layout& layout) {
  if (!group.has("input_activations")) return InputScaling::kNone;
  const Settings inputs = group.object("input_activations");
  group.refuse_if(layout.values || inputs.word("type", "int") != "float" || inputs.size("num_bits", 8) != 8 ||
                      !inputs.flag("symmetric", true),
                  "input_activations", "plain activations, or symmetric FP8 ones with FP8 weights");
  if (!inputs.flag("dynamic")) {
    read_choice(inputs, "strategy", {"tensor"});
    return InputScaling::kFixed;
  }
  // One scale for a whole batch would make an answer depend on the others, so each token gets its own.
  if (read_choice(inputs, "strategy", {"tensor", "token", "group"}) != "group") return InputScaling::kPerToken;
  inputs.refuse_if(inputs.size("group_size") != layout.group_size, "group_size", "activations in the weights' groups");
  return InputScaling::kPerGroup;
}

Layout read_layout(const Settings& config, const Settings& group) {
  const Settings weights = group.object("weights");
  const bool is_float8 = read_choice(weights, "type", {"int", "float"}) == "float";
  const Settings& with_format = group.has("format") ? group : config;
  is_float8 ? read_choice(with_format, "format", {"float-quantized", "naive-quantized", "mixed-precision"})
            : read_choice(with_format, "format", {"pack-quantized", "mixed-precision"});
  const int64_t bits = weights.size("num_bits", 8);
  weights.refuse_if(bits != 8 && (is_float8 || bits != 4), "num_bits", "integers of 4 or 8 bits, and floats of 8");
  weights.refuse_if(weights.flag("dynamic"), "dynamic", "weights with stored scales");
  const bool is_symmetric = weights.flag("symmetric", true);
  weights.refuse_if(is_float8 && !is_symmetric, "symmetric", "symmetric FP8");
  weights.refuse_if(weights.has("sub_block_structure"), "sub_block_structure", "one level of scales");
  group.refuse_if(group.has("output_activations"), "output_activations", "plain outputs");

  Layout layout{.bits = static_cast<int>(bits), .scales = "weight_scale"};
  if (!is_float8) layout.values = PackedIntegers{.tensor = "weight_packed"};
  if (!is_symmetric) layout.zeros = PackedIntegers{.tensor = "weight_zero_point", .packed_axis = 0};
  read_strategy(weights, layout);
  layout.input = read_input_scaling(group, layout);
  if (layout.input == InputScaling::kFixed) layout.input_scale = "input_scale";
  return layout;
}

void check_cache_scheme(const Settings& scheme) {
  constexpr std::string_view kSupported = "a KV cache in symmetric FP8 with stored scales";
  scheme.refuse_if(scheme.word("type", "int") != "float", "type", kSupported);
  scheme.refuse_if(scheme.size("num_bits", 8) != 8, "num_bits", kSupported);
  scheme.refuse_if(!scheme.flag("symmetric", true), "symmetric", kSupported);
  scheme.refuse_if(scheme.flag("dynamic"), "dynamic", kSupported);
  read_choice(scheme, "strategy", {"tensor", "attn_head"});
}

bool is_name_of(const std::string& target, const std::string& module) { return bare_name(target) == bare_name(module); }

bool is_pattern_of(const std::string& target, const std::string& module) {
  return target.starts_with(kRegexMark) && matches_regex(target.substr(kRegexMark.size()), module);
}

bool is_class_of(const std::string& target, const std::string& /*module*/) { return target == "Linear"; }

class CompressedTensors final : public ScaledQuantization {
 public:
  CompressedTensors(const Settings& config, StoredWeights* stored)
      : ScaledQuantization(stored), ignored_(config.words("ignore")) {
    // The dense format only records how many of the weights happen to be zero.
    const Settings sparsity = config.object("sparsity_config");
    config.refuse_if(!sparsity.is_empty() && sparsity.word("format", "") != "dense", "sparsity_config",
                     "weights that are stored densely");
    config.refuse_if(!config.object("transform_config").is_empty(), "transform_config",
                     "compressed-tensors without it");
    const Settings groups = config.object("config_groups");
    const Settings cache = config.object("kv_cache_scheme");
    if (!cache.is_empty()) check_cache_scheme(cache);
    config.expect(!groups.is_empty() || !cache.is_empty(), "config_groups", "an object with a group");
    for (const std::string& name : groups.keys()) {
      const Settings group = groups.object(name.c_str());
      groups.refuse_if(!group.has("weights"), name.c_str(), "groups that quantise weights");
      const Layout layout = read_layout(config, group);
      for (const std::string& target : group.words("targets")) targets_[target] = layouts_.size();
      layouts_.push_back(layout);
      keep_whole(layout.block_rows);
      keep_whole(layout.group_size);
    }
    if (stored != nullptr) unstack_experts(*stored, "_scale");
  }

 private:
  /// False only if the stored tensors rule the layout out.
  bool may_have(const LinearModule& module, const Layout& layout) const {
    if (stored() == nullptr || !has(module, "weight_scale")) return true;
    if (layout.values.has_value() != has(module, "weight_packed")) return false;
    const auto shape_of = [&](std::string_view tensor) { return stored()->at(module.tensor(tensor)).shape; };
    const Dims words = {module.shape[0], ceil_div(module.shape[1], 32 / layout.bits)};
    const Dims grid = layout.grid(module.shape);
    const Dims scales = shape_of("weight_scale");
    return (!layout.values || shape_of("weight_packed") == words) &&
           (scales == grid || (scales.size() != 2 && grid[1] == 1)) &&
           layout.zeros.has_value() == has(module, "weight_zero_point") &&
           layout.input_scale.empty() != has(module, "input_scale");
  }

  /// Targets are read only where the tensors leave a choice, since not every pattern of Python's can be.
  const Layout* group_of(const LinearModule& module) const {
    std::vector<const Layout*> possible;
    for (const Layout& layout : layouts_) {
      if (may_have(module, layout)) possible.push_back(&layout);
    }
    if (possible.empty()) {  // Its own group then gives the clearest error.
      for (const Layout& layout : layouts_) possible.push_back(&layout);
    }
    const auto is_like_first = [&](const Layout* layout) { return *layout == *possible.front(); };
    if (stored() != nullptr && !possible.empty() && std::ranges::all_of(possible, is_like_first))
      return possible.front();
    // As in compressed-tensors: a name, then the alphabetically first pattern, then a class.
    for (const auto names : {is_name_of, is_pattern_of, is_class_of}) {
      for (const auto& [target, index] : targets_) {
        if (std::ranges::count(possible, &layouts_[index]) > 0 && names(target, module.name)) return &layouts_[index];
      }
    }
    return nullptr;
  }

  bool is_quantized(const LinearModule& module) const {
    if (stored() != nullptr)
      return has(module, "weight_packed") || has(module, "weight_scale") || has_narrow_weight(module);
    return is_usually_quantized(module) && std::ranges::none_of(ignored_, [&](const std::string& target) {
             return is_name_of(target, module.name) || is_pattern_of(target, module.name);
           });
  }

  std::optional<Layout> layout_of(const LinearModule& module) const override {
    if (!is_quantized(module)) return {};
    const Layout* group = group_of(module);
    require(group != nullptr || stored() == nullptr, "{} is quantised, but no targets of config_groups name it",
            module.name);
    if (group == nullptr) return {};
    Layout layout = *group;
    if (!layout.values) return layout;
    if (has(module, "weight_shape")) layout.weight_shape = "weight_shape";
    layout.scatters_groups = has(module, "weight_g_idx");
    if (layout.scatters_groups) layout.group_indices = "weight_g_idx";
    return layout;
  }

  std::vector<std::string> ignored_;
  std::vector<Layout> layouts_;            ///< One for each group.
  std::map<std::string, size_t> targets_;  ///< With the index of their layouts.
};

}  // namespace

std::unique_ptr<Quantization> open_compressed_tensors(const Settings& config, StoredWeights* stored) {
  return std::make_unique<CompressedTensors>(config, stored);
}

}  // namespace tenon
