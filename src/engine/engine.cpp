#include "tenon/engine.h"

#include "core/warning.h"
#include "engine/request_checks.h"
#include "engine/stepper.h"

namespace tenon {
namespace {

/// This process's part of a model, loaded.
struct LoadedRunner {
  explicit LoadedRunner(const EngineOptions& options)
      : team(options.tensor_parallel_size > 1
                 ? std::make_unique<Team>(options.tensor_parallel_size, warning_handler(options.on_warning))
                 : nullptr),
        runner(options, warning_handler(options.on_warning)) {
    runner.load(options, warning_handler(options.on_warning), team.get());
  }

  std::unique_ptr<Team> team;
  Runner runner;
};

bool is_follower(const EngineOptions& options) {
  return options.tensor_parallel_size > 1 && launched_rank().value_or(Rank()).index > 0;
}

}  // namespace

class Engine::Impl : public LoadedRunner {
 public:
  explicit Impl(const EngineOptions& options) : LoadedRunner(options), stepper(runner, options.seed) {}

  Stepper stepper;
};

bool follow(const EngineOptions& options) {
  if (!is_follower(options)) return false;
  LoadedRunner(options).runner.follow();
  return true;
}

std::vector<ExplainedCall> explain(const EngineOptions& options) {
  EngineOptions without_weights = options;
  without_weights.load_format = "dummy";
  const ImaginedTeam team(options.tensor_parallel_size);
  return Runner(without_weights, warning_handler(options.on_warning)).explain();
}

Engine::Engine(const EngineOptions& options) {
  require(!is_follower(options), "only rank 0 makes an Engine; the others must call tenon::follow");
  impl_ = std::make_unique<Impl>(options);
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

void Engine::check_request(std::span<const TokenId> prompt, const SamplingParams& params) const {
  tenon::check_request(prompt, params, impl_->runner.config().vocab_size, max_model_len());
}

RequestId Engine::add_request(std::vector<TokenId> prompt, SamplingParams params) {
  check_request(prompt, params);
  return impl_->stepper.add(std::move(prompt), std::move(params));
}

bool Engine::has_unfinished_requests() const {
  const EngineStats now = stats();
  return now.num_waiting + now.num_running > 0;
}

void Engine::abort_request(RequestId request_id) { impl_->stepper.abort(request_id); }
void Engine::abort_all_requests() { impl_->stepper.abort({}); }
EngineStats Engine::stats() const { return impl_->stepper.stats(); }
std::span<const TokenOutput> Engine::step() { return impl_->stepper.step(); }
std::string Engine::device() const { return std::string(impl_->runner.device().name()); }
std::string Engine::dtype() const { return std::string(name_of(impl_->runner.dtype())); }
int64_t Engine::max_model_len() const { return impl_->runner.limits().max_model_len; }

}  // namespace tenon
