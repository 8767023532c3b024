#include "sampling/sampling_inputs.h"

#include <bit>

namespace tenon {
namespace {

using Entry = LogitAdjustments::Entry;
using enum DType;

// vLLM's bound.
constexpr float kLeastTemperature = 1e-5F;
constexpr int64_t kFirstMaxAdjustments = 1 << 18;

bool is_greedy(const SamplingParams& params) { return params.temperature < kLeastTemperature || params.top_k == 1; }

// Top-p and min-p apply to what top-k leaves.
bool draws_from_many(const SamplingParams& params) {
  constexpr int64_t kMostScreenedTopK = 64;
  if (is_greedy(params)) return false;
  return params.top_k >= 1 ? params.top_k > kMostScreenedTopK : params.top_p < 1 || params.min_p > 0;
}

}  // namespace

SamplingInputs::SamplingInputs(Device& device, int64_t max_rows, int64_t vocab_size)
    : device_(&device),
      rows_(Exchange::of<Row>(device, max_rows)),
      max_adjustments_(kFirstMaxAdjustments),
      adjustments_(Exchange::of<Entry>(device, max_adjustments_)),
      masks_(device, max_rows, vocab_size) {}

PickShape SamplingInputs::upload(std::span<const HeadRow> rows, int64_t padded_rows, Stream& stream) {
  const bool masks = masks_.upload(rows, padded_rows, stream);
  Row* const settings = rows_.on_host<Row>();
  std::fill_n(settings, padded_rows, Row{});
  int64_t num_draws = 0;
  int64_t num_greedy = 0;
  int64_t num_adjustments = 0;
  bool from_many = false;
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    if (!rows[row].samples) continue;
    const SamplingParams& params = rows[row].sequence->params;
    settings[row] = {.seed = params.seed.value(),
                     .top_k = params.top_k,
                     .temperature = is_greedy(params) ? 0 : params.temperature,
                     .top_p = params.top_p,
                     .min_p = params.min_p,
                     .repetition_penalty = params.repetition_penalty,
                     .frequency_penalty = params.frequency_penalty,
                     .presence_penalty = params.presence_penalty,
                     .first_adjustment = static_cast<int32_t>(num_adjustments),
                     .num_adjustments = static_cast<int32_t>(rows[row].adjustments.size())};
    if (masks_.outlook(row) == Constraint::Outlook::kMustEnd) settings[row].num_adjustments = 0;
    ++(is_greedy(params) ? num_greedy : num_draws);
    from_many |= draws_from_many(params);
    num_adjustments += settings[row].num_adjustments;
  }

  if (num_adjustments > 0) {
    reserve_adjustments(num_adjustments, stream);
    for (size_t row = 0; row < rows.size(); ++row) {
      std::copy_n(rows[row].adjustments.begin(), settings[row].num_adjustments,
                  adjustments_.on_host<Entry>() + settings[row].first_adjustment);
    }
    adjustments_.upload(stream, num_adjustments * int64_t{sizeof(Entry)});
  }
  if (num_draws > 0 || num_adjustments > 0) rows_.upload(stream, padded_rows * int64_t{sizeof(Row)});
  return {.takes_greatest = num_greedy > 0,
          .draws = num_draws > 0,
          .max_adjustments = num_adjustments > 0 ? max_adjustments_ : 0,
          .masks = masks,
          .draws_from_many = from_many};
}

// The size is part of a plan's key and never shrinks, so no plan that points into the old memory runs again.
void SamplingInputs::reserve_adjustments(int64_t count, Stream& stream) {
  if (count <= max_adjustments_) return;
  require(count <= INT32_MAX, "penalties and logit_bias touch {} logits in one step; lower max_num_seqs", count);
  stream.synchronize();
  const auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
  adjustments_ = Exchange::of<Entry>(*device_, size);
  max_adjustments_ = size;
}

ops::AdjustLogits SamplingInputs::adjust(const Tensor& logits, const Tensor& out) const {
  const auto of_rows = [&](DType dtype, size_t offset) { return rows_.column<Row>(dtype, offset, logits.shape[0]); };
  const auto of_entries = [&](DType dtype, size_t offset) {
    return adjustments_.column<Entry>(dtype, offset, max_adjustments_);
  };
  return {.logits = logits,
          .starts = of_rows(kInt32, offsetof(Row, first_adjustment)),
          .lengths = of_rows(kInt32, offsetof(Row, num_adjustments)),
          .token_ids = of_entries(kInt32, offsetof(Entry, token_id)),
          .counts = of_entries(kInt32, offsetof(Entry, count)),
          .biases = of_entries(kFloat32, offsetof(Entry, bias)),
          .repetition_penalties = of_rows(kFloat32, offsetof(Row, repetition_penalty)),
          .frequency_penalties = of_rows(kFloat32, offsetof(Row, frequency_penalty)),
          .presence_penalties = of_rows(kFloat32, offsetof(Row, presence_penalty)),
          .out = out};
}

ops::SampleTokens SamplingInputs::draw(const Tensor& logits, const Tensor& positions, const Tensor& out) const {
  const auto of_rows = [&](DType dtype, size_t offset) { return rows_.column<Row>(dtype, offset, out.shape[0]); };
  return {.logits = logits,
          .temperature = of_rows(kFloat32, offsetof(Row, temperature)),
          .min_p = of_rows(kFloat32, offsetof(Row, min_p)),
          .top_k = of_rows(kInt64, offsetof(Row, top_k)),
          .top_p = of_rows(kFloat32, offsetof(Row, top_p)),
          .seeds = of_rows(kInt64, offsetof(Row, seed)),
          .positions = positions,
          .out = out};
}

}  // namespace tenon
