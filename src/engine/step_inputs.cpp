#include "engine/step_inputs.h"

#include <bit>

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

StepInputs::StepInputs(Device& device, const StepShape& largest, int64_t block_size)
    : largest_(largest), block_size_(block_size), exchange_(device, 0) {
  int64_t bytes = 0;
  carve(largest, bytes);
  exchange_ = Exchange(device, bytes);
}

StepShape StepInputs::shape_of(const Schedule& schedule) const {
  int64_t tokens = 0;
  int64_t most_queries = 0;
  int64_t most_keys = kLeastKeys;
  for (const Chunk& chunk : schedule.chunks) {
    tokens += chunk.num_tokens;
    most_queries = std::max(most_queries, chunk.num_tokens);
    most_keys = std::max(most_keys, chunk.end());
  }
  const int64_t sequences = std::min(bucket(std::ssize(schedule.chunks), kSequenceSteps), largest_.sequences);
  tokens = schedule.is_decode ? sequences : std::min(bucket(tokens, kTokenSteps), largest_.tokens);
  return {.is_decode = schedule.is_decode,
          .tokens = tokens,
          .sequences = sequences,
          .max_seqlen_q = std::min(bucket(most_queries, kLengthSteps), tokens),
          .pages = std::min(ceil_div(bucket(most_keys, kLengthSteps), block_size_), largest_.pages)};
}

Tensor StepInputs::input_offsets(int64_t sequences) const {
  int64_t bytes = 0;
  return exchange_.carve(bytes, DType::kInt32, {sequences + 1});
}

Batch StepInputs::carve(const StepShape& shape, int64_t& bytes) const {
  Batch batch{
      .is_decode = shape.is_decode, .max_seqlen_q = shape.max_seqlen_q, .max_seqlen_k = shape.pages * block_size_};
  batch.cu_seqlens_q = exchange_.carve(bytes, DType::kInt32, {shape.sequences + 1});
  batch.cu_seqlens_k = exchange_.carve(bytes, DType::kInt32, {shape.sequences + 1});
  batch.seqlens_k = exchange_.carve(bytes, DType::kInt32, {shape.sequences});
  batch.token_ids = exchange_.carve(bytes, DType::kInt32, {shape.tokens});
  batch.positions = exchange_.carve(bytes, DType::kInt64, {shape.tokens});
  batch.slot_mapping = exchange_.carve(bytes, DType::kInt64, {shape.tokens});
  batch.block_table = exchange_.carve(bytes, DType::kInt32, {shape.sequences, shape.pages});
  return batch;
}

Batch StepInputs::batch(const StepShape& shape) const {
  int64_t bytes = 0;
  return carve(shape, bytes);
}

// A padding token is id 0 at position 0 with no slot. A padding sequence has no queries and no keys.
void StepInputs::upload(const Schedule& schedule, const StepShape& shape, Stream& stream) const {
  int64_t bytes = 0;
  const Batch batch = carve(shape, bytes);
  auto* const cu_seqlens_q = exchange_.on_host<int32_t>(batch.cu_seqlens_q);
  auto* const cu_seqlens_k = exchange_.on_host<int32_t>(batch.cu_seqlens_k);
  auto* const seqlens_k = exchange_.on_host<int32_t>(batch.seqlens_k);
  auto* const token_ids = exchange_.on_host<int32_t>(batch.token_ids);
  auto* const positions = exchange_.on_host<int64_t>(batch.positions);
  auto* const slots = exchange_.on_host<int64_t>(batch.slot_mapping);
  auto* const block_table = exchange_.on_host<int32_t>(batch.block_table);
  std::fill_n(exchange_.on_host<std::byte>(batch.cu_seqlens_q), bytes, std::byte{0});
  std::fill_n(slots, shape.tokens, -1);

  int32_t row = 0;
  for (int64_t index = 0; index < shape.sequences; ++index) {
    if (index < std::ssize(schedule.chunks)) {
      const Chunk& chunk = schedule.chunks[index];
      const Sequence& sequence = *chunk.sequence;
      for (int64_t position = sequence.num_computed; position < chunk.end(); ++position, ++row) {
        token_ids[row] = sequence.tokens[position];
        positions[row] = position;
        slots[row] = sequence.blocks[position / block_size_] * block_size_ + position % block_size_;
      }
      seqlens_k[index] = static_cast<int32_t>(chunk.end());
      std::copy_n(sequence.blocks.begin(), ceil_div(chunk.end(), block_size_), block_table + index * shape.pages);
    }
    cu_seqlens_q[index + 1] = row;
    cu_seqlens_k[index + 1] = cu_seqlens_k[index] + seqlens_k[index];
  }
  exchange_.upload(stream, bytes);
}

}  // namespace tenon
