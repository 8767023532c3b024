#pragma once

#include <cuda_runtime_api.h>

#include "ops/provider.h"

namespace tenon::cuda {

/// Throws Error, naming what failed.
void check(cudaError_t status, std::string_view action);

/// What this build can do on this GPU.
struct Traits {
  int multiprocessors;
  bool has_tensor_cores;  ///< With bfloat16, and asynchronous copies to feed them.
  bool has_dependent_launch;
};

/// Throws InvalidInput if the GPU cannot be used.
const Traits& traits();

/// The first GPU that CUDA_VISIBLE_DEVICES leaves.
Device& cuda_device();

inline cudaStream_t stream_of(const Launch& launch) { return static_cast<cudaStream_t>(launch.stream.handle()); }

}  // namespace tenon::cuda
