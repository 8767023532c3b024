#include "providers/cuda/nvidia/hopper.cuh"

namespace tenon::cuda {
namespace {

// No attribute of a kernel tells sm_90a from sm_90, so its bound on threads does.
__global__ void __launch_bounds__(kHasWgmma ? kWarpgroupSize : kWarpSize) probe_kernel() {}

}  // namespace

int nvidia_architecture(const DeviceProperties& properties) {
  cudaFuncAttributes probe{};
  const cudaError_t status = cudaFuncGetAttributes(&probe, probe_kernel);
  require(status == cudaSuccess, "this build's kernels do not load on the {} ({}); build with CUDAARCHS={}{}",
          std::string_view(properties.name), cudaGetErrorString(status), properties.major, properties.minor);
  return probe.ptxVersion;
}

bool was_compiled_with_wgmma() {
  cudaFuncAttributes probe{};
  check(cudaFuncGetAttributes(&probe, probe_kernel), "reading a kernel's attributes");
  return probe.maxThreadsPerBlock == kWarpgroupSize;
}

}  // namespace tenon::cuda
