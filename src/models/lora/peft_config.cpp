#include "models/lora/peft_config.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "checkpoint/settings.h"
#include "core/check.h"
#include "core/json.h"
#include "models/quantization/module_patterns.h"

namespace tenon {
namespace {

constexpr int64_t kLargestPeftConfig = 1 << 20;
constexpr size_t kMostPeftPatterns = 4096;

/// Those that are read below, then those that matter only in training.
constexpr auto kKnownPeftSettings = std::to_array<std::string_view>({"peft_type",
                                                                     "task_type",
                                                                     "r",
                                                                     "lora_alpha",
                                                                     "rank_pattern",
                                                                     "alpha_pattern",
                                                                     "use_rslora",
                                                                     "bias",
                                                                     "init_lora_weights",
                                                                     "target_modules",
                                                                     "exclude_modules",
                                                                     "layers_to_transform",
                                                                     "auto_mapping",
                                                                     "base_model_name_or_path",
                                                                     "revision",
                                                                     "peft_version",
                                                                     "inference_mode",
                                                                     "runtime_config",
                                                                     "layers_pattern",
                                                                     "lora_dropout",
                                                                     "fan_in_fan_out",
                                                                     "megatron_core",
                                                                     "qalora_group_size",
                                                                     "ensure_weight_tying",
                                                                     "loftq_config",
                                                                     "eva_config",
                                                                     "corda_config",
                                                                     "astra_config",
                                                                     "lora_ga_config"});

std::string_view what_is_lacking(std::string_view setting) {
  if (setting == "use_dora") return "LoRA, but not DoRA";
  if (setting == "modules_to_save") return "adapters that replace no whole module";
  if (setting == "target_parameters") return "adapters of linear modules, and none of experts or their router";
  return "plain LoRA";
}

// PEFT gains variants with most releases, so any setting that is not known to be harmless must be off.
void refuse_peft_variants(const Json& json, const Settings& config) {
  config.refuse_if(config.word("peft_type", "LORA") != "LORA", "peft_type", "LORA");
  config.refuse_if(config.word("task_type", "CAUSAL_LM") != "CAUSAL_LM", "task_type", "CAUSAL_LM");
  config.refuse_if(config.word("bias", "none") != "none", "bias", "adapters that leave the biases alone");
  if (config.has("init_lora_weights") && !json["init_lora_weights"].is_boolean()) {
    const std::string method = config.word("init_lora_weights");
    config.refuse_if(method != "gaussian" && method != "eva" && method != "orthogonal", "init_lora_weights",
                     "adapters of unchanged base weights; have PEFT convert this one to plain LoRA");
  }
  for (const auto& [key, value] : json.items()) {
    const bool is_off = value.empty() || (value.is_boolean() && !value.get<bool>());
    config.refuse_if(!is_off && std::ranges::count(kKnownPeftSettings, key) == 0, key.c_str(), what_is_lacking(key));
  }
}

/// As PEFT matches it: the pattern must cover the name from a dot, or from its start, to its end.
PeftConfig::Matcher module_matcher(const std::string& pattern, const std::string& origin) {
  if (pattern.find_first_of("\\^$|?*+()[]{}") != std::string::npos) {
    return compile_regex(text("(.*\\.)?({})$", pattern), origin);
  }
  // Some adapters name each of hundreds of modules, for which regular expressions would take seconds.
  return [pattern](const std::string& module) {
    if (module.size() < pattern.size()) return false;
    const size_t start = module.size() - pattern.size();
    return (start == 0 || module[start - 1] == '.') &&
           std::ranges::equal(pattern, std::string_view(module).substr(start),
                              [](char wanted, char found) { return wanted == '.' || wanted == found; });
  };
}

/// A list holds the ends of names, and a string is a pattern for the whole name. Null if the setting cannot be checked.
PeftConfig::Matcher read_modules(const Json& json, const Settings& config, const char* key) {
  if (!config.has(key)) return nullptr;
  if (json[key].is_string()) {
    const std::string pattern = text("({})$", config.word(key));
    if (config.word(key) == "all-linear" || !is_cheap_regex(pattern)) return nullptr;
    return compile_regex(pattern, text("{}: {}", config.file(), key));
  }
  std::vector<std::string> ends = config.words(key);
  for (std::string& end : ends) end = text(".{}", end);
  return [ends](const std::string& module) {
    return std::ranges::any_of(ends, [dotted = "." + module](const std::string& end) { return dotted.ends_with(end); });
  };
}

/// The first number in a module's name.
std::optional<int64_t> layer_of(const std::string& module) {
  for (size_t dot = module.find('.'); dot != std::string::npos; dot = module.find('.', dot + 1)) {
    int64_t layer = 0;
    if (std::from_chars(&module[dot + 1], module.data() + module.size(), layer).ec == std::errc()) return layer;
  }
  return {};
}

/// `read(settings, key)` gives one value.
template <class Read>
PeftConfig::Patterned read_patterned(const Settings& config, const std::string& source, const char* key,
                                     const char* patterns_key, const Read& read) {
  constexpr double kPeftDefault = 8;
  PeftConfig::Patterned result{config.has(key) ? read(config, key) : kPeftDefault, {}};
  const Settings patterns = config.object(patterns_key);
  const std::vector<std::string> keys = patterns.keys();
  require(keys.size() <= kMostPeftPatterns, "{}: {} has more than {} entries", config.file(), patterns_key,
          kMostPeftPatterns);
  // The parser sorts keys, but their order in the file decides between patterns that overlap.
  const size_t start = source.find(text("\"{}\"", patterns_key));
  std::vector<std::pair<size_t, std::string>> in_order;
  in_order.reserve(keys.size());
  for (const std::string& pattern : keys) {
    in_order.emplace_back(source.find(Json(pattern).dump(-1, ' ', /*ensure_ascii=*/true), start), pattern);
  }
  std::ranges::sort(in_order);
  for (const auto& [place, pattern] : in_order) {
    result.patterns.emplace_back(module_matcher(pattern, text("{}: {}", config.file(), patterns_key)),
                                 read(patterns, pattern.c_str()));
  }
  return result;
}

}  // namespace

PeftConfig::PeftConfig(const std::filesystem::path& file) {
  const File opened(file);
  require(opened.size() <= kLargestPeftConfig, "{} has {} bytes, which is more than the limit of {}", opened.name(),
          opened.size(), kLargestPeftConfig);
  const std::string source = read_json_text(opened, 0, opened.size());
  const Json json = parse_json_object(source, opened.name());
  const Settings config = Settings::of(json, opened.name());
  refuse_peft_variants(json, config);
  rank_ = read_patterned(config, source, "r", "rank_pattern",
                         [](const Settings& from, const char* key) { return static_cast<double>(from.size(key)); });
  alpha_ = read_patterned(config, source, "lora_alpha", "alpha_pattern",
                          [](const Settings& from, const char* key) { return from.positive_or(key, 0); });
  use_rslora_ = config.flag("use_rslora");
  is_target_ = read_modules(json, config, "target_modules");
  is_excluded_ = read_modules(json, config, "exclude_modules");
  if (config.has("layers_to_transform") && config.has("target_modules") && json["target_modules"].is_array()) {
    layers_ = config.integers("layers_to_transform");
    targets_in_any_layer_ = config.words("target_modules");
  }
}

std::optional<std::string_view> PeftConfig::setting_that_omits(const std::string& module) const {
  if (is_excluded_ && is_excluded_(module)) return "exclude_modules";
  if (is_target_ && !is_target_(module)) return "target_modules";
  if (layers_.empty() || std::ranges::count(targets_in_any_layer_, module) > 0) return {};
  if (std::ranges::count(layers_, layer_of(module)) == 0) return "layers_to_transform";
  return {};
}

double PeftConfig::Patterned::of(const std::string& module) const {
  const auto found = std::ranges::find_if(patterns, [&](const auto& pattern) { return pattern.first(module); });
  return found != patterns.end() ? found->second : fallback;
}

int64_t PeftConfig::rank(const std::string& module) const { return static_cast<int64_t>(rank_.of(module)); }

double PeftConfig::scaling(const std::string& module) const {
  const double rank = rank_.of(module);
  return alpha_.of(module) / (use_rslora_ ? std::sqrt(rank) : rank);
}

}  // namespace tenon
