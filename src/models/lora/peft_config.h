#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace tenon {

/// What PEFT's adapter_config.json says of each module: whether it is adapted, and with what rank and scale.
class PeftConfig {
 public:
  using Matcher = std::function<bool(const std::string&)>;

  /// Throws InvalidInput for anything but plain LoRA, and names the setting.
  explicit PeftConfig(const std::filesystem::path& file);

  /// `module` is named as in the model that PEFT wrapped, such as "model.layers.0.self_attn.q_proj".
  int64_t rank(const std::string& module) const;
  /// The factor on B * A.
  double scaling(const std::string& module) const;
  /// The setting for which PEFT would leave the module alone, if any.
  std::optional<std::string_view> setting_that_omits(const std::string& module) const;

  /// A setting, which the first pattern that matches a module replaces.
  struct Patterned {
    double of(const std::string& module) const;

    double fallback = 0;
    std::vector<std::pair<Matcher, double>> patterns;
  };

 private:
  Patterned rank_;
  Patterned alpha_;
  bool use_rslora_ = false;
  Matcher is_target_;
  Matcher is_excluded_;
  std::vector<int64_t> layers_;                    ///< Empty for all.
  std::vector<std::string> targets_in_any_layer_;  ///< When they are a module's whole name.
};

}  // namespace tenon
