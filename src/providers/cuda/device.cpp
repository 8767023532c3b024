#include "providers/cuda/device.h"

#include "core/async_stream.h"

namespace tenon::cuda {
namespace {

Traits read_traits() {
  DeviceProperties properties{};
  const GPU(Error_t) status = GPU(GetDeviceProperties)(&properties, 0);
  require(status == GPU(Success), "{}", GPU(GetErrorString)(status));
  [[maybe_unused]] const KernelTier tier = kernel_tier();  // A misspelt one is refused on any GPU.
  if constexpr (kIsNvidia) return nvidia_traits(properties, tier);
  return {.multiprocessors = properties.multiProcessorCount};
}

class GpuMark final : public TimeMark {
 public:
  explicit GpuMark(GPU(Stream_t) stream) : stream_(stream) { check(GPU(EventCreate)(&event_), "creating an event"); }
  GpuMark(const GpuMark&) = delete;
  GpuMark& operator=(const GpuMark&) = delete;
  ~GpuMark() override { GPU(EventDestroy)(event_); }

  void record() override {
    GPU(StreamCaptureStatus) capture{};
    check(GPU(StreamIsCapturing)(stream_, &capture), "recording an event");
    // In a graph, only an external event is a node that takes the time.
    const unsigned flags =
        capture == GPU(StreamCaptureStatusActive) ? GPU(EventRecordExternal) : GPU(EventRecordDefault);
    check(GPU(EventRecordWithFlags)(event_, stream_, flags), "recording an event");
  }

  double microseconds_since(const TimeMark& earlier) const override {
    float milliseconds = 0;
    check(GPU(EventElapsedTime)(&milliseconds, static_cast<const GpuMark&>(earlier).event_, event_), "timing a call");
    return 1000.0 * milliseconds;
  }

 private:
  GPU(Stream_t) stream_;
  GPU(Event_t) event_ = nullptr;
};

class GpuFence final : public Fence {
 public:
  explicit GpuFence(GPU(Stream_t) stream) : stream_(stream) {
    check(GPU(EventCreateWithFlags)(&event_, GPU(EventDisableTiming)), "creating an event");
  }
  GpuFence(const GpuFence&) = delete;
  GpuFence& operator=(const GpuFence&) = delete;
  ~GpuFence() override { GPU(EventDestroy)(event_); }

  void record() override {
    check(GPU(EventRecordWithFlags)(event_, stream_, GPU(EventRecordDefault)), "recording an event");
  }
  void wait() override { check(GPU(EventSynchronize)(event_), "running kernels"); }
  void hold_back(GPU(Stream_t) other) { check(GPU(StreamWaitEvent)(other, event_, 0), "ordering two streams"); }

 private:
  GPU(Stream_t) stream_;
  GPU(Event_t) event_ = nullptr;
};

class GpuStream final : public AsyncStream {
 public:
  GpuStream() { check(GPU(StreamCreateWithFlags)(&stream_, GPU(StreamNonBlocking)), "creating a stream"); }
  explicit GpuStream(GPU(Stream_t) borrowed) : stream_(borrowed), is_owned_(false) {}
  GpuStream(const GpuStream&) = delete;
  GpuStream& operator=(const GpuStream&) = delete;
  ~GpuStream() override {
    if (is_owned_) GPU(StreamDestroy)(stream_);
  }

  void upload(void* target, const void* source, int64_t bytes) override {
    check(GPU(MemcpyAsync)(target, source, bytes, GPU(MemcpyHostToDevice), stream_), "copying to the GPU");
  }
  void download(void* target, const void* source, int64_t bytes) override {
    check(GPU(MemcpyAsync)(target, source, bytes, GPU(MemcpyDeviceToHost), stream_), "copying from the GPU");
  }
  void clear(void* target, int64_t bytes) {
    check(GPU(MemsetAsync)(target, 0, bytes, stream_), "clearing memory");
    synchronize();
  }
  void synchronize() override { check(GPU(StreamSynchronize)(stream_), "running kernels"); }
  std::unique_ptr<TimeMark> create_mark() override { return std::make_unique<GpuMark>(stream_); }
  std::unique_ptr<Fence> create_fence() override { return std::make_unique<GpuFence>(stream_); }
  void* handle() const override { return stream_; }

  Graph capture(const std::function<void()>& enqueue) override {
    check(GPU(StreamBeginCapture)(stream_, GPU(StreamCaptureModeRelaxed)), "starting a capture");
    std::exception_ptr failure;
    try {
      enqueue();
    } catch (...) {
      failure = std::current_exception();  // The capture must end first, or the stream is lost.
    }
    GPU(Graph_t) graph = nullptr;
    const GPU(Error_t) ended = GPU(StreamEndCapture)(stream_, &graph);
    const std::unique_ptr<std::remove_pointer_t<GPU(Graph_t)>, decltype(&GPU(GraphDestroy))> owned_graph(
        graph, GPU(GraphDestroy));
    if (failure) std::rethrow_exception(failure);
    check(ended, "ending a capture");

    GPU(GraphExec_t) executable = nullptr;
    check(GPU(GraphInstantiate)(&executable, graph, nullptr, nullptr, 0), "instantiating a graph");
    return [owned = std::shared_ptr<std::remove_pointer_t<GPU(GraphExec_t)>>(executable, GPU(GraphExecDestroy)),
            stream = stream_] { check(GPU(GraphLaunch)(owned.get(), stream), "launching a graph"); };
  }

  // The trunk is captured first, since only the branch that comes first keeps the overlap that PDL gives.
  void capture_side_by_side(const std::function<void()>& trunk, const std::function<void(Stream&)>& branch) override {
    if (!traits().has_dependent_launch) {  // A gain has been measured only with it.
      trunk();
      return branch(*this);
    }
    if (!side_) side_ = std::make_unique<GpuStream>();
    side_->follow(*this);
    trunk();
    branch(*side_);
    follow(*side_);
  }

 private:
  void follow(const GpuStream& other) {
    GpuFence fence(other.stream_);
    fence.record();
    fence.hold_back(stream_);
  }

  std::unique_ptr<GpuStream> side_;
  GPU(Stream_t) stream_ = nullptr;
  bool is_owned_ = true;
};

class GpuDevice final : public Device {
 public:
  std::string_view name() const override { return kDevice; }

  MemoryInfo memory() const override {
    size_t available = 0;
    size_t total = 0;
    check(GPU(MemGetInfo)(&available, &total), "reading the GPU's free memory");
    return {static_cast<int64_t>(total), static_cast<int64_t>(available)};
  }

  Buffer allocate(int64_t bytes) override {
    void* data = nullptr;
    const GPU(Error_t) status = GPU(Malloc)(&data, bytes);
    if (status == GPU(ErrorMemoryAllocation)) {
      GPU(GetLastError)();
      refuse("{}: cannot allocate {}; {} is available", kDevice, readable_bytes(static_cast<double>(bytes)),
             readable_bytes(static_cast<double>(memory().available_bytes)));
    }
    check(status, "allocating memory");
    Buffer buffer(static_cast<std::byte*>(data), bytes, [](std::byte* start) { GPU(Free)(start); });
    static auto* const clearing = new GpuStream();  // Never destroyed: the runtime may be gone by then.
    clearing->clear(data, bytes);
    return buffer;
  }

  Buffer allocate_staging(int64_t bytes) override {
    void* data = nullptr;
    check(GPU(MallocHost)(&data, bytes), "pinning host memory");
    std::fill_n(static_cast<std::byte*>(data), bytes, std::byte{0});
    return {static_cast<std::byte*>(data), bytes, [](std::byte* start) { GPU(FreeHost)(start); }};
  }

  std::unique_ptr<Stream> create_stream() override { return std::make_unique<GpuStream>(); }
  std::unique_ptr<Stream> borrow_stream(void* handle) override {
    return std::make_unique<GpuStream>(static_cast<GPU(Stream_t)>(handle));
  }
};

}  // namespace

void check(GPU(Error_t) status, std::string_view action) {
  if (status != GPU(Success)) throw Error(text("{}: {} failed: {}", kDevice, action, GPU(GetErrorString)(status)));
}

const Traits& traits() {
  static const Traits instance = read_traits();
  return instance;
}

Device& gpu_device() {
  static GpuDevice device;
  return device;
}

}  // namespace tenon::cuda
