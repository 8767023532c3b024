#pragma once

#include "verify/observed_run.h"

namespace tenon::verify {

/// Keeps each layer's output and the logits at every position, in float32. The request must score its prompt.
class Activations final : public SequenceObserver {
 public:
  explicit Activations(int64_t prompt_length) : prompt_length_(prompt_length) {}

  void observe(const ObservedCall& observed) override;

  /// Each is [positions, width].
  std::vector<std::vector<float>> layers;
  std::vector<float> logits;

 private:
  int64_t prompt_length_;
  int64_t logit_rows_ = 0;
  int layer_in_progress_ = 0;
};

}  // namespace tenon::verify
