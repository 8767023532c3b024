#pragma once

#include <span>

#include "models/model.h"
#include "ops/fused/linear_pick.h"
#include "sampling/sampling_inputs.h"
#include "tenon/engine.h"

namespace tenon {

/// What a plan of the LM head computes.
struct HeadShape {
  enum class Task : uint8_t {
    kPickAfterEach,  ///< A token after each of the first rows, as in a step of decodes alone.
    kPickAfterLast,  ///< A token after the last row of each sequence, and after each of its drafts.
    kScore,          ///< The log-probabilities of given tokens at given rows.
  };

  Task task;
  int64_t rows;
  std::optional<int64_t> num_logprobs;
  PickShape pick;

  auto operator<=>(const HeadShape&) const = default;
};

/// Records the LM head with what follows it, and carries its results to the host.
class Sampler {
 public:
  /// Unless it `leads`, a plan ends with the last call that the ranks make together.
  Sampler(Device& device, DType dtype, int64_t vocab_size, int64_t max_rows, bool leads = true);

  /// `input_offsets` is only read for kPickAfterLast. `positions` are those of the tokens to be drawn.
  void record(CallSink& sink, const HeadShape& shape, const LmHead& lm_head, const Int8Head& int8_head,
              const Tensor& hidden, const Tensor& input_offsets, const Tensor& positions) const;

  /// Before a plan that picks tokens, whose shape it gives.
  HeadShape upload_settings(HeadShape::Task task, std::span<const HeadRow> rows, int64_t padded_rows, Stream& stream);
  HeadShape largest_pick(int64_t rows) const {
    return {.task = HeadShape::Task::kPickAfterLast, .rows = rows, .pick = inputs_.largest()};
  }
  /// Before a scoring plan: `tokens[i]` follows row `first_row + i` of the hidden states.
  void upload_targets(const HeadShape& shape, int64_t first_row, std::span<const TokenId> tokens, Stream& stream) const;
  PlanInput uploaded_targets(const HeadShape& shape) const {
    return {&exchange_, carve(shape).top_tokens.offset_bytes};
  }
  /// After a plan. Waits for the stream.
  void download(const HeadShape& shape, Stream& stream) const;

  /// Where a plan leaves the token of each row.
  const Tensor& picked() const { return picked_; }
  TokenId token(int64_t row) const { return static_cast<TokenId>(exchange_.on_host<int64_t>(picked_)[row]); }
  /// False if the logits that the row picks from hold a NaN or +inf, or nothing but -inf.
  bool has_finite_logits(int64_t row) const;
  bool has_failed_grammar(int64_t row) const { return inputs_.masks().outlook(row) == Constraint::Outlook::kFailed; }
  Logprobs logprobs(const HeadShape& shape, int64_t row, int64_t num_logprobs) const;

 private:
  struct Tensors {
    Tensor tokens;
    Tensor hidden_rows;
    Tensor top_tokens;
    Tensor logprobs;
    Tensor ranks;
    int64_t bytes = 0;
  };

  Tensors carve(const HeadShape& shape) const;
  void record_pick(CallSink& sink, const HeadShape& head, const Tensor& logits, const Tensor& positions,
                   const Tensor& tokens) const;
  /// Nothing if the step needs more than each row's token.
  std::optional<ops::LinearPick> fused_pick(const HeadShape& head, const Int8Head& int8_head, const Tensor& hidden,
                                            const Tensor& positions) const;

  bool leads_;
  SamplingInputs inputs_;
  Exchange exchange_;
  // These two lead the exchange and have room for the most rows, so that even a row of padding holds a valid token.
  Tensor picked_;
  Tensor picked_logits_;
  int64_t picked_bytes_ = 0;
};

}  // namespace tenon
