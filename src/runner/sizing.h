#pragma once

#include "core/device.h"
#include "core/warning.h"
#include "models/model.h"
#include "scheduler/limits.h"
#include "tenon/engine.h"

namespace tenon {

class Recorder;

constexpr int64_t kMostStepTokens = 1 << 20;

/// Checks the options' ranges and fills in the defaults. Each pool has the most that could be of use.
Limits requested_limits(const EngineOptions& options, int64_t max_positions, const std::vector<LayerCache>& groups,
                        int64_t bytes_per_state, const Device& device, int64_t page_multiple);

/// For up to `max_drafts` for each sequence.
Limits with_room_for_drafts(Limits limits, int64_t max_drafts);

struct MemoryNeeds {
  int64_t weight_bytes;
  int64_t activation_bytes;
  std::vector<int64_t> bytes_per_page;  ///< For each cache group.
  int64_t bytes_per_state = 0;
  int num_sharing = 1;  ///< Ranks that need as much from the same memory.
};

/// Shrinks the pools to what the memory allows, and max_model_len to the pools unless the user chose it.
/// Throws InvalidInput, with what is needed and what is available, if the model does not fit.
Limits fit_to_memory(Limits limits, const EngineOptions& options, const MemoryNeeds& needs, const Device& device,
                     const Warn& warn);

/// The same with `bytes` more, for something that only saves time. Nothing if that would shorten max_model_len, or take
/// more than an eighth of any pool that fit_to_memory gave as `without`.
std::optional<Limits> fit_with_optional_bytes(int64_t bytes, const Limits& without, const Limits& requested,
                                              const EngineOptions& options, MemoryNeeds needs, const Device& device);

/// The sequences that may run at once, so that some slots of recurrent state are left for snapshots.
int64_t seats_beside_snapshots(const Limits& limits);

/// Among the native calls. Other providers may need real tensors to be prepared.
int64_t largest_workspace_bytes(const Recorder& recording);

}  // namespace tenon
