// The quant_method fp8: Qwen's and DeepSeek's blocks, or one scale for each tensor.
#include "models/quantization/methods.h"
#include "models/quantization/module_patterns.h"
#include "models/quantization/scaled_quantization.h"
#include "models/quantization/stacked_experts.h"

namespace tenon {
namespace {

const char* key_of_skipped(const Settings& config) {
  return config.has("ignored_layers") ? "ignored_layers" : "modules_to_not_convert";
}

class Fp8 final : public ScaledQuantization {
 public:
  Fp8(const Settings& config, StoredWeights* stored)
      : ScaledQuantization(stored), skipped_(config.words(key_of_skipped(config))) {
    read_choice(config, "fmt", {"e4m3"});
    read_choice(config, "scale_fmt", {"float"});
    const bool has_blocks = config.has("weight_block_size");
    const Dims block = has_blocks ? read_block(config, "weight_block_size") : Dims{0, 0};
    const bool is_static = read_choice(config, "activation_scheme", {"dynamic", "static"}) == "static";
    layout_ = {.block_rows = block[0], .group_size = block[1]};
    layout_.input = is_static ? InputScaling::kFixed : has_blocks ? InputScaling::kPerGroup : InputScaling::kPerToken;
    for (const int64_t size : block) keep_whole(size);
    if (stored != nullptr) unstack_experts(*stored, "_scale_inv");
  }

 private:
  std::optional<Layout> layout_of(const LinearModule& module) const override {
    const bool is_quantized = stored() != nullptr ? has_narrow_weight(module) || has(module, "weight_scale_inv")
                                                  : is_usually_quantized(module) && !is_named_in(skipped_, module.name);
    if (!is_quantized) return {};
    Layout layout = layout_;
    // Whatever its name, it multiplies the weight.
    layout.scales = has(module, "weight_scale") ? "weight_scale" : "weight_scale_inv";
    if (layout.input == InputScaling::kFixed) {
      layout.input_scale = has(module, "activation_scale") ? "activation_scale" : "input_scale";
    }
    return layout;
  }

  Layout layout_;
  std::vector<std::string> skipped_;
};

class Fp8AtLoad final : public ScaledQuantization {
 public:
  Fp8AtLoad(const StoredWeights* stored, std::vector<std::string> skipped)
      : ScaledQuantization(stored), skipped_(std::move(skipped)) {}

 private:
  std::optional<Layout> layout_of(const LinearModule& module) const override {
    if (!is_usually_quantized(module) || is_named_in(skipped_, module.name)) return {};
    return Layout{.input = InputScaling::kPerToken};
  }

  std::vector<std::string> skipped_;
};

}  // namespace

std::unique_ptr<Quantization> open_fp8(const Settings& config, StoredWeights* stored) {
  return std::make_unique<Fp8>(config, stored);
}

std::unique_ptr<Quantization> fp8_at_load(const StoredWeights* stored) {
  return std::make_unique<Fp8AtLoad>(stored, std::vector<std::string>{});
}

std::unique_ptr<Quantization> fp8_at_load(const Settings& config, const StoredWeights& stored) {
  const char* key = key_of_skipped(config);
  std::vector<std::string> skipped = config.words(key);
  for (const std::string& name : skipped) {
    // A layer's experts are quantised as one, and is_named_in reads no patterns.
    require(
        name.find("experts.") == std::string::npos && name.find_first_of(R"(*+?|^$\[({)") == std::string::npos,
        "quantization is 'fp8', but {} in {} has '{}', and neither a pattern nor a part of a layer's experts can be "
        "left plain while loading; change that list, or leave the option out",
        key, config.file(), name);
  }
  return std::make_unique<Fp8AtLoad>(&stored, std::move(skipped));
}

}  // namespace tenon
