#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

namespace tenon {

/// Owns tensor memory, which starts as zeros.
class Buffer {
 public:
  static constexpr int64_t kAlignment = 256;
  using Release = std::function<void(std::byte*)>;

  Buffer() = default;
  Buffer(std::byte* data, int64_t bytes, Release release);

  std::byte* data() const { return data_.get(); }
  int64_t bytes() const { return bytes_; }

  /// How many buffers this process has made, on any device.
  static int64_t allocation_count();

 private:
  std::unique_ptr<std::byte, Release> data_;
  int64_t bytes_ = 0;
};

/// Recorded device work that is replayed by one launch.
using Graph = std::function<void()>;

/// A moment in a stream's work, by the device's clock.
class TimeMark {
 public:
  virtual ~TimeMark() = default;
  /// Queues the taking of the time. It can be captured in a graph.
  virtual void record() = 0;
  /// For two marks of one stream, once it has been synchronised.
  virtual double microseconds_since(const TimeMark& earlier) const = 0;
};

/// An ordered queue of work on one device.
class Stream {
 public:
  virtual ~Stream() = default;
  /// The host memory of a copy must stay untouched until `synchronize`.
  virtual void upload(void* target, const void* host_source, int64_t bytes) = 0;
  virtual void download(void* host_target, const void* source, int64_t bytes) = 0;
  virtual void synchronize() = 0;
  /// Records what `enqueue` puts on this stream without running it. Empty if the device has no graphs.
  virtual Graph capture(const std::function<void()>& enqueue) = 0;
  virtual std::unique_ptr<TimeMark> create_mark() = 0;
  /// The vendor's own stream.
  virtual void* handle() const = 0;
};

struct MemoryInfo {
  int64_t total_bytes;
  int64_t available_bytes;
};

class Device {
 public:
  virtual ~Device() = default;
  virtual std::string_view name() const = 0;
  virtual MemoryInfo memory() const = 0;
  virtual Buffer allocate(int64_t bytes) = 0;
  /// Host memory that the device copies to and from without stalling the host.
  virtual Buffer allocate_staging(int64_t bytes) = 0;
  virtual std::unique_ptr<Stream> create_stream() = 0;
  /// Queues work on a vendor's stream that someone else owns. Null is the default stream.
  virtual std::unique_ptr<Stream> borrow_stream(void* handle) = 0;
};

/// The device named "cpu". Its streams run work at once, on the calling thread.
Device& host_device();

}  // namespace tenon
