#pragma once

#include "runner/worker.h"

// Under tensor parallelism rank 0 alone schedules, and the other ranks repeat what it does to its worker.
namespace tenon {

/// Rank 0's line to the other ranks. Without a team it does nothing. An order that fails on another rank ends them all,
/// so the leader gives it only once its own checks have passed.
class Followers {
 public:
  explicit Followers(Team* team) : team_(team) {}

  bool exist() const { return team_ != nullptr; }
  /// They may be anywhere in a step, so no later order is given.
  void abandon() const { team_->fail(); }

  /// Sends what the leader has uploaded for the plan, but for the settings of sampling, which only it reads.
  void share_inputs(StepPlans& plans, const PlanKey& key) const;
  /// Before the leader runs the plan.
  void run(const PlanKey& key) const;
  /// Waits until each has taken its part. They forget the adapters that are not `kept`.
  void load_adapter(AdapterId id, LoraFactors whole, std::vector<AdapterId> kept) const;
  void put_adapter(int64_t slot, AdapterId id) const;
  /// A tensor at a time, through the host.
  void update_weights(std::span<const NamedTensor> tensors) const;
  /// These two wait until each is done.
  void sleep(int level) const;
  void wake_up(bool weights, bool cache) const;

 private:
  Team* team_;
};

/// On any other rank: obeys until rank 0 leaves.
void follow_leader(Team& team, Worker& worker);

}  // namespace tenon
