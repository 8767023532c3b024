#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

enum mcError_t { mcSuccess, mcErrorMemoryAllocation, mcErrorInvalidConfiguration, mcErrorLaunchFailure };
enum mcStreamCaptureStatus { mcStreamCaptureStatusNone, mcStreamCaptureStatusActive };
enum { mcEventRecordDefault, mcEventRecordExternal, mcEventDisableTiming };
enum { mcMemcpyHostToDevice, mcMemcpyDeviceToHost };
enum { mcStreamNonBlocking, mcStreamCaptureModeRelaxed };
enum macaDataType { MACA_R_32F, MACA_R_16F, MACA_R_16BF };

using mcStream_t = struct EmulatedStream*;
using mcGraph_t = struct EmulatedGraph*;
using mcGraphExec_t = mcGraph_t;
using mcEvent_t = struct EmulatedEvent*;

struct mcDeviceProp_t {
  int multiProcessorCount;
};

struct dim3 {
  constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1) : x(width), y(height), z(depth) {}
  unsigned x, y, z;
};

#pragma GCC visibility push(default)
const char* mcGetErrorString(mcError_t error);
mcError_t mcGetLastError();
mcError_t mcGetDeviceProperties(mcDeviceProp_t* properties, int device);
mcError_t mcMemGetInfo(size_t* available, size_t* total);
mcError_t mcMalloc(void** data, size_t bytes);
mcError_t mcFree(void* data);
inline mcError_t mcMallocHost(void** data, size_t bytes) { return mcMalloc(data, bytes); }
inline mcError_t mcFreeHost(void* data) { return mcFree(data); }
mcError_t mcMemcpyAsync(void* target, const void* source, size_t bytes, int kind, mcStream_t stream);
mcError_t mcMemsetAsync(void* target, int value, size_t bytes, mcStream_t stream);
mcError_t mcStreamCreateWithFlags(mcStream_t* stream, int flags);
mcError_t mcStreamDestroy(mcStream_t stream);
mcError_t mcStreamSynchronize(mcStream_t stream);
mcError_t mcStreamBeginCapture(mcStream_t stream, int mode);
mcError_t mcStreamIsCapturing(mcStream_t stream, mcStreamCaptureStatus* status);
mcError_t mcStreamEndCapture(mcStream_t stream, mcGraph_t* graph);
mcError_t mcGraphInstantiate(mcGraphExec_t* executable, mcGraph_t graph, void* bad_node, char* log, size_t log_bytes);
mcError_t mcGraphLaunch(mcGraphExec_t executable, mcStream_t stream);
mcError_t mcGraphDestroy(mcGraph_t graph);
inline mcError_t mcGraphExecDestroy(mcGraphExec_t executable) { return mcGraphDestroy(executable); }
mcError_t mcEventCreate(mcEvent_t* event);
inline mcError_t mcEventCreateWithFlags(mcEvent_t* event, unsigned /*flags*/) { return mcEventCreate(event); }
mcError_t mcEventDestroy(mcEvent_t event);
mcError_t mcEventRecordWithFlags(mcEvent_t event, mcStream_t stream, unsigned flags);
inline mcError_t mcEventSynchronize(mcEvent_t /*event*/) { return mcSuccess; }
inline mcError_t mcStreamWaitEvent(mcStream_t /*stream*/, mcEvent_t /*event*/, unsigned /*flags*/) { return mcSuccess; }
mcError_t mcEventElapsedTime(float* milliseconds, mcEvent_t start, mcEvent_t end);

namespace emulator {

/// Runs the work at once, or keeps it if the stream is being captured.
mcError_t enqueue(mcStream_t stream, const std::function<void()>& work);
mcError_t launch(const std::function<void()>& thread, dim3 blocks, dim3 threads, size_t shared_bytes,
                 mcStream_t stream);
void wait_for_block();
uint64_t exchange(uint64_t mask, uint64_t bits, int distance, int width);

extern dim3 thread_index, block_index, block_size, grid_size;

template <class... Parameters>
mcError_t launch(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, void** arguments, size_t shared_bytes,
                 mcStream_t stream) {
  const std::tuple<Parameters...> copies{*static_cast<Parameters*>(*arguments++)...};
  return launch([=] { std::apply(kernel, copies); }, blocks, threads, shared_bytes, stream);
}

}  // namespace emulator
#pragma GCC visibility pop

// An address does not say what the arguments are, so this reads the caller's typed `kernel`.
#define mcLaunchKernel(address, ...) emulator::launch(kernel, __VA_ARGS__)

#include <mcr/dialect.h>
