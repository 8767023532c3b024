#include "models/rope.h"

#include <cmath>
#include <numbers>

#include "core/thread_pool.h"

namespace tenon {
namespace {

/// Slows the long wavelengths by `factor`, keeps the short ones, and blends between.
float scale_like_llama3(float frequency, const Llama3Scaling& scaling) {
  const double turns = static_cast<double>(scaling.original_max_positions) * frequency / (2 * std::numbers::pi);
  if (turns > scaling.high_freq_factor) return frequency;
  if (turns <= scaling.low_freq_factor) return static_cast<float>(frequency / scaling.factor);
  const double kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor);
  return static_cast<float>(std::lerp(frequency / scaling.factor, double{frequency}, kept));
}

}  // namespace

// Frequencies and angles are rounded to float32 where Transformers rounds them, since that is what models learnt on.
std::vector<float> rope_table(const ModelConfig& config, int64_t positions) {
  const int64_t pairs = config.head_dim / 2;
  std::vector<float> frequencies(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(config.head_dim);
    const float frequency = 1 / std::pow(static_cast<float>(config.rope_theta), exponent);
    frequencies[pair] = config.rope_scaling ? scale_like_llama3(frequency, *config.rope_scaling) : frequency;
  }
  std::vector<float> table(positions * config.head_dim);
  parallel_rows(positions, config.head_dim, [&](int64_t position) {
    float* row = &table[position * config.head_dim];
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(position) * frequencies[pair];
      row[pair] = std::cos(angle);
      row[pairs + pair] = std::sin(angle);
    }
  });
  return table;
}

}  // namespace tenon
