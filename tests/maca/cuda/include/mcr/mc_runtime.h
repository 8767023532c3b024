#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define mcDeviceProp_t cudaDeviceProp
#define mcError_t cudaError_t
#define mcEvent_t cudaEvent_t
#define mcGraphExec_t cudaGraphExec_t
#define mcGraph_t cudaGraph_t
#define mcStreamCaptureStatus cudaStreamCaptureStatus
#define mcStream_t cudaStream_t
#define mcErrorMemoryAllocation cudaErrorMemoryAllocation
#define mcEventDisableTiming cudaEventDisableTiming
#define mcEventRecordDefault cudaEventRecordDefault
#define mcEventRecordExternal cudaEventRecordExternal
#define mcMemcpyDeviceToHost cudaMemcpyDeviceToHost
#define mcMemcpyHostToDevice cudaMemcpyHostToDevice
#define mcStreamCaptureModeRelaxed cudaStreamCaptureModeRelaxed
#define mcStreamCaptureStatusActive cudaStreamCaptureStatusActive
#define mcStreamNonBlocking cudaStreamNonBlocking
#define mcSuccess cudaSuccess
#define mcEventCreate cudaEventCreate
#define mcEventCreateWithFlags cudaEventCreateWithFlags
#define mcEventDestroy cudaEventDestroy
#define mcEventElapsedTime cudaEventElapsedTime
#define mcEventRecordWithFlags cudaEventRecordWithFlags
#define mcEventSynchronize cudaEventSynchronize
#define mcFree cudaFree
#define mcFreeHost cudaFreeHost
#define mcGetDeviceProperties cudaGetDeviceProperties
#define mcGetErrorString cudaGetErrorString
#define mcGetLastError cudaGetLastError
#define mcGraphDestroy cudaGraphDestroy
#define mcGraphExecDestroy cudaGraphExecDestroy
#define mcGraphInstantiate cudaGraphInstantiate
#define mcGraphLaunch cudaGraphLaunch
#define mcLaunchKernel cudaLaunchKernel
#define mcMalloc cudaMalloc
#define mcMallocHost cudaMallocHost
#define mcMemGetInfo cudaMemGetInfo
#define mcMemcpyAsync cudaMemcpyAsync
#define mcMemsetAsync cudaMemsetAsync
#define mcStreamBeginCapture cudaStreamBeginCapture
#define mcStreamCreateWithFlags cudaStreamCreateWithFlags
#define mcStreamDestroy cudaStreamDestroy
#define mcStreamEndCapture cudaStreamEndCapture
#define mcStreamIsCapturing cudaStreamIsCapturing
#define mcStreamSynchronize cudaStreamSynchronize
#define mcStreamWaitEvent cudaStreamWaitEvent

#if defined(__CUDACC__)
/// A warp of 64 lanes is two of NVIDIA's, which meet at a named barrier to exchange values.
template <class V>
__device__ V __shfl_xor_sync(uint64_t mask, V value, int distance, int width) {
  __shared__ V values[256];
  if (mask != UINT64_MAX || width != 64) __trap();
  if (distance < 32) return __shfl_xor_sync(UINT32_MAX, value, distance);
  const auto meet = [] { asm volatile("barrier.sync %0, 64;" ::"r"(1 + threadIdx.x / 64) : "memory"); };
  values[threadIdx.x] = value;
  meet();
  value = values[threadIdx.x ^ distance];
  meet();
  return value;
}
#endif
