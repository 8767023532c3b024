#pragma once

#include <span>

#include "checkpoint/stored_weights.h"

namespace tenon {

/// A checkpoint may stack the experts of a layer, as "experts.gate_up_proj" and "experts.down_proj" with a suffix where
/// a module of its own has "weight" with that suffix. This gives each expert its own tensors, wherever a stack has
/// scales with `scale_suffix`. `block_rows` is that of each of the checkpoint's layouts: a block may not span a gate
/// and its up.
void unstack_experts(StoredWeights& stored, std::string_view scale_suffix, std::span<const int64_t> block_rows);

}  // namespace tenon
