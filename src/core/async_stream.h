#pragma once

#include "core/device.h"

namespace tenon {

/// A place in a stream's work that the host can wait for, while later work stays queued.
class Fence {
 public:
  virtual ~Fence() = default;
  /// Moves it behind all that has been queued so far.
  virtual void record() = 0;
  virtual void wait() = 0;
};

/// A stream whose work runs behind the host, as a GPU's does.
class AsyncStream : public Stream {
 public:
  virtual std::unique_ptr<Fence> create_fence() = 0;
};

}  // namespace tenon
