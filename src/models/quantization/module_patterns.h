#pragma once

#include <functional>
#include <string>
#include <vector>

// The ways in which configs name modules. Wrappers such as "model.language_model" do not count.
namespace tenon {

/// Whether one of `names` is some whole parts of the module's name. So "mlp.gate" does not take in "mlp.gate_proj".
bool is_named_in(const std::vector<std::string>& names, const std::string& module);

/// False for a pattern that could take long.
bool is_cheap_regex(const std::string& pattern);

/// As Python's re.match. Throws InvalidInput, after `origin`, for a pattern that is malformed or is not cheap.
std::function<bool(const std::string&)> compile_regex(const std::string& pattern, std::string_view origin);

/// The same for a pattern of a quantization_config, on any of the module's names.
bool matches_regex(const std::string& pattern, const std::string& module);

}  // namespace tenon
