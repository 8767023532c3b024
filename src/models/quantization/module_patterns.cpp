#include "models/quantization/module_patterns.h"

#include <algorithm>
#include <regex>

#include "checkpoint/stored_weights.h"

namespace tenon {
namespace {

constexpr size_t kLongestPattern = 1000;
constexpr size_t kMostLookaheads = 2;

size_t occurrences(const std::string& pattern, std::string_view part) {
  size_t count = 0;
  for (size_t at = pattern.find(part); at != std::string::npos; at = pattern.find(part, at + 1)) ++count;
  return count;
}

}  // namespace

// Counted repeats multiply the automaton's states, and lookaheads its time.
bool is_cheap_regex(const std::string& pattern) {
  const size_t brace = pattern.find('{');
  const bool repeats_little =
      brace == std::string::npos || (occurrences(pattern, "{") == 1 && pattern.find('}', brace) <= brace + 4 &&
                                     pattern.find_first_of(",}", brace) <= brace + 2 && pattern.size() <= 100);
  return pattern.size() <= kLongestPattern && repeats_little &&
         occurrences(pattern, "(?=") + occurrences(pattern, "(?!") <= kMostLookaheads;
}

bool is_named_in(const std::vector<std::string>& names, const std::string& module) {
  const std::string dotted = text(".{}.", bare_name(module));
  return std::ranges::any_of(
      names, [&](const std::string& name) { return dotted.find(text(".{}.", bare_name(name))) != std::string::npos; });
}

std::function<bool(const std::string&)> compile_regex(const std::string& pattern, std::string_view origin) {
  require(is_cheap_regex(pattern), "{}: the pattern '{:.80}' is too long, or has too many lookaheads or counts", origin,
          pattern);
  try {
    // libstdc++ then does not backtrack.
    const std::regex regex(pattern, std::regex::ECMAScript | std::regex::nosubs | std::regex_constants::__polynomial);
    return [regex](const std::string& name) {
      return std::regex_search(name, regex, std::regex_constants::match_continuous);
    };
  } catch (const std::regex_error& error) {
    refuse("{}: Tenon cannot read the pattern '{}': {}", origin, pattern, error.what());
  }
}

bool matches_regex(const std::string& pattern, const std::string& module) {
  return std::ranges::any_of(
      std::array{module, "model.language_model." + bare_name(module), "language_model." + module},
      compile_regex(pattern, "quantization_config"));
}

}  // namespace tenon
