#pragma once

#include <cstdint>
#include <string_view>

// All that the portable tier knows of a vendor. GPU(Malloc) is cudaMalloc or mcMalloc, and so on for BLAS and for the
// collectives. A new vendor is one more block here.
#if defined(TENON_METAX)

#include <mcr/mc_runtime.h>
#if defined(__MACACC__)
#include <common/maca_bfloat16.h>
#include <common/maca_fp16.h>
#endif

#define GPU(name) mc##name
#define GPU_BFLOAT16 __maca_bfloat16
#define GPU_DATA_TYPE(name) MACA_##name
#define GPU_BLAS(name) mcblas##name
#define GPU_BLAS_CONSTANT(name) MCBLAS_##name
#define GPU_BLAS_HEADER <mcblas/mcblas.h>
#define GPU_CCL(name) mccl##name
#define GPU_CCL_HEADER <mccl.h>

namespace tenon::cuda {

constexpr std::string_view kDevice = "metax";
constexpr std::string_view kCollectivesName = "mccl";
constexpr const char* kCollectivesLibrary = "libmccl.so";
constexpr bool kIsNvidia = false;
constexpr int kWarpSize = 64;
constexpr uint64_t kAllLanes = UINT64_MAX;
constexpr int kMaxBlockThreads = 256;

using DeviceProperties = mcDeviceProp_t;

template <class Function>
mcError_t start_kernel(Function* kernel, dim3 blocks, dim3 threads, void** arguments, size_t shared_bytes,
                       mcStream_t stream, bool /*may_start_early*/) {
  return mcLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, arguments, shared_bytes, stream);
}

}  // namespace tenon::cuda

#else

#include <cuda_runtime.h>
#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#define GPU(name) cuda##name
#define GPU_BFLOAT16 __nv_bfloat16
#define GPU_DATA_TYPE(name) CUDA_##name
#define GPU_BLAS(name) cublas##name
#define GPU_BLAS_CONSTANT(name) CUBLAS_##name
#define GPU_BLAS_HEADER <cublas_v2.h>
#define GPU_CCL(name) nccl##name
#define GPU_CCL_HEADER <nccl.h>

#if __CUDA_ARCH__ >= 800
#define GPU_WARP_MAX(value) __reduce_max_sync(UINT32_MAX, value)
#endif
#if __CUDA_ARCH__ >= 900
#define GPU_AWAIT_EARLIER_KERNELS() asm volatile("griddepcontrol.wait;" ::: "memory")
#define GPU_START_NEXT_KERNEL() asm volatile("griddepcontrol.launch_dependents;" ::: "memory")
#endif

namespace tenon::cuda {

constexpr std::string_view kDevice = "cuda";
constexpr std::string_view kCollectivesName = "nccl";
constexpr const char* kCollectivesLibrary = "libnccl.so.2";
constexpr bool kIsNvidia = true;
constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = UINT32_MAX;
constexpr int kMaxBlockThreads = 1024;

using DeviceProperties = cudaDeviceProp;

template <class Function>
cudaError_t start_kernel(Function* kernel, dim3 blocks, dim3 threads, void** arguments, size_t shared_bytes,
                         cudaStream_t stream, bool may_start_early) {
  cudaLaunchAttribute early_start{};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, threads, shared_bytes, stream, &early_start, may_start_early ? 1U : 0U};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments);
}

}  // namespace tenon::cuda

#endif
