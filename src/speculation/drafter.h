#pragma once

#include <cmath>

#include "scheduler/schedule.h"

namespace tenon {

/// Guesses the tokens that come next. A guess changes only how many tokens a step gives, and never which.
class Drafter {
 public:
  virtual ~Drafter() = default;

  /// For a new sequence. Any thread may call it.
  virtual std::shared_ptr<DraftNotes> start_notes() = 0;
  /// Writes to `chances[i]` how likely the first i + 1 drafts are all right. It is asked in every step of decodes, so
  /// it must be quick. The sequence's last token may be awaited.
  virtual void foresee(const Sequence& sequence, std::span<float> chances) = 0;
  /// Writes a token of the vocabulary to each draft of each chunk. All have as many, and `foresee` has just given each
  /// a chance.
  virtual void draft(std::span<const Chunk> chunks) = 0;

  /// Whether `draft` needs each sequence's last token on the host. If so, a step with drafts cannot look ahead.
  virtual bool needs_last_tokens() const { return true; }

  /// For one that has memory of its own on the device.
  virtual void sleep() {}
  virtual void wake_up() {}
};

/// How often guesses have been right of late.
class HitRate {
 public:
  void add(float hits, float trials) {
    fade(std::pow(kKeptPerTrial, trials));
    hits_ += hits;
    trials_ += trials;
  }
  void fade(float kept) {
    hits_ *= kept;
    trials_ *= kept;
  }
  /// Near `prior` while there have been few.
  float estimate(float prior) const { return (hits_ + kPriorTrials * prior) / (trials_ + kPriorTrials); }

 private:
  static constexpr float kKeptPerTrial = 0.98F;
  static constexpr float kPriorTrials = 6;

  float hits_ = 0;
  float trials_ = 0;
};

}  // namespace tenon
