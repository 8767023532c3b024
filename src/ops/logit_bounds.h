#pragma once

#include "ops/round_rows_to_int8.h"
#include "ops/token_race.h"

// Intervals that are certain to hold a token's logit and its score in a draw, whatever the weights. A token whose upper
// bound is below another's lower bound cannot win, so its logit need not be computed.
namespace tenon::ops {

/// Neither end is ever NaN. A value that is NaN counts as +inf, as it does in a pick.
struct Interval {
  float lower = -INFINITY;
  float upper = INFINITY;
};

/// Beyond this, float32 may misjudge a norm by more than `bound_product` allows.
constexpr int64_t kMostBoundedDepth = 1 << 16;

/// Bounds the dot product of two vectors of `depth` elements, as float32 or tensor cores sum it in any order.
/// `codes_product` is that of their codes.
TENON_HOST_DEVICE inline Interval bound_product(float codes_product, const RoundedVector& x, const RoundedVector& w,
                                                int depth) {
  constexpr float kAboveUnderflow = 0x1p-50F;
  constexpr float kBelowOverflow = 0x1p120F;
  constexpr float kForRoundedNorms = 1.01F;
  // Tensor cores truncate each term at 2^-23 of the largest, or lower. The rest is for this function's own roundings.
  const float summation = static_cast<float>(depth + 64) * 0x1p-22F;
  const float x_length = x.length + x.error + kAboveUnderflow;
  const float w_length = w.length + w.error + kAboveUnderflow;
  // By Cauchy-Schwarz, no partial sum exceeds this, and each vector's error counts at most times the other's length.
  const float greatest_sum = x_length * w_length;
  if (!(greatest_sum < kBelowOverflow)) return {};
  const float of_rounding = x_length * (w.error + kAboveUnderflow) + (x.error + kAboveUnderflow) * w_length;
  const float radius = kForRoundedNorms * (of_rounding + summation * greatest_sum);
  const float middle = codes_product * (x.scale * w.scale);
  return {middle - radius, middle + radius};
}

/// Bounds logit + temperature * noise, which orders tokens as TokenRace's scores do. The margin covers the roundings of
/// both forms. A winner's score is small, since the largest logit's is, so that of the scores is absolute.
TENON_HOST_DEVICE inline Interval bound_score(Interval logit, float temperature, float uniform) {
  constexpr float kBelowOverflow = 0x1p60F;
  const float magnitude = fmaxf(fabsf(logit.lower), fabsf(logit.upper));
  if (magnitude >= kBelowOverflow || temperature >= kBelowOverflow) return {};
  const float shift = temperature * TokenRace::noise(uniform);
  const float margin = 0x1p-20F * magnitude + 0x1p-10F * temperature + 0x1p-100F;
  return {logit.lower + shift - margin, logit.upper + shift + margin};
}

}  // namespace tenon::ops
