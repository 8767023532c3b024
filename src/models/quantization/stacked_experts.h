#pragma once

#include "checkpoint/stored_weights.h"

namespace tenon {

/// A checkpoint may stack the experts of a layer, as "experts.gate_up_proj" and "experts.down_proj" with a suffix where
/// a module of its own has "weight" with that suffix. This gives each expert its own tensors, wherever a stack has
/// scales with `scale_suffix`. They keep the stack's StoredTensor::name.
void unstack_experts(StoredWeights& stored, std::string_view scale_suffix);

}  // namespace tenon
