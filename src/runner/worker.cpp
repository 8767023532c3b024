#include "runner/worker.h"

#include "ops/all_reduce.h"

namespace tenon {
namespace {

LoraSettings lora_settings(const EngineOptions& options) {
  if (!options.enable_lora) return {};
  require(options.max_loras >= 1, "max_loras must be at least 1, got {}", options.max_loras);
  return {options.max_loras, options.max_lora_rank};
}

}  // namespace

Worker::Worker(const EngineOptions& options, const Warn& warn, std::optional<bool> looks_ahead)
    : rank_{options.tensor_parallel_size > 1 ? process_group().rank.index : 0, options.tensor_parallel_size},
      backend_(options, warn),
      speculation_(SpeculationSettings::of(options.speculative_config)),
      model_(backend_, options, rank_, warn, lora_settings(options)),
      states_(backend_, model_.model().layer_states(), model_.dtype()),
      limits_(limits_for(options)),
      cache_(backend_, model_.model().layer_caches(), model_.cache_dtype(), limits_.page_size),
      plans_(backend_, model_, cache_, states_, limits_, rank_,
             looks_ahead.value_or(!backend_.is_host() && options.trace.empty())),
      needs_(choose_layouts(options)) {}

Limits Worker::limits_for(const EngineOptions& options) const {
  const Limits limits =
      requested_limits(options, model_.traits().max_positions, KvCache::groups_of(model_.model().layer_caches()),
                       states_.bytes_per_slot(), *backend_.device, backend_.selector.page_multiple());
  return with_room_for_drafts(limits, speculation_.max_drafts);
}

// Records steps on tensors that have no memory yet. The providers that they get decide how each weight is packed, and
// their temporaries say how much memory to leave for the arena.
MemoryNeeds Worker::choose_layouts(const EngineOptions& options) {
  Recorder recorder(*backend_.device, backend_.selector);
  model_.lend_to(recorder, limits_.max_model_len);
  plans_.record_extremes(recorder);
  settle_invariance(recorder, options);
  std::vector<Lifetime> temporaries = recorder.lifetimes();
  model_.adopt_packings(recorder, temporaries);
  const int64_t workspace = backend_.is_host() ? 0 : largest_workspace_bytes(recorder);
  return {.weight_bytes = model_.weight_bytes(),
          .activation_bytes = lay_out(temporaries).bytes + workspace + plans_.hidden_bytes() + model_.computed_bytes(),
          .bytes_per_page = cache_.bytes_per_page(),
          .bytes_per_state = states_.bytes_per_slot()};
}

// If the smallest and the largest steps got invariant kernels, the sizes between them are held to such kernels too.
// Otherwise drafts could change a result, so they need to be asked for.
void Worker::settle_invariance(const Recorder& extremes, const EngineOptions& options) {
  const auto keeps_bits = [&](const Recorder::Step& step) {
    return step.provider->batch_invariant && backend_.selector.allows_only_native(step.call);
  };
  if (options.deterministic.value_or(!backend_.selector.names_variable_provider()) &&
      std::ranges::all_of(extremes.steps(), keeps_bits)) {
    backend_.selector.make_deterministic();
  } else if (speculation_.is_default) {
    speculation_ = {};
    limits_ = limits_for(options);
  }
}

void Worker::load(const EngineOptions& options, const Warn& warn, Team* team) {
  if (team != nullptr) join(*team, warn);
  limits_ = fitted_limits(options, warn);
  if (team != nullptr) {
    for (CacheGroup& group : limits_.groups) group.num_pages = team->least(group.num_pages);
    limits_.max_model_len = team->least(limits_.max_model_len);
    limits_.num_state_slots = team->least(limits_.num_state_slots);
  }
  limits_.max_num_seqs = seats_beside_snapshots(limits_);
  plans_.configure(/*captures_graphs=*/!options.enforce_eager, rank_.index == 0 ? options.trace : "");
  model_.load(limits_.max_model_len, options.on_load_progress);
  allocate_cache();
  if (team != nullptr) team->start();
}

Limits Worker::fitted_limits(const EngineOptions& options, const Warn& warn) {
  Limits without = fit_to_memory(limits_, options, needs_, *backend_.device, warn);
  const int64_t bytes = model_.int8_head_bytes();
  if (bytes == 0) return without;
  if (auto with = fit_with_optional_bytes(bytes, without, limits_, options, needs_, *backend_.device)) return *with;
  warn(text("the KV cache needs the {} that an int8 copy of the LM head would take, so every step reads the whole head",
            readable_bytes(static_cast<double>(bytes))));
  model_.drop_int8_head();
  return without;
}

void Worker::allocate_cache() try {
  plans_.allocate();
  cache_.allocate(limits_.groups);
  states_.allocate(limits_.num_state_slots);
  backend_.kernels->synchronize();
  has_cache_ = true;
} catch (...) {
  release_cache();
  throw;
}

void Worker::release_cache() {
  plans_.release();
  cache_.release();
  states_.release();
  has_cache_ = false;
}

void Worker::sleep(int level) {
  model_.sleep(level);
  release_cache();
}

void Worker::wake_up(bool weights, bool cache) {
  if (weights) model_.wake_up();
  if (cache && !has_cache_) allocate_cache();
}

// Ranks that disagree would hang or give wrong answers. A first sum then has the vendor's library take its memory
// before the KV cache does.
void Worker::join(const Team& team, const Warn& warn) {
  const ModelTraits& traits = model_.traits();
  Recorder recorder(*backend_.device, backend_.selector);
  recorder.call(ops::AllReduce{recorder.temporary(model_.dtype(), {traits.hidden_size})});
  const Recorder::Step& sum = recorder.steps().front();
  team.require_same(
      text("{}, {} with a cache of {}, all_reduce on {}, {} layers of {}, {} tokens, weights {:x}, limits {} {} {} {} "
           "{} {}, {} sets of buffers",
           backend_.device->name(), model_.dtype(), model_.cache_dtype(), sum.provider->kernel,
           model_.model().layer_caches().size(), traits.hidden_size, traits.vocab_size, model_.fingerprint(),
           limits_.max_model_len, limits_.max_num_seqs, limits_.max_num_batched_tokens, limits_.page_size,
           limits_.max_draft_tokens, limits_.max_adapters, plans_.num_buffers()));
  if (sum.provider->copies_to_host && sum.provider->slot == kNativeSlot && rank_.index == 0) {
    warn(text("the ranks' sums go through the host, which is slow ({})", sum.reason));
  }
  Arena arena(*backend_.device, *backend_.kernels);
  Plan(recorder, *backend_.kernels, Plan::Replay::kDirect).run(arena);
  backend_.kernels->synchronize();
  needs_.num_sharing = team.num_sharing(/*is_gpu=*/!backend_.is_host());
}

}  // namespace tenon
