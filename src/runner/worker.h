#pragma once

#include "ranks/team.h"
#include "runner/sizing.h"
#include "runner/speculation_settings.h"
#include "runner/step_plans.h"

namespace tenon {

/// One process's part of a model on its device: the weights, the cache and the plans, sized to fit together.
class Worker {
 public:
  /// Checks everything that can be checked without reading the weights, and can then record steps. By default it is
  /// made to look ahead on a device that runs behind the host, unless a trace makes every plan wait.
  Worker(const EngineOptions& options, const Warn& warn, std::optional<bool> looks_ahead = {});
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// Must come before any step runs. Tensor parallelism needs the team, which must have been joined before this was
  /// made.
  void load(const EngineOptions& options, const Warn& warn, Team* team = nullptr);

  /// As for Engine. What the cache held is lost.
  void sleep(int level);
  void wake_up(bool weights, bool cache);
  bool is_sleeping() const { return model_.is_asleep() || !has_cache_; }
  /// Empty if it can run a step.
  std::string why_not_ready() const {
    return is_sleeping() ? "the engine is asleep; call wake_up first" : model_.why_incomplete();
  }

  Backend& backend() { return backend_; }
  const LoadedModel& model() const { return model_; }
  LoadedModel& model() { return model_; }
  const Limits& limits() const { return limits_; }
  const MemoryNeeds& needs() const { return needs_; }
  /// Its method is kNone where the default one could change a result.
  const SpeculationSettings& speculation() const { return speculation_; }
  KvCache& cache() { return cache_; }
  StepPlans& plans() { return plans_; }

 private:
  Limits limits_for(const EngineOptions& options) const;
  MemoryNeeds choose_layouts(const EngineOptions& options);
  void settle_invariance(const Recorder& extremes, const EngineOptions& options);
  Limits fitted_limits(const EngineOptions& options, const Warn& warn);
  void allocate_cache();
  void release_cache();
  void join(const Team& team, const Warn& warn);

  Rank rank_;
  Backend backend_;
  SpeculationSettings speculation_;
  LoadedModel model_;
  StatePool states_;
  Limits limits_;
  KvCache cache_;
  StepPlans plans_;
  MemoryNeeds needs_;
  bool has_cache_ = false;
};

}  // namespace tenon
