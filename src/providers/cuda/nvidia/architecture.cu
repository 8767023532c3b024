#include "providers/cuda/device.h"

namespace tenon::cuda {
namespace {

__global__ void probe_kernel() {}

}  // namespace

int nvidia_architecture(const DeviceProperties& properties) {
  cudaFuncAttributes probe{};
  const cudaError_t status = cudaFuncGetAttributes(&probe, probe_kernel);
  require(status == cudaSuccess, "this build's kernels do not load on the {} ({}); build with CUDAARCHS={}{}",
          std::string_view(properties.name), cudaGetErrorString(status), properties.major, properties.minor);
  return probe.ptxVersion;
}

}  // namespace tenon::cuda
