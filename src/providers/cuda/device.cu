#include "providers/cuda/device.h"

namespace tenon::cuda {
namespace {

__global__ void probe_kernel() {}

Traits read_traits() {
  cudaDeviceProp properties{};
  cudaError_t status = cudaGetDeviceProperties(&properties, 0);
  require(status == cudaSuccess, "{}", cudaGetErrorString(status));
  // What counts is the architecture that the loaded code was compiled for, which may be older than the card's.
  cudaFuncAttributes probe{};
  status = cudaFuncGetAttributes(&probe, probe_kernel);
  require(status == cudaSuccess, "this build's kernels do not load on the {} ({}); build with CUDAARCHS={}{}",
          std::string_view(properties.name), cudaGetErrorString(status), properties.major, properties.minor);
  return {properties.multiProcessorCount, probe.ptxVersion >= 80, probe.ptxVersion >= 90};
}

class CudaMark final : public TimeMark {
 public:
  explicit CudaMark(cudaStream_t stream) : stream_(stream) { check(cudaEventCreate(&event_), "creating an event"); }
  CudaMark(const CudaMark&) = delete;
  CudaMark& operator=(const CudaMark&) = delete;
  ~CudaMark() override { cudaEventDestroy(event_); }

  void record() override {
    cudaStreamCaptureStatus capture{};
    check(cudaStreamIsCapturing(stream_, &capture), "recording an event");
    // In a graph, only an external event is a node that takes the time.
    const unsigned flags = capture == cudaStreamCaptureStatusActive ? cudaEventRecordExternal : cudaEventRecordDefault;
    check(cudaEventRecordWithFlags(event_, stream_, flags), "recording an event");
  }

  double microseconds_since(const TimeMark& earlier) const override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, static_cast<const CudaMark&>(earlier).event_, event_), "timing a call");
    return 1000.0 * milliseconds;
  }

 private:
  cudaStream_t stream_;
  cudaEvent_t event_ = nullptr;
};

class CudaStream final : public Stream {
 public:
  CudaStream() { check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream"); }
  explicit CudaStream(cudaStream_t borrowed) : stream_(borrowed), is_owned_(false) {}
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override {
    if (is_owned_) cudaStreamDestroy(stream_);
  }

  void upload(void* target, const void* source, int64_t bytes) override {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, stream_), "copying to the GPU");
  }
  void download(void* target, const void* source, int64_t bytes) override {
    check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, stream_), "copying from the GPU");
  }
  void synchronize() override { check(cudaStreamSynchronize(stream_), "running kernels"); }
  std::unique_ptr<TimeMark> create_mark() override { return std::make_unique<CudaMark>(stream_); }
  void* handle() const override { return stream_; }

  Graph capture(const std::function<void()>& enqueue) override {
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed), "starting a capture");
    std::exception_ptr failure;
    try {
      enqueue();
    } catch (...) {
      failure = std::current_exception();  // The capture must end first, or the stream is lost.
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(stream_, &graph);
    const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owned_graph(graph, cudaGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    check(ended, "ending a capture");

    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
    return [owned = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy), stream = stream_] {
      check(cudaGraphLaunch(owned.get(), stream), "launching a graph");
    };
  }

 private:
  cudaStream_t stream_ = nullptr;
  bool is_owned_ = true;
};

class CudaDevice final : public Device {
 public:
  std::string_view name() const override { return "cuda"; }

  MemoryInfo memory() const override {
    size_t available = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&available, &total), "reading the GPU's free memory");
    return {static_cast<int64_t>(total), static_cast<int64_t>(available)};
  }

  Buffer allocate(int64_t bytes) override {
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      refuse("cuda: cannot allocate {}; {} is available", readable_bytes(static_cast<double>(bytes)),
             readable_bytes(static_cast<double>(memory().available_bytes)));
    }
    check(status, "allocating memory");
    Buffer buffer(static_cast<std::byte*>(data), bytes, [](std::byte* start) { cudaFree(start); });
    check(cudaMemsetAsync(data, 0, bytes, cudaStreamPerThread), "clearing memory");
    check(cudaStreamSynchronize(cudaStreamPerThread), "clearing memory");
    return buffer;
  }

  Buffer allocate_staging(int64_t bytes) override {
    void* data = nullptr;
    check(cudaMallocHost(&data, bytes), "pinning host memory");
    std::fill_n(static_cast<std::byte*>(data), bytes, std::byte{0});
    return {static_cast<std::byte*>(data), bytes, [](std::byte* start) { cudaFreeHost(start); }};
  }

  std::unique_ptr<Stream> create_stream() override { return std::make_unique<CudaStream>(); }
  std::unique_ptr<Stream> borrow_stream(void* handle) override {
    return std::make_unique<CudaStream>(static_cast<cudaStream_t>(handle));
  }
};

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status != cudaSuccess) throw Error(text("cuda: {} failed: {}", action, cudaGetErrorString(status)));
}

const Traits& traits() {
  static const Traits instance = read_traits();
  return instance;
}

Device& cuda_device() {
  static CudaDevice device;
  return device;
}

}  // namespace tenon::cuda
