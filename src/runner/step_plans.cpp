#include "runner/step_plans.h"

#include "ops/all_gather.h"
#include "ops/index_select.h"

namespace tenon {
namespace {

using enum HeadShape::Task;

constexpr size_t kMostPlansPerBuffers = 128;

std::vector<StepBuffers> make_buffers(const Backend& backend, const LoadedModel& model, const Limits& limits, Rank rank,
                                      size_t count) {
  auto* const async = dynamic_cast<AsyncStream*>(backend.kernels.get());
  std::vector<StepBuffers> buffers;
  while (buffers.size() < count) {
    buffers.push_back({StepInputs(*backend.device, limits, /*feeds_mtp=*/model.model().mtp() != nullptr),
                       Sampler(*backend.device, model.dtype(), model.traits().vocab_size,
                               std::max(limits.max_picks(), kScoredRows), /*leads=*/rank.index == 0),
                       async == nullptr ? nullptr : async->create_fence()});
  }
  return buffers;
}

// A short prompt's kernels end sooner than the host can launch them. But prompts come in many sizes, and only one that
// comes again repays a capture.
Plan::Replay replay_for(const PlanKey& key) {
  constexpr int64_t kMostCapturedTokens = 1024;
  const std::optional<StepShape>& shape = key.layers ? key.layers : key.remembered;
  if (!shape || shape->is_decode()) return Plan::Replay::kGraph;
  return shape->tokens <= kMostCapturedTokens ? Plan::Replay::kGraphFromSecondRun : Plan::Replay::kDirect;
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
      takes_adapters_(limits.max_adapters > 0),
      buffers_(make_buffers(backend, model, limits, rank, double_buffers ? 2 : 1)),
      hidden_(backend.unplaced(model.dtype(), {inputs().largest().tokens, model.traits().hidden_size})),
      arena_(*backend.device, *backend.kernels),
      plans_(kMostPlansPerBuffers * buffers_.size()) {}

void StepPlans::record(Recorder& recorder, const PlanKey& key) const {
  const auto& [inputs, sampler, done] = buffers_[key.buffers];
  if (key.layers)
    key.drafts ? record_draft_pass(recorder, *key.layers, inputs) : record_layers(recorder, *key.layers, key.buffers);
  if (key.head) sampler.record(recorder, *key.head, model_->model(), hidden_, inputs.input_offsets(key.head->rows));
  if (!key.remembered) return;
  Batch batch = batch_of(inputs, *key.remembered);
  batch.token_ids = inputs.record_next_tokens(recorder, *key.remembered, leaders_picks(recorder, key.buffers));
  mtp_->remember(recorder, batch, hidden_.narrow(0, 0, key.remembered->tokens));
}

Batch StepPlans::batch_of(const StepInputs& inputs, const StepShape& shape) const {
  Batch batch = inputs.batch(shape);
  batch.caches = cache_->layers(inputs.addresses(shape));
  batch.states = states_->layers(inputs.state_addresses(shape));
  return batch;
}

// Where there are drafts, the host knows every token, and draft passes may have written over the last picks.
void StepPlans::record_layers(CallSink& sink, const StepShape& shape, size_t buffers) const {
  const StepInputs& inputs = buffers_[buffers].inputs;
  if (shape.decodes > 0 && !shape.verifies) {
    inputs.record_decoded_tokens(sink, shape, leaders_picks(sink, (buffers + 1) % num_buffers()));
  }
  model_->forward(sink, batch_of(inputs, shape), hidden_.narrow(0, 0, shape.tokens), inputs.token_slots(shape));
}

void StepPlans::record_draft_pass(CallSink& sink, const StepShape& shape, const StepInputs& inputs) const {
  const Tensor hidden = hidden_.narrow(0, 0, shape.tokens);
  const Tensor states = sink.temporary(hidden.dtype, hidden.shape);
  sink.call(ops::IndexSelect{hidden_, 0, inputs.source_rows(shape), states});
  mtp_->predict(sink, batch_of(inputs, shape), states, hidden);
}

// Only rank 0 samples. The others get its tokens on the device, so that they too can look ahead.
Tensor StepPlans::leaders_picks(CallSink& sink, size_t buffers) const {
  const Tensor& own = buffers_[buffers].sampler.picked();
  if (num_ranks_ == 1) return own;
  const Tensor by_rank = sink.temporary(own.dtype, {num_ranks_, own.shape[0]});
  sink.call(ops::AllGather{by_rank, own});
  return by_rank.select(0, 0);
}

void StepPlans::record_extremes(Recorder& recorder) const {
  const StepShape& largest = inputs().largest();
  record(recorder, {StepShape{.tokens = 1, .decodes = 1, .pages = 1}, HeadShape{.task = kPickAfterEach, .rows = 1}});
  record(recorder, {largest, buffers_[0].sampler.largest_pick(max_picks_)});
  if (takes_adapters_) {
    for (StepShape shape : {StepShape{.tokens = 1, .decodes = 1, .pages = 1}, largest}) {
      shape.has_adapters = true;
      record(recorder, {shape});
    }
  }
  if (has_mtp()) {
    record(recorder, {.remembered = largest});
    for (const int64_t rows : {int64_t{1}, largest.decodes}) {
      record(recorder, {.layers = StepShape{.tokens = rows, .decodes = rows, .pages = largest.pages}, .drafts = true});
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

void StepPlans::run(const PlanKey& key) {
  if (trace_ && key.layers) trace_->set_phase(key.layers->is_decode() ? "decode" : "prefill");
  const auto build = [&] {
    ++num_built_;
    Recorder recorder(*backend_->device, backend_->selector);
    record(recorder, key);
    return Plan(recorder, *backend_->kernels, captures_graphs_ ? replay_for(key) : Plan::Replay::kDirect, trace_.get(),
                observer_);
  };
  plans_.get(key, build).run(arena_);
}

}  // namespace tenon
