#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "engine/adapters.h"
#include "runner/runner.h"
#include "scheduler/scheduler.h"
#include "speculation/speculator.h"

namespace tenon {

/// Takes requests from any thread through the scheduler and the runner. The methods are those of `Engine`.
///
/// Where the runner can hold two batches, a step queues the next one and then reads the tokens of the one before. So
/// the device never waits for the host, and a stop token is seen one batch late: the extra token is dropped. That
/// goes on while an MtpHead drafts. For a drafter that needs the last tokens, a step reads its own instead.
class Stepper {
 public:
  /// The worker must be loaded. A `drafter` stands in for that of its method, and the method draft_model needs one.
  Stepper(Worker& worker, const EngineOptions& options, Team* team = nullptr, std::unique_ptr<Drafter> drafter = {});

  /// The requests must have been checked. Those that `are_kept` stay after their end, for `rewrite` or `abort`.
  std::vector<RequestId> add(std::vector<EngineRequest> requests, bool are_kept = false);
  /// As for Scheduler.
  bool rewrite(RequestId id, std::span<const TokenId> prompt, int64_t max_tokens);
  /// Nothing means every request.
  void abort(std::optional<RequestId> id);
  void set_paused(RequestId id, bool is_paused);
  EngineStats stats() const;
  const std::vector<TokenId>& end_tokens() const { return end_tokens_; }
  Adapters& adapters() { return adapters_; }
  Drafter* drafter() const { return speculator_ ? &speculator_->drafter() : nullptr; }

  /// Runs `work` between two steps, while other threads may still add and abort requests.
  void between_steps(const std::function<void()>& work);
  // These are for such work.
  void forget_prefixes();
  /// Forgets all that has been computed. Throws InvalidInput if a request has given part of its answer.
  void start_afresh();
  /// Unless `reason` is empty, `add` throws it from now on. Throws InvalidInput if a request is unfinished.
  void refuse_requests(std::string reason);

  /// `observe` sees the batch before it runs.
  std::span<const TokenOutput> step(const std::function<void(const Schedule&)>& observe = {});

 private:
  using Lock = std::unique_lock<std::mutex>;

  Sequence to_sequence(EngineRequest request) const;
  bool may_look_ahead() const;
  void run_next_batch(const std::function<void(const Schedule&)>& observe, Lock& lock);
  std::optional<Speculator::Timing> add_drafts(Speculator& speculator, const Schedule& schedule, Lock& lock);
  void exchange_batches(const Schedule& next, Lock& lock, const std::optional<Speculator::Timing>& timing = {});
  void time_collected(Speculator& speculator);

  Runner runner_;
  std::optional<Speculator> speculator_;
  int64_t max_model_len_;
  int64_t vocab_size_;
  DType dtype_;
  std::vector<TokenId> end_tokens_;
  uint64_t seed_;
  // The mutex guards the scheduler, and is not held while the model runs.
  mutable std::mutex mutex_;
  Scheduler scheduler_;
  Adapters adapters_;
  bool is_running_ = false;
  bool is_between_steps_ = false;
  int num_awaiting_turn_ = 0;  ///< For work between steps. They come before the next step.
  std::condition_variable turn_ended_;
  std::string refusal_;
  RequestId next_id_ = 0;
  std::vector<Pick> picks_;
  std::vector<Scores> scores_;
  std::vector<TokenOutput> outputs_;
  // For the speculator.
  std::optional<Speculator::Timing> timing_;  ///< Of the batch that the runner holds, if it only decodes.
  std::chrono::steady_clock::time_point last_collected_;
  int64_t num_plans_then_ = 0;
};

}  // namespace tenon
