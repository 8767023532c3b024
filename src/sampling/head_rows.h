#pragma once

#include "scheduler/schedule.h"

namespace tenon {

/// A row of logits, and what its token depends on besides. Any drafts before it count as if they had been generated.
struct HeadRow {
  const Sequence* sequence;
  bool samples;
  int64_t num_drafts;  ///< Between the sequence's tokens and this one.
  /// The sequence's tokens and those drafts, if its settings have a use for them.
  std::span<const TokenId> tokens;
  std::span<const LogitAdjustments::Entry> adjustments;
  bool follows_grammar = true;
};

/// Lists the rows of a plan of the LM head. A list is valid until the next.
class HeadRows {
 public:
  explicit HeadRows(int64_t max_rows) : copies_(max_rows) { rows_.reserve(max_rows); }

  /// A row for each chunk, followed by one for each of its drafts.
  std::span<const HeadRow> of_step(const Schedule& schedule);
  /// A row for each chunk, which serves for all of its drafts. They are made before the host knows the tokens before
  /// them, so they get the penalties as they stand, and no grammar.
  std::span<const HeadRow> of_drafts(std::span<const Chunk> chunks);

 private:
  /// A sequence as it would be with its drafts. It is kept for its capacity.
  struct Copy {
    std::vector<TokenId> tokens;
    LogitAdjustments adjustments;
  };

  void add(const Chunk& chunk, int64_t num_drafts);

  std::vector<HeadRow> rows_;
  std::vector<Copy> copies_;  ///< For each row.
};

}  // namespace tenon
