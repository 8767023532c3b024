#pragma once

#include <vector>

#include "models/config.h"

namespace tenon {

/// The cos_sin_cache of rotary_embedding, [positions, head_dim].
std::vector<float> rope_table(const ModelConfig& config, int64_t positions);

}  // namespace tenon
