#pragma once

#include "providers/cuda/nvidia/hopper.cuh"

// The frame of a GEMV on tensor cores. A strip is 16 rows of weights, which are the M of an MMA. If the product is
// gated, they are 8 gate rows and their 8 up rows. A strip's result may be a sum of parts: spans of K, or a token's
// experts. A warp streams one part through a cp.async ring of its own, and a block has whole strips, as many as give
// every SM an equal share. So no block waits for another.
namespace tenon::cuda::strips {

constexpr int kStripRows = 16;
constexpr int kRoundBytes = 256;  ///< Of each row, in a slot of the ring.
constexpr int kSlotBytes = kStripRows * kRoundBytes;
constexpr int kMostSlots = 8;
constexpr int kMostWarps = 16;
constexpr int kUsualBytes = 200 << 10;  ///< Of shared memory, for a block that has its SM to itself.

__device__ inline int warp_index() { return warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize); }

/// Divides by multiplying, which is exact while the number times the divisor is below 2^31.
struct Divisor {
  explicit Divisor(int value) : reciprocal(static_cast<unsigned>(ceil_div(int64_t{1} << 31, value))) {}
  __device__ int into(int number) const {
    return static_cast<int>(uint64_t{reciprocal} * static_cast<unsigned>(number) >> 31);
  }

  unsigned reciprocal;
};

/// A matrix or a stack of them, whose product has a multiple of 8 columns.
struct Weights {
  Weights(const Tensor& tensor, bool is_gated)
      : data(tensor.data()),
        expert_stride(tensor.rank() == 3 ? tensor.strides[0] * size_of(tensor.dtype) : 0),
        row_stride(tensor.strides[-2] * size_of(tensor.dtype)),
        row_bytes(static_cast<int>(tensor.shape[-1] * size_of(tensor.dtype))),
        columns(static_cast<int>(tensor.shape[-2]) / (is_gated ? 2 : 1)),
        strips(static_cast<int>(ceil_div(tensor.shape[-2], kStripRows))),
        gated(is_gated) {}

  __device__ int strip_columns() const { return gated ? kStripRows / 2 : kStripRows; }

  /// A strip's row `i`, as a row of the matrix. Those past the end repeat the first 8.
  __device__ int row(int strip, int i) const {
    const int first = strip * strip_columns();
    return first + i % 8 + (i < 8 ? 0 : gated ? columns : first + 8 < columns ? 8 : 0);
  }

  __device__ const std::byte* at(int expert, int row) const { return data + expert * expert_stride + row * row_stride; }

  const std::byte* data;
  int64_t expert_stride;
  int64_t row_stride;
  int row_bytes;
  int columns;
  int strips;
  bool gated;
};

/// What a warp does.
struct Share {
  bool exists;
  int matrix;  ///< Among the token's.
  int strip;
  int part;
};

/// How a grid divides the strips. Its second dimension is the tokens.
struct Division {
  __device__ int block_strips() const { return per_block + (static_cast<int>(blockIdx.x) < remainder ? 1 : 0); }

  __device__ int first_strip() const {
    const auto block = static_cast<int>(blockIdx.x);
    return block * per_block + min(block, remainder);
  }

  /// If a token has one matrix.
  __device__ Share share() const {
    const int warp = warp_index();
    const int in_block = by_parts.into(warp);
    const bool exists = in_block < block_strips();
    return {exists, 0, first_strip() + (exists ? in_block : 0), warp - in_block * parts};
  }

  __device__ Share share(const Weights& weights) const {
    const Share in_all = share();
    return {in_all.exists, in_all.strip / weights.strips, in_all.strip % weights.strips, in_all.part};
  }

  /// The rings follow the input in shared memory.
  __device__ std::byte* ring() const {
    return &shared_storage<std::byte>() + input_bytes + warp_index() * slots * kSlotBytes;
  }

  int per_block;
  int remainder;  ///< The blocks that have one more.
  int parts = 1;
  int slots = 0;
  int input_bytes = 0;
  Divisor by_parts{parts};
};

struct Work {
  int strips;  ///< Of a token.
  int tokens;
  int parts;
  int part_bytes;   ///< Of a row.
  int input_bytes;  ///< In shared memory.
  int spare_sms;
  int most_bytes;  ///< Of shared memory, unless one strip needs more.

  int rounds() const { return ceil_div(part_bytes, kRoundBytes); }
  int least_strip_bytes() const { return parts * std::min(rounds(), 2) * kSlotBytes; }
  int aligned_input_bytes() const { return round_up(input_bytes, kTileAlignment); }
  Refusal refusal(KernelAddress kernel) const {
    return refusal_for_shared_memory(kernel, aligned_input_bytes() + least_strip_bytes());
  }
};

struct Plan {
  Plan(KernelAddress kernel, const Work& work) {
    const int sms = std::max((traits().multiprocessors - work.spare_sms) / work.tokens, 1);
    const int input_bytes = work.aligned_input_bytes();
    const auto available = static_cast<int>(available_shared_memory(kernel));
    const int room = std::min(work.most_bytes, available);
    const int most_strips = std::clamp((room - input_bytes) / work.least_strip_bytes(), 1, kMostWarps / work.parts);
    const int blocks = std::min(work.strips, sms * ceil_div(work.strips, sms * most_strips));
    const int warps = ceil_div(work.strips, blocks) * work.parts;
    const int slots = std::min({std::max((room - input_bytes) / (warps * kSlotBytes), 2), work.rounds(), kMostSlots});
    division = {work.strips / blocks, work.strips % blocks, work.parts, slots, input_bytes};
    grid = {dim3(blocks, work.tokens), warps * kWarpSize,
            static_cast<size_t>(input_bytes + warps * slots * kSlotBytes)};
    fits_one_wave = blocks <= sms && static_cast<int>(grid.shared_bytes) <= room;
    reserve_shared_memory(kernel, available);  // Products of other shapes share the kernel.
  }

  Division division{};
  Grid grid{};
  bool fits_one_wave;  ///< Within the work's `most_bytes`, and the card's.
};

constexpr int kRoundChunks = kRoundBytes / kWideBytes;

/// What a lane copies of each pair of rows.
__device__ inline int own_row() { return lane_index() / kRoundChunks; }
__device__ inline int own_chunk() { return lane_index() % kRoundChunks; }

__device__ inline int place_in_slot(int row, int chunk) { return row * kRoundBytes + (chunk ^ row % 8) * kWideBytes; }

/// Starts a warp's copies of one round. `halves` are the lane's first chunk in each half of the strip.
__device__ inline void copy_round(std::byte* slot, const std::byte* const (&halves)[2], int64_t pair_stride,
                                  bool exists) {
  // The swizzle comes last, so that the address has no uniform term, which ptxas would miscompile.
  const uint32_t first = shared_address(slot) + lane_index() * kWideBytes;
#pragma unroll
  for (int pair = 0; pair < kStripRows / 2; ++pair) {
    const uint32_t target = (first ^ (pair % 4 * 2 + own_row()) * kWideBytes) + pair * 2 * kRoundBytes;
    copy_streaming(__cvta_shared_to_generic(target), halves[pair / 4] + pair % 4 * pair_stride, exists);
  }
}

/// A warp's ring. Each round brings kRoundBytes of each row of a strip, with zeros past the end.
class Stream {
 public:
  /// Starts the first round of the bytes from `first` to `end` of each row. `fill` must follow.
  __device__ Stream(const Weights& weights, const Division& division, int expert, int strip, int first, int end)
      : ring_(division.ring()),
        pair_stride_(2 * weights.row_stride),
        slots_(division.slots),
        rounds_(ceil_div(end - first, kRoundBytes)),
        bytes_left_(end - first - own_chunk() * kWideBytes) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      halves_[half] = weights.at(expert, weights.row(strip, 8 * half + own_row())) + first + own_chunk() * kWideBytes;
    }
    load(0, 0);
  }

  __device__ void fill() const {
#pragma unroll 1
    for (int slot = 1; slot < slots_; ++slot) load(slot, slot);
  }

  __device__ int rounds() const { return rounds_; }

  __device__ void await_round() const {
    await_all_but<0>(slots_ - 1);
    __syncwarp();
  }

  /// A 16-byte chunk of the present round.
  __device__ const std::byte* chunk(int row, int index) const {
    return ring_ + slot_ * kSlotBytes + place_in_slot(row, index);
  }

  __device__ void release(int round) {
    __syncwarp();
    load(round + slots_, slot_);
    slot_ = slot_ + 1 == slots_ ? 0 : slot_ + 1;
  }

 private:
  /// The instruction takes only a constant. Long streams have few slots, so those come first.
  template <int kLeast>
  __device__ static void await_all_but(int pending) {
    if constexpr (kLeast < kMostSlots - 1) {
      if (pending > kLeast) return await_all_but<kLeast + 1>(pending);
    }
    await_copy_groups<kLeast>();
  }

  __device__ void load(int round, int slot) const {
    if (round < rounds_) {
      const bool exists = round * kRoundBytes < bytes_left_;
      const int offset = exists ? round * kRoundBytes : -own_chunk() * kWideBytes;
      copy_round(ring_ + slot * kSlotBytes, {halves_[0] + offset, halves_[1] + offset}, pair_stride_, exists);
    }
    commit_copies();
  }

  std::byte* ring_;
  const std::byte* halves_[2];
  int64_t pair_stride_;
  int slots_;
  int slot_ = 0;
  int rounds_;
  int bytes_left_;
};

/// From an accumulator's rows `lane / 4` and 8 more, to the strip's row `lane % 16`.
__device__ inline float by_lane(float upper, float lower) {
  const int source = lane_index() % 8 * 4;
  upper = __shfl_sync(kAllLanes, upper, source);
  lower = __shfl_sync(kAllLanes, lower, source);
  return lane_index() % kStripRows < 8 ? upper : lower;
}

/// The warp of a strip's first part gets the sum of all, in order. The whole block must call it.
__device__ inline float add_parts(float own, const Share& share, int parts) {
  __shared__ float terms[kMostWarps][kStripRows];
  const int warp = warp_index();
  if (parts > 1) {
    if (lane_index() < kStripRows) terms[warp][lane_index()] = own;
    __syncthreads();
  }
  float total = 0.0F + own;
  const int count = share.exists && share.part == 0 ? parts : 0;
#pragma unroll 4
  for (int part = 1; part < count; ++part) total += terms[warp + part][lane_index() % kStripRows];
  return total;
}

/// Writes a strip's results, which are `by_lane`, to a row of the output.
template <class T>
__device__ void write(T* out, float result, const Weights& weights, const Share& share, Activation activation) {
  result = round_to<T>(result);
  if (weights.gated) result = gated<T>(activation, result, __shfl_down_sync(kAllLanes, result, kStripRows / 2));
  const int column = share.strip * weights.strip_columns() + lane_index();
  if (share.exists && share.part == 0 && lane_index() < weights.strip_columns() && column < weights.columns) {
    out[column] = static_cast<T>(result);
  }
}

}  // namespace tenon::cuda::strips
