#pragma once

#include <mutex>

#include "engine/runner.h"

namespace tenon {

/// Takes requests from any thread through the scheduler and the runner. The methods are those of `Engine`.
///
/// Where the runner can hold two batches, a step queues the next one and then reads the tokens of the one before. So
/// the device never waits for the host, and a stop token is seen one batch late: the extra token is dropped.
class Stepper {
 public:
  /// The runner must be loaded.
  Stepper(Runner& runner, uint64_t seed) : runner_(&runner), scheduler_(runner.limits()), seed_(seed) {}

  RequestId add(std::vector<TokenId> prompt, SamplingParams params);
  /// Nothing means every request.
  void abort(std::optional<RequestId> id);
  EngineStats stats() const;
  std::span<const TokenOutput> step();

 private:
  using Lock = std::unique_lock<std::mutex>;

  void exchange_batches(const Schedule& next, Lock& lock);
  void receive_tokens();
  void settle(TokenOutput& output);
  void remove_leaving();

  Runner* runner_;
  // The mutex guards the scheduler, and is not held while the model runs. A schedule points to its sequences, so an
  // abort that comes during a step waits in a list.
  mutable std::mutex mutex_;
  Scheduler scheduler_;
  bool is_running_ = false;
  std::vector<RequestId> leaving_;
  uint64_t seed_;
  RequestId next_id_ = 0;
  int64_t num_generated_tokens_ = 0;
  std::vector<TokenOutput> outputs_;
};

}  // namespace tenon
