#pragma once

#include "ops/adjust_logits.h"
#include "ops/sample_tokens.h"
#include "sampling/token_masks.h"

namespace tenon {

/// Which operators pick a step's tokens.
struct PickShape {
  bool takes_greatest = true;
  bool draws = false;
  int64_t max_adjustments = 0;  ///< 0 if no logit is adjusted.
  bool masks = false;
  bool draws_from_many = false;  ///< Some row's draw depends on more logits than bounds could single out.

  auto operator<=>(const PickShape&) const = default;
};

/// Turns the settings of a step's rows into the device tensors that the sampling operators read.
class SamplingInputs {
 public:
  SamplingInputs(Device& device, int64_t max_rows, int64_t vocab_size);

  /// Uploads nothing if plain argmax serves every row. A row that does not sample may keep an earlier token.
  PickShape upload(std::span<const HeadRow> rows, int64_t padded_rows, Stream& stream);
  /// The shape that needs the most memory.
  PickShape largest() const {
    return {.takes_greatest = true, .draws = true, .max_adjustments = max_adjustments_, .masks = true};
  }

  /// These are for the shape that `upload` last gave.
  ops::AdjustLogits adjust(const Tensor& logits, const Tensor& out) const;
  ops::SampleTokens draw(const Tensor& logits, const Tensor& positions, const Tensor& out) const;
  const TokenMasks& masks() const { return masks_; }

 private:
  /// One row's settings. The operators read each member as a strided tensor.
  struct Row {
    int64_t seed = 0;
    int64_t top_k = 0;
    float temperature = 0;
    float top_p = 1;
    float min_p = 0;
    float repetition_penalty = 1;
    float frequency_penalty = 0;
    float presence_penalty = 0;
    int32_t first_adjustment = 0;
    int32_t num_adjustments = 0;
  };

  void reserve_adjustments(int64_t count, Stream& stream);

  Device* device_;
  Exchange rows_;
  int64_t max_adjustments_;
  Exchange adjustments_;
  TokenMasks masks_;
};

}  // namespace tenon
