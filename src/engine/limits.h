#pragma once

#include "core/device.h"
#include "engine/scheduler.h"
#include "models/config.h"

namespace tenon {

/// The engine's sizes, with every default filled in.
struct Limits : SchedulerLimits {
  int64_t max_model_len;
};

/// Checks the options' ranges and fills in the defaults. num_blocks is the most that could be of use.
Limits requested_limits(const EngineOptions& options, const ModelConfig& config, const Device& device,
                        int64_t page_multiple);

struct MemoryNeeds {
  int64_t weight_bytes;
  int64_t activation_bytes;
  int64_t bytes_per_block;
  int num_sharing = 1;  ///< Ranks that need as much from the same memory.
};

/// Shrinks the pool to what the memory allows, and max_model_len to the pool unless the user chose it.
/// Throws InvalidInput, with what is needed and what is available, if the model does not fit.
Limits fit_to_memory(Limits limits, const EngineOptions& options, const MemoryNeeds& needs, const Device& device,
                     const Warn& warn);

}  // namespace tenon
