#pragma once

#include <map>
#include <set>

#include "verify/observed_run.h"

namespace tenon::verify {

/// Keeps each layer's output and the logits at every position, in float32. The request must score its prompt.
class Activations final : public SequenceObserver {
 public:
  explicit Activations(int64_t prompt_length) : prompt_length_(prompt_length) {}

  void observe(const ObservedCall& observed) override;
  bool has_seen_enough() const override { return !are_finite; }
  bool reads_logits() const override { return true; }

  /// Each is [positions, width].
  std::vector<std::vector<float>> layers;
  std::vector<float> logits;
  /// For each layer that has experts, the ids of those that it chose.
  std::map<int, std::vector<float>> experts;
  /// If not, the run has stopped early.
  bool are_finite = true;
  /// Whether a call has rounded activations to 8 bits, or has kept keys and values so.
  bool are_quantized = false;
  /// The operators that ran, each with a provider's name and its kernel.
  std::set<std::array<std::string, 3>> providers;

 private:
  /// Appends the first rows of the call's tensor of that name. Says how many, which is 0 if it has no such tensor.
  int64_t append_rows(std::vector<float>& values, const ObservedCall& observed, std::string_view name, int64_t most);

  int64_t prompt_length_;
  int64_t logit_rows_ = 0;
  std::optional<int> layer_in_progress_;  ///< The last one that began, until its output has been kept.
  std::vector<float> last_normed_;        ///< What the latest call normalised, if it may have ended its layer.
};

}  // namespace tenon::verify
