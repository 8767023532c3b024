// A GPU with warps of 64 lanes and MetaX's limits, on one host thread. Each GPU thread is a fiber, which yields at a
// shuffle or a barrier. A warp runs up to the barrier before the next one starts, so a missing barrier shows.
#include <mcr/mc_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <span>
#include <vector>

struct EmulatedGraph {
  std::vector<std::function<void()>> nodes;
};

struct EmulatedStream {
  EmulatedGraph* capture = nullptr;
};

struct EmulatedEvent {
  std::chrono::steady_clock::time_point time;
};

namespace emulator {

dim3 thread_index, block_index, block_size, grid_size;

namespace {

constexpr unsigned kLanes = 64;
constexpr unsigned kMostThreads = 256;
constexpr size_t kMemoryBytes = size_t{1} << 30;

/// For the compiler's own jumps, which are many times faster than swapcontext.
using Place = void* [5];

enum class State : uint8_t { kAtBarrier, kAtShuffle, kDone };

struct Fiber {
  Place resume;
  State state;
  unsigned shuffles;
  /// Two, because a lane may offer its next value before the others have read this one.
  uint64_t offered[2];
  std::array<std::byte, 1 << 16> stack;
};

std::array<Fiber, kMostThreads> fibers;
Place scheduler;
const std::function<void()>* kernel = nullptr;
mcError_t fault = mcSuccess;
std::mutex gpu;

[[gnu::noipa]] void jump_to(Place& place) { __builtin_longjmp(place, 1); }

[[gnu::noipa]] void yield(State state) {
  Fiber& fiber = fibers[thread_index.x];
  fiber.state = state;
  if (__builtin_setjmp(fiber.resume) == 0) jump_to(scheduler);
}

[[gnu::noipa]] void resume(unsigned thread) {
  thread_index.x = thread;
  if (__builtin_setjmp(scheduler) == 0) jump_to(fibers[thread].resume);
}

void serve_kernels() {
  while (true) {
    yield(State::kDone);
    (*kernel)();
  }
}

[[gnu::noipa]] void create_fiber(unsigned thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibers[thread].stack.data(), .ss_size = fibers[thread].stack.size()};
  makecontext(&context, serve_kernels, 0);
  thread_index = {thread, 0, 0};
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

/// Up to the next barrier. Says whether any lane waits there.
bool run_warp(unsigned first) {
  const std::span lanes(&fibers[first], kLanes);
  while (true) {
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      if (lanes[lane].state != State::kDone) resume(first + lane);
    }
    const auto shuffling = std::ranges::count(lanes, State::kAtShuffle, &Fiber::state);
    if (shuffling == 0) return std::ranges::count(lanes, State::kAtBarrier, &Fiber::state) > 0;
    if (shuffling != kLanes) fault = mcErrorLaunchFailure;
  }
}

void run_block() {
  for (Fiber& fiber : std::span(fibers).first(block_size.x)) {
    fiber.state = State::kAtBarrier;
    fiber.shuffles = 0;
  }
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (unsigned first = 0; first < block_size.x; first += kLanes) waiting |= run_warp(first);
  }
}

}  // namespace

void wait_for_block() { yield(State::kAtBarrier); }

uint64_t exchange(uint64_t mask, uint64_t bits, int distance, int width) {
  if (mask != UINT64_MAX || width != kLanes) fault = mcErrorLaunchFailure;
  const unsigned thread = thread_index.x;
  const unsigned turn = fibers[thread].shuffles++ % 2;
  fibers[thread].offered[turn] = bits;
  yield(State::kAtShuffle);
  return fibers[thread ^ distance].offered[turn];
}

mcError_t enqueue(mcStream_t stream, const std::function<void()>& work) {
  const std::scoped_lock lock(gpu);
  stream != nullptr && stream->capture != nullptr ? stream->capture->nodes.push_back(work) : work();
  return fault;
}

mcError_t launch(const std::function<void()>& thread, dim3 blocks, dim3 threads, size_t shared_bytes,
                 mcStream_t stream) {
  if (threads.x % kLanes != 0 || threads.x > kMostThreads || shared_bytes > 0) return mcErrorInvalidConfiguration;
  return enqueue(stream, [=] {
    for (unsigned i = 0; kernel == nullptr && i < kMostThreads; ++i) create_fiber(i);
    kernel = &thread;
    grid_size = blocks;
    block_size = threads;
    for (unsigned i = 0; i < blocks.x * blocks.y * blocks.z; ++i) {
      block_index = {i % blocks.x, i / blocks.x % blocks.y, i / blocks.x / blocks.y};
      run_block();
    }
  });
}

}  // namespace emulator

using emulator::enqueue;

const char* mcGetErrorString(mcError_t error) {
  if (error == mcErrorInvalidConfiguration)
    return "a block must be whole warps, at most 256 threads, with static shared memory";
  return error == mcErrorLaunchFailure ? "a shuffle left out some of the 64 lanes" : "out of memory";
}

mcError_t mcGetLastError() { return emulator::fault; }

mcError_t mcGetDeviceProperties(mcDeviceProp_t* properties, int /*device*/) {
  properties->multiProcessorCount = 8;
  return mcSuccess;
}

mcError_t mcMemGetInfo(size_t* available, size_t* total) {
  *available = *total = emulator::kMemoryBytes;
  return mcSuccess;
}

mcError_t mcMalloc(void** data, size_t bytes) {
  return bytes <= emulator::kMemoryBytes && posix_memalign(data, 256, bytes) == 0 ? mcSuccess : mcErrorMemoryAllocation;
}

mcError_t mcFree(void* data) {
  std::free(data);
  return mcSuccess;
}

mcError_t mcMemcpyAsync(void* target, const void* source, size_t bytes, int /*kind*/, mcStream_t stream) {
  return enqueue(stream, [=] { std::memcpy(target, source, bytes); });
}

mcError_t mcMemsetAsync(void* target, int value, size_t bytes, mcStream_t stream) {
  return enqueue(stream, [=] { std::memset(target, value, bytes); });
}

mcError_t mcStreamCreateWithFlags(mcStream_t* stream, int /*flags*/) {
  *stream = new EmulatedStream();
  return mcSuccess;
}

mcError_t mcStreamDestroy(mcStream_t stream) {
  delete stream;
  return mcSuccess;
}

mcError_t mcStreamSynchronize(mcStream_t /*stream*/) { return emulator::fault; }

mcError_t mcStreamBeginCapture(mcStream_t stream, int /*mode*/) {
  stream->capture = new EmulatedGraph();
  return mcSuccess;
}

mcError_t mcStreamIsCapturing(mcStream_t stream, mcStreamCaptureStatus* status) {
  *status = stream != nullptr && stream->capture != nullptr ? mcStreamCaptureStatusActive : mcStreamCaptureStatusNone;
  return mcSuccess;
}

mcError_t mcStreamEndCapture(mcStream_t stream, mcGraph_t* graph) {
  *graph = stream->capture;
  stream->capture = nullptr;
  return mcSuccess;
}

mcError_t mcGraphInstantiate(mcGraphExec_t* executable, mcGraph_t graph, void* /*bad_node*/, char* /*log*/,
                             size_t /*log_bytes*/) {
  *executable = new EmulatedGraph(*graph);
  return mcSuccess;
}

mcError_t mcGraphLaunch(mcGraphExec_t executable, mcStream_t stream) {
  for (const auto& node : executable->nodes) enqueue(stream, node);
  return emulator::fault;
}

mcError_t mcGraphDestroy(mcGraph_t graph) {
  delete graph;
  return mcSuccess;
}

mcError_t mcEventCreate(mcEvent_t* event) {
  *event = new EmulatedEvent();
  return mcSuccess;
}

mcError_t mcEventDestroy(mcEvent_t event) {
  delete event;
  return mcSuccess;
}

mcError_t mcEventRecordWithFlags(mcEvent_t event, mcStream_t stream, unsigned /*flags*/) {
  return enqueue(stream, [=] { event->time = std::chrono::steady_clock::now(); });
}

mcError_t mcEventElapsedTime(float* milliseconds, mcEvent_t start, mcEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return mcSuccess;
}
