#pragma once

#include "core/device.h"

namespace tenon::cuda {

/// Counters on the device, by which the blocks of a kernel learn which of them came last. They are zero between
/// launches, so they cannot lie in a workspace.
class Tickets {
 public:
  explicit Tickets(int64_t count);
  unsigned* data() const { return data_; }

 private:
  std::shared_ptr<Buffer> slab_;
  unsigned* data_;
};

}  // namespace tenon::cuda
