#include "providers/cuda/tickets.h"

#include <mutex>

#include "providers/cuda/device.h"

namespace tenon::cuda {

// Every layer of every plan asks for a few, and an allocation takes longer than a layer, so they are cut from slabs.
Tickets::Tickets(int64_t count) {
  constexpr int64_t kSlabBytes = 1 << 20;
  static std::mutex mutex;
  static std::weak_ptr<Buffer> latest;
  static int64_t used_bytes = 0;
  const std::scoped_lock lock(mutex);
  const int64_t bytes = count * int64_t{sizeof(unsigned)};
  slab_ = latest.lock();
  if (!slab_ || used_bytes + bytes > slab_->bytes()) {
    latest = slab_ = std::make_shared<Buffer>(gpu_device().allocate(std::max(bytes, kSlabBytes)));
    used_bytes = 0;
  }
  data_ = reinterpret_cast<unsigned*>(slab_->data() + used_bytes);
  used_bytes += bytes;
}

}  // namespace tenon::cuda
