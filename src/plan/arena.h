#pragma once

#include <vector>

#include "core/device.h"

namespace tenon {

/// The memory that all plans on a stream share. It keeps nothing from one run to the next.
class Arena {
 public:
  Arena(Device& device, Stream& stream) : device_(&device), stream_(&stream) {}

  /// May move the arena. Plans notice when they next run.
  void reserve(int64_t bytes);
  std::byte* data() const { return buffer_.data(); }

 private:
  Device* device_;
  Stream* stream_;
  Buffer buffer_;
};

/// A buffer that is used from step `first` to step `last`, both included.
struct Lifetime {
  int64_t bytes = 0;
  int first = 0;
  int last = -1;
};

struct Layout {
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

/// Gives each buffer an aligned offset, so that no two that are in use together overlap.
Layout lay_out(const std::vector<Lifetime>& lifetimes);

}  // namespace tenon
