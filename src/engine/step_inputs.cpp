#include "engine/step_inputs.h"

#include <bit>

#include "ops/index_select.h"

namespace tenon {
namespace {

// Padding costs arithmetic in proportion to the tokens, so their buckets are the finest. Lengths only size grids.
constexpr int64_t kTokenSteps = 16;
constexpr int64_t kSequenceSteps = 4;
constexpr int64_t kLengthSteps = 1;
constexpr int64_t kLeastKeys = 256;

}  // namespace

int64_t bucket(int64_t size, int64_t steps) {
  const auto octave = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)));
  return round_up(size, std::max<int64_t>(octave / steps, 1));
}

StepInputs::StepInputs(Device& device, const SchedulerLimits& limits, int64_t max_model_len)
    : limits_(limits),
      largest_{.tokens = limits.max_num_batched_tokens + limits.max_num_seqs,
               .decodes = limits.max_num_seqs,
               .prompts = limits.max_num_seqs,
               .max_seqlen_q = limits.max_num_batched_tokens,
               .pages = ceil_div(max_model_len, limits.block_size)},
      exchange_(device, 0) {
  exchange_ = Exchange(device, carve(largest_).bytes);
}

StepShape StepInputs::shape_of(const Schedule& schedule) const {
  const auto padded = [&](int64_t sequences) {
    return std::min(bucket(sequences, kSequenceSteps), limits_.max_num_seqs);
  };
  const int64_t decodes = padded(schedule.num_decodes);
  const std::span prompts = std::span(schedule.chunks).subspan(schedule.num_decodes);
  int64_t tokens = decodes;
  int64_t most_queries = 0;
  for (const Chunk& chunk : prompts) {
    tokens += chunk.num_tokens;
    most_queries = std::max(most_queries, chunk.num_tokens);
  }
  int64_t most_keys = kLeastKeys;
  for (const Chunk& chunk : schedule.chunks) most_keys = std::max(most_keys, chunk.end());
  if (!prompts.empty()) {
    // The padding of the decodes can take a full step past its budget, and there a whole bucket would be waste.
    const int64_t budget = limits_.max_num_batched_tokens;
    tokens = tokens <= budget ? std::min(bucket(tokens, kTokenSteps), budget)
                              : std::min(round_up(tokens, kTokenSteps), largest_.tokens);
  }
  return {.tokens = tokens,
          .decodes = decodes,
          .prompts = padded(std::ssize(prompts)),
          .max_seqlen_q = std::min(bucket(most_queries, kLengthSteps), tokens - decodes),
          .pages = std::min(ceil_div(bucket(most_keys, kLengthSteps), limits_.block_size), largest_.pages)};
}

int64_t StepInputs::head_rows(const StepShape& shape) const {
  return std::min(bucket(shape.decodes + shape.prompts, kSequenceSteps), limits_.max_num_seqs);
}

Tensor StepInputs::input_offsets(int64_t rows) const {
  int64_t bytes = 0;
  return exchange_.carve(bytes, DType::kInt32, {rows + 1});
}

StepInputs::Tensors StepInputs::carve(const StepShape& shape) const {
  int64_t bytes = 0;
  exchange_.carve(bytes, DType::kInt32, {head_rows(shape) + 1});  // The input offsets.
  const Tensor picked_rows = exchange_.carve(bytes, DType::kInt32, {shape.decodes});
  Batch batch{.max_seqlen_q = shape.max_seqlen_q, .max_seqlen_k = shape.pages * limits_.block_size};
  batch.seqlens_k = exchange_.carve(bytes, DType::kInt32, {shape.decodes});
  batch.cu_seqlens_q = exchange_.carve(bytes, DType::kInt32, {shape.prompts + 1});
  batch.cu_seqlens_k = exchange_.carve(bytes, DType::kInt32, {shape.prompts + 1});
  batch.token_ids = exchange_.carve(bytes, DType::kInt64, {shape.tokens});
  batch.positions = exchange_.carve(bytes, DType::kInt64, {shape.tokens});
  batch.slot_mapping = exchange_.carve(bytes, DType::kInt64, {shape.tokens});
  batch.block_table = exchange_.carve(bytes, DType::kInt32, {shape.decodes + shape.prompts, shape.pages});
  // A copy writes these before the step is queued, so its kernels may read them early.
  for (Tensor* uploaded : {&batch.seqlens_k, &batch.positions, &batch.slot_mapping, &batch.block_table}) {
    uploaded->immutable = true;
  }
  return {picked_rows, batch, bytes};
}

Batch StepInputs::record(CallSink& sink, const StepShape& shape, const Tensor& picked) const {
  const Tensors t = carve(shape);
  if (shape.decodes > 0) {
    sink.call(ops::IndexSelect{picked, 0, t.picked_rows, t.batch.token_ids.narrow(0, 0, shape.decodes)});
  }
  return t.batch;
}

// A padding token is a valid id at position 0 with no slot. A padding sequence has no queries and no keys.
void StepInputs::upload(const Schedule& schedule, const StepShape& shape, Stream& stream) const {
  const auto [rows, batch, bytes] = carve(shape);
  auto* const picked_rows = exchange_.on_host<int32_t>(rows);
  auto* const offsets = exchange_.on_host<int32_t>();
  auto* const seqlens_k = exchange_.on_host<int32_t>(batch.seqlens_k);
  auto* const cu_seqlens_q = exchange_.on_host<int32_t>(batch.cu_seqlens_q);
  auto* const cu_seqlens_k = exchange_.on_host<int32_t>(batch.cu_seqlens_k);
  auto* const token_ids = exchange_.on_host<int64_t>(batch.token_ids);
  auto* const positions = exchange_.on_host<int64_t>(batch.positions);
  auto* const slots = exchange_.on_host<int64_t>(batch.slot_mapping);
  auto* const block_table = exchange_.on_host<int32_t>(batch.block_table);
  std::fill_n(exchange_.on_host<std::byte>(), bytes, std::byte{0});
  std::fill_n(slots, shape.tokens, -1);

  const int64_t block_size = limits_.block_size;
  int64_t num_written = 0;
  const auto write_next = [&](int64_t table_row, int64_t token) -> const Chunk& {
    const Chunk& chunk = schedule.chunks[num_written];
    const Sequence& sequence = *chunk.sequence;
    for (int64_t position = sequence.num_computed; position < chunk.end(); ++position, ++token) {
      token_ids[token] = sequence.tokens[position];
      positions[token] = position;
      slots[token] = sequence.blocks[position / block_size] * block_size + position % block_size;
    }
    std::copy_n(sequence.blocks.begin(), ceil_div(chunk.end(), block_size), block_table + table_row * shape.pages);
    offsets[++num_written] = static_cast<int32_t>(token);
    return chunk;
  };
  for (int64_t i = 0; i < schedule.num_decodes; ++i) {
    const Chunk& chunk = write_next(i, i);
    seqlens_k[i] = static_cast<int32_t>(chunk.end());
    picked_rows[i] = static_cast<int32_t>(chunk.sequence->picked_row.value());
  }
  for (int64_t i = 0; i < shape.prompts; ++i) {
    cu_seqlens_q[i + 1] = cu_seqlens_q[i];
    cu_seqlens_k[i + 1] = cu_seqlens_k[i];
    if (num_written == std::ssize(schedule.chunks)) continue;
    const Chunk& chunk = write_next(shape.decodes + i, shape.decodes + cu_seqlens_q[i]);
    cu_seqlens_q[i + 1] += static_cast<int32_t>(chunk.num_tokens);
    cu_seqlens_k[i + 1] += static_cast<int32_t>(chunk.end());
  }
  std::fill(offsets + num_written + 1, offsets + head_rows(shape) + 1, offsets[num_written]);
  exchange_.upload(stream, bytes);
}

int64_t StepInputs::first_token(const Schedule& schedule, int64_t chunk) const {
  return exchange_.on_host<int32_t>()[chunk + 1] - schedule.chunks[chunk].num_tokens;
}

}  // namespace tenon
