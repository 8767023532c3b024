#pragma once

#include "scheduler/sequence.h"

// What the scheduler asks of the runner, and what comes back.
namespace tenon {

/// The next `num_tokens` pending tokens of a sequence. While that awaits drafts, the positions here are those that hold
/// if none is right.
struct Chunk {
  const Sequence* sequence;
  int64_t num_tokens;
  /// Guesses at the tokens after these, for a drafter to write. They are computed too, but are no part of the sequence.
  std::span<TokenId> drafts = {};

  int64_t end() const { return sequence->num_computed + num_tokens; }
  int64_t end_of_drafts() const { return end() + std::ssize(drafts); }
  /// Of the sequence, or else of the drafts.
  TokenId token_at(int64_t position) const {
    const int64_t length = std::ssize(sequence->tokens);
    return position < length ? sequence->tokens[position] : drafts[position - length];
  }
  bool samples() const { return num_tokens == sequence->num_pending(); }
};

/// A batch. A chunk may read pages that another chunk of it writes, since a layer writes all keys before it reads any.
struct Schedule {
  std::vector<Chunk> chunks;
  int64_t num_decodes = 0;  ///< The first this many are each the token that the batch before picked, longest first.
  /// Unless this is 0, the other chunks are no prompts, but decodes with this many drafts each.
  int64_t num_drafts = 0;

  std::span<const Chunk> after_decodes() const { return std::span(chunks).subspan(num_decodes); }
};

/// The token after a chunk that samples. If it equals the chunk's first draft, a pick for the token after that follows,
/// and so on.
struct Pick {
  RequestId request_id;
  TokenId token_id;
  bool is_finite = true;  ///< Whether the logits were.
  Logprobs logprobs;
  std::string error;  ///< Unless empty, why the request ends without this token.
};

/// The log-probabilities of a sequence's next unscored prompt tokens.
struct Scores {
  RequestId request_id;
  std::vector<Logprobs> positions;
};

}  // namespace tenon
