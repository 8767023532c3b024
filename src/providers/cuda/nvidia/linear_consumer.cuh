#pragma once

#include "providers/cuda/nvidia/linear_pipeline.cuh"
#include "providers/cuda/nvidia/wgmma.cuh"

// The main loop of Hopper's dense GEMMs.
namespace tenon::cuda {

// clang-format off
#define TENON_NAMES_176 TENON_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define TENON_OPERANDS_176 TENON_OPERANDS_160, TENON_SUMS_4(80), TENON_SUMS_4(84)
TENON_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
TENON_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
TENON_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
TENON_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
TENON_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
// clang-format on

namespace linear_pipeline {

/// A wider tile has no registers for the total of several spans.
constexpr int kWidestWithTotals = 176;

/// A thread's share of a tile. Elements 4 * j and the next are of its row in the first panel, by its two tokens among
/// the 8 from 8 * j, and the two after those are of the second panel.
template <int kTokens>
struct TileSums {
  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) values[i] = 0;
  }

  __device__ void add(const TileSums& other) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) values[i] += other.values[i];
  }

  /// Keeps the compiler from moving a use across this point, since it does not know when a wgmma changes them.
  __device__ void settle() {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }

  float values[kTokens / 2];
};

/// One of the block's first 256 threads.
template <class T, int kTokens, int kBlocks>
class Consumer {
 public:
  using Sums = TileSums<kTokens>;

  __device__ explicit Consumer(const Flow& flow) : stages_(flow.stages) {}

  __device__ int warp() const { return warp_; }
  __device__ int row() const { return warp_ * kBrickRowsOfPanel + lane_index() / 4; }  ///< In each panel.

  /// Multiplies the next `steps`, which are of one tile. Before each it asks `accumulates()`, while no wgmma of its own
  /// is running. If that is true, the step adds to the sums, and otherwise it overwrites them.
  template <class Accumulates>
  __device__ void multiply(Sums& sums, int steps, const Accumulates& accumulates) {
    header_.filled[at_.stage].wait(at_.lap);
    const int coded = std::is_same_v<T, __half> ? 0 : warp_uniform(header_.coded_halves[at_.stage]);
    const auto multiply_with = [&](auto reader) {
      if constexpr (kWaitsForMemory) {
        multiply_in_turn(reader, sums, steps, accumulates);
      } else {
        multiply_overlapped(reader, sums, steps, accumulates);
      }
    };
    coded == kBothCoded ? multiply_with(CodedReader(warp_)) : multiply_with(PlainReader(warp_, coded));
    sums.settle();
  }

 private:
  /// True of the narrow blocks of linear_streaming_kernel, several of which share an SM.
  static constexpr bool kWaitsForMemory = kTokens <= 64 && kBlocks == 1;
  static constexpr bool kHasSpareRegisters = kTokens != kWidestWithTotals;

  /// It frees each stage as soon as it can. Like the other loop, it also reads weights from a tile's last stage. They
  /// are stale and unused, and cost less than a branch.
  template <class Reader, class Accumulates>
  __device__ void multiply_in_turn(Reader& reader, Sums& sums, int steps, const Accumulates& accumulates) {
    const auto take_weights = [&] {
      const uint32_t stage = stage_address();
      reader.start_reading(stage);
      reader.prepare(stage);
      fence_async_proxy();  // The weights' loads may still be in flight, and TMA would not wait for them.
      release(at_.stage);
      at_.advance(stages_);
    };
    take_weights();
#pragma unroll 1
    do {
      const Fragments weights = reader.fragments();
      weights.hold();
      header_.filled[at_.stage].wait(at_.lap);
      start_products(sums, weights, stage_address(), accumulates());
      await_products<0>();
      weights.hold();
      take_weights();
    } while (--steps > 0);
  }

  /// Reads of shared memory are slow while wgmmas run. So a warp starts the reads for its next step along with its own
  /// wgmmas, and decodes while those run. It releases a stage only after the wgmmas that take its weights have begun,
  /// which shows that no load of them is in flight.
  template <class Reader, class Accumulates>
  __device__ void multiply_overlapped(Reader& reader, Sums& sums, int steps, const Accumulates& accumulates) {
    uint32_t stage = stage_address();
    int previous = 0;
    Fragments weights = {};
    const auto start_step = [&] {
      weights = reader.fragments();
      stage = stage_address();
      start_products(sums, weights, stage, accumulates());
    };
    const auto await_step = [&](bool has_next) {
      previous = at_.stage;
      if (has_next) at_.advance(stages_);
      header_.filled[at_.stage].wait(at_.lap);
      reader.prepare(stage);
      await_products<0>();
      weights.hold();
    };
    reader.start_reading(stage);
    // ptxas may put a use of the reads among the wgmmas, which holds them up. The end of a loop's body prevents that,
    // at the cost of some registers. Otherwise the reads follow the release, which they cannot pass, and so start
    // later.
    if constexpr (kHasSpareRegisters) {
      sums.add({});  // Sums that come from mere moves would be copied inside the loop, and each wgmma would then wait.
#pragma unroll 1
      do {
        await_step(/*has_next=*/true);
        start_step();
        reader.start_reading(stage);
        release(previous);
      } while (--steps > 0);
      await_products<0>();
    } else {
      await_step(/*has_next=*/true);
#pragma unroll 1
      do {
        start_step();
        release(previous);
        reader.start_reading(stage);
        await_step(/*has_next=*/--steps > 0);
      } while (steps > 0);
    }
    release(at_.stage);
    at_.advance(stages_);
  }

  /// Hiding the sum keeps the compiler from setting parts of it aside, each in a register.
  __device__ uint32_t stage_address() const {
    uint32_t address = shared_address(header_.stage<kTokens>(at_.stage));
    asm volatile("" : "+r"(address));
    return address;
  }

  __device__ static void start_products(Sums& sums, const Fragments& weights, uint32_t stage, bool accumulates) {
    const SharedTile input(&shared_at<std::byte>(stage + 2 * kPanelStageBytes));
    weights.hold();
    begin_products();
#pragma unroll
    for (int slice = 0; slice < kStepSlices; ++slice) {
      wgmma<T, kTokens>(sums.values, weights.slices[slice], input + 32 * slice, accumulates || slice > 0);
    }
    commit_products();
  }

  __device__ void release(int stage) const {
    Barrier& emptied = header_.emptied[stage];
    __syncwarp();
    if (lane_index() < kBlocks) kBlocks == 1 ? emptied.arrive() : emptied.arrive_in_block(lane_index());
  }

  Header& header_ = pinned_header();
  int stages_;
  int warp_ = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);
  Cursor at_;
};

}  // namespace linear_pipeline
}  // namespace tenon::cuda
