#include "sampling/sampler.h"

#include <cmath>

#include "core/element.h"
#include "ops/adapters/select_last_token_hidden.h"
#include "ops/argmax.h"
#include "ops/compute_topk_logprobs.h"
#include "ops/copy.h"
#include "sampling/request_checks.h"

namespace tenon {

using enum HeadShape::Task;

Sampler::Sampler(Device& device, DType dtype, int64_t vocab_size, int64_t max_rows, bool leads)
    : leads_(leads), inputs_(device, max_rows, vocab_size), exchange_(device, 0) {
  const auto carve_picked = [&] {
    picked_bytes_ = 0;
    picked_ = exchange_.carve(picked_bytes_, DType::kInt64, {max_rows});
    picked_logits_ = exchange_.carve(picked_bytes_, dtype, {max_rows});
  };
  carve_picked();
  exchange_ = Exchange(device, carve({kScore, max_rows, kMaxLogprobs}).bytes);
  carve_picked();
}

Sampler::Tensors Sampler::carve(const HeadShape& shape) const {
  Tensors t{.tokens = picked_.narrow(0, 0, shape.rows), .bytes = picked_bytes_};
  if (shape.task == kScore) t.hidden_rows = exchange_.carve(t.bytes, DType::kInt64, {shape.rows});
  if (shape.num_logprobs) {
    t.top_tokens = exchange_.carve(t.bytes, DType::kInt64, {shape.rows, 1 + *shape.num_logprobs});
    t.logprobs = exchange_.carve(t.bytes, DType::kFloat32, t.top_tokens.shape);
    t.ranks = exchange_.carve(t.bytes, DType::kInt64, {shape.rows});
  }
  return t;
}

void Sampler::record(CallSink& sink, const HeadShape& shape, const LmHead& lm_head, const Int8Head& int8_head,
                     const Tensor& hidden, const Tensor& input_offsets, const Tensor& positions) const {
  const Tensors t = carve(shape);
  const Tensor selected = shape.task == kPickAfterEach ? hidden.narrow(0, 0, shape.rows)
                                                       : sink.temporary(hidden.dtype, hidden.shape.with(0, shape.rows));
  if (shape.task == kScore) {
    sink.call(ops::IndexSelect{hidden, 0, t.hidden_rows, selected});
  } else if (shape.task == kPickAfterLast) {
    sink.call(
        adapters::SelectLastTokenHidden{selected.unflatten(0, shape.rows), hidden.unflatten(0, 1), input_offsets});
  }
  if (const auto pick = fused_pick(shape, int8_head, selected, positions); pick && lm_head.can_pick(*pick)) {
    return lm_head.pick(sink, *pick);
  }
  const Tensor logits = lm_head.logits(sink, selected);
  if (!leads_) return;
  if (shape.task != kScore) record_pick(sink, shape, logits, positions, t.tokens);
  if (shape.num_logprobs) {
    sink.call(ops::ComputeTopkLogprobs{logits, *shape.num_logprobs, t.tokens, t.top_tokens, t.logprobs, t.ranks});
  }
}

void Sampler::record_pick(CallSink& sink, const HeadShape& head, const Tensor& logits, const Tensor& positions,
                          const Tensor& tokens) const {
  const PickShape& shape = head.pick;
  Tensor adjusted = logits;
  if (shape.max_adjustments > 0) {
    adjusted = sink.temporary(DType::kFloat32, logits.shape);
    sink.call(inputs_.adjust(logits, adjusted));
  } else if (shape.masks && head.num_logprobs) {  // Log-probabilities are the model's own.
    adjusted = sink.temporary(logits.dtype, logits.shape);
    sink.call(ops::Copy{adjusted, logits});
  }
  if (shape.masks) sink.call(inputs_.masks().apply(adjusted));
  if (shape.takes_greatest) sink.call(ops::Argmax{.input = adjusted, .dim = -1, .out = tokens});
  if (shape.draws) sink.call(inputs_.draw(adjusted, positions, tokens));
  // A NaN or +inf wins both argmax and a draw, so the picked token's logit speaks for its whole row.
  ops::call_take_along_rows(sink, logits, tokens, picked_logits_.narrow(0, 0, head.rows));
}

std::optional<ops::LinearPick> Sampler::fused_pick(const HeadShape& head, const Int8Head& int8_head,
                                                   const Tensor& hidden, const Tensor& positions) const {
  const PickShape& shape = head.pick;
  if (head.num_logprobs || shape.max_adjustments > 0 || shape.masks || shape.draws_from_many) return {};
  ops::LinearPick pick{.input = hidden,
                       .codes = int8_head.codes,
                       .measures = int8_head.measures,
                       .tokens = picked_.narrow(0, 0, head.rows),
                       .picked_logits = picked_logits_.narrow(0, 0, head.rows)};
  if (shape.draws) pick.take_settings(inputs_.draw({}, positions, pick.tokens));
  return pick;
}

bool Sampler::has_finite_logits(int64_t row) const {
  const Tensor on_host = Tensor::contiguous(host_device(), exchange_.on_host<std::byte>(picked_logits_),
                                            picked_logits_.dtype, picked_logits_.shape);
  // If every allowed logit is -inf, any token may win.
  return std::isfinite(get(on_host, row)) && inputs_.masks().allows(row, token(row));
}

HeadShape Sampler::upload_settings(HeadShape::Task task, std::span<const HeadRow> rows, int64_t padded_rows,
                                   Stream& stream) {
  HeadShape shape{.task = task, .rows = padded_rows};
  for (const HeadRow& row : rows) shape.num_logprobs = std::max(shape.num_logprobs, row.sequence->params.logprobs);
  shape.pick = inputs_.upload(rows, padded_rows, stream);
  return shape;
}

void Sampler::upload_targets(const HeadShape& shape, int64_t first_row, std::span<const TokenId> tokens,
                             Stream& stream) const {
  const Tensors t = carve(shape);
  for (int64_t row = 0; row < shape.rows; ++row) {
    const int64_t source = std::min(row, std::ssize(tokens) - 1);  // Padding repeats the last row.
    exchange_.on_host<int64_t>(t.tokens)[row] = tokens[source];
    exchange_.on_host<int64_t>(t.hidden_rows)[row] = first_row + source;
  }
  exchange_.upload(stream, uploaded_targets(shape).bytes);
}

void Sampler::download(const HeadShape& shape, Stream& stream) const {
  exchange_.download(stream, carve(shape).bytes);
  stream.synchronize();
}

Logprobs Sampler::logprobs(const HeadShape& shape, int64_t row, int64_t num_logprobs) const {
  const Tensors t = carve(shape);
  const int64_t* tokens = exchange_.on_host<int64_t>(t.top_tokens.row(row));
  const float* values = exchange_.on_host<float>(t.logprobs.row(row));
  Logprobs result;
  for (int64_t entry = 0; entry <= num_logprobs; ++entry) {
    const int64_t rank = entry == 0 ? exchange_.on_host<int64_t>(t.ranks)[row] : entry;
    result.push_back({static_cast<TokenId>(tokens[entry]), values[entry], rank});
  }
  return result;
}

}  // namespace tenon
