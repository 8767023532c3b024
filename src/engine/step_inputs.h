#pragma once

#include "engine/exchange.h"
#include "engine/scheduler.h"
#include "models/batch.h"

namespace tenon {

/// Rounds up to one of `steps` sizes between a power of two and the next, so that few plans serve all sizes.
int64_t bucket(int64_t size, int64_t steps);

/// The padded sizes of a step. Steps of one shape share a plan.
struct StepShape {
  bool is_decode;
  int64_t tokens;
  int64_t sequences;
  int64_t max_seqlen_q;
  int64_t pages;

  auto operator<=>(const StepShape&) const = default;
};

/// Turns a schedule into the device tensors that the model reads.
class StepInputs {
 public:
  /// No step may exceed `largest` in any size.
  StepInputs(Device& device, const StepShape& largest, int64_t block_size);

  StepShape shape_of(const Schedule& schedule) const;
  /// Lacks the cache and the RoPE table.
  Batch batch(const StepShape& shape) const;
  /// The batch's cu_seqlens_q, which is in the same place for every shape.
  Tensor input_offsets(int64_t sequences) const;
  void upload(const Schedule& schedule, const StepShape& shape, Stream& stream) const;

 private:
  Batch carve(const StepShape& shape, int64_t& bytes) const;

  StepShape largest_;
  int64_t block_size_;
  Exchange exchange_;
};

}  // namespace tenon
