#include "runner/step_inputs.h"

#include <bit>
#include <numeric>

#include "ops/copy.h"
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

// A decode with drafts has at most twice as many tokens as drafts, and padding adds a quarter to those decodes.
StepInputs::StepInputs(Device& device, const Limits& limits, bool feeds_mtp)
    : limits_(limits),
      feeds_mtp_(feeds_mtp),
      largest_{.tokens = std::max(limits.max_num_batched_tokens, 3 * limits.max_draft_tokens) + limits.max_num_seqs,
               .decodes = limits.max_num_seqs,
               .prompts = limits.max_num_seqs,
               .max_seqlen_q = limits.max_num_batched_tokens,
               .pages = ceil_div(limits.max_model_len, limits.page_size)},
      exchange_(device, 0) {
  StepShape with_everything = largest_;
  with_everything.verifies = with_everything.has_adapters = true;
  exchange_ = Exchange(device, bytes_of(with_everything));
  segments_.reserve(limits.max_num_seqs);
}

int64_t StepInputs::padded_sequences(int64_t count) const {
  return std::min(bucket(count, kSequenceSteps), limits_.max_num_seqs);
}

int64_t StepInputs::padded_pages(std::span<const Chunk> chunks) const {
  int64_t most_keys = kLeastKeys;
  for (const Chunk& chunk : chunks) most_keys = std::max(most_keys, chunk.end_of_drafts());
  return std::min(ceil_div(bucket(most_keys, kLengthSteps), limits_.page_size), largest_.pages);
}

StepShape StepInputs::shape_of(const Schedule& schedule) const {
  const std::span prompts = schedule.after_decodes();
  StepShape shape{.decodes = padded_sequences(schedule.num_decodes),
                  .prompts = padded_sequences(std::ssize(prompts)),
                  .pages = padded_pages(schedule.chunks),
                  .verifies = schedule.num_drafts > 0,
                  .has_adapters = std::ranges::any_of(
                      schedule.chunks, [](const Chunk& chunk) { return chunk.sequence->adapter != nullptr; })};
  if (shape.is_decode()) {
    shape.max_seqlen_q = shape.verifies ? 1 + schedule.num_drafts : 0;
    shape.tokens = shape.decodes + shape.prompts * shape.max_seqlen_q;
    return shape;
  }
  int64_t tokens = shape.decodes;
  int64_t most_queries = 0;
  for (const Chunk& chunk : prompts) {
    tokens += chunk.num_tokens;
    most_queries = std::max(most_queries, chunk.num_tokens);
  }
  // The padding of the decodes can take a full step past its budget, and there a whole bucket would be waste.
  const int64_t budget = limits_.max_num_batched_tokens;
  shape.tokens = tokens <= budget ? std::min(bucket(tokens, kTokenSteps), budget)
                                  : std::min(round_up(tokens, kTokenSteps), largest_.tokens);
  shape.max_seqlen_q = std::min(bucket(most_queries, kLengthSteps), shape.tokens - shape.decodes);
  return shape;
}

StepShape StepInputs::shape_of_draft_pass(std::span<const Chunk> chunks) const {
  const int64_t rows = padded_sequences(std::ssize(chunks));
  return {.tokens = rows, .decodes = rows, .pages = padded_pages(chunks)};
}

int64_t StepInputs::head_rows(const StepShape& shape) const {
  return shape.verifies ? std::min(shape.tokens, limits_.max_picks()) : padded_sequences(shape.decodes + shape.prompts);
}

Tensor StepInputs::input_offsets(int64_t rows) const {
  int64_t bytes = 0;
  return exchange_.carve(bytes, DType::kInt32, {rows + 1});
}

StepInputs::Tensors StepInputs::carve(const StepShape& shape) const {
  int64_t bytes = 0;
  exchange_.carve(bytes, DType::kInt32, {head_rows(shape) + 1});  // The input offsets.
  const Tensor source_rows = exchange_.carve(bytes, DType::kInt32, {shape.decodes});
  Batch batch{.max_seqlen_q = shape.max_seqlen_q, .max_seqlen_k = shape.pages * limits_.page_size};
  batch.seqlens_k = exchange_.carve(bytes, DType::kInt32, {shape.decodes});
  batch.cu_seqlens_q = exchange_.carve(bytes, DType::kInt32, {shape.prompts + 1});
  batch.cu_seqlens_k = exchange_.carve(bytes, DType::kInt32, {shape.prompts + 1});
  if (shape.verifies) batch.drafted_seqlens_k = exchange_.carve(bytes, DType::kInt32, {shape.prompts});
  batch.token_ids = exchange_.carve(bytes, DType::kInt64, {shape.tokens});
  batch.positions = exchange_.carve(bytes, DType::kInt64, {shape.tokens});
  // A copy writes these before the step is queued, so its kernels may read them early.
  batch.seqlens_k.immutable = batch.positions.immutable = true;
  StateAddresses states;
  if (limits_.num_state_slots > 0) {
    const int64_t sequences = shape.decodes + shape.prompts;
    states = {exchange_.carve(bytes, DType::kInt32, {sequences + 1}),
              exchange_.carve(bytes, DType::kInt32, {sequences}),
              exchange_.carve(bytes, DType::kInt32, {shape.tokens})};
    states.cu_seqlens.immutable = states.slots.immutable = states.slot_mapping.immutable = true;
  }
  Tensor token_slots = shape.has_adapters ? exchange_.carve(bytes, DType::kInt32, {shape.tokens}) : Tensor();
  token_slots.immutable = true;
  if (!feeds_mtp_) return {source_rows, batch, states, token_slots, {}, {}, bytes};
  const Tensor next_tokens = exchange_.carve(bytes, DType::kInt64, {shape.tokens + head_rows(shape)});
  const Tensor next_places = exchange_.carve(bytes, DType::kInt32, {shape.tokens});
  return {source_rows, batch, states, token_slots, next_tokens, next_places, bytes};
}

PageAddresses StepInputs::carve_addresses(const StepShape& shape, int64_t& bytes) const {
  PageAddresses addresses{exchange_.carve(bytes, DType::kInt64, {shape.tokens}),
                          exchange_.carve(bytes, DType::kInt32, {shape.decodes + shape.prompts, shape.pages})};
  addresses.slot_mapping.immutable = addresses.block_table.immutable = true;
  return addresses;
}

int64_t StepInputs::bytes_of(const StepShape& shape) const {
  int64_t bytes = carve(shape).bytes;
  for (size_t group = 0; group < limits_.groups.size(); ++group) carve_addresses(shape, bytes);
  return bytes;
}

std::vector<PageAddresses> StepInputs::addresses(const StepShape& shape) const {
  int64_t bytes = carve(shape).bytes;
  std::vector<PageAddresses> of_groups(limits_.groups.size());
  for (PageAddresses& each : of_groups) each = carve_addresses(shape, bytes);
  return of_groups;
}

void StepInputs::record_decoded_tokens(CallSink& sink, const StepShape& shape, const Tensor& picked) const {
  const Tensors t = carve(shape);
  sink.call(ops::IndexSelect{picked, 0, t.source_rows, t.batch.token_ids.narrow(0, 0, shape.decodes)});
}

Tensor StepInputs::record_next_tokens(CallSink& sink, const StepShape& shape, const Tensor& picked) const {
  const Tensors t = carve(shape);
  const int64_t rows = head_rows(shape);
  sink.call(ops::Copy{t.next_tokens.narrow(0, shape.tokens, rows), picked.narrow(0, 0, rows)});
  const Tensor tokens = sink.temporary(DType::kInt64, {shape.tokens});
  sink.call(ops::IndexSelect{t.next_tokens, 0, t.next_places, tokens});
  return tokens;
}

void StepInputs::upload(const Schedule& schedule, const StepShape& shape, std::span<const CacheGroup> groups,
                        std::span<const AdapterId> slots, Stream& stream) {
  segments_.clear();
  for (int64_t token = 0, row = 0; const Chunk& chunk : schedule.chunks) {
    if (std::ssize(segments_) == schedule.num_decodes) token = row = shape.decodes;
    segments_.push_back({&chunk, chunk.sequence->num_computed, chunk.end_of_drafts(), token, row++});
    token += chunk.num_tokens + std::ssize(chunk.drafts);
  }
  Tensors t = carve(shape);
  write_tokens(shape, t, /*shift=*/0);
  for (int64_t i = 0; i < schedule.num_decodes; ++i) {
    exchange_.on_host<int32_t>(t.source_rows)[i] =
        static_cast<int32_t>(schedule.chunks[i].sequence->picked_row.value());
  }
  write_head_rows(shape, t);
  if (shape.has_adapters) write_adapters(t.token_slots, slots);
  write_addresses(shape, groups, t.bytes);
  if (t.states.slots) write_states(shape, t.states);
  exchange_.upload(stream, t.bytes);
}

// The first draft comes from the last computed position.
void StepInputs::upload_draft_pass(std::span<const Chunk> chunks, int64_t index, std::span<const int32_t> source_rows,
                                   const StepShape& shape, std::span<const CacheGroup> groups, Stream& stream) {
  segments_.clear();
  for (int64_t row = 0; row < std::ssize(chunks); ++row) {
    const int64_t end = chunks[row].sequence->num_computed + index;
    segments_.push_back({&chunks[row], end - 1, end, row, row});
  }
  Tensors t = carve(shape);
  write_tokens(shape, t, /*shift=*/1);
  std::ranges::copy(source_rows, exchange_.on_host<int32_t>(t.source_rows));
  write_addresses(shape, groups, t.bytes);
  exchange_.upload(stream, t.bytes);
}

// Each position gets the token that stands `shift` later. A padding token is a valid id at position 0 with no slot. A
// padding sequence has no keys.
void StepInputs::write_tokens(const StepShape& shape, const Tensors& tensors, int64_t shift) const {
  const Batch& batch = tensors.batch;
  auto* const cu_seqlens_q = exchange_.on_host<int32_t>(batch.cu_seqlens_q);
  auto* const cu_seqlens_k = exchange_.on_host<int32_t>(batch.cu_seqlens_k);
  auto* const token_ids = exchange_.on_host<int64_t>(batch.token_ids);
  auto* const positions = exchange_.on_host<int64_t>(batch.positions);
  std::fill_n(exchange_.on_host<std::byte>(), tensors.bytes, std::byte{0});
  for (const auto& [chunk, begin, end, first_token, row] : segments_) {
    for (int64_t position = begin, token = first_token; position < end; ++position, ++token) {
      token_ids[token] = chunk->token_at(position + shift);
      positions[token] = position;
    }
    const auto num_keys = static_cast<int32_t>(end);
    const int64_t prompt = row - shape.decodes;
    if (prompt < 0) {
      exchange_.on_host<int32_t>(batch.seqlens_k)[row] = num_keys;
      continue;
    }
    if (shape.verifies) exchange_.on_host<int32_t>(batch.drafted_seqlens_k)[prompt] = num_keys;
    cu_seqlens_q[prompt + 1] = static_cast<int32_t>(end - begin);
    cu_seqlens_k[prompt + 1] = num_keys;
  }
  std::partial_sum(cu_seqlens_q, cu_seqlens_q + shape.prompts + 1, cu_seqlens_q);
  std::partial_sum(cu_seqlens_k, cu_seqlens_k + shape.prompts + 1, cu_seqlens_k);
}

void StepInputs::write_adapters(const Tensor& token_slots, std::span<const AdapterId> slots) const {
  auto* const of_tokens = exchange_.on_host<int32_t>(token_slots);
  std::fill_n(of_tokens, token_slots.numel(), -1);
  for (const auto& [chunk, begin, end, first_token, row] : segments_) {
    if (!chunk->sequence->adapter) continue;
    const auto slot = std::ranges::find(slots, chunk->sequence->params.adapter) - slots.begin();
    std::fill_n(of_tokens + first_token, end - begin, static_cast<int32_t>(slot));
  }
}

void StepInputs::write_head_rows(const StepShape& shape, const Tensors& tensors) const {
  auto* const offsets = exchange_.on_host<int32_t>();
  auto* const next_tokens = exchange_.on_host<int64_t>(tensors.next_tokens);
  auto* const next_places = exchange_.on_host<int32_t>(tensors.next_places);
  int64_t row = 0;
  for (const auto& [chunk, begin, end, first_token, sequence_row] : segments_) {
    const int64_t num_known = std::ssize(chunk->sequence->tokens);
    for (int64_t next = feeds_mtp_ ? begin + 1 : chunk->end(); next <= end; ++next) {
      const int64_t token = first_token + next - 1 - begin;
      if (feeds_mtp_) {
        next_places[token] = static_cast<int32_t>(next < num_known ? token : shape.tokens + row);
        if (next < num_known) next_tokens[token] = chunk->token_at(next);
      }
      if (next >= chunk->end()) offsets[++row] = static_cast<int32_t>(token + 1);
    }
  }
  std::fill(offsets + row + 1, offsets + head_rows(shape) + 1, offsets[row]);
}

void StepInputs::write_addresses(const StepShape& shape, std::span<const CacheGroup> groups, int64_t& bytes) const {
  const int64_t page_size = limits_.page_size;
  for (size_t group = 0; group < groups.size(); ++group) {
    const PageAddresses addresses = carve_addresses(shape, bytes);
    const auto zero_page = static_cast<PageId>(groups[group].num_pages);
    auto* const slots = exchange_.on_host<int64_t>(addresses.slot_mapping);
    auto* const block_table = exchange_.on_host<PageId>(addresses.block_table);
    std::fill_n(slots, shape.tokens, -1);
    std::fill_n(block_table, addresses.block_table.numel(), 0);
    for (const auto& [chunk, begin, end, first_token, row] : segments_) {
      const PageTable& table = chunk->sequence->page_tables[group];
      for (int64_t position = begin, token = first_token; position < end; ++position, ++token) {
        slots[token] = table.pages[position / page_size] * page_size + position % page_size;
      }
      std::ranges::copy(std::span(table.pages).subspan(table.first),
                        std::fill_n(block_table + row * shape.pages, table.first, zero_page));
    }
  }
}

// A padding decode takes its tokens into a state of zeros, which it leaves nowhere.
void StepInputs::write_states(const StepShape& shape, const StateAddresses& addresses) const {
  auto* const starts = exchange_.on_host<int32_t>(addresses.cu_seqlens);
  auto* const slots = exchange_.on_host<PageId>(addresses.slots);
  auto* const mapping = exchange_.on_host<PageId>(addresses.slot_mapping);
  std::fill_n(slots, addresses.slots.numel(), kNoPage);
  std::fill_n(mapping, shape.tokens, kNoPage);
  std::fill_n(starts + 1, shape.decodes, 1);
  if (shape.verifies) std::fill_n(starts + 1 + shape.decodes, shape.prompts, static_cast<int32_t>(shape.max_seqlen_q));
  for (const auto& [chunk, begin, end, first_token, row] : segments_) {
    const RecurrentState& state = chunk->sequence->recurrent;
    starts[row + 1] = static_cast<int32_t>(end - begin);
    slots[row] = state.latest;
    for (const auto& [position, slot] : state.snapshots) mapping[first_token + position - 1 - begin] = slot;
    mapping[first_token + chunk->num_tokens - 1] = state.final_slot(chunk->end());
    std::ranges::copy(state.after_drafts, mapping + first_token + chunk->num_tokens);
  }
  std::partial_sum(starts, starts + addresses.slots.numel() + 1, starts);
}

}  // namespace tenon
