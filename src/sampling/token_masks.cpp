#include "sampling/token_masks.h"

#include "core/thread_pool.h"

namespace tenon {
namespace {

using enum Constraint::Outlook;

// When looking ahead, a sequence that has just picked its stop token runs once more, and that token is dropped. The
// same goes for a row after a draft that is one.
bool needs_mask(const HeadRow& row) {
  const Sequence& sequence = *row.sequence;
  if (!sequence.constraint || !row.samples || !row.follows_grammar) return false;
  return (!sequence.awaits_token && row.num_drafts == 0) || !sequence.stops_at(row.tokens.back());
}

}  // namespace

TokenMasks::TokenMasks(Device& device, int64_t max_rows, int64_t vocab_size)
    : words_per_row_(ceil_div(vocab_size, kTokensPerMaskWord)),
      words_(Exchange::of<uint32_t>(device, max_rows * words_per_row_)),
      outlooks_(max_rows, kGoesOn) {
  first_rows_.reserve(max_rows);
}

bool TokenMasks::upload(std::span<const HeadRow> rows, int64_t padded_rows, Stream& stream) {
  if (!first_rows_.empty()) std::ranges::fill(outlooks_, kGoesOn);
  first_rows_.clear();
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    if ((row == 0 || rows[row].sequence != rows[row - 1].sequence) && needs_mask(rows[row])) first_rows_.push_back(row);
  }
  if (first_rows_.empty()) return false;

  for (int64_t row = 0; row < padded_rows; ++row) {
    if (!std::ranges::binary_search(first_rows_, row)) std::ranges::fill(mask_of(row), UINT32_MAX);
  }
  parallel_for(std::ssize(first_rows_), [&](int64_t task, int /*thread*/) { fill_sequence(rows, first_rows_[task]); });
  words_.upload(stream, padded_rows * words_per_row_ * int64_t{sizeof(uint32_t)});
  return true;
}

// The rows after a draft that the grammar forbids are never reached, and stay free.
void TokenMasks::fill_sequence(std::span<const HeadRow> rows, int64_t first) {
  const Sequence& sequence = *rows[first].sequence;
  for (int64_t row = first; row < std::ssize(rows) && rows[row].sequence == &sequence; ++row) {
    if (row > first && !(needs_mask(rows[row]) && allows(row - 1, rows[row].tokens.back()))) break;
    outlooks_[row] = sequence.constraint->fill_mask(sequence.params, rows[row].tokens.subspan(sequence.prompt_length),
                                                    rows[row].adjustments, mask_of(row));
    if (outlooks_[row] != kFailed) continue;
    std::ranges::fill(mask_of(row), UINT32_MAX);
    break;
  }
  sequence.constraint->keep_first(std::ssize(sequence.tokens) - sequence.prompt_length);
}

ops::ApplyTokenBitmaskInplace TokenMasks::apply(const Tensor& logits) const {
  int64_t bytes = 0;
  return {.logits = logits, .bitmask = words_.carve(bytes, DType::kInt32, {logits.shape[0], words_per_row_})};
}

}  // namespace tenon
