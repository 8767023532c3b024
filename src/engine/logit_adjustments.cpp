#include "engine/logit_adjustments.h"

#include <algorithm>
#include <cmath>

namespace tenon {

bool has_penalties(const SamplingParams& params) {
  return params.repetition_penalty != 1 || params.frequency_penalty != 0 || params.presence_penalty != 0;
}

void LogitAdjustments::update(const SamplingParams& params, std::span<const TokenId> tokens, int64_t prompt_length,
                              int64_t max_length) {
  if (num_counted_ == 0) start(params, tokens.first(prompt_length), max_length - prompt_length);
  while (num_counted_ < std::ssize(tokens)) {
    const TokenId token = tokens[num_counted_++];
    if (has_penalties(params)) {
      Entry& entry = entry_of(token);
      entry.count = std::max(entry.count, 0) + 1;
    }
    if (num_counted_ - prompt_length != params.min_tokens) continue;
    for (const TokenId stop : params.stop_token_ids) {
      const auto bias = params.logit_bias.find(stop);
      entry_of(stop).bias = bias == params.logit_bias.end() ? 0 : bias->second;
    }
    std::erase_if(entries_, [](const Entry& entry) { return entry.count < 0 && entry.bias == 0; });
  }
}

void LogitAdjustments::start(const SamplingParams& params, std::span<const TokenId> prompt, int64_t max_new_tokens) {
  if (params.repetition_penalty != 1) {
    std::vector<TokenId> sorted(prompt.begin(), prompt.end());
    std::ranges::sort(sorted);
    for (const TokenId token : sorted) entry_of(token).count = 0;
  }
  for (const auto& [token, bias] : params.logit_bias) entry_of(token).bias = bias;
  if (params.min_tokens > 0) {
    for (const TokenId stop : params.stop_token_ids) entry_of(stop).bias = -INFINITY;
  }
  if (has_penalties(params)) entries_.reserve(entries_.size() + max_new_tokens);
  num_counted_ = std::ssize(prompt);
}

LogitAdjustments::Entry& LogitAdjustments::entry_of(TokenId token) {
  const auto place = std::ranges::lower_bound(entries_, token, {}, &Entry::token_id);
  if (place != entries_.end() && place->token_id == token) return *place;
  return *entries_.insert(place, {.token_id = token, .count = -1, .bias = 0});
}

}  // namespace tenon
