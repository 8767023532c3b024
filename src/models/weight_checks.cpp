#include "models/weight_checks.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "models/quantization/cache_scales.h"

namespace tenon {
namespace {

/// Buffers that follow from the config, and Transformer Engine's state for training.
constexpr auto kBufferEndings =
    std::to_array<std::string_view>({"rotary_emb.inv_freq", "rotary_emb.original_inv_freq", "rotary_emb.cos_cached",
                                     "rotary_emb.sin_cached", "position_ids", "._extra_state"});

/// Heads that read the decoder's output, and that the next token does not depend on.
constexpr auto kOtherHeads = std::to_array<std::string_view>(
    {"score.", "classifier.", "qa_outputs.", "v_head.", "value_head.", "medusa_head.", "mtp."});

bool is_other_head(std::string_view name) {
  return std::ranges::any_of(kOtherHeads, [&](std::string_view head) { return name.starts_with(head); });
}

/// Such layers predict further tokens, or were cut off by hf_overrides.
bool is_past_last_layer(std::string_view name, int64_t num_layers) {
  constexpr std::string_view kLayers = "layers.";
  if (!name.starts_with(kLayers)) return false;
  int64_t layer = 0;
  std::from_chars(name.data() + kLayers.size(), name.data() + name.size(), layer);
  return layer >= num_layers;
}

bool is_elsewhere(std::string_view name, int64_t num_layers) {
  return is_other_head(name) || is_past_last_layer(name, num_layers);
}

/// AutoGPTQ saved a bias of zeros for each module that had none.
bool is_idle_bias(const std::string& name, const StoredWeights& stored) {
  constexpr std::string_view kBias = ".bias";
  if (!name.ends_with(kBias) || !stored.contains(name.substr(0, name.size() - kBias.size()) + ".qweight")) return false;
  const StoredTensor& bias = stored.at(name);
  std::string bytes(bias.bytes, '\0');
  bias.source->read(bytes.data(), bias.offset, bias.bytes);
  return bytes.find_first_not_of('\0') == std::string::npos;
}

bool is_scale(std::string_view name) {
  return name.find("_scale") != std::string_view::npos || name.ends_with(".scales");
}

/// The weight that seems to be missing may be stored in a quantised form that is not read.
void refuse_unread_form(const std::string& missing, const WeightTable& table, int64_t num_layers,
                        const StoredWeights& stored) {
  std::set<std::string> wanted;
  for (const Weight& weight : table) {
    for (const Weight::Part& part : weight.parts) {
      for (const Recipe::Ingredient& each : weight.ingredients(part)) wanted.insert(bare_name(each.name));
    }
  }
  for (const auto& [name, tensor] : stored.tensors()) {
    require(!is_scale(name) || wanted.contains(name) || is_cache_scale(name) || is_elsewhere(name, num_layers),
            "{}: tensor {} is missing, and {} is the scale of a quantised form that config.json does not describe or "
            "that Tenon does not read",
            tensor.source->file, missing, tensor.name);
  }
}

[[noreturn]] void refuse_unused(const StoredTensor& tensor) {
  require(!is_scale(tensor.name),
          "{}: tensor {} is a quantisation scale that config.json gives no use, and answers could be wrong without it",
          tensor.source->file, tensor.name);
  refuse("{}: tensor {} has no place in the model that the config describes, and answers could be wrong without it{}",
         tensor.source->file, tensor.name,
         tensor.name.ends_with("_proj.bias") ? "; config.json may lack attention_bias or mlp_bias" : "");
}

}  // namespace

bool is_buffer(std::string_view name) {
  return std::ranges::any_of(kBufferEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

void match_weights(const WeightTable& table, int64_t num_layers, StoredWeights& stored, const Warn& warn) {
  std::set<std::string> used;
  for (const Weight& weight : table) {
    if (weight.stacked && stored.contains(weight.stacked->name)) {
      std::vector<NamedShape> parts;
      parts.reserve(weight.parts.size());
      for (const Weight::Part& part : weight.parts) parts.push_back({part.name, part.shape});
      stored.expect(weight.stacked->name, weight.stacked->shape);
      stored.split(weight.stacked->name, parts);
    }
    for (const Weight::Part& part : weight.parts) {
      for (const auto& [name, shape, dtype] : weight.ingredients(part)) {
        if (!stored.contains(name)) refuse_unread_form(name, table, num_layers, stored);
        stored.expect(name, shape, dtype);
        used.insert(bare_name(name));
      }
    }
  }

  std::vector<std::string_view> passed_over;
  std::vector<std::string_view> cache_scales;
  for (const auto& [name, tensor] : stored.tensors()) {
    if (used.contains(name) || is_buffer(name) || is_idle_bias(name, stored)) continue;
    const bool is_passed_over = is_elsewhere(name, num_layers);
    if (!is_passed_over && !is_cache_scale(name)) refuse_unused(tensor);
    (is_passed_over ? passed_over : cache_scales).push_back(tensor.name);
  }
  if (!cache_scales.empty()) {
    warn(text("{} scales such as {} are not used: they are for layers that keep a KV cache with kv_cache_dtype=\"fp8\"",
              cache_scales.size(), cache_scales.front()));
  }
  if (!passed_over.empty()) {
    warn(text("config.json has no use for {} of the checkpoint's tensors, such as {}", passed_over.size(),
              passed_over.front()));
  }
}

}  // namespace tenon
