#pragma once

#include "providers/cuda/nvidia/gated_pair.cuh"

// The main loop of experts' GEMMs on Hopper: persistent and warp-specialised. Each SM has one block, which works
// through output tiles of 128 x 256. The first warpgroup is the producer, and fills a four-stage pipeline in shared
// memory. Two consumer warpgroups run wgmma on 64 rows each.
//
// The epilogue overlaps the main loop. A finished tile is rounded to 16 bits and kept in registers, and its activation
// and stores are spread over the first K steps of the next tile.
namespace tenon::cuda::wgmma_product {

constexpr int kRows = 128;
constexpr int kWarpgroupRows = 64;
constexpr int kHalfWeightRows = 128;  ///< The halves are neighbours, or in a gated product gates and their up rows.
constexpr int kStepDepth = kSwizzleBytes / 2;
constexpr int kStages = 4;
constexpr int kLeastSteps = 4;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = kWarpgroupSize + kConsumerWarps * kWarpSize;
constexpr int kPieceColumns = 32;  ///< That a warp writes at once.

constexpr int tile_columns(bool gated) { return gated ? kHalfWeightRows : 2 * kHalfWeightRows; }

/// Steps past the depth multiply zeros.
__device__ inline int steps_for(int depth) { return max(ceil_div(depth, kStepDepth), kLeastSteps); }

struct Stage {
  std::byte input[kRows * kSwizzleBytes];
  std::byte weights[2][kHalfWeightRows * kSwizzleBytes];
};

struct Shared {
  Stage stages[kStages];
  uint4 pieces[kConsumerWarps][16][kPieceColumns / 8];
  Ring<kStages> ring;
};

inline Grid whole_gpu(size_t shared_bytes) {
  return {static_cast<unsigned>(traits().multiprocessors), kThreads, shared_bytes};
}

/// Where a thread's two rows of a tile go.
template <class T>
struct Target {
  int columns = 0;  ///< From the tile's first to the end of a row: a multiple of 8.
  T* rows[2] = {};  ///< At the tile's first column, or null.
  float scales[2] = {1, 1};
};

/// One consumer thread. For each tile it calls `start` and `finish`, or else `skip`, and at the end `flush`.
template <class T, bool kGated>
class Consumer {
 public:
  __device__ Consumer(Shared& shared, int depth, Activation activation)
      : shared_(shared), activation_(activation), steps_(steps_for(depth)) {}

  __device__ int first_row() const { return warp_ / kWarpgroupWarps * kWarpgroupRows; }  ///< Of the warpgroup.
  __device__ int row(int half) const { return 16 * warp_ + lane_index() / 4 + 8 * half; }

  __device__ void start() {
#pragma unroll
    for (int i = 0; i < kLeastSteps; ++i) {
      multiply(/*is_first=*/i == 0);
#pragma unroll
      for (int j = 0; j < kPieces / kLeastSteps; ++j) write_piece(i * kPieces / kLeastSteps + j);
    }
  }

  __device__ void finish(const Target<T>& target) {
#pragma unroll 1
    for (int i = kLeastSteps; i < steps_; ++i) multiply(/*is_first=*/false);
    await_products<0>();
    settle(sums_);
    shared_.ring.release(step_ - 1);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      held_[i] = pack_pair<T>(sums_[2 * i] * target.scales[i % 2], sums_[2 * i + 1] * target.scales[i % 2]);
    }
    target_ = target;
  }

  /// For a tile that has no rows for this warpgroup.
  __device__ void skip() {
    for (int i = 0; i < steps_; ++i, ++step_) {
      shared_.ring.await_full(step_);
      __syncwarp();
      shared_.ring.release(step_);
    }
  }

  __device__ void flush() {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) write_piece(piece);
  }

 private:
  static constexpr int kPairs = kHalfWeightRows / 2;
  static constexpr int kPieces = tile_columns(kGated) / kPieceColumns;

  __device__ void multiply(bool is_first) {
    const Stage& stage = shared_.stages[static_cast<unsigned>(step_) % kStages];
    const SharedTile input = SharedTile(stage.input) + first_row() * kSwizzleBytes;
    const SharedTile weights(stage.weights);
    shared_.ring.await_full(step_);
    begin_products();
#pragma unroll
    for (int bytes = 0; bytes < kSwizzleBytes; bytes += 32) {
      wgmma<T, 2 * kHalfWeightRows>(sums_, input + bytes, weights + bytes, !is_first || bytes > 0);
    }
    commit_products();
    if (!is_first) {
      await_products<1>();
      shared_.ring.release(step_ - 1);
    }
    ++step_;
  }

  __device__ uint32_t result(int pair) const {
    if constexpr (kGated) {
      return gated_pair<T>(activation_, held_[pair], held_[pair + kPairs / 2]);
    } else {
      return held_[pair];
    }
  }

  /// Stores 32 columns of the previous tile. The fragments pass through shared memory, so that each lane stores 16
  /// contiguous bytes.
  __device__ void write_piece(int piece) {
    const auto chunk_at = [&](int at_row, int chunk) { return &shared_.pieces[warp_][at_row][chunk ^ at_row / 2 % 4]; };
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int first = 8 * piece + 4 * i;
      store_matrices<false>(chunk_at(lane % 16, 2 * i + lane / 16),
                            {result(first), result(first + 1), result(first + 2), result(first + 3)});
    }
    __syncwarp();
    const int column = piece * kPieceColumns + lane % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 chunk = *chunk_at(lane / 4 + 8 * half, lane % 4);
      if (target_.rows[half] != nullptr && column < target_.columns) {
        *reinterpret_cast<uint4*>(target_.rows[half] + column) = chunk;
      }
    }
    __syncwarp();
  }

  Shared& shared_;
  Activation activation_;
  int steps_;
  int step_ = 0;
  int warp_ = warp_uniform(static_cast<int>(threadIdx.x - kWarpgroupSize) / kWarpSize);
  Target<T> target_;
  uint32_t held_[kPairs] = {};
  float sums_[kHalfWeightRows];
};

}  // namespace tenon::cuda::wgmma_product
