// What a step's inputs hold.
#include <bit>
#include <numeric>

#include "runner/step_inputs.h"

namespace tenon {

// Sets an input to `value_after(n)`, where n of the drafts that the chunk's sequence awaits are right. The device
// writes only 32 bits, which is enough for an int64 too, since no such value is negative or larger.
template <class T>
void StepInputs::put(const Chunk& chunk, T& input, const auto& value_after) {
  static_assert(std::endian::native == std::endian::little);
  input = static_cast<T>(value_after(0));
  const Sequence& sequence = *chunk.sequence;
  if (sequence.num_awaited_drafts == 0) return;
  const int64_t place = reinterpret_cast<int32_t*>(&input) - exchange_.on_host<int32_t>();
  const std::span options = pending_.add(sequence.picked_row.value(), sequence.num_awaited_drafts, place);
  for (int64_t accepted = 0; int32_t& option : options) option = static_cast<int32_t>(value_after(accepted++));
}

template <class T>
void StepInputs::put_position(const Chunk& chunk, T& input, int64_t position) {
  put(chunk, input, [&](int64_t accepted) { return position + accepted; });
}

void StepInputs::put_slot(const Chunk& chunk, int64_t& input, const PageTable& table, int64_t position) {
  put(chunk, input, [&, page_size = limits_.page_size](int64_t accepted) {
    return table.pages[(position + accepted) / page_size] * page_size + (position + accepted) % page_size;
  });
}

// A padding token is a valid id at position 0 with no slot. A padding sequence has no keys.
std::optional<PendingShape> StepInputs::upload(const Schedule& schedule, const StepShape& shape, const Context& context,
                                               Stream& stream) {
  segments_.clear();
  for (int64_t token = 0, row = 0; const Chunk& chunk : schedule.chunks) {
    if (std::ssize(segments_) == schedule.num_decodes) token = row = shape.decodes;
    segments_.push_back({&chunk, chunk.sequence->num_computed, chunk.end_of_drafts(), token, row++});
    token += chunk.num_tokens + std::ssize(chunk.drafts);
  }
  Tensors t = carve(shape);
  std::fill_n(exchange_.on_host<std::byte>(), t.bytes, std::byte{0});
  pending_.clear();
  write_tokens(shape, t);
  write_head_rows(shape, t);
  if (shape.has_adapters) write_adapters(t.token_slots, context.slots);
  if (makes_drafts(shape)) write_passes(shape, t.passes, context.last_offsets);
  write_addresses(shape, context.groups, t.bytes);
  if (t.states.slots) write_states(shape, t.states);
  exchange_.upload(stream, t.bytes);
  return pending_.upload(stream);
}

void StepInputs::write_tokens(const StepShape& shape, const Tensors& tensors) {
  const Batch& batch = tensors.batch;
  auto* const source_rows = exchange_.on_host<int32_t>(tensors.source_rows);
  auto* const cu_seqlens_q = exchange_.on_host<int32_t>(batch.cu_seqlens_q);
  auto* const cu_seqlens_k = exchange_.on_host<int32_t>(batch.cu_seqlens_k);
  auto* const token_ids = exchange_.on_host<int64_t>(batch.token_ids);
  auto* const positions = exchange_.on_host<int64_t>(batch.positions);
  for (const auto& [chunk, begin, end, first_token, row] : segments_) {
    for (int64_t position = begin, token = first_token; position < end; ++position, ++token) {
      token_ids[token] = chunk->token_at(position);
      put_position(*chunk, positions[token], position);
    }
    if (row < tensors.source_rows.shape[0]) put_position(*chunk, source_rows[row], chunk->sequence->picked_row.value());
    const int64_t prompt = row - shape.decodes;
    if (prompt < 0) {
      put_position(*chunk, exchange_.on_host<int32_t>(batch.seqlens_k)[row], end);
      continue;
    }
    if (shape.verifies) put_position(*chunk, exchange_.on_host<int32_t>(batch.drafted_seqlens_k)[prompt], end);
    cu_seqlens_q[prompt + 1] = static_cast<int32_t>(end - begin);
    cu_seqlens_k[prompt + 1] = static_cast<int32_t>(end);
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

void StepInputs::write_head_rows(const StepShape& shape, const Tensors& tensors) {
  auto* const offsets = exchange_.on_host<int32_t>(tensors.head.input_offsets);
  auto* const draw_positions = exchange_.on_host<int64_t>(tensors.head.draw_positions);
  auto* const next_tokens = exchange_.on_host<int64_t>(tensors.next_tokens);
  auto* const next_places = exchange_.on_host<int32_t>(tensors.next_places);
  auto* const read_tokens = exchange_.on_host<int32_t>(tensors.batch.read_tokens);
  int64_t row = 0;
  for (const auto& [chunk, begin, end, first_token, sequence_row] : segments_) {
    std::ranges::copy(chunk->drafts, drafts_.on_host<int64_t>() + row);
    const int64_t num_known = std::ssize(chunk->sequence->tokens);
    for (int64_t next = feeds_mtp_ ? begin + 1 : chunk->end(); next <= end; ++next) {
      const int64_t token = first_token + next - 1 - begin;
      if (feeds_mtp_) {
        next_places[token] = static_cast<int32_t>(next < num_known ? token : shape.tokens + row);
        if (next < num_known) next_tokens[token] = chunk->token_at(next);
      }
      if (next < chunk->end()) continue;
      put_position(*chunk, draw_positions[row], next);
      if (shape.drops_unread_tokens) read_tokens[row] = static_cast<int32_t>(token);
      offsets[row + 1] = static_cast<int32_t>((shape.drops_unread_tokens ? row : token) + 1);
      ++row;
    }
  }
  std::fill(offsets + row + 1, offsets + head_rows(shape) + 1, offsets[row]);
}

// The first pass is at the last computed position. Each takes in the token after its own, and drafts the one after
// that.
void StepInputs::write_passes(const StepShape& shape, const PassTensors& tensors,
                              std::span<const int32_t> last_offsets) {
  for (const auto& [chunk, begin, end, first_token, row] : segments_) {
    if (chunk->drafts.empty()) continue;
    const int64_t prompt = row - shape.decodes;
    const std::span offsets = last_offsets.subspan(chunk->sequence->picked_row.value() + 1);
    put(*chunk, exchange_.on_host<int32_t>(tensors.hidden_rows)[prompt],
        [&](int64_t accepted) { return offsets[accepted] - 1; });
    for (int64_t position = begin - 1, place = prompt; position < end - 2; ++position, place += shape.prompts) {
      put_position(*chunk, exchange_.on_host<int64_t>(tensors.positions)[place], position);
      put_position(*chunk, exchange_.on_host<int32_t>(tensors.seqlens_k)[place], position + 1);
      put_position(*chunk, exchange_.on_host<int64_t>(tensors.draw_positions)[place], position + 2);
    }
  }
}

void StepInputs::write_addresses(const StepShape& shape, std::span<const CacheGroup> groups, int64_t& bytes) {
  for (size_t group = 0; group < groups.size(); ++group) {
    const GroupTensors tensors = carve_group(shape, bytes);
    const auto zero_page = static_cast<PageId>(groups[group].num_pages);
    auto* const slots = exchange_.on_host<int64_t>(tensors.step.slot_mapping);
    auto* const pass_slots = exchange_.on_host<int64_t>(tensors.pass_slots);
    auto* const block_table = exchange_.on_host<PageId>(tensors.step.block_table);
    std::fill_n(slots, shape.tokens, -1);
    std::fill_n(pass_slots, tensors.pass_slots.numel(), -1);
    std::fill_n(block_table, tensors.step.block_table.numel(), 0);
    for (const auto& [chunk, begin, end, first_token, row] : segments_) {
      const PageTable& table = chunk->sequence->page_tables[group];
      for (int64_t position = begin, token = first_token; position < end; ++position, ++token) {
        put_slot(*chunk, slots[token], table, position);
      }
      for (int64_t pass = 0; feeds_mtp_ && pass < std::ssize(chunk->drafts); ++pass) {
        put_slot(*chunk, pass_slots[pass * shape.prompts + row - shape.decodes], table, begin - 1 + pass);
      }
      // The last page may be for the next step alone.
      const std::span pages = std::span(table.pages).first(std::min(std::ssize(table.pages), shape.pages));
      std::ranges::copy(pages.subspan(table.first),
                        std::fill_n(block_table + row * shape.pages, table.first, zero_page));
    }
  }
}

// A padding decode takes its tokens into a state of zeros, which it leaves nowhere.
void StepInputs::write_states(const StepShape& shape, const StateAddresses& addresses) {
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
    put(*chunk, slots[row], [&](int64_t accepted) { return state.latest_after(accepted); });
    for (const auto& [position, slot] : state.snapshots) mapping[first_token + position - 1 - begin] = slot;
    mapping[first_token + chunk->num_tokens - 1] = state.final_slot(chunk->end());
    std::ranges::copy(state.after_drafts, mapping + first_token + chunk->num_tokens);
  }
  std::partial_sum(starts, starts + addresses.slots.numel() + 1, starts);
}

}  // namespace tenon
