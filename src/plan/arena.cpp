#include "plan/arena.h"

#include <algorithm>
#include <numeric>

#include "core/integer.h"

namespace tenon {

void Arena::reserve(int64_t bytes) {
  if (bytes <= buffer_.bytes()) return;
  stream_->synchronize();
  buffer_ = {};
  buffer_ = device_->allocate(bytes);
}

// The largest buffer goes first, each into the lowest gap that fits.
Layout lay_out(const std::vector<Lifetime>& lifetimes) {
  std::vector<size_t> by_size(lifetimes.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater(), [&](size_t i) { return lifetimes[i].bytes; });

  Layout layout{std::vector<int64_t>(lifetimes.size())};
  std::vector<size_t> by_offset;
  for (const size_t next : by_size) {
    const Lifetime& buffer = lifetimes[next];
    if (buffer.last < buffer.first) continue;
    int64_t offset = 0;
    for (const size_t placed : by_offset) {
      if (lifetimes[placed].last < buffer.first || buffer.last < lifetimes[placed].first) continue;
      if (offset + buffer.bytes <= layout.offsets[placed]) break;
      offset = std::max(offset, round_up(layout.offsets[placed] + lifetimes[placed].bytes, Buffer::kAlignment));
    }
    layout.offsets[next] = offset;
    layout.bytes = std::max(layout.bytes, round_up(offset + buffer.bytes, Buffer::kAlignment));
    by_offset.insert(std::ranges::upper_bound(by_offset, offset, {}, [&](size_t i) { return layout.offsets[i]; }),
                     next);
  }
  return layout;
}

}  // namespace tenon
