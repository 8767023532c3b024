#pragma once

#include "bench/peaks.h"
#include "ops/registry.h"

namespace tenon::bench {

/// On a GPU, the rates of two bfloat16 products: of one row and 2 GiB of weights, and of two 8192 by 8192 matrices.
Peaks measure_peaks(Device& device);

struct Timing {
  std::string op;
  std::string workload;
  std::string provider;
  int slot;
  std::string kernel;
  Refusal refusal;  ///< If set, nothing was timed.
  double seconds = 0;
  double bytes = 0;
  double flops = 0;
};

/// Times each slot of the registry on each workload of its operator whose name matches the shell pattern, if one is
/// given. Calls are replayed as a plan replays them, on enough sets of tensors that no cache holds them.
void time_operators(const Registry& registry, Device& device, DType dtype, const std::string& pattern,
                    const std::function<void(const Timing&)>& report);

}  // namespace tenon::bench
