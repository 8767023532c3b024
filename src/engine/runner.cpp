#include "engine/runner.h"

#include <utility>

#include "core/thread_pool.h"
#include "models/rope.h"
#include "ops/all_reduce.h"
#include "plan/build_selection.h"
#include "plan/libraries.h"
#include "plan/modules.h"

namespace tenon {
namespace {

using enum HeadShape::Task;

constexpr size_t kMaxPlansPerLane = 128;
// A prompt is scored this many rows at a time, which bounds the memory of its logits.
constexpr int64_t kScoredRows = 128;

Policy make_policy(const EngineOptions& options, Registry& registry, const Device& device, const Warn& warn) {
  Policy policy{options.strict, options.deterministic, warn, user_selection(options.ops, options.ops_json)};
  policy.selection.fill_from(device_selection(device.name()));
  add_selected_providers(registry, device.name(), policy.selection);
  return policy;
}

/// Of the first values of the first and the last weights, which is enough to tell checkpoints of one shape apart.
size_t fingerprint(const WeightTable& table, const WeightSource& source) {
  constexpr int64_t kSampled = 64;
  std::string bytes;
  for (const Weight::Part& part : {table.front().parts.front(), table.back().parts.front()}) {
    std::vector<float> values(std::min(kSampled, part.shape.product()));
    source.read(part.name, 0, Tensor::contiguous(host_device(), values.data(), DType::kFloat32, {std::ssize(values)}));
    bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }
  return std::hash<std::string>()(bytes);
}

bool needs_awaited_token(const Chunk& chunk) {
  return chunk.sequence->awaits_token && has_penalties(chunk.sequence->params);
}

}  // namespace

Runner::Runner(const EngineOptions& options, const Warn& warn, std::optional<bool> looks_ahead)
    : rank_{options.tensor_parallel_size > 1 ? process_group().rank.index : 0, options.tensor_parallel_size},
      device_(&open_device(registry_, options.device, warn)),
      stream_(device_->create_stream()),
      copies_(device_->create_stream()),
      selector_(registry_, make_policy(options, registry_, *device_, warn)),
      opened_(open_model(options.model, options.load_format, options.seed, warn, options.hf_overrides, rank_)),
      dtype_(options.dtype == "auto" ? config().dtype : parse_float_dtype(options.dtype)),
      limits_(requested_limits(options, config(), *device_, selector_.page_multiple())),
      captures_graphs_(!options.enforce_eager),
      lanes_(make_lanes(looks_ahead.value_or(device_ != &host_device() && options.trace.empty()))),
      arena_(*device_, *stream_),
      plans_(kMaxPlansPerLane * lanes_.size()),
      weights_(opened_.model->weight_table()),
      needs_(choose_layouts()) {}

std::vector<Runner::Lane> Runner::make_lanes(bool looks_ahead) const {
  auto* const async = dynamic_cast<AsyncStream*>(stream_.get());
  std::vector<Lane> lanes;
  while (lanes.size() < (looks_ahead ? 2 : 1)) {
    lanes.push_back({StepInputs(*device_, limits_, limits_.max_model_len),
                     Sampler(*device_, std::max(limits_.max_num_seqs, kScoredRows), /*leads=*/rank_.index == 0),
                     async == nullptr ? nullptr : async->create_fence()});
  }
  return lanes;
}

void Runner::load(const EngineOptions& options, const Warn& warn, Team* team) {
  team_ = team;
  if (team_ != nullptr) join_team(warn);
  limits_ = fit_to_memory(limits_, options, needs_, *device_, warn);
  if (team_ != nullptr) {
    limits_.num_blocks = team_->least(limits_.num_blocks);
    limits_.max_model_len = team_->least(limits_.max_model_len);
  }
  if (!options.trace.empty() && rank_.index == 0) trace_ = std::make_unique<Trace>(options.trace);
  buffers_.push_back(load_weights(weights_, *opened_.source, *stream_, options.on_load_progress));
  opened_.source.reset();

  kv_cache_ = unplaced_cache(limits_.num_blocks);
  cos_sin_cache_.shape[0] = limits_.max_model_len;
  for (Tensor* tensor : {&hidden_, &kv_cache_, &cos_sin_cache_}) {
    tensor->base = buffers_.emplace_back(device_->allocate(tensor->bytes())).data();
  }
  const std::vector<float> table = rope_table(config(), limits_.max_model_len);
  stream_->upload(cos_sin_cache_.data(), table.data(), cos_sin_cache_.bytes());
  const std::vector<int32_t> rows = opened_.model->shard().vocabulary_rows();
  if (!rows.empty()) {
    vocabulary_rows_.base = buffers_.emplace_back(device_->allocate(vocabulary_rows_.bytes())).data();
    stream_->upload(vocabulary_rows_.data(), rows.data(), vocabulary_rows_.bytes());
  }
  stream_->synchronize();
  if (team_ != nullptr) team_->start();
}

// Ranks that disagree would hang or give wrong answers. A first sum then has the vendor's library take its memory
// before the KV cache does.
void Runner::join_team(const Warn& warn) {
  Recorder recorder(*device_, selector_);
  recorder.call(ops::AllReduce{recorder.temporary(dtype_, {config().hidden_size})});
  const Recorder::Step& sum = recorder.steps().front();
  team_->require_same(
      text("{}, {}, all_reduce on {}, {} layers of {}, {} tokens, weights {:x}, limits {} {} {} {}, {} lanes",
           device_->name(), dtype_, sum.provider->kernel, config().num_layers, config().hidden_size,
           config().vocab_size, fingerprint(weights_, *opened_.source), limits_.max_model_len, limits_.max_num_seqs,
           limits_.max_num_batched_tokens, limits_.block_size, lanes_.size()));
  if (sum.provider->copies_to_host && sum.provider->slot == kNativeSlot && rank_.index == 0) {
    warn(text("the ranks' sums go through the host, which is slow ({})", sum.reason));
  }
  Plan(recorder, *stream_, Plan::Replay::kDirect).run(arena_);
  stream_->synchronize();
  needs_.num_sharing = team_->num_sharing(/*is_gpu=*/device_ != &host_device());
}

Tensor Runner::unplaced_cache(int64_t num_blocks) const {
  const int64_t heads = opened_.model->shard().num_kv_heads;
  const Dims shape = {config().num_layers, 2, num_blocks, limits_.block_size, heads, config().head_dim};
  if (device_ != &host_device()) return unplaced(dtype_, shape);
  // A CPU thread reads one head at a time, and runs of a page's length are what its prefetcher follows.
  return unplaced(dtype_, shape.with(3, shape[4]).with(4, shape[3])).move_axis(3, 4);
}

Tensor Runner::unplaced(DType dtype, const Dims& shape) const {
  return Tensor::contiguous(*device_, nullptr, dtype, shape);
}

void Runner::record(Recorder& recorder, const PlanKey& key) const {
  const auto& [inputs, sampler, done] = lanes_[key.lane];
  if (key.layers) {
    Tensor picked = lanes_[(key.lane + 1) % lanes_.size()].sampler.picked();
    if (key.layers->decodes > 0) picked = opened_.model->shard().from_leader(recorder, picked);
    Batch batch = inputs.record(recorder, *key.layers, picked);
    batch.vocabulary_rows = vocabulary_rows_;
    batch.cos_sin_cache = cos_sin_cache_;
    batch.kv_cache = kv_cache_;
    opened_.model->forward(recorder, batch, hidden_.narrow(0, 0, key.layers->tokens));
  }
  if (key.head) sampler.record(recorder, *key.head, *opened_.model, hidden_, inputs.input_offsets(key.head->rows));
}

// Records the smallest and the largest steps on tensors that have no memory yet. The providers that they get decide
// how each weight is packed, and their temporaries say how much memory to leave for the arena.
MemoryNeeds Runner::choose_layouts() {
  const StepShape& largest = lanes_[0].inputs.largest();
  hidden_ = unplaced(dtype_, {largest.tokens, config().hidden_size});
  cos_sin_cache_ = unplaced(DType::kFloat32, {limits_.max_model_len, config().head_dim});
  vocabulary_rows_ = unplaced(DType::kInt32, {config().vocab_size});
  cos_sin_cache_.immutable = true;
  kv_cache_ = unplaced_cache(1);

  Recorder recorder(*device_, selector_);
  for (const Weight& weight : weights_) {
    *weight.tensor = recorder.temporary(dtype_, weight.shape());
    weight.tensor->immutable = true;
  }
  record(recorder, {StepShape{.tokens = 1, .decodes = 1, .pages = 1}, HeadShape{.task = kPickAfterEach, .rows = 1}});
  record(recorder, {largest, lanes_[0].sampler.largest_pick(limits_.max_num_seqs)});
  record(recorder, {.head = HeadShape{.task = kScore, .rows = kScoredRows, .num_logprobs = 0}});

  const std::vector<const Packing*> packings = recorder.agreed_packings();
  std::vector<Lifetime> temporaries = recorder.lifetimes();
  for (const Weight& weight : weights_) {
    weight.tensor->packing = packings[weight.tensor->placeholder];
    temporaries[weight.tensor->placeholder] = {};
  }
  return {.weight_bytes = bytes_of(weights_),
          .activation_bytes = lay_out(temporaries).bytes + hidden_.bytes() + cos_sin_cache_.bytes(),
          .bytes_per_block = kv_cache_.bytes()};
}

std::vector<ExplainedCall> Runner::explain() {
  std::vector<ExplainedCall> calls;
  for (const bool is_decode : {false, true}) {
    const int64_t tokens = limits_.max_num_batched_tokens;
    const int64_t pages = lanes_[0].inputs.largest().pages;
    Recorder recorder(*device_, selector_);
    record(recorder, {is_decode ? StepShape{.tokens = 1, .decodes = 1, .pages = pages}
                                : StepShape{.tokens = tokens, .prompts = 1, .max_seqlen_q = tokens, .pages = pages},
                      HeadShape{.task = is_decode ? kPickAfterEach : kPickAfterLast, .rows = 1}});
    for (const auto& [call, provider, layer, reason] : recorder.steps()) {
      calls.push_back({is_decode ? "decode" : "prefill",
                       layer,
                       std::string(call.name()),
                       {},
                       provider->name,
                       provider->slot,
                       provider->kernel,
                       reason});
      for (const Call& part : call.parts()) calls.back().parts.emplace_back(part.name());
    }
  }
  return calls;
}

void Runner::run_plan(const PlanKey& key) {
  const auto build = [&] {
    Recorder recorder(*device_, selector_);
    record(recorder, key);
    // Prompts come in too many sizes to repay a capture.
    const bool captures = captures_graphs_ && (!key.layers || key.layers->prompts == 0);
    return Plan(recorder, *stream_, captures ? Plan::Replay::kGraph : Plan::Replay::kDirect, trace_.get(), observer_);
  };
  plans_.get(key, build).run(arena_);
}

// What a plan reads on every rank. The settings of sampling stay with the leader.
std::optional<PlanInput> Runner::input_of(const PlanKey& key) const {
  if (key.layers) return lanes_[key.lane].inputs.uploaded(*key.layers);
  if (key.head && key.head->task == kScore) return lanes_[key.lane].sampler.uploaded_targets(*key.head);
  return {};
}

void Runner::run_on_all_ranks(const std::optional<StepShape>& layers, const std::optional<HeadShape>& head) {
  PlanKey key{layers, head, lane_};
  if (team_ != nullptr) {
    static_assert(std::is_trivially_copyable_v<PlanKey>);
    team_->send(&key, sizeof key);
    if (const std::optional<PlanInput> input = input_of(key)) {
      team_->send(input->exchange->on_host<std::byte>(), input->bytes);
    }
  }
  run_plan(key);
}

void Runner::follow() {
  for (PlanKey key; team_->receive(&key);) {
    Fence* const done = lanes_[key.lane].done.get();
    if (const std::optional<PlanInput> input = input_of(key)) {
      if (done != nullptr) done->wait();
      team_->receive(input->exchange->on_host<std::byte>());
      input->exchange->upload(*copies_, input->bytes);
      copies_->synchronize();
    }
    run_plan(key);
    if (done != nullptr) done->record();
  }
}

void Runner::score_prompt(const Chunk& chunk, int64_t first_row) {
  const Sampler& sampler = lanes_[lane_].sampler;
  Sequence& sequence = *chunk.sequence;
  const int64_t num_logprobs = sequence.params.prompt_logprobs.value();
  const int64_t end = std::min(chunk.end(), sequence.prompt_length - 1);
  while (sequence.num_scored < end) {
    const int64_t rows = std::min(kScoredRows, end - sequence.num_scored);
    const HeadShape shape{.task = kScore, .rows = bucket(rows, 1), .num_logprobs = num_logprobs};
    sampler.upload_targets(shape, first_row + sequence.num_scored - sequence.num_computed,
                           std::span(sequence.tokens).subspan(sequence.num_scored + 1, rows), *stream_);
    run_on_all_ranks({}, shape);
    sampler.download(shape, *stream_);
    for (int64_t row = 0; row < rows; ++row) {
      sequence.prompt_logprobs.push_back(sampler.logprobs(shape, row, num_logprobs));
    }
    sequence.num_scored += rows;
  }
}

// The host gives memory a huge page at a time, when it is first written. Left to the kernels, every thread would wait
// for each layer's page in turn.
void Runner::touch_new_blocks(const Schedule& schedule) {
  constexpr int64_t kPageBytes = 4096;
  const int64_t first = num_touched_blocks_;
  for (const Chunk& chunk : schedule.chunks) {
    num_touched_blocks_ = std::max<int64_t>(num_touched_blocks_, std::ranges::max(chunk.sequence->blocks) + 1);
  }
  if (num_touched_blocks_ == first) return;
  parallel_for(2 * kv_cache_.shape[0], [&](int64_t half, int /*thread*/) {
    const Tensor fresh =
        kv_cache_.select(0, half / 2).select(0, half % 2).narrow(0, first, num_touched_blocks_ - first);
    for (int64_t offset = 0, end = fresh.bytes(); offset < end; offset += kPageBytes) fresh.data()[offset] = {};
  });
}

// A step of decodes is one plan, and so one launch. Penalties need the last token on the host, so there the head
// follows in `finish`, while the layers keep the device busy.
void Runner::start(const Schedule& schedule) {
  if (schedule.chunks.empty()) return;
  if (device_ == &host_device()) touch_new_blocks(schedule);
  lane_ = (lane_ + 1) % lanes_.size();
  auto& [inputs, sampler, done] = lanes_[lane_];
  const StepShape shape = inputs.shape_of(schedule);
  if (trace_) trace_->set_phase(shape.prompts == 0 ? "decode" : "prefill");
  inputs.upload(schedule, shape, *copies_);
  started_ = {.layers = shape, .lane = lane_};
  if (shape.prompts == 0 && std::ranges::none_of(schedule.chunks, needs_awaited_token)) {
    started_.head = sampler.upload_settings(schedule, inputs.head_rows(shape), *copies_);
  }
  copies_->synchronize();
  run_on_all_ranks(shape, started_.head);
}

void Runner::collect(std::vector<TokenOutput>& outputs) {
  if (!finished_) return;
  const PlanKey batch = std::exchange(finished_, std::nullopt).value();
  const auto& [inputs, sampler, done] = lanes_[batch.lane];
  if (done) done->wait();
  if (!batch.head) return;
  sampler.download(*batch.head, *copies_);
  for (const auto& [request_id, row, num_logprobs] : picks_) {
    TokenOutput& output = outputs.emplace_back(TokenOutput{.request_id = request_id, .token_id = sampler.token(row)});
    if (num_logprobs) output.logprobs = sampler.logprobs(*batch.head, row, *num_logprobs);
  }
}

void Runner::finish(const Schedule& schedule) {
  if (schedule.chunks.empty()) return;
  auto& [inputs, sampler, done] = lanes_[lane_];
  picks_.clear();
  for (int64_t row = 0; row < std::ssize(schedule.chunks); ++row) {
    const Chunk& chunk = schedule.chunks[row];
    if (chunk.sequence->awaits_scores()) score_prompt(chunk, inputs.first_token(schedule, row));
    if (chunk.samples()) picks_.push_back({chunk.sequence->id, row, chunk.sequence->params.logprobs});
  }
  if (!started_.head && !picks_.empty()) {
    started_.head = sampler.upload_settings(schedule, inputs.head_rows(started_.layers.value()), *copies_);
    copies_->synchronize();
    run_on_all_ranks({}, started_.head);
  }
  if (done) done->record();
  finished_ = started_;
}

void Runner::abandon() {
  finished_.reset();
  if (team_ != nullptr) {
    team_->fail();  // The other ranks are somewhere in the step, and a wait for them might never end.
    return;
  }
  copies_->synchronize();
  stream_->synchronize();
}

}  // namespace tenon
