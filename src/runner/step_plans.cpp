#include "runner/step_plans.h"

#include <chrono>

#include "ops/all_gather.h"
#include "ops/copy.h"
#include "ops/index_select.h"

namespace tenon {
namespace {

using enum HeadShape::Task;

constexpr size_t kMostPlansPerBuffers = 128;

std::unique_ptr<Fence> fence_of(Stream& stream) {
  auto* const async = dynamic_cast<AsyncStream*>(&stream);
  return async == nullptr ? nullptr : async->create_fence();
}

std::vector<StepBuffers> make_buffers(const Backend& backend, const LoadedModel& model, const Limits& limits, Rank rank,
                                      size_t count) {
  std::vector<StepBuffers> buffers;
  while (buffers.size() < count) {
    buffers.push_back({StepInputs(*backend.device, limits, /*feeds_mtp=*/model.model().mtp() != nullptr),
                       Sampler(*backend.device, model.dtype(), model.traits().vocab_size,
                               std::max(limits.max_picks(), kScoredRows), /*leads=*/rank.index == 0),
                       fence_of(*backend.kernels)});
  }
  return buffers;
}

// A short prompt's kernels end sooner than the host can launch them, unless they have large weights to read. But
// prompts come in many sizes, and only one that comes again repays a capture.
Plan::Replay replay_for(const PlanKey& key, int64_t weight_bytes, int64_t num_calls) {
  constexpr int64_t kMostCapturedTokens = 1024;
  constexpr int64_t kMostWeightBytesOfCall = 64 << 20;
  const std::optional<StepShape>& shape = key.layers ? key.layers : key.remembered;
  if (key.pending) return Plan::Replay::kDirect;  // It is one kernel.
  if (!shape || shape->is_decode()) return Plan::Replay::kGraph;
  const bool has_long_calls = key.layers && weight_bytes > num_calls * kMostWeightBytesOfCall;
  const bool is_quick = shape->tokens <= kMostCapturedTokens && !has_long_calls;
  return is_quick ? Plan::Replay::kGraphAfterSecondRun : Plan::Replay::kDirect;
}

}  // namespace

StepPlans::StepPlans(Backend& backend, const LoadedModel& model, const KvCache& cache, const StatePool& states,
                     const Limits& limits, Rank rank, bool double_buffers)
    : backend_(&backend),
      model_(&model),
      mtp_(model.model().mtp()),
      cache_(&cache),
      states_(&states),
      num_ranks_(rank.count),
      max_picks_(limits.max_picks()),
      max_draft_tokens_(limits.max_draft_tokens),
      takes_adapters_(limits.max_adapters > 0),
      buffers_(make_buffers(backend, model, limits, rank, double_buffers ? 2 : 1)),
      hidden_(backend.unplaced(model.dtype(), {inputs().largest().tokens, model.traits().hidden_size})),
      arena_(*backend.device, *backend.kernels),
      plans_(kMostPlansPerBuffers * buffers_.size()) {
  Stream& stream = *backend.kernels;
  while (has_mtp() && draft_buffers_.size() < buffers_.size()) {
    draft_buffers_.push_back({Sampler(*backend.device, model.dtype(), model.traits().vocab_size, limits.max_num_seqs,
                                      /*leads=*/rank.index == 0),
                              stream.create_mark(), stream.create_mark(), fence_of(stream)});
  }
}

// An MtpHead reads every token's state, and adapters find a token's slot by its row.
bool StepPlans::should_drop_unread_tokens(const StepShape& shape) const {
  constexpr int64_t kLeastDropped = 32;  // Fewer would not repay the two gathers.
  return model_->model().can_drop_unread_tokens() && !has_mtp() && !shape.has_adapters && !shape.is_decode() &&
         shape.tokens - inputs().head_rows(shape) >= kLeastDropped;
}

void StepPlans::record(Recorder& recorder, const PlanKey& key) const {
  const auto& [inputs, sampler, done] = buffers_[key.buffers];
  if (key.pending) {
    const StepBuffers& last = before(key.buffers);
    return inputs.record_pending(recorder, *key.pending, last.inputs, leaders_picks(recorder, last.sampler));
  }
  if (key.drafts) return record_drafting(recorder, key.layers.value(), key.head.value(), key.buffers);
  if (key.layers) record_layers(recorder, *key.layers, key.buffers);
  if (key.head) {
    sampler.record(recorder, *key.head, model_->model().head(), model_->int8_head(), hidden_,
                   inputs.input_offsets(key.head->rows), inputs.draw_positions(key.head->rows));
  }
  if (!key.remembered) return;
  Batch batch = batch_of(inputs, *key.remembered);
  batch.token_ids = inputs.record_next_tokens(recorder, *key.remembered, leaders_picks(recorder, sampler));
  mtp_->remember(recorder, batch, hidden_.narrow(0, 0, key.remembered->tokens));
}

Batch StepPlans::batch_of(const StepInputs& inputs, const StepShape& shape) const {
  Batch batch = inputs.batch(shape);
  batch.caches = cache_->layers(inputs.addresses(shape));
  batch.states = states_->layers(inputs.state_addresses(shape));
  return batch;
}

// Whoever has written a step's drafts has written all of its tokens.
void StepPlans::record_layers(CallSink& sink, const StepShape& shape, size_t buffers) const {
  const StepInputs& inputs = buffers_[buffers].inputs;
  if (shape.decodes > 0 && !shape.verifies) {
    inputs.record_decoded_tokens(sink, shape, leaders_picks(sink, before(buffers).sampler));
  }
  model_->forward(sink, batch_of(inputs, shape), hidden_.narrow(0, 0, shape.tokens), inputs.token_slots(shape));
}

// Each pass goes on from the states that the one before left, and the first from those of the last batch.
void StepPlans::record_drafting(CallSink& sink, const StepShape& shape, const HeadShape& head, size_t buffers) const {
  const StepInputs& inputs = buffers_[buffers].inputs;
  const Sampler& sampler = draft_buffers_[buffers].sampler;
  inputs.record_decoded_tokens(sink, shape, leaders_picks(sink, before(buffers).sampler));
  Tensor states = sink.temporary(hidden_.dtype, hidden_.shape.with(0, shape.prompts));
  sink.call(ops::IndexSelect{hidden_, 0, inputs.hidden_rows(shape), states});
  for (int64_t index = 0; index < shape.num_drafts(); ++index) {
    DraftPass pass = inputs.draft_pass(shape, index);
    pass.batch.caches = cache_->layers(pass.addresses);
    const Tensor predicted = sink.temporary(states.dtype, states.shape);
    mtp_->predict(sink, pass.batch, states, predicted);
    sampler.record(sink, head, model_->model().head(), model_->int8_head(), predicted, /*input_offsets=*/{},
                   pass.draw_positions);
    sink.call(ops::Copy{pass.drafts, leaders_picks(sink, sampler).narrow(0, 0, shape.prompts)});
    states = predicted;
  }
  inputs.record_drafts(sink, shape);
}

// Only rank 0 samples. The others get its tokens on the device, so that they too can look ahead.
Tensor StepPlans::leaders_picks(CallSink& sink, const Sampler& sampler) const {
  const Tensor& own = sampler.picked();
  if (num_ranks_ == 1) return own;
  const Tensor by_rank = sink.temporary(own.dtype, {num_ranks_, own.shape[0]});
  sink.call(ops::AllGather{by_rank, own});
  return by_rank.select(0, 0);
}

void StepPlans::record_extremes(Recorder& recorder) const {
  const StepShape& largest = inputs().largest();
  record(recorder, {StepShape{.tokens = 1, .decodes = 1, .pages = 1}, HeadShape{.task = kPickAfterEach, .rows = 1}});
  record(recorder, {largest, buffers_[0].sampler.largest_pick(max_picks_)});
  // Some kernels take only a few long sequences.
  record(recorder, {StepShape{.tokens = 1, .decodes = 1, .pages = largest.pages}});
  const int64_t queries = largest.max_seqlen_q;
  record(recorder, {StepShape{.tokens = queries, .prompts = 1, .max_seqlen_q = queries, .pages = largest.pages}});
  if (takes_adapters_) {
    for (StepShape shape : {StepShape{.tokens = 1, .decodes = 1, .pages = 1}, largest}) {
      shape.has_adapters = true;
      record(recorder, {shape});
    }
  }
  if (has_mtp()) record(recorder, {.remembered = largest});
  if (max_draft_tokens_ > 0) {
    if (has_mtp()) record(recorder, {.pending = PendingShape{.entries = 1, .num_drafts = 1}});
    for (const int64_t rows : {int64_t{1}, std::min(largest.decodes, max_draft_tokens_)}) {
      const StepShape shape{
          .tokens = 2 * rows, .prompts = rows, .max_seqlen_q = 2, .pages = largest.pages, .verifies = true};
      record(recorder, {shape});
      if (!has_mtp()) continue;
      record(recorder, {.layers = shape, .head = HeadShape{.task = kPickAfterEach, .rows = rows}, .drafts = true});
    }
  }
  record(recorder, {.head = HeadShape{.task = kScore, .rows = kScoredRows, .num_logprobs = 0}});
}

void StepPlans::configure(bool captures_graphs, const std::filesystem::path& trace) {
  captures_graphs_ = captures_graphs;
  if (!trace.empty()) trace_ = std::make_unique<Trace>(trace);
}

void StepPlans::release() {
  plans_.clear();
  arena_ = Arena(*backend_->device, *backend_->kernels);
  hidden_memory_ = {};
}

double StepPlans::seconds_to_build(const StepShape& shape) const {
  const PlanKey* const nearest = plans_.first_from({.layers = shape});
  return nearest != nullptr && nearest->layers == shape ? 0 : last_build_seconds_;
}

Plan StepPlans::build(const PlanKey& key) {
  const auto start = std::chrono::steady_clock::now();
  ++num_built_;
  Recorder recorder(*backend_->device, backend_->selector);
  record(recorder, key);
  const Plan::Replay replay =
      captures_graphs_ ? replay_for(key, model_->weight_bytes(), std::ssize(recorder.steps())) : Plan::Replay::kDirect;
  Plan plan(recorder, *backend_->kernels, replay, trace_.get(), observer_);
  plan.set_up(arena_);
  if (key.layers && key.layers->is_decode() && !key.drafts) {
    last_build_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  return plan;
}

void StepPlans::run(const PlanKey& key) {
  if (trace_ && key.layers) trace_->set_phase(key.layers->is_decode() ? "decode" : "prefill");
  plans_.get(key, [&] { return build(key); }).run(arena_);
}

}  // namespace tenon
