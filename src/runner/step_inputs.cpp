// The shapes of steps, and where each of their inputs lies.
#include "runner/step_inputs.h"

#include <bit>

#include "ops/copy.h"
#include "ops/index_select.h"

namespace tenon {
namespace {

// Padding costs arithmetic in proportion to the tokens, so their buckets are the finest. Lengths only size grids.
constexpr int64_t kTokenSteps = 16;
constexpr int64_t kSequenceSteps = 4;
constexpr int64_t kLengthSteps = 1;
constexpr int64_t kLeastKeys = 256;
// A GPU multiplies this many rows as fast as one, so there short prompts can share fewer plans.
constexpr int64_t kFreeTokens = 16;

// A step has at most as many sequences that await drafts as the one before had drafts.
int64_t most_pending_inputs(const Limits& limits) {
  const int64_t groups = std::ssize(limits.groups);
  const int64_t of_token = 2 + groups;  // Its position, that of its draw, and its slots.
  const int64_t of_pass = 3 + groups;   // Those, and its keys.
  const int64_t of_sequence = 4;        // Its keys, its state, and the rows of its token and its hidden state.
  return limits.max_draft_tokens * (of_sequence + 2 * of_token + of_pass);
}

/// [P, 1 + drafts]
Tensor tokens_with_drafts(const StepShape& shape, const Batch& batch) {
  return batch.token_ids.narrow(0, shape.decodes, shape.tokens - shape.decodes).unflatten(0, shape.max_seqlen_q);
}

}  // namespace

int64_t bucket(int64_t size, int64_t steps) {
  const auto octave = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)));
  return round_up(size, std::max<int64_t>(octave / steps, 1));
}

// A decode with drafts has at most twice as many tokens as drafts, and padding adds a quarter to those decodes.
StepInputs::StepInputs(Device& device, const Limits& limits, bool feeds_mtp)
    : limits_(limits),
      feeds_mtp_(feeds_mtp),
      token_multiple_(&device == &host_device() ? 1 : kFreeTokens),
      largest_{.tokens = std::max(limits.max_num_batched_tokens, 3 * limits.max_draft_tokens) + limits.max_num_seqs,
               .decodes = limits.max_num_seqs,
               .prompts = limits.max_num_seqs,
               .max_seqlen_q = limits.max_num_batched_tokens,
               .pages = ceil_div(limits.max_model_len, limits.page_size)},
      exchange_(device, 0),
      pending_(device, feeds_mtp ? most_pending_inputs(limits) : 0, feeds_mtp ? limits.max_draft_tokens : 0),
      drafts_(Exchange::of<int64_t>(device, limits.max_picks())) {
  StepShape with_everything = largest_;
  with_everything.verifies = with_everything.has_adapters = with_everything.drops_unread_tokens = true;
  most_bytes_ = bytes_of(with_everything);
  exchange_ = Exchange(device, most_bytes_);
  segments_.reserve(limits.max_num_seqs);
}

int64_t StepInputs::padded_sequences(int64_t count) const {
  return std::min(bucket(count, kSequenceSteps), limits_.max_num_seqs);
}

int64_t StepInputs::padded_pages(int64_t num_keys) const {
  return std::min(ceil_div(bucket(std::max(num_keys, kLeastKeys), kLengthSteps), limits_.page_size), largest_.pages);
}

int64_t StepInputs::padded_drafts(const StepShape& shape) const {
  return makes_drafts(shape) ? std::min(shape.prompts * shape.num_drafts(), 2 * limits_.max_draft_tokens) : 0;
}

StepShape StepInputs::shape_with_drafts(const Schedule& schedule, int64_t drafted, int64_t num_drafts) const {
  StepShape shape{.decodes = padded_sequences(std::ssize(schedule.chunks) - drafted),
                  .prompts = padded_sequences(drafted),
                  .max_seqlen_q = num_drafts > 0 ? 1 + num_drafts : 0,
                  .verifies = num_drafts > 0};
  shape.tokens = shape.decodes + shape.prompts * shape.max_seqlen_q;
  int64_t most_keys = 0;
  for (const Chunk& chunk : schedule.chunks) {
    most_keys = std::max(most_keys, chunk.end() + chunk.sequence->num_awaited_drafts + num_drafts);
    shape.has_adapters |= chunk.sequence->adapter != nullptr;
  }
  shape.pages = padded_pages(most_keys);
  return shape;
}

StepShape StepInputs::shape_of(const Schedule& schedule) const {
  const std::span prompts = schedule.after_decodes();
  StepShape shape = shape_with_drafts(schedule, std::ssize(prompts), schedule.num_drafts);
  if (shape.is_decode()) return shape;
  int64_t tokens = shape.decodes;
  int64_t most_queries = 0;
  for (const Chunk& chunk : prompts) {
    tokens += chunk.num_tokens;
    most_queries = std::max(most_queries, chunk.num_tokens);
  }
  // The padding of the decodes can take a full step past its budget, and there a whole bucket would be waste.
  const int64_t budget = limits_.max_num_batched_tokens;
  shape.tokens = tokens <= budget ? std::min(round_up(bucket(tokens, kTokenSteps), token_multiple_), budget)
                                  : std::min(round_up(tokens, kTokenSteps), largest_.tokens);
  shape.max_seqlen_q = std::min(bucket(most_queries, kLengthSteps), shape.tokens - shape.decodes);
  return shape;
}

int64_t StepInputs::head_rows(const StepShape& shape) const {
  return shape.verifies ? std::min(shape.tokens, limits_.max_picks()) : padded_sequences(shape.decodes + shape.prompts);
}

StepInputs::HeadTensors StepInputs::carve_head(int64_t rows) const {
  HeadTensors head;
  head.input_offsets = exchange_.carve(head.bytes, DType::kInt32, {rows + 1});
  head.draw_positions = exchange_.carve(head.bytes, DType::kInt64, {rows});
  return head;
}

StepInputs::Tensors StepInputs::carve(const StepShape& shape) const {
  Tensors t{.head = carve_head(head_rows(shape))};
  t.bytes = t.head.bytes;
  const auto list = [&](DType dtype, int64_t length) { return exchange_.carve(t.bytes, dtype, {length}); };
  // These are written by a copy, or before the gather that starts the layers. So their kernels may read them early.
  const auto settled_list = [&](DType dtype, int64_t length) {
    Tensor tensor = list(dtype, length);
    tensor.immutable = true;
    return tensor;
  };
  const int64_t sequences = shape.decodes + shape.prompts;
  t.source_rows = list(DType::kInt32, makes_drafts(shape) ? sequences : shape.decodes);
  t.batch = {.token_ids = list(DType::kInt64, shape.tokens + 1).narrow(0, 0, shape.tokens),  // See record_drafts.
             .positions = settled_list(DType::kInt64, shape.tokens),
             .seqlens_k = settled_list(DType::kInt32, shape.decodes),
             .cu_seqlens_q = list(DType::kInt32, shape.prompts + 1),
             .cu_seqlens_k = list(DType::kInt32, shape.prompts + 1),
             .drafted_seqlens_k = shape.verifies ? settled_list(DType::kInt32, shape.prompts) : Tensor(),
             .max_seqlen_q = shape.max_seqlen_q,
             .max_seqlen_k = shape.pages * limits_.page_size};
  if (limits_.num_state_slots > 0) {
    t.states = {settled_list(DType::kInt32, sequences + 1), settled_list(DType::kInt32, sequences),
                settled_list(DType::kInt32, shape.tokens)};
  }
  if (shape.drops_unread_tokens) t.batch.read_tokens = list(DType::kInt32, head_rows(shape));
  if (shape.has_adapters) t.token_slots = settled_list(DType::kInt32, shape.tokens);
  if (feeds_mtp_) {
    t.next_tokens = list(DType::kInt64, shape.tokens + head_rows(shape));
    t.next_places = list(DType::kInt32, shape.tokens);
  }
  if (makes_drafts(shape)) {
    const int64_t drafts = padded_drafts(shape);
    t.passes = {list(DType::kInt32, shape.prompts), settled_list(DType::kInt64, drafts),
                settled_list(DType::kInt32, drafts), list(DType::kInt64, drafts)};
  }
  return t;
}

StepInputs::GroupTensors StepInputs::carve_group(const StepShape& shape, int64_t& bytes) const {
  GroupTensors group{{exchange_.carve(bytes, DType::kInt64, {shape.tokens}),
                      exchange_.carve(bytes, DType::kInt32, {shape.decodes + shape.prompts, shape.pages})},
                     exchange_.carve(bytes, DType::kInt64, {padded_drafts(shape)})};
  group.step.slot_mapping.immutable = group.step.block_table.immutable = group.pass_slots.immutable = true;
  return group;
}

int64_t StepInputs::bytes_of(const StepShape& shape) const {
  int64_t bytes = carve(shape).bytes;
  for (size_t group = 0; group < limits_.groups.size(); ++group) carve_group(shape, bytes);
  return bytes;
}

std::vector<PageAddresses> StepInputs::addresses(const StepShape& shape) const {
  int64_t bytes = carve(shape).bytes;
  std::vector<PageAddresses> of_groups(limits_.groups.size());
  for (PageAddresses& each : of_groups) each = carve_group(shape, bytes).step;
  return of_groups;
}

// A pass is a step of decodes, whose tokens are those that stand before its drafts.
DraftPass StepInputs::draft_pass(const StepShape& shape, int64_t index) const {
  Tensors t = carve(shape);
  const auto of_pass = [&](const Tensor& all) { return all.narrow(0, index * shape.prompts, shape.prompts); };
  const Tensor tokens = tokens_with_drafts(shape, t.batch);
  DraftPass pass{.batch = {.token_ids = tokens.select(1, index),
                           .positions = of_pass(t.passes.positions),
                           .seqlens_k = of_pass(t.passes.seqlens_k),
                           .cu_seqlens_q = t.batch.cu_seqlens_q.narrow(0, 0, 1),
                           .max_seqlen_k = t.batch.max_seqlen_k},
                 .draw_positions = of_pass(t.passes.draw_positions),
                 .drafts = tokens.select(1, index + 1)};
  for (size_t group = 0; group < limits_.groups.size(); ++group) {
    const auto [step, slots] = carve_group(shape, t.bytes);
    pass.addresses.push_back({of_pass(slots), step.block_table.narrow(0, shape.decodes, shape.prompts)});
  }
  return pass;
}

void StepInputs::record_pending(CallSink& sink, const PendingShape& shape, const StepInputs& before,
                                const Tensor& picked) const {
  const int64_t rows = limits_.max_picks();
  const Tensor words = exchange_.column<int32_t>(DType::kInt32, 0, most_bytes_ / int64_t{sizeof(int32_t)});
  sink.call(pending_.select(shape, picked.narrow(0, 0, rows), before.drafts(rows), words));
}

void StepInputs::record_decoded_tokens(CallSink& sink, const StepShape& shape, const Tensor& picked) const {
  const Tensors t = carve(shape);
  const auto take = [&](int64_t first, const Tensor& tokens) {
    if (tokens.numel() > 0)
      sink.call(ops::IndexSelect{picked, 0, t.source_rows.narrow(0, first, tokens.numel()), tokens});
  };
  take(0, t.batch.token_ids.narrow(0, 0, shape.decodes));
  if (makes_drafts(shape)) take(shape.decodes, tokens_with_drafts(shape, t.batch).select(1, 0));
}

// A row's draft is the token after its own. The last row has none, and reads a spare.
void StepInputs::record_drafts(CallSink& sink, const StepShape& shape) const {
  const Tensors t = carve(shape);
  const int64_t rows = head_rows(shape);
  Tensor tokens = t.batch.token_ids;
  ++tokens.shape[0];
  sink.call(ops::IndexSelect{tokens, 0, t.head.input_offsets.narrow(0, 1, rows), drafts(rows)});
}

Tensor StepInputs::record_next_tokens(CallSink& sink, const StepShape& shape, const Tensor& picked) const {
  const Tensors t = carve(shape);
  const int64_t rows = head_rows(shape);
  sink.call(ops::Copy{t.next_tokens.narrow(0, shape.tokens, rows), picked.narrow(0, 0, rows)});
  const Tensor tokens = sink.temporary(DType::kInt64, {shape.tokens});
  sink.call(ops::IndexSelect{t.next_tokens, 0, t.next_places, tokens});
  return tokens;
}

void StepInputs::download_drafts(const StepShape& shape, Stream& stream) const {
  drafts_.download(stream, drafts(head_rows(shape)).bytes());
}

}  // namespace tenon
