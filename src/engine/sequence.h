#pragma once

#include "engine/block_pool.h"
#include "engine/logit_adjustments.h"

namespace tenon {

/// A request, and how far it has come.
struct Sequence {
  RequestId id = 0;
  /// With a seed, and with every token that ends the request in stop_token_ids.
  SamplingParams params;
  std::vector<TokenId> tokens;  ///< The prompt, then the output.
  int64_t prompt_length = 0;
  int64_t max_length = 0;

  /// The last of `tokens` is a stand-in for one that the device has yet to hand over.
  bool awaits_token = false;
  /// Where the last batch left this sequence's token on the device. The next batch reads it there.
  std::optional<int64_t> picked_row;

  int64_t num_computed = 0;  ///< Tokens whose keys and values are in the cache, or are queued to be.
  std::vector<BlockId> blocks;
  int64_t num_published = 0;  ///< Blocks that the prefix cache has been told of.
  PrefixId published = kEmptyPrefix;
  std::optional<int64_t> num_cached_tokens;  ///< What the prefix cache supplied when it first started.

  int64_t num_scored = 0;  ///< Positions whose next token has been added to prompt_logprobs.
  std::vector<Logprobs> prompt_logprobs;
  LogitAdjustments adjustments;

  int64_t num_pending() const { return std::ssize(tokens) - num_computed; }
  bool is_at_max_length() const { return std::ssize(tokens) == max_length; }
  bool awaits_scores() const { return params.prompt_logprobs && num_scored < prompt_length - 1; }
};

}  // namespace tenon
