#include "tenon/engine.h"

#include <cstdio>
#include <mutex>

#include "core/uniform.h"
#include "engine/request_checks.h"
#include "engine/runner.h"

namespace tenon {
namespace {

Warn warning_handler(const EngineOptions& options) {
  if (options.on_warning) return options.on_warning;
  return [](const std::string& message) { std::fputs(text("tenon: warning: {}\n", message).c_str(), stderr); };
}

Runner& loaded(Runner& runner, const EngineOptions& options) {
  runner.load(options, warning_handler(options));
  return runner;
}

}  // namespace

// The mutex guards the scheduler, and is not held while the model runs. A batch keeps its sequences and blocks until
// it ends, so an abort that comes meanwhile waits in a list.
class Engine::Impl {
 public:
  explicit Impl(const EngineOptions& options)
      : runner(options, warning_handler(options)), scheduler_(loaded(runner, options).limits()), seed_(options.seed) {}

  RequestId add(std::vector<TokenId> prompt, SamplingParams params) {
    for (const int64_t token : runner.config().eos_token_ids) {
      const bool can_occur = token >= 0 && token < runner.config().vocab_size;
      if (can_occur && !params.ignore_eos) params.stop_token_ids.push_back(static_cast<TokenId>(token));
    }
    std::ranges::sort(params.stop_token_ids);
    const int64_t length = std::ssize(prompt);
    const int64_t room = runner.limits().max_model_len - length;
    const int64_t max_length = length + std::min(params.max_tokens.value_or(room), room);

    const std::scoped_lock lock(mutex_);
    params.seed = params.seed.value_or(static_cast<int64_t>(mix_bits(mix_bits(seed_) + next_id_)));
    scheduler_.add({.id = next_id_,
                    .params = std::move(params),
                    .tokens = std::move(prompt),
                    .prompt_length = length,
                    .max_length = max_length});
    return next_id_++;
  }

  /// Nothing means every request.
  void abort(std::optional<RequestId> id) {
    const std::scoped_lock lock(mutex_);
    for (const RequestId each : id ? std::vector{*id} : scheduler_.ids()) leaving_.push_back(each);
    if (!is_running_) remove_leaving();
  }

  EngineStats stats() const {
    const std::scoped_lock lock(mutex_);
    EngineStats stats = scheduler_.stats();
    stats.num_generated_tokens = num_generated_tokens_;
    return stats;
  }

  std::span<const TokenOutput> step() {
    std::unique_lock lock(mutex_);
    require(!is_running_, "another thread is in Engine::step");
    outputs_.clear();
    if (scheduler_.is_idle()) return {};
    const Schedule& schedule = run_batch(lock);

    std::ranges::sort(leaving_);
    auto output = outputs_.begin();
    for (const Chunk& chunk : schedule.chunks) {
      const bool sampled = chunk.samples();
      chunk.sequence->num_computed = chunk.end();
      if (sampled) append(*chunk.sequence, *output++);
    }
    std::erase_if(outputs_, [&](const auto& each) { return std::ranges::binary_search(leaving_, each.request_id); });
    remove_leaving();
    return outputs_;
  }

  Runner runner;

 private:
  const Schedule& run_batch(std::unique_lock<std::mutex>& lock) {
    try {
      const Schedule& schedule = scheduler_.schedule();
      is_running_ = true;
      lock.unlock();
      runner.run(schedule, outputs_);
      lock.lock();
      is_running_ = false;
      return schedule;
    } catch (...) {
      if (!lock.owns_lock()) lock.lock();
      is_running_ = false;
      scheduler_.recover();
      remove_leaving();
      throw;
    }
  }

  void append(Sequence& sequence, TokenOutput& output) {
    ++num_generated_tokens_;
    sequence.tokens.push_back(output.token_id);
    output.prompt_logprobs.swap(sequence.prompt_logprobs);
    output.num_cached_tokens = sequence.num_cached_tokens.value();
    if (std::ranges::binary_search(sequence.params.stop_token_ids, output.token_id)) {
      output.finish_reason = FinishReason::kStop;
    } else if (std::ssize(sequence.tokens) == sequence.max_length) {
      output.finish_reason = FinishReason::kLength;
    }
    if (output.finish_reason != FinishReason::kNone) scheduler_.remove(sequence.id);
  }

  void remove_leaving() {
    for (const RequestId id : leaving_) scheduler_.remove(id);
    leaving_.clear();
  }

  mutable std::mutex mutex_;
  Scheduler scheduler_;
  bool is_running_ = false;
  std::vector<RequestId> leaving_;
  uint64_t seed_;
  RequestId next_id_ = 0;
  int64_t num_generated_tokens_ = 0;
  std::vector<TokenOutput> outputs_;
};

std::vector<ExplainedCall> explain(const EngineOptions& options) {
  EngineOptions without_weights = options;
  without_weights.load_format = "dummy";
  return Runner(without_weights, warning_handler(options)).explain();
}

Engine::Engine(const EngineOptions& options) : impl_(std::make_unique<Impl>(options)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

void Engine::check_request(std::span<const TokenId> prompt, const SamplingParams& params) const {
  tenon::check_request(prompt, params, impl_->runner.config().vocab_size, max_model_len());
}

RequestId Engine::add_request(std::vector<TokenId> prompt, SamplingParams params) {
  check_request(prompt, params);
  return impl_->add(std::move(prompt), std::move(params));
}

bool Engine::has_unfinished_requests() const {
  const EngineStats now = stats();
  return now.num_waiting + now.num_running > 0;
}

void Engine::abort_request(RequestId request_id) { impl_->abort(request_id); }
void Engine::abort_all_requests() { impl_->abort({}); }
EngineStats Engine::stats() const { return impl_->stats(); }
std::span<const TokenOutput> Engine::step() { return impl_->step(); }
std::string Engine::device() const { return std::string(impl_->runner.device().name()); }
std::string Engine::dtype() const { return std::string(name_of(impl_->runner.dtype())); }
int64_t Engine::max_model_len() const { return impl_->runner.limits().max_model_len; }

}  // namespace tenon
