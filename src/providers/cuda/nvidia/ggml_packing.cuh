#pragma once

#include "core/packing.h"
#include "ops/ggml_matrix.h"
#include "providers/cuda/kernel.cuh"

// The packed layout of GGUF blocks, which has the same bytes in another order. A *slice* is 256 of K: one long block,
// or eight short ones. A *brick* is a slice of 8 rows, and is contiguous, so that cp.async moves whole cache lines. The
// bricks of 8 rows follow one another. A stack of matrices is packed as one, and zeros fill up the last bricks.
namespace tenon::cuda {

constexpr int kSliceDepth = BlockFormat::kLongBlock;
constexpr int kBrickRows = 8;

/// Where a brick has the bytes of its blocks. In a row, the blocks' headers come after all their codes, which are then
/// aligned. The rows are interleaved 16 bytes at a time, so that a warp reads its fragments from different banks.
class BrickLayout {
 public:
  __host__ __device__ constexpr explicit BrickLayout(const BlockFormat& format)
      : blocks_(kSliceDepth / format.weights),
        header_(format.code_low.offset % kWideBytes),
        body_(format.bytes - header_) {}

  __host__ __device__ constexpr int blocks() const { return blocks_; }
  __host__ __device__ constexpr int block_bytes() const { return header_ + body_; }
  __host__ __device__ constexpr int row_bytes() const { return blocks_ * block_bytes(); }
  __host__ __device__ constexpr int bytes() const { return kBrickRows * row_bytes(); }

  __host__ __device__ constexpr int place(int row, int block, int byte) const {
    const int in_row = byte >= header_ ? block * body_ + byte - header_ : blocks_ * body_ + block * header_ + byte;
    // What is left of a row after its chunks of 16 bytes is interleaved in smaller units.
    const int unit = in_row < (row_bytes() & -kWideBytes) ? kWideBytes : (in_row < (row_bytes() & -4) ? 4 : 2);
    return kBrickRows * (in_row & -unit) + row * unit + (in_row & (unit - 1));
  }

 private:
  int blocks_;
  int header_;
  int body_;
};

const Packing& ggml_brick_packing();

/// Packs blocks that are on the GPU, as a file has them, into ggml_brick_packing().bytes(blocks) at `target`.
void pack_bricks(std::byte* target, const Tensor& blocks, const Launch& launch);

}  // namespace tenon::cuda
