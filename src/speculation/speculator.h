#pragma once

#include <functional>

#include "runner/speculation_settings.h"
#include "scheduler/limits.h"
#include "speculation/drafter.h"
#include "speculation/step_costs.h"

namespace tenon {

/// Decides for each step which sequences get drafts, and how many: those that promise the most tokens a second.
class Speculator {
 public:
  struct Choice {
    std::span<const int64_t> chunks;  ///< The most promising first.
    int64_t num_drafts = 0;           ///< Of each.
  };

  /// What a step of decodes took.
  struct Timing {
    StepCosts::Size size;
    double yield = 1;  ///< The tokens that it promised, over its sequences.
    bool gave_up_looking_ahead = false;
    double drafting_seconds = 0;
    double seconds = 0;  ///< From the last batch's tokens to its own, so with any wait for the host, and with drafting.
  };

  /// The seconds that a step of some size would wait for a new plan.
  using Stall = std::function<double(const Schedule&, const StepCosts::Size&)>;

  Speculator(std::unique_ptr<Drafter> drafter, SpeculationSettings settings, const Limits& limits, Stall stall);

  Drafter& drafter() const { return *drafter_; }
  /// While this holds, each batch must be collected before the next is scheduled.
  bool needs_last_tokens() const { return steps_to_wait_ > 0; }

  /// For each schedule. If the drafter needs tokens that have yet to be collected, this chooses no drafts, but may ask
  /// for the next step's.
  Choice choose(const Schedule& schedule, bool is_collected);
  /// Of a step that has so many of the drafts that were just chosen.
  double yield(const StepCosts::Size& size) const;
  /// Not for a step that was held up by building a plan.
  void note(const Timing& timing);

 private:
  struct Candidate {
    StepCosts::Size size;
    double rate;  ///< Tokens in the time of a plain step.
    double stall = 0;
  };

  void foresee(const Schedule& schedule);
  void rank(int64_t width);
  float gain(int64_t chunk, int64_t width) const { return gains_[chunk * settings_.max_drafts + width - 1]; }
  Candidate best_size(const Schedule& schedule);
  int64_t fixed_width(int64_t batch) const;

  std::unique_ptr<Drafter> drafter_;
  SpeculationSettings settings_;
  int64_t max_draft_tokens_;
  Stall stall_;
  StepCosts costs_;
  int64_t steps_to_wait_ = 0;
  double forgone_seconds_ = 0;  ///< Of late, for want of a plan.
  // Scratch, kept for its capacity.
  std::vector<float> gains_;      ///< For each chunk and width, the drafts that are expected to be right.
  std::vector<int64_t> hopeful_;  ///< The chunks that have any chance.
};

}  // namespace tenon
