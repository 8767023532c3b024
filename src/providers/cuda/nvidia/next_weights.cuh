#pragma once

#include "providers/cuda/nvidia/mma.cuh"

namespace tenon::cuda {

/// Memory idles from one GEMV's last load until the next one's first, if the two do not fit an SM together. So as a
/// GEMV ends, the first warps of its blocks ask L2 for evenly spread pieces of the next weights.
class NextWeights {
 public:
  /// The first `blocks` of the grid ask, for at most `most_bytes` in all.
  NextWeights(const ByteRange& weights, int blocks, int64_t most_bytes) : data_(weights.data) {
    constexpr int64_t kMostPieceBytes = 32 << 10;  // A kernel does not end until it has asked for all of a piece.
    if (!traits().has_dependent_launch || reinterpret_cast<uintptr_t>(data_) % kWideBytes != 0) return;
    const auto lines_each = [&](int64_t bytes) { return bytes / (blocks * kWarps) / kLineBytes * kLineBytes; };
    piece_stride_ = lines_each(weights.bytes);
    piece_bytes_ = static_cast<int>(std::min({piece_stride_, lines_each(most_bytes), kMostPieceBytes}));
  }

  /// Each warp calls it once.
  __device__ void prefetch() const {
    const unsigned warp = threadIdx.x / kWarpSize;
    if (warp >= kWarps || lane_index() != 0 || piece_bytes_ == 0) return;
    prefetch_to_l2(data_ + (blockIdx.x * kWarps + warp) * piece_stride_, piece_bytes_);
  }

 private:
  static constexpr int kWarps = 4;

  const std::byte* data_;
  int64_t piece_stride_ = 0;
  int piece_bytes_ = 0;
};

}  // namespace tenon::cuda
