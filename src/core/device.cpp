#include "core/device.h"

#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <new>

#include "core/check.h"
#include "core/host_limits.h"
#include "core/integer.h"

namespace tenon {
namespace {

std::atomic<int64_t> buffers_made = 0;

constexpr int64_t kHugePageBytes = 2 << 20;

Buffer allocate_from_heap(int64_t bytes) {
  constexpr std::align_val_t kAlignment{Buffer::kAlignment};
  auto* data = static_cast<std::byte*>(operator new(bytes, kAlignment));
  std::memset(data, 0, bytes);
  return {data, bytes, [](std::byte* start) { operator delete(start, kAlignment); }};
}

// A mapping costs nothing until it is touched, which lets the KV pool be generous.
Buffer allocate_mapping(int64_t bytes) {
  const int64_t mapped = bytes + kHugePageBytes;
  void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapping != MAP_FAILED, "cpu: cannot allocate {}; {} is available", readable_bytes(static_cast<double>(bytes)),
          readable_bytes(static_cast<double>(host_memory().available_bytes)));
  madvise(mapping, mapped, MADV_HUGEPAGE);
  const auto address = reinterpret_cast<intptr_t>(mapping);
  return {static_cast<std::byte*>(mapping) + (round_up(address, kHugePageBytes) - address), bytes,
          [=](std::byte*) { munmap(mapping, mapped); }};
}

class HostMark final : public TimeMark {
 public:
  void record() override { time_ = std::chrono::steady_clock::now(); }
  double microseconds_since(const TimeMark& earlier) const override {
    return std::chrono::duration<double, std::micro>(time_ - static_cast<const HostMark&>(earlier).time_).count();
  }

 private:
  std::chrono::steady_clock::time_point time_;
};

class HostStream final : public Stream {
 public:
  void upload(void* target, const void* source, int64_t bytes) override {
    if (bytes > 0) std::memcpy(target, source, bytes);
  }
  void download(void* target, const void* source, int64_t bytes) override { upload(target, source, bytes); }
  void synchronize() override {}
  Graph capture(const std::function<void()>& /*enqueue*/) override { return {}; }
  std::unique_ptr<TimeMark> create_mark() override { return std::make_unique<HostMark>(); }
  void* handle() const override { return nullptr; }
};

class HostDevice final : public Device {
 public:
  std::string_view name() const override { return "cpu"; }
  MemoryInfo memory() const override { return host_memory(); }
  Buffer allocate(int64_t bytes) override {
    return bytes < kHugePageBytes ? allocate_from_heap(bytes) : allocate_mapping(bytes);
  }
  Buffer allocate_staging(int64_t bytes) override { return allocate(bytes); }
  std::unique_ptr<Stream> create_stream() override { return std::make_unique<HostStream>(); }
  std::unique_ptr<Stream> borrow_stream(void* /*handle*/) override { return create_stream(); }
};

}  // namespace

Buffer::Buffer(std::byte* data, int64_t bytes, Release release) : data_(data, std::move(release)), bytes_(bytes) {
  ++buffers_made;
}

int64_t Buffer::allocation_count() { return buffers_made; }

Device& host_device() {
  static HostDevice device;
  return device;
}

}  // namespace tenon
