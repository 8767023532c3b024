#pragma once

#include "providers/cuda/nvidia/coded_panels.cuh"
#include "providers/cuda/nvidia/hopper.cuh"

// How a warp of Hopper's dense GEMMs gets its weights from shared memory into registers: 8 rows of each of two panels,
// either of which may be coded.
namespace tenon::cuda::linear_pipeline {

constexpr int kPanelStageBytes = kPanelRows * kSwizzleBytes;
static_assert(sizeof(CodedStep) <= kPanelStageBytes && kSpanStepDepth * 2 == kSwizzleBytes);

/// The coded halves of a tile are a bit for each of its panels.
constexpr int kBothCoded = 3;

/// A warp's weights for one step, as the A operands of its wgmmas.
struct Fragments {
  __device__ void place(const DecodedBrick& brick, int half) {
#pragma unroll
    for (int i = 0; i < 2 * kStepSlices; ++i) slices[i / 2][i % 2 * 2 + half] = brick.pair(i / 2, i % 2);
  }

  /// Keeps the compiler from reusing the registers before this point, since it does not know when they are read.
  __device__ void hold() const {
#pragma unroll
    for (int i = 0; i < 4 * kStepSlices; ++i) asm volatile("" ::"r"(slices[i / 4][i % 4]) : "memory");
  }

  uint32_t slices[kStepSlices][4];
};

template <class Value>
__device__ const Value& shared_at(uint32_t address) {
  return *static_cast<const Value*>(__cvta_shared_to_generic(address));
}

/// Reads a lane's share of its warp's brick.
class BrickReader {
 public:
  __device__ explicit BrickReader(int warp)
      : warp_(warp),
        base_(pinned<uint32_t>(offsetof(CodedStep, bases) + warp * kBrickRowsOfPanel + lane_index() / 4)),
        codes_(pinned<uint32_t>(warp * sizeof(Brick) + offsetof(Brick, codes) + lane_index() * sizeof(uint2))),
        low_bytes_(pinned<uint32_t>(warp * sizeof(Brick) + lane_index() * sizeof(uint4))) {}

  __device__ int warp() const { return warp_; }

  __device__ CodedBrick read(uint32_t step) const {
    CodedBrick brick{0, 0, shared_at<uint2>(step + codes_), shared_at<uint4>(step + low_bytes_)};
    // Straight into whole registers, or the compiler would widen them at once, and so wait for them.
    const uint32_t patch = shared_address(&shared_at<CodedStep>(step).first_patches[warp_]);
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(brick.first_patch) : "r"(patch) : "memory");
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(brick.base) : "r"(step + base_) : "memory");
    return brick;
  }

 private:
  using Brick = CodedStep::Brick;

  int warp_;
  uint32_t base_;
  uint32_t codes_;
  uint32_t low_bytes_;
};

/// For a tile whose panels are both coded. In each step the whole warp calls `start_reading`, then
/// `prepare`, and then `fragments`. `panels` is the shared address of the step's weights.
class CodedReader {
 public:
  __device__ explicit CodedReader(int warp) : reader_(warp) {}

  __device__ void start_reading(uint32_t panels) {
    for (int half = 0; half < 2; ++half) coded_[half] = reader_.read(panels + half * kPanelStageBytes);
  }

  __device__ void prepare(uint32_t panels) {
    for (int half = 0; half < 2; ++half) bricks_[half] = DecodedBrick(coded_[half]);
    const uint32_t either = coded_[0].first_patch | coded_[1].first_patch;
    if (!is_rarely_true(either != 0)) return;
    for (int half = 0; half < 2; ++half) bricks_[half].apply(Patch(coded_[half].first_patch));
    if (!is_rarely_true(Patch(either).brick() != 0)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bricks_[half].apply_further_patches(shared_at<CodedStep>(panels + half * kPanelStageBytes), reader_.warp());
    }
  }

  __device__ Fragments fragments() const {
    Fragments fragments;
    fragments.place(bricks_[0], 0);
    fragments.place(bricks_[1], 1);
    return fragments;
  }

 private:
  /// For a condition that the whole warp shares, which the vote tells the compiler.
  __device__ static bool is_rarely_true(bool condition) {
    return __builtin_expect(__any_sync(kAllLanes, static_cast<int>(condition)), 0) != 0;
  }

  BrickReader reader_;
  CodedBrick coded_[2];
  DecodedBrick bricks_[2];
};

/// The same for a tile with a row-major panel, and usually two.
class PlainReader {
 public:
  __device__ PlainReader(int warp, int coded_halves)
      : warp_(warp),
        coded_halves_(coded_halves),
        first_slice_(pinned<uint32_t>(swizzled(
            lane_index() / 8 % 2 * kPanelRows + warp * kBrickRowsOfPanel + lane_index() % 8, lane_index() / 16))) {}

  __device__ void start_reading(uint32_t panels) {
#pragma unroll
    for (uint32_t slice = 0; slice < kStepSlices; ++slice) {
      const uint32_t address = panels + (first_slice_ ^ slice * 2 * kWideBytes);
      load_matrices<false>(fragments_.slices[slice], &shared_at<std::byte>(address));
    }
  }

  __device__ void prepare(uint32_t panels) {
    if (__builtin_expect(coded_halves_, 0) == 0) return;
    const uint32_t step = panels + coded_halves_ / 2 * kPanelStageBytes;
    const CodedBrick coded = BrickReader(warp_).read(step);
    DecodedBrick brick(coded);
    brick.apply(Patch(coded.first_patch));
    brick.apply_further_patches(shared_at<CodedStep>(step), warp_);
    coded_halves_ == 1 ? fragments_.place(brick, 0) : fragments_.place(brick, 1);
  }

  /// A copy, since the next step's are read while these are multiplied. ptxas would drop a plain move, and then make
  /// each wgmma wait, so the copy adds a zero that it cannot see.
  __device__ Fragments fragments() const {
    Fragments copy;
#pragma unroll
    for (int i = 0; i < 4 * kStepSlices; ++i)
      copy.slices[i / 4][i % 4] = fragments_.slices[i / 4][i % 4] ^ first_slice_ % 2;
    return copy;
  }

 private:
  int warp_;
  int coded_halves_;
  uint32_t first_slice_;
  Fragments fragments_;
};

}  // namespace tenon::cuda::linear_pipeline
