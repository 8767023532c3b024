#pragma once

#include <map>

#include "conformance/compare.h"
#include "verify/observed_run.h"

namespace tenon::verify {

struct WrongCall {
  const Provider* provider;
  std::optional<int> layer;
  SequenceObserver::Step step;
  std::string_view tensor;
  conformance::Difference difference;
  /// The call on the host: as it was given, as the provider left it, and as the reference did.
  const Call* given;
  const Call* got;
  const Call* expected;
};

/// Holds each call to the reference on that call's own inputs, so that errors do not pile up. Stops at the first fault.
class CallChecker final : public SequenceObserver {
 public:
  /// What `on_fault` is given lasts until it returns. `on_call` may throw to stop the run.
  CallChecker(std::function<void(const WrongCall&)> on_fault, std::function<void()> on_call)
      : on_fault_(std::move(on_fault)), on_call_(std::move(on_call)) {}

  void observe(const ObservedCall& observed) override;
  bool has_seen_enough() const override { return has_found_fault_; }

  struct Tally {
    int64_t calls = 0;
    double most_used = 0;  ///< The greatest share of its allowed error that any element took.
  };

  /// By operator and provider's name.
  std::map<std::pair<std::string, std::string>, Tally> tallies;

 private:
  std::function<void(const WrongCall&)> on_fault_;
  std::function<void()> on_call_;
  bool has_found_fault_ = false;
};

}  // namespace tenon::verify
