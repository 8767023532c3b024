#pragma once

#include "ops/sample_tokens.h"
#include "ops/token_search.h"

// How kernels run sample_tokens without sorting. The tokens from some logit up race, each with its own noise. If the
// winner falls outside top-p, so does everything below it, and those above it race again. The last winner is then the
// one that a race of the kept tokens alone would have had. Masses are whole numbers, so no result depends on the order
// in which tokens are visited.
namespace tenon::ops {

/// Among some of a row's tokens.
struct Standing {
  uint64_t mass = 0;
  float score = -INFINITY;
  int winner = INT32_MAX;

  TENON_HOST_DEVICE bool loses_to(float other_score, int other) const {
    return other_score > score || (other_score == score && other < winner);
  }
};

struct TokenRace {
  static Refusal supports(const SampleTokens& args) {
    constexpr int64_t kMost = TokenSearch::kMostTokens;
    return args.logits.shape[1] <= kMost ? Refusal() : text("takes at most {} tokens", kMost);
  }

  TENON_HOST_DEVICE bool has_top_p() const { return top_p > 0 && top_p < 1; }

  /// NaN becomes +inf, and -0 becomes +0. The logits below have been through this.
  TENON_HOST_DEVICE static float cleaned(float logit) { return logit < INFINITY ? logit + 0.0F : INFINITY; }

  TENON_HOST_DEVICE static float noise(float uniform) { return -logf(-log1pf(-uniform)); }

  /// Above the noise, by less than kCeilingSlack, and spares most tokens two logarithms. The noise is below
  /// -log(uniform), and a float's bits, read as an integer, are just below a linear function of its logarithm.
  TENON_HOST_DEVICE static float noise_ceiling(float uniform) {
    constexpr float kLog2 = 0.693147F;
    constexpr float kExponentOfOne = 127;
    constexpr float kForRounding = 0.001F;
    int32_t bits = 0;
    memcpy(&bits, &uniform, sizeof bits);
    return static_cast<float>(bits) * (-kLog2 * 0x1p-23F) + (kLog2 * kExponentOfOne + kForRounding);
  }
  static constexpr float kCeilingSlack = 3;

  TENON_HOST_DEVICE float scaled(float logit) const {
    return logit == largest ? 0 : (logit - largest) * inverse_temperature;
  }

  TENON_HOST_DEVICE void enter(Standing& standing, float logit, int token) const {
    if (has_top_p()) standing.mass += TokenSearch::mass_of(scaled(logit), 0);
    contend(standing, logit, token);
  }

  /// `enter`, for a token whose mass has been counted.
  TENON_HOST_DEVICE void contend(Standing& standing, float logit, int token) const {
    const float uniform = token_uniform(stream, token);
    if (scaled(logit) + noise_ceiling(uniform) < standing.score) return;
    const float score = scaled(logit) + noise(uniform);
    if (!standing.loses_to(score, token)) return;
    standing.score = score;
    standing.winner = token;
  }

  /// `row.race(*this, least)` enters every token whose logit is at least that. `row.logit(token)` is one logit.
  /// `least` is the logit that top-k leaves last.
  template <class Row>
  TENON_HOST_DEVICE int draw(const Row& row, float least) const {
    if (min_p > 0) least = fmaxf(least, fminf(largest + logf(min_p) / inverse_temperature, largest));
    Standing standing = row.race(*this, least);
    const double wanted = top_p * static_cast<double>(standing.mass);
    while (has_top_p() && row.logit(standing.winner) < largest) {
      const Standing likelier = row.race(*this, nextafterf(row.logit(standing.winner), INFINITY));
      if (static_cast<double>(likelier.mass) < wanted) break;
      standing = likelier;
    }
    return standing.winner;
  }

  float largest;
  float inverse_temperature;
  float min_p;
  float top_p;
  uint64_t stream;
};

}  // namespace tenon::ops
