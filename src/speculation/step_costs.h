#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace tenon {

/// What drafts add to a step of decodes, as a share of a plain step's time. It is learned from the steps as they run,
/// since it depends on the model, the device and the load. An untried size is taken to be cheap, so that it gets a try.
/// An account of what drafts have won and lost keeps such tries within a small share of the time.
class StepCosts {
 public:
  /// A step of `batch` sequences, of which `drafted` have `width` drafts each.
  struct Size {
    int64_t batch = 0;
    int64_t drafted = 0;
    int64_t width = 0;
  };

  /// In plain steps.
  double cost(const Size& size) const;
  double seconds(const Size& size) const;
  /// The most drafts that a step may have. It grows as sizes are tried, and is 0 while the account is overdrawn.
  int64_t allowance(int64_t batch) const;
  /// Whether a plain step of about this batch has been timed of late. Until one has, no other can be compared.
  bool has_reference(int64_t batch) const;

  /// For each step in which drafts are considered.
  void age(int64_t batch);
  void note_plain(int64_t batch, double seconds);
  /// For a plain step that did not look ahead, in case drafts were wanted.
  void note_waiting(int64_t batch, double seconds);
  /// `yield` is the step's tokens over its sequences.
  void note_drafted(const Size& size, double yield, double drafting_seconds, double step_seconds);
  /// The sequences have changed, and so has a plain step's time.
  void drop_reference() { steps_left_ = 0; }

 private:
  static constexpr size_t kSizeClasses = 56;

  struct OfBatch {
    /// For each class of the number of drafts in a step: what one costs to verify.
    std::array<std::optional<double>, kSizeClasses> per_draft;
    /// For each class of width: what one round of drafts costs to make.
    std::array<std::optional<double>, kSizeClasses> per_round;
    double plain_seconds = 0;
    int64_t age = 0;
    int64_t most_tried = 0;
    bool has_doubted = false;  ///< The last step was the first of its size, and was too slow to be believed.
    double balance = 1;        ///< In plain steps.
  };

  double cost_per_draft(const Size& size) const;

  std::array<OfBatch, kSizeClasses> batches_;
  size_t reference_class_ = 0;
  int64_t steps_left_ = 0;
};

}  // namespace tenon
