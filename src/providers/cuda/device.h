#pragma once

#include "ops/provider.h"
#include "providers/cuda/vendor.h"

namespace tenon::cuda {

/// Throws Error, naming what failed.
void check(GPU(Error_t) status, std::string_view action);

/// What this build can do on this GPU, within the cap of TENON_KERNELS.
struct Traits {
  int multiprocessors;
  bool has_tensor_cores;  ///< NVIDIA's, with bfloat16, and asynchronous copies to feed them.
  bool has_dependent_launch;
  bool has_wgmma;  ///< The loaded code was compiled for sm_90a.
};

/// Throws InvalidInput if the GPU cannot be used.
const Traits& traits();

/// The first GPU that CUDA_VISIBLE_DEVICES leaves.
Device& gpu_device();

inline GPU(Stream_t) stream_of(const Launch& launch) { return static_cast<GPU(Stream_t)>(launch.stream.handle()); }

/// The compute capability that the loaded code was compiled for, such as 80, which may be older than the card's.
/// Throws InvalidInput if none loads.
int nvidia_architecture(const DeviceProperties& properties);
bool was_compiled_with_wgmma();

}  // namespace tenon::cuda
