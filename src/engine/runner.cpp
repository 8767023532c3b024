#include "engine/runner.h"

#include "models/rope.h"
#include "plan/build_selection.h"
#include "plan/libraries.h"
#include "plan/modules.h"

namespace tenon {
namespace {

constexpr size_t kMaxPlans = 128;
// A prompt is scored this many rows at a time, which bounds the memory of its logits.
constexpr int64_t kScoredRows = 128;

Policy make_policy(const EngineOptions& options, Registry& registry, const Device& device, const Warn& warn) {
  Policy policy{options.strict, options.deterministic, warn, user_selection(options.ops, options.ops_json)};
  policy.selection.fill_from(device_selection(device.name()));
  add_selected_providers(registry, device.name(), policy.selection);
  return policy;
}

}  // namespace

Runner::Runner(const EngineOptions& options, const Warn& warn)
    : device_(&open_device(registry_, options.device, warn)),
      stream_(device_->create_stream()),
      selector_(registry_, make_policy(options, registry_, *device_, warn)),
      opened_(open_model(options.model, options.load_format, options.seed, warn, options.hf_overrides)),
      dtype_(options.dtype == "auto" ? config().dtype : parse_float_dtype(options.dtype)),
      limits_(requested_limits(options, config(), *device_, selector_.page_multiple())),
      captures_graphs_(!options.enforce_eager),
      inputs_(*device_, limits_, limits_.max_model_len),
      sampler_(*device_, std::max(limits_.max_num_seqs, kScoredRows)),
      arena_(*device_, *stream_),
      plans_(kMaxPlans),
      weights_(opened_.model->weight_table()),
      needs_(choose_layouts()) {}

void Runner::load(const EngineOptions& options, const Warn& warn) {
  limits_ = fit_to_memory(limits_, options, needs_, *device_, warn);
  if (!options.trace.empty()) trace_ = std::make_unique<Trace>(options.trace);
  buffers_.push_back(load_weights(weights_, *opened_.source, *stream_, options.on_load_progress));
  opened_.source.reset();

  kv_cache_ = unplaced_cache(limits_.num_blocks);
  cos_sin_cache_.shape[0] = limits_.max_model_len;
  for (Tensor* tensor : {&hidden_, &kv_cache_, &cos_sin_cache_}) {
    tensor->base = buffers_.emplace_back(device_->allocate(tensor->bytes())).data();
  }
  const std::vector<float> table = rope_table(config(), limits_.max_model_len);
  stream_->upload(cos_sin_cache_.data(), table.data(), cos_sin_cache_.bytes());
  stream_->synchronize();
}

Tensor Runner::unplaced_cache(int64_t num_blocks) const {
  const Dims shape = {config().num_layers, 2, num_blocks, limits_.block_size, config().num_kv_heads, config().head_dim};
  if (device_ != &host_device()) return unplaced(dtype_, shape);
  // A CPU thread reads one head at a time, and runs of a page's length are what its prefetcher follows.
  return unplaced(dtype_, shape.with(3, shape[4]).with(4, shape[3])).move_axis(3, 4);
}

Tensor Runner::unplaced(DType dtype, const Dims& shape) const {
  return Tensor::contiguous(*device_, nullptr, dtype, shape);
}

void Runner::record(Recorder& recorder, const PlanKey& key) const {
  if (const auto* head = std::get_if<HeadShape>(&key)) {
    sampler_.record(recorder, *head, *opened_.model, hidden_, inputs_.input_offsets(head->rows));
    return;
  }
  const auto& shape = std::get<StepShape>(key);
  Batch batch = inputs_.batch(shape);
  batch.cos_sin_cache = cos_sin_cache_;
  batch.kv_cache = kv_cache_;
  opened_.model->forward(recorder, batch, hidden_.narrow(0, 0, shape.tokens));
}

// Records the smallest and the largest steps on tensors that have no memory yet. The providers that they get decide
// how each weight is packed, and their temporaries say how much memory to leave for the arena.
MemoryNeeds Runner::choose_layouts() {
  hidden_ = unplaced(dtype_, {inputs_.largest().tokens, config().hidden_size});
  cos_sin_cache_ = unplaced(DType::kFloat32, {limits_.max_model_len, config().head_dim});
  kv_cache_ = unplaced_cache(1);

  Recorder recorder(*device_, selector_);
  for (const Weight& weight : weights_) {
    *weight.tensor = recorder.temporary(dtype_, weight.shape());
    weight.tensor->immutable = true;
  }
  record(recorder, StepShape{.tokens = 1, .decodes = 1, .pages = 1});
  record(recorder, HeadShape{.scores_prompt = false, .rows = 1});
  record(recorder, inputs_.largest());
  record(recorder, sampler_.largest_pick(limits_.max_num_seqs));
  record(recorder, HeadShape{.scores_prompt = true, .rows = kScoredRows, .num_logprobs = 0});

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
    const int64_t pages = inputs_.largest().pages;
    Recorder recorder(*device_, selector_);
    record(recorder, is_decode ? StepShape{.tokens = 1, .decodes = 1, .pages = pages}
                               : StepShape{.tokens = tokens, .prompts = 1, .max_seqlen_q = tokens, .pages = pages});
    record(recorder, HeadShape{.scores_prompt = false, .rows = 1});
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
    const auto* step = std::get_if<StepShape>(&key);
    const bool captures = captures_graphs_ && (step == nullptr || step->prompts == 0);
    return Plan(recorder, *stream_, captures ? Plan::Replay::kGraph : Plan::Replay::kDirect, trace_.get(), observer_);
  };
  plans_.get(key, build).run(arena_);
}

void Runner::score_prompt(const Chunk& chunk, int64_t first_row) {
  Sequence& sequence = *chunk.sequence;
  const int64_t num_logprobs = sequence.params.prompt_logprobs.value();
  const int64_t end = std::min(chunk.end(), sequence.prompt_length - 1);
  while (sequence.num_scored < end) {
    const int64_t rows = std::min(kScoredRows, end - sequence.num_scored);
    const HeadShape shape{.scores_prompt = true, .rows = bucket(rows, 1), .num_logprobs = num_logprobs};
    sampler_.upload_targets(shape, first_row + sequence.num_scored - sequence.num_computed,
                            std::span(sequence.tokens).subspan(sequence.num_scored + 1, rows), *stream_);
    run_plan(shape);
    sampler_.download(shape, *stream_);
    for (int64_t row = 0; row < rows; ++row) {
      sequence.prompt_logprobs.push_back(sampler_.logprobs(shape, row, num_logprobs));
    }
    sequence.num_scored += rows;
  }
}

void Runner::sample(const Schedule& schedule, int64_t rows, std::vector<TokenOutput>& outputs) {
  const HeadShape shape = sampler_.upload_settings(schedule, rows, *stream_);
  run_plan(shape);
  sampler_.download(shape, *stream_);
  for (int64_t row = 0; row < std::ssize(schedule.chunks); ++row) {
    if (!schedule.chunks[row].samples()) continue;
    const Sequence& sequence = *schedule.chunks[row].sequence;
    TokenOutput& output = outputs.emplace_back(TokenOutput{.request_id = sequence.id, .token_id = sampler_.token(row)});
    if (sequence.params.logprobs) output.logprobs = sampler_.logprobs(shape, row, *sequence.params.logprobs);
  }
}

void Runner::run(const Schedule& schedule, std::vector<TokenOutput>& outputs) {
  const StepShape shape = inputs_.shape_of(schedule);
  if (trace_) trace_->set_phase(shape.prompts == 0 ? "decode" : "prefill");
  inputs_.upload(schedule, shape, *stream_);
  run_plan(shape);

  for (int64_t index = schedule.num_decodes; index < std::ssize(schedule.chunks); ++index) {
    const Chunk& chunk = schedule.chunks[index];
    if (chunk.sequence->awaits_scores()) score_prompt(chunk, inputs_.first_token(schedule, index));
  }
  if (std::ranges::any_of(schedule.chunks, &Chunk::samples)) {
    sample(schedule, inputs_.head_rows(shape), outputs);
  } else {
    stream_->synchronize();  // The next step reuses the inputs' host memory.
  }
}

}  // namespace tenon
