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
  /// During a capture: `trunk` queues on this stream, and `branch` on the one that it is given. The graph may run the
  /// two side by side, and what is queued afterwards follows both.
  virtual void capture_side_by_side(const std::function<void()>& trunk, const std::function<void(Stream&)>& branch) = 0;
};

}  // namespace tenon
