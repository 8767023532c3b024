#include "sampling/head_rows.h"

namespace tenon {

std::span<const HeadRow> HeadRows::of_step(const Schedule& schedule) {
  rows_.clear();
  for (const Chunk& chunk : schedule.chunks) {
    for (int64_t num_drafts = 0; num_drafts <= std::ssize(chunk.drafts); ++num_drafts) add(chunk, num_drafts);
  }
  return rows_;
}

std::span<const HeadRow> HeadRows::of_drafts(std::span<const Chunk> chunks) {
  rows_.clear();
  for (const Chunk& chunk : chunks) {
    add(chunk, /*num_drafts=*/0);
    rows_.back().follows_grammar = false;
  }
  return rows_;
}

void HeadRows::add(const Chunk& chunk, int64_t num_drafts) {
  const Sequence& sequence = *chunk.sequence;
  auto& [tokens, adjustments] = copies_[rows_.size()];
  HeadRow& row = rows_.emplace_back(
      HeadRow{&sequence, chunk.samples(), num_drafts, sequence.tokens, sequence.adjustments.entries()});
  if (num_drafts == 0 || (row.adjustments.empty() && !needs_last_token(sequence.params))) return;
  tokens.reserve(sequence.max_length);
  tokens = sequence.tokens;
  tokens.insert(tokens.end(), chunk.drafts.begin(), chunk.drafts.begin() + num_drafts);
  adjustments = sequence.adjustments;
  adjustments.update(sequence.params, tokens, sequence.prompt_length, sequence.max_length);
  row.tokens = tokens;
  row.adjustments = adjustments.entries();
}

}  // namespace tenon
