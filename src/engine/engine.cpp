#include "tenon/engine.h"

#include <atomic>

#include "core/foreign_memory.h"
#include "core/warning.h"
#include "engine/draft_model.h"
#include "engine/stepper.h"
#include "runner/followers.h"
#include "sampling/request_checks.h"

namespace tenon {
namespace {

bool is_follower(const EngineOptions& options) {
  return options.tensor_parallel_size > 1 && launched_rank().value_or(Rank()).index > 0;
}

/// This process's part of a model, loaded. Rank 0 alone has any drafting model, and the target gets the memory that
/// this leaves.
struct LoadedRank {
  explicit LoadedRank(EngineOptions options)
      : team(options.tensor_parallel_size > 1
                 ? std::make_unique<Team>(options.tensor_parallel_size, warning_handler(options.on_warning))
                 : nullptr),
        worker(options, warning_handler(options.on_warning)) {
    if (worker.speculation().method == SpeculationSettings::Method::kDraftModel && !is_follower(options)) {
      drafter = std::make_unique<DraftModel>(options, worker.model().traits());
      options.gpu_memory_utilization -= drafter->share_of_memory();
    }
    worker.load(options, warning_handler(options.on_warning), team.get());
  }

  std::unique_ptr<Team> team;
  Worker worker;
  std::unique_ptr<DraftModel> drafter;
};

}  // namespace

class Engine::Impl : public LoadedRank {
 public:
  explicit Impl(const EngineOptions& options)
      : LoadedRank(options), stepper(worker, options, team.get(), std::move(drafter)), followers(team.get()) {}

  /// Runs `work` between two steps. Afterwards, however it went, requests are refused if the worker cannot run them.
  void change_worker(const std::function<void()>& work) {
    stepper.between_steps([&] {
      try {
        work();
      } catch (...) {
        note_state();
        throw;
      }
      note_state();
    });
  }

  Stepper stepper;
  Followers followers;
  std::atomic<bool> is_sleeping = false;

 private:
  void note_state() {
    is_sleeping = worker.is_sleeping();
    stepper.refuse_requests(worker.why_not_ready());
  }
};

bool follow(const EngineOptions& options) {
  if (!is_follower(options)) return false;
  LoadedRank rank(options);
  follow_leader(*rank.team, rank.worker);
  return true;
}

Engine::Engine(const EngineOptions& options) {
  require(!is_follower(options), "only rank 0 makes an Engine; the others must call tenon::follow");
  impl_ = std::make_unique<Impl>(options);
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

void Engine::check_request(std::span<const TokenId> prompt, const SamplingParams& params) const {
  tenon::check_request(prompt, params, vocab_size(), max_model_len());
  impl_->stepper.adapters().at(params.adapter);
  require(!params.grammar || !params.stop_token_ids.empty() || !impl_->stepper.end_tokens().empty(),
          "the checkpoint names no end token, so a constrained answer needs stop_token_ids to end with");
}

RequestId Engine::add_request(std::vector<TokenId> prompt, SamplingParams params) {
  std::vector<EngineRequest> alone;
  alone.push_back({std::move(prompt), std::move(params)});
  return add_requests(std::move(alone)).front();
}

std::vector<RequestId> Engine::add_requests(std::vector<EngineRequest> requests) {
  for (const EngineRequest& request : requests) check_request(request.prompt, request.params);
  return impl_->stepper.add(std::move(requests));
}

bool Engine::has_unfinished_requests() const {
  const EngineStats now = stats();
  return now.num_waiting + now.num_running + now.num_paused > 0;
}

void Engine::pause_request(RequestId request_id) { impl_->stepper.set_paused(request_id, true); }
void Engine::resume_request(RequestId request_id) { impl_->stepper.set_paused(request_id, false); }
void Engine::abort_request(RequestId request_id) { impl_->stepper.abort(request_id); }
void Engine::abort_all_requests() { impl_->stepper.abort({}); }
EngineStats Engine::stats() const { return impl_->stepper.stats(); }
std::span<const TokenOutput> Engine::step() { return impl_->stepper.step(); }

// The other ranks can be told of it only between steps. It is read while steps go on.
AdapterId Engine::load_adapter(const std::filesystem::path& folder) {
  require(impl_->worker.limits().max_adapters > 0, "an adapter needs enable_lora (--enable-lora)");
  Adapters& adapters = impl_->stepper.adapters();
  LoraFactors whole = impl_->worker.model().read_adapter(folder);
  const AdapterId id = adapters.add(impl_->worker.model().share_of(whole));
  if (impl_->followers.exist()) {
    impl_->stepper.between_steps([&] { impl_->followers.load_adapter(id, std::move(whole), adapters.ids()); });
  }
  return id;
}

void Engine::remove_adapter(AdapterId adapter) { impl_->stepper.adapters().remove(adapter); }

void Engine::reset_prefix_cache() {
  impl_->stepper.between_steps([&] { impl_->stepper.forget_prefixes(); });
}

void Engine::update_weights(std::span<const NewWeight> weights) {
  std::vector<NamedTensor> tensors;
  tensors.reserve(weights.size());
  for (const auto& [name, values, is_on_host] : weights) {
    tensors.push_back({name, tensor_of(values, is_on_host ? host_device() : *impl_->worker.backend().device)});
  }
  impl_->change_worker([&] {
    impl_->worker.model().check_update(tensors);
    impl_->stepper.start_afresh();
    impl_->worker.model().update_weights(tensors);
    impl_->followers.update_weights(tensors);
  });
}

void Engine::sleep(int level) {
  impl_->change_worker([&] {
    impl_->stepper.refuse_requests("the engine is falling asleep");
    impl_->stepper.start_afresh();
    impl_->worker.sleep(level);
    if (Drafter* const drafter = impl_->stepper.drafter()) drafter->sleep();
    impl_->followers.sleep(level);
  });
}

void Engine::wake_up(bool weights, bool cache) {
  impl_->change_worker([&] {
    if (Drafter* const drafter = impl_->stepper.drafter(); drafter != nullptr && cache) drafter->wake_up();
    impl_->worker.wake_up(weights, cache);
    impl_->followers.wake_up(weights, cache);
  });
}

bool Engine::is_sleeping() const { return impl_->is_sleeping; }
std::string Engine::device() const { return std::string(impl_->worker.backend().device->name()); }
std::string Engine::dtype() const { return std::string(name_of(impl_->worker.model().dtype())); }
int64_t Engine::max_model_len() const { return impl_->worker.limits().max_model_len; }
bool Engine::deterministic() const { return impl_->worker.backend().selector.is_deterministic(); }
int64_t Engine::vocab_size() const { return impl_->worker.model().traits().vocab_size; }
bool Engine::has_tied_head() const { return impl_->worker.model().has_tied_head(); }
std::vector<TokenId> Engine::eos_token_ids() const { return impl_->stepper.end_tokens(); }

}  // namespace tenon
