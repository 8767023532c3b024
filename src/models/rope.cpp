#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/thread_pool.h"

namespace tenon {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Frequencies and angles are rounded to float32 where Transformers rounds them, since that is what models learnt on.

/// One pair of a head's values, before scaling.
struct Pair {
  const ModelConfig& config;
  int64_t index;

  float positions_per_radian() const {
    const float exponent = static_cast<float>(2 * index) / static_cast<float>(config.head_dim);
    return std::pow(static_cast<float>(config.rope_theta), exponent);
  }
  float frequency() const { return 1 / positions_per_radian(); }
};

float scaled(const Pair& pair, const LinearScaling& scaling) {
  return pair.frequency() / static_cast<float>(scaling.factor);
}

/// Slows the long wavelengths by `factor`, keeps the short ones, and blends between by their number of turns.
float scaled(const Pair& pair, const Llama3Scaling& scaling) {
  const float frequency = pair.frequency();
  const double turns = static_cast<double>(scaling.original_max_positions) * frequency / kTurn;
  if (turns > scaling.high_freq_factor) return frequency;
  if (turns <= scaling.low_freq_factor) return static_cast<float>(frequency / scaling.factor);
  const double kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor);
  return static_cast<float>(std::lerp(frequency / scaling.factor, double{frequency}, kept));
}

/// The same, but blends by the pair's index.
float scaled(const Pair& pair, const YarnScaling& scaling) {
  const auto head_dim = static_cast<double>(pair.config.head_dim);
  const auto pair_that_makes = [&](double turns) {
    const double positions_per_radian = static_cast<double>(scaling.original_max_positions) / (turns * kTurn);
    return head_dim * std::log(positions_per_radian) / (2 * std::log(pair.config.rope_theta));
  };
  const double fast = pair_that_makes(scaling.beta_fast);
  const double slow = pair_that_makes(scaling.beta_slow);
  const double first = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(scaling.truncate ? std::ceil(slow) : slow, head_dim - 1);
  const double ramp = (static_cast<double>(pair.index) - first) / (last == first ? 0.001 : last - first);
  const float kept = 1 - static_cast<float>(std::clamp(ramp, 0.0, 1.0));
  const float slowed = 1 / (static_cast<float>(scaling.factor) * pair.positions_per_radian());
  return slowed * (1 - kept) + pair.frequency() * kept;
}

}  // namespace

std::vector<float> rope_table(const ModelConfig& config, int64_t positions) {
  const int64_t pairs = config.head_dim / 2;
  const RopeScaling scaling = config.rope_scaling.value_or(LinearScaling{1});
  std::vector<float> frequencies(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    frequencies[pair] = std::visit([&](const auto& kind) { return scaled({config, pair}, kind); }, scaling);
  }
  const auto* yarn = std::get_if<YarnScaling>(&scaling);
  const float amplitude = yarn != nullptr ? static_cast<float>(yarn->amplitude) : 1;

  std::vector<float> table(positions * config.head_dim);
  parallel_rows(positions, config.head_dim, [&](int64_t position) {
    float* row = &table[position * config.head_dim];
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(position) * frequencies[pair];
      row[pair] = amplitude * std::cos(angle);
      row[pairs + pair] = amplitude * std::sin(angle);
    }
  });
  return table;
}

}  // namespace tenon
