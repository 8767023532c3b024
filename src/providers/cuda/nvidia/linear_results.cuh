#pragma once

#include "providers/cuda/nvidia/gated_pair.cuh"
#include "providers/cuda/nvidia/linear_pipeline.cuh"

// The epilogue of linear_wgmma_kernel, which overlaps its main loop. The consumers round a finished tile into shared
// memory and go on. The *writers*, which are the three spare warps of the producer's warpgroup, apply any activation
// there, and TMA stores the results.
namespace tenon::cuda::linear_pipeline {

constexpr int kWriters = kWarpgroupSize - kWarpSize;

/// Holds a *part* of a tile: both panels' results for `kTokens`. Every thread counts the parts that it has dealt with.
template <class T, int kTokens>
class ResultBuffer {
 public:
  /// A consumer's sums, rounded in pairs.
  using Pairs = uint32_t[kTokens / 4];

  __device__ static void init(Header& header) {
    header.results_written.init(kConsumerWarps);
    header.results_read.init(1);
  }

  __device__ ResultBuffer(Header& header, std::byte* memory) : header_(header), memory_(memory) {}

  /// Every consumer calls this for each part.
  __device__ void fill(const Pairs& pairs, int warp) {
    const int lane = lane_index();
    std::byte* const target = panel(lane / 8 % 2) + swizzled(lane / 16 * 8 + lane % 8, warp);
    header_.results_read.wait(parts_++ - 1);
#pragma unroll
    for (int i = 0; i < kTokens / 16; ++i) {
      store_matrices<true>(target + 16 * i * kSwizzleBytes,
                           {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]});
    }
    __syncwarp();
    if (lane == 0) header_.results_written.arrive();
  }

  /// The consumers may help with the part that they have just filled.
  __device__ void help(const ProductParams<T>& p) const {
    if (!p.gated) return;
    header_.results_written.wait(parts_ - 1);
    activate(p.activation, kWriters + static_cast<int>(threadIdx.x), kWriters + kConsumers);
  }

  /// Every writer calls this for each part.
  __device__ void drain(const ProductParams<T>& p, const TensorMap& out, int column, int token, bool has_help) {
    const int writer = static_cast<int>(threadIdx.x) - kConsumers - kWarpSize;
    header_.results_written.wait(parts_++);
    if (p.gated) activate(p.activation, writer, has_help ? kWriters + kConsumers : kWriters);
    sync_threads(kWritersBarrier, kWriters);
    if (writer == 0) {
      fence_async_proxy();
      store_box(out, panel(0), column, token);
      if (!p.gated) store_box(out, panel(1), column + kPanelRows, token);
      asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
      header_.results_read.arrive();
    }
    __syncwarp();
  }

 private:
  static constexpr int kWritersBarrier = 1;
  static constexpr int kHelpBarrier = 2;

  /// TMA leaves out what lies past the tensor's end.
  __device__ static void store_box(const TensorMap& map, const void* shared, int column, int row) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(column),
                 "r"(row), "r"(shared_address(shared))
                 : "memory");
  }

  __device__ std::byte* panel(int half) const { return memory_ + half * kTokens * kSwizzleBytes; }

  /// The results replace the gates. Reads are slow while wgmmas run, so each starts a turn before it is used.
  __device__ void activate(Activation activation, int thread, int threads) const {
    constexpr int kChunks = kTokens * kSwizzleBytes / kWideBytes;
    auto* const gates = reinterpret_cast<uint4*>(panel(0));
    const auto* const ups = reinterpret_cast<const uint4*>(panel(1));
    const auto activate_as = [&](Activation known) {
      uint4 next_gate = gates[thread];
      uint4 next_up = ups[thread];
#pragma unroll 1
      for (int i = thread; i < kChunks; i += threads) {
        const uint4 gate = next_gate;
        const uint4 up = next_up;
        if (i + threads < kChunks) next_gate = gates[i + threads], next_up = ups[i + threads];
        gates[i] = {gated_pair<T>(known, gate.x, up.x), gated_pair<T>(known, gate.y, up.y),
                    gated_pair<T>(known, gate.z, up.z), gated_pair<T>(known, gate.w, up.w)};
      }
    };
    static_assert(kChunks >= kWriters + kConsumers);
    activation == Activation::kSilu ? activate_as(Activation::kSilu) : activate_as(Activation::kGeluTanh);
    if (threads > kWriters) sync_threads(kHelpBarrier, kWriters + kConsumers);
  }

  Header& header_;
  std::byte* memory_;
  int parts_ = 0;
};

}  // namespace tenon::cuda::linear_pipeline
