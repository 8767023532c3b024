#pragma once

#include <cstdint>

namespace tenon {

/// One of the processes that share a model.
struct Rank {
  int index = 0;
  int count = 1;
};

/// The processes that collective operators run across. All ranks must make the same calls in the same order, from one
/// thread at a time. The memory is the host's. This base is a group of one.
class ProcessGroup {
 public:
  virtual ~ProcessGroup() = default;
  /// `target` gets the `bytes` of each rank's `source`, by rank.
  virtual void all_gather(void* target, const void* source, int64_t bytes);
  /// From rank 0. The others use no processor during a long wait.
  virtual void broadcast(void* /*data*/, int64_t /*bytes*/) {}
  /// Ends the group. A rank that exits without this makes the others end too.
  virtual void leave() {}

  Rank rank;
  /// Whether any two ranks were given the same GPU.
  bool shares_gpus = false;
};

/// Like torch.distributed's default group, it belongs to the process. It has one rank until another is set.
ProcessGroup& process_group();
/// Null goes back to the group of one.
void set_process_group(ProcessGroup* group);

struct Tensor;

/// Sums a contiguous host tensor of floats over the ranks, in float32 and in their order. `scratch` holds a copy for
/// each.
void sum_over_ranks(const Tensor& tensor, void* scratch);

}  // namespace tenon
