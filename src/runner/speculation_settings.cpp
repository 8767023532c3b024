#include "runner/speculation_settings.h"

#include <algorithm>

#include "core/check.h"

namespace tenon {
namespace {

using Method = SpeculationSettings::Method;

// A lookup's drafts cost nothing to make, and a copied passage is often long.
constexpr int64_t kDefaultLookupDrafts = 15;
constexpr int64_t kDefaultModelDrafts = 7;
constexpr int64_t kDefaultShortestMatch = 2;
constexpr int64_t kDefaultLongestMatch = 32;
constexpr int64_t kLongestMatch = 1024;

int64_t key_in_range(std::string_view key, int64_t value, int64_t least, int64_t most) {
  require(value >= least && value <= most, "speculative_config: {} must be {} to {}, got {}", key, least, most, value);
  return value;
}

Method method_of(const SpeculativeConfig& config) {
  const std::string& name = config.method;
  require(name.empty() || name == "ngram" || name == "draft_model" || name == "mtp",
          "speculative_config: method must be ngram, draft_model or mtp, got '{}'", name);
  if (name == "draft_model" || !config.model.empty()) {
    require(!config.model.empty(), "speculative_config: the method draft_model needs a model");
    require(name.empty() || name == "draft_model", "speculative_config: the method {} takes no model", name);
    return Method::kDraftModel;
  }
  return name == "mtp" ? Method::kMtp : Method::kNgram;
}

}  // namespace

SpeculationSettings SpeculationSettings::of(const SpeculativeConfig& config) {
  const Method method = method_of(config);
  const auto& [least, most] = std::pair(config.prompt_lookup_min, config.prompt_lookup_max);
  require(method == Method::kNgram || (!least && !most),
          "speculative_config: prompt_lookup_min and prompt_lookup_max are only for the method ngram");
  const int64_t longest =
      key_in_range("prompt_lookup_max",
                   most.value_or(std::clamp(least.value_or(0), kDefaultLongestMatch, kLongestMatch)), 1, kLongestMatch);
  const int64_t shortest =
      key_in_range("prompt_lookup_min", least.value_or(std::min(kDefaultShortestMatch, longest)), 1, longest);

  auto rows = config.num_speculative_tokens_per_batch_size;
  std::ranges::sort(rows);
  int64_t wanted = method == Method::kNgram ? kDefaultLookupDrafts : kDefaultModelDrafts;
  if (!rows.empty()) wanted = std::ranges::max(rows, {}, [](const auto& row) { return row[2]; })[2];
  wanted = config.num_speculative_tokens
               ? key_in_range("num_speculative_tokens", *config.num_speculative_tokens, 0, kMostDrafts)
               : key_in_range("a count in num_speculative_tokens_per_batch_size", wanted, 0, kMostDrafts);
  for (int64_t previous = 0; auto& [first, last, drafts] : rows) {
    require((previous == 0 ? first == 1 : first > previous) && last >= first && drafts >= 0,
            "speculative_config: num_speculative_tokens_per_batch_size must have ranges that start at 1 and do not "
            "overlap, and no negative count, got ({}, {}, {})",
            first, last, drafts);
    drafts = std::min(drafts, wanted);
    previous = last;
  }
  if (wanted == 0) return {};
  return {method, /*is_default=*/config == SpeculativeConfig(), wanted, shortest, longest, rows};
}

}  // namespace tenon
