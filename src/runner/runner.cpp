#include "runner/runner.h"

#include <cmath>
#include <utility>

namespace tenon {

Runner::Runner(Worker& worker, Team* team)
    : worker_(&worker),
      followers_(team),
      slots_(worker.limits().max_adapters, kNoAdapter),
      slots_used_(slots_.size()),
      head_rows_(worker.limits().max_picks()) {
  last_offsets_.reserve(worker.limits().max_picks() + 1);
}

// A step of decodes is one plan, and so one launch. Penalties and grammars need the tokens before a row on the host, so
// there the head follows in `finish`, while the layers keep the device busy.
void Runner::start(const Schedule& schedule) {
  if (schedule.chunks.empty()) return;
  StepPlans& plans = worker_->plans();
  Stream& copies = *worker_->backend().copies;
  worker_->cache().touch_new_pages(schedule);
  StepShape shape = plans.inputs().shape_of(schedule);
  const auto is_scored = [](const Chunk& chunk) { return chunk.sequence->awaits_scores(); };
  shape.drops_unread_tokens =
      plans.should_drop_unread_tokens(shape) && std::ranges::none_of(schedule.chunks, is_scored);
  // A step that overlaps no other needs plans for only one set of buffers. Such are a step whose drafts come from the
  // host, and prompts that find the engine idle.
  const bool stands_alone = shape.verifies ? !plans.has_mtp() : shape.decodes == 0 && !holds_batch();
  const size_t buffers = stands_alone ? 0 : (started_.buffers + 1) % plans.num_buffers();
  started_ = {.layers = shape, .buffers = buffers};

  StepInputs& inputs = plans.buffers(buffers).inputs;
  if (shape.has_adapters) place_adapters(schedule);
  const PlanKey settling{
      .buffers = buffers,
      .pending = inputs.upload(schedule, shape, {worker_->limits().groups, slots_, last_offsets_}, copies)};
  if (plans.has_mtp()) {
    const std::span offsets = inputs.offsets_on_host(shape);
    last_offsets_.assign(offsets.begin(), offsets.end());
  }
  const auto waits = [&](const Chunk& chunk) {
    const bool has_unknown_drafts = plans.has_mtp() && !chunk.drafts.empty();
    return chunk.sequence->needs_awaited_token() || (has_unknown_drafts && needs_last_token(chunk.sequence->params));
  };
  if (shape.is_decode() && std::ranges::none_of(schedule.chunks, waits)) {
    started_.head = upload_settings(schedule);
    if (plans.has_mtp()) started_.remembered = shape;
  }
  copies.synchronize();

  followers_.share_inputs(plans, started_);
  if (settling.pending) {
    followers_.share_inputs(plans, settling);
    run(settling);
  }
  if (inputs.makes_drafts(shape)) make_drafts(schedule);
  run(started_);
}

void Runner::make_drafts(const Schedule& schedule) {
  auto& [sampler, begun, ended, done] = worker_->plans().draft_buffers(started_.buffers);
  Stream& copies = *worker_->backend().copies;
  HeadShape head =
      sampler.upload_settings(HeadShape::Task::kPickAfterEach, head_rows_.of_drafts(schedule.after_decodes()),
                              started_.layers.value().prompts, copies);
  head.num_logprobs.reset();
  copies.synchronize();
  begun->record();
  run({.layers = started_.layers, .head = head, .buffers = started_.buffers, .drafts = true});
  ended->record();
  if (done) done->record();
}

void Runner::await_drafts(const Schedule& schedule) {
  const StepInputs& inputs = worker_->plans().buffers(started_.buffers).inputs;
  Stream& copies = *worker_->backend().copies;
  if (const auto& done = worker_->plans().draft_buffers(started_.buffers).done) done->wait();
  inputs.download_drafts(started_.layers.value(), copies);
  copies.synchronize();
  for (int64_t row = 0; const Chunk& chunk : schedule.chunks) {
    for (TokenId& draft : chunk.drafts) draft = inputs.draft_after(row++);
    ++row;
  }
}

// An adapter that has no slot takes the one that has been unused for longest.
void Runner::place_adapters(const Schedule& schedule) {
  ++num_batches_;
  for (const bool may_replace : {false, true}) {
    for (const Chunk& chunk : schedule.chunks) {
      const AdapterId id = chunk.sequence->params.adapter;
      if (id == kNoAdapter) continue;
      int64_t slot = std::ranges::find(slots_, id) - slots_.begin();
      if (slot == std::ssize(slots_)) {
        if (!may_replace) continue;
        slot = std::ranges::min_element(slots_used_) - slots_used_.begin();
        slots_[slot] = kNoAdapter;  // In case the copy fails.
        followers_.put_adapter(slot, id);
        worker_->model().put_adapter(slot, chunk.sequence->adapter);
        slots_[slot] = id;
      }
      slots_used_[slot] = num_batches_;
    }
  }
}

void Runner::collect(std::vector<Pick>& picks) {
  if (!finished_) return;
  const PlanKey batch = std::exchange(finished_, std::nullopt).value();
  const auto& [inputs, sampler, done] = worker_->plans().buffers(batch.buffers);
  if (done) done->wait();
  drafting_seconds_ = 0;
  if (!batch.head) return;
  Stream& copies = *worker_->backend().copies;
  if (inputs.makes_drafts(batch.layers.value())) {
    const DraftBuffers& drafting = worker_->plans().draft_buffers(batch.buffers);
    drafting_seconds_ = drafting.ended->microseconds_since(*drafting.begun) / 1e6;
    inputs.download_drafts(*batch.layers, copies);
  }
  sampler.download(*batch.head, copies);
  for (const SampledChunk& chunk : sampled_) collect_chunk(chunk, batch, picks);
}

// Each row's token is what a plain step would have picked, provided that the drafts before it were right.
void Runner::collect_chunk(const SampledChunk& chunk, const PlanKey& batch, std::vector<Pick>& picks) const {
  const auto& [inputs, sampler, done] = worker_->plans().buffers(batch.buffers);
  // Even a wrong draft's NaN can spoil the rows before it.
  bool is_finite = true;
  for (int64_t index = 0; index <= chunk.num_drafts; ++index) {
    is_finite &= sampler.has_finite_logits(chunk.first_row + index);
  }
  const size_t first = picks.size();
  for (int64_t index = 0;; ++index) {
    const int64_t row = chunk.first_row + index;
    Pick& pick = picks.emplace_back(Pick{chunk.request_id, sampler.token(row)});
    if (sampler.has_failed_grammar(row)) pick.error = chunk.grammar_error;
    if (chunk.num_logprobs) {
      pick.logprobs = sampler.logprobs(batch.head.value(), row, *chunk.num_logprobs);
      if (std::isnan(pick.logprobs[0].logprob)) is_finite = false;  // A mask has hidden the cause.
    }
    if (index == chunk.num_drafts || pick.token_id != inputs.draft_after(row) || !pick.error.empty()) break;
  }
  picks[first].is_finite = is_finite;
}

HeadShape Runner::upload_settings(const Schedule& schedule) {
  auto& [inputs, sampler, done] = worker_->plans().buffers(started_.buffers);
  const StepShape& shape = started_.layers.value();
  // Padding may stand between the decodes and the rest.
  const bool is_dense = shape.prompts == 0 || (shape.verifies && shape.decodes == schedule.num_decodes);
  return sampler.upload_settings(is_dense ? HeadShape::Task::kPickAfterEach : HeadShape::Task::kPickAfterLast,
                                 head_rows_.of_step(schedule), inputs.head_rows(shape), *worker_->backend().copies);
}

void Runner::finish(const Schedule& schedule, std::vector<Scores>& scores) {
  if (schedule.chunks.empty()) return;
  const auto& [inputs, sampler, done] = worker_->plans().buffers(started_.buffers);
  for (int64_t index = 0; index < std::ssize(schedule.chunks); ++index) {
    const Chunk& chunk = schedule.chunks[index];
    if (chunk.sequence->awaits_scores()) scores.push_back(score(chunk, inputs.first_token(index)));
  }
  if (!started_.head) {
    if (inputs.makes_drafts(started_.layers.value())) await_drafts(schedule);
    if (std::ranges::any_of(schedule.chunks, &Chunk::samples)) started_.head = upload_settings(schedule);
    if (worker_->plans().has_mtp()) started_.remembered = started_.layers;
    worker_->backend().copies->synchronize();
    if (started_.head || started_.remembered) {
      run({.head = started_.head, .buffers = started_.buffers, .remembered = started_.remembered});
    }
  }
  sampled_.clear();
  for (int64_t row = 0; const Chunk& chunk : schedule.chunks) {
    const Sequence& sequence = *chunk.sequence;
    if (chunk.samples()) {
      sampled_.push_back({sequence.id, row, std::ssize(chunk.drafts), sequence.params.logprobs});
      if (sequence.constraint) sampled_.back().grammar_error = sequence.constraint->error();
    }
    row += 1 + std::ssize(chunk.drafts);
  }
  if (done) done->record();
  finished_ = started_;
}

void Runner::abandon() {
  finished_.reset();
  if (followers_.exist()) return followers_.abandon();  // A wait for them might never end.
  worker_->backend().copies->synchronize();
  worker_->backend().kernels->synchronize();
}

void Runner::run(const PlanKey& key) {
  followers_.run(key);
  worker_->plans().run(key);
}

Scores Runner::score(const Chunk& chunk, int64_t first_row) {
  const Sampler& sampler = worker_->plans().buffers(started_.buffers).sampler;
  Stream& stream = *worker_->backend().kernels;
  const Sequence& sequence = *chunk.sequence;
  const int64_t num_logprobs = sequence.params.prompt_logprobs.value();
  const int64_t end = std::min(chunk.end(), sequence.prompt_length - 1);
  Scores scores{sequence.id};
  for (int64_t position = sequence.num_scored; position < end; position += kScoredRows) {
    const int64_t rows = std::min(kScoredRows, end - position);
    const HeadShape shape{.task = HeadShape::Task::kScore, .rows = bucket(rows, 1), .num_logprobs = num_logprobs};
    sampler.upload_targets(shape, first_row + position - sequence.num_computed,
                           std::span(sequence.tokens).subspan(position + 1, rows), stream);
    const PlanKey key{.head = shape, .buffers = started_.buffers};
    followers_.share_inputs(worker_->plans(), key);
    run(key);
    sampler.download(shape, stream);
    for (int64_t row = 0; row < rows; ++row) scores.positions.push_back(sampler.logprobs(shape, row, num_logprobs));
  }
  return scores;
}

}  // namespace tenon
