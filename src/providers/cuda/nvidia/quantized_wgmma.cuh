#pragma once

#include <numeric>

#include "providers/cuda/nvidia/quantized_tile.cuh"
#include "providers/cuda/nvidia/wgmma.cuh"

// The main loops of quantized_wgmma_kernel. Each adds up one span of K from a pipeline in shared memory, and all of
// one format give the same bits. Two warpgroups multiply, and each scales a step's sums while the other's wgmmas run.
namespace tenon::cuda::quantized {

constexpr int kWideTokens = 128;
constexpr int kMostStages = 12;
constexpr int kRingStages = 16;  ///< A power of two, which is quick to divide by.
constexpr int kMultiplierWarps = kMultipliers / kWarpSize;

__host__ __device__ constexpr StagedLayout hopper_layout(Format format, int tile_tokens) {
  const bool is_float8 = format == Format::kFloat8;
  return {is_float8 ? Staging::kFloat8 : Staging::kForNibbles, tile_tokens, /*has_scales=*/is_float8};
}

inline Refusal refusal_for_wgmma(const ProductCall& call) {
  if (format_of(call.matrix) != Format::kInt4 && !call.has_float8_input()) {
    return "is for 4-bit weights, and for float8 times float8";
  }
  if (Refusal refused = refusal_for_tiles(call)) return refused;
  if (call.has_float8_input() && call.out.dtype == DType::kFloat16) return "sums float8 too coarsely for float16";
  const ops::QuantizedMatrix& matrix = call.matrix;
  const int64_t aligned_rows = std::gcd(matrix.block_rows(), call.out.shape[1]);
  if (call.has_float8_input() && matrix.groups() > 1 && aligned_rows % kHalfRows != 0) {
    return text("needs blocks of float8 to be multiples of {} rows", kHalfRows);
  }
  return call.has_fine_groups() ? text("needs groups that are multiples of {}", kStepDepth) : Refusal();
}

/// Whether wide tiles are better off persistent, or with a block for each span, which fills the GPU with fewer tokens.
inline bool prefers_persistence(int num_tiles, const Spans& spans) {
  constexpr int kLostSteps = 8;  // In filling a pipeline, and in an epilogue that overlaps nothing.
  const int multiprocessors = traits().multiprocessors;
  const int persistent_steps = ceil_div(num_tiles, multiprocessors) * spans.count * spans.steps + kLostSteps;
  return persistent_steps < ceil_div(num_tiles * spans.count, multiprocessors) * (spans.steps + kLostSteps);
}

/// For the kernels that are only persistent.
inline Refusal refusal_for_persistence(const ProductCall& call) {
  const int tokens = call.usual_tile_tokens();
  if (tokens <= kWideTokens) return text("is for more than {} tokens", kWideTokens);
  const Spans spans = spans_for(call);
  const bool is_persistent =
      spans.count == 1 || prefers_persistence(ceil_div(tokens, kWideTokens) * weight_tiles_for(call), spans);
  return is_persistent ? Refusal() : "would leave more of the GPU idle than split-K does";
}

/// A box is one step of a tile of weights. The axes are bytes, rows, the gate and up parts, and experts.
inline TensorMap map_of_tiles(const ProductCall& call) {
  const Tensor& weights = call.matrix.values;
  const int64_t size = size_of(weights.dtype);
  const int64_t row_stride = weights.strides[-2] * size;
  const int parts = call.gating ? 2 : 1;
  const int64_t rows = weights.shape[-2] / parts;
  return swizzled_map(weights.data(), DType::kUInt8,
                      {{weights.shape[-1] * size, 1, row_bytes(format_of(call.matrix))},
                       {rows, row_stride, kTileRows / parts},
                       {parts, rows * row_stride, parts},
                       {weights.rank() == 3 ? weights.shape[0] : 1, weights.strides[0] * size, 1}},
                      Fetch::kTwoLines);
}

/// Starts a bulk TMA copy of contiguous bytes, which count toward `barrier`'s.
__device__ inline void load_bytes(void* shared, const void* source, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(shared)),
               "l"(source), "r"(bytes), "r"(barrier.address())
               : "memory");
}

/// A multicast load_bytes: it writes the same address, and signals the same barrier, in each block of the cluster.
template <int kBlocks>
__device__ void load_bytes_for_cluster(void* shared, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(shared_address(shared)),
      "l"(source), "r"(bytes), "r"(barrier.address()), "h"(static_cast<uint16_t>((1 << kBlocks) - 1))
      : "memory");
}

/// The start of shared memory, which the stages follow.
struct alignas(kTileAlignment) Header {
  Ring<kRingStages> ring;
  Barrier totals_filled;
  Barrier totals_emptied;
};

/// A producer's or a consumer's place in a pipeline whose number of stages is chosen at run time.
template <Format kFormat, int kTokens>
class Cursor {
 public:
  /// Of a stage. In float8, each thread reads the tokens' scales by itself. All else is read by whole warps.
  static constexpr int kReaders = kFormat == Format::kFloat8 ? kMultipliers : kMultiplierWarps;

  __device__ explicit Cursor(int stages) : stages_(stages) {}

  __device__ static std::byte* stage_at(int stage) {
    constexpr int kStageBytes = stage_bytes(kFormat, hopper_layout(kFormat, kTokens));
    return reinterpret_cast<std::byte*>(&header() + 1) + stage * kStageBytes;
  }

  __device__ std::byte* weights() const { return stage_at(stage()); }
  __device__ std::byte* record() const { return weights() + weight_tile_bytes(kFormat); }
  __device__ const float* token_scales() const {
    return reinterpret_cast<const float*>(record() + hopper_layout(kFormat, kTokens).values_bytes());
  }

  /// Returns the barrier on which to fill the stage.
  __device__ Barrier& await_empty() const { return header().ring.await_empty(turn_); }
  __device__ void await_full() const { header().ring.await_full(turn_); }

  /// It passes over the ring's stages that do not exist.
  __device__ void advance() { turn_ += stage() + 1 == stages_ ? kRingStages - stage() : 1; }

  /// For a whole warp of consumers.
  __device__ void release() {
    __syncwarp();
    kReaders == kMultipliers ? header().ring.release_alone(turn_) : header().ring.release(turn_);
    advance();
  }

 private:
  __device__ static Header& header() { return shared_storage<Header>(); }
  __device__ int stage() const { return static_cast<int>(turn_ % kRingStages); }

  int stages_;
  unsigned turn_ = 0;
};

/// With wide tiles, the warpgroups take turns on the tensor cores (ping-pong). Otherwise they fall into step, and both
/// scale their sums at once.
template <int kTokens>
struct Turns {
  static constexpr int kFirstBarrier = 2;

  __device__ static void start(int warp) {
    if (warp >= kWarpgroupWarps) pass(warp);
  }
  __device__ static void await(int warp) {
    if constexpr (kTokens == kWideTokens) sync_threads(kFirstBarrier + warp / kWarpgroupWarps, kMultipliers);
  }
  __device__ static void pass(int warp) {
    if constexpr (kTokens == kWideTokens) signal_threads(kFirstBarrier + 1 - warp / kWarpgroupWarps, kMultipliers);
  }
};

/// As wgmma, for 32 elements of K in float8.
template <int kN>
__device__ void wgmma_float8(float* d, SharedTile a, SharedTile b, bool accumulate) {
  // clang-format off
#define TENON_WGMMA_FLOAT8(n, i0, i1, i2) \
  if constexpr (kN == (n)) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i0 ", 0;" \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" TENON_NAMES_##n "}, " \
                 "%" #i1 ", %" #i2 ", p, 1, 1; }" \
                 : TENON_OPERANDS_##n : "r"(static_cast<int>(accumulate)), "l"(a.descriptor()), "l"(b.descriptor())); \
  }
  TENON_WGMMA_FLOAT8(8, 4, 5, 6)
  TENON_WGMMA_FLOAT8(16, 8, 9, 10)
  TENON_WGMMA_FLOAT8(32, 16, 17, 18)
  TENON_WGMMA_FLOAT8(64, 32, 33, 34)
  TENON_WGMMA_FLOAT8(128, 64, 65, 66)
#undef TENON_WGMMA_FLOAT8
  // clang-format on
}

/// Starts one step in float8. The warpgroups divide the rows of `a`. Hopper keeps few bits of such sums, which is why
/// they move to float32 after every step, even if the scales stay the same.
template <int kTokens>
__device__ void start_float8_step(float (&sums)[kTokens / 2], const std::byte* a, const std::byte* b, int warp) {
  const SharedTile own = SharedTile(a) + warp / kWarpgroupWarps * kHalfRows * kSwizzleBytes;
  Turns<kTokens>::await(warp);
  begin_products();
#pragma unroll
  for (int k = 0; k < kStepDepth; k += 32) wgmma_float8<kTokens>(sums, own + k, SharedTile(b) + k, k > 0);
  commit_products();
  Turns<kTokens>::pass(warp);
}

/// What a warp does with a task. It loads its first scales when it is made, and so before the input is ready.
template <class T, Format kFormat, int kTokens>
class WarpProduct {
 public:
  using Place = Cursor<kFormat, kTokens>;

  __device__ WarpProduct(const Product& product, const Task& task, int warp)
      : warp_(warp), row_(16 * warp + lane_index() / 4), scales_(product, task, {row_, row_ + 8}, kStepDepth) {}

  /// Leaves the sum of `steps`, in spans of `span_steps`, in `memory`. It calls `await_memory` before it writes there.
  template <class AwaitMemory>
  __device__ void run(Place& at, int steps, int span_steps, float* memory, const AwaitMemory& await_memory) {
    int done = 0;
    do {
      Totals<kTokens> totals;
      const int count = min(span_steps, steps - done);
      if constexpr (kFormat == Format::kFloat8) {
        multiply_float8(totals, at, count);
      } else if constexpr (kTokens <= kMostMmaTokens) {
        multiply_few(totals, at, count);
      } else {
        multiply_nibbles(totals, at, count);
      }
      if (done == 0) await_memory();
      done == 0 ? totals.store(memory, row_) : totals.template store</*kAdds=*/true>(memory, row_);
      done += count;
    } while (kTokens == kWideTokens && done < steps);
  }

 private:
  static constexpr int kMostMmaTokens = 16;

  __device__ void multiply_float8(Totals<kTokens>& totals, Place& at, int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      at.await_full();
      float sums[kTokens / 2];
      start_float8_step<kTokens>(sums, at.weights(), at.record(), warp_);
      const RowScales of_rows = scales_.next();
      await_products<0>();
      settle(sums);
      totals.add_scaled(sums, of_rows, at.token_scales());
      fence_async_proxy();  // The scales' loads may still be in flight, and TMA would not wait for them.
      at.release();
    }
  }

  __device__ void multiply_nibbles(Totals<kTokens>& totals, Place& at, int steps) {
    constexpr int kPassingFragment = 3;  // The other warpgroup needs the rest of the turn to widen its weights.
    at.await_full();
    NarrowFragments<T, kFormat> weights(at.weights(), warp_);
    RowScales upcoming = scales_.next();
#pragma unroll 1
    for (; steps > 0; --steps) {
      const RowScales of_rows = upcoming;
      const SharedTile input(at.record());
      uint32_t fragments[kFragments][4];
#pragma unroll
      for (int index = 0; index < kFragments; ++index) weights.widen(fragments[index], index, of_rows);
      float sums[kTokens / 2];
      Turns<kTokens>::await(warp_);
      begin_products();
#pragma unroll
      for (int index = 0; index < kFragments; ++index) {
        const int offset = index / 4 * kTokens * kSwizzleBytes + index % 4 * 32;
        wgmma<T, kTokens>(sums, fragments[index], input + offset, index > 0);
        if (index == kPassingFragment) Turns<kTokens>::pass(warp_);
      }
      commit_products();
      if (steps > 1) {  // The next step's loads overlap the wgmmas.
        Place next = at;
        next.advance();
        next.await_full();
        weights = NarrowFragments<T, kFormat>(next.weights(), warp_);
        upcoming = scales_.next();
      }
      await_products<0>();
      settle(sums);
      at.release();
      totals.add_scaled(sums, of_rows);
    }
  }

  /// With so few tokens, the time goes to widening the weights, and mma.sync lets the compiler interleave a round of
  /// steps. The pipeline must hold one. Steps past the end repeat the round's first, and are not added.
  __device__ void multiply_few(Totals<kTokens>& totals, Place& at, int steps) {
    constexpr int kRound = GroupScales<T, kFormat>::kRound;
#pragma unroll 1
    for (; steps > 0; steps -= kRound) {
      scales_.start_round();
      const std::byte* stages[kRound];
      Place ahead = at;
#pragma unroll
      for (int i = 0; i < kRound; ++i, ahead.advance()) {
        const Place place = i < steps ? ahead : at;
        place.await_full();
        stages[i] = place.weights();
      }
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        const NarrowFragments<T, kFormat> weights(stages[i], warp_);
        const RowScales of_rows = scales_.in_round(i);
        float sums[kTokens / 8][4] = {};
#pragma unroll
        for (int index = 0; index < kFragments; index += 2)
          multiply_fragments(sums, weights, index, of_rows, stages[i]);
        if (i < steps) totals.add_scaled(sums[0], of_rows);
      }
      // After the last round, nothing waits for a stage.
#pragma unroll
      for (int i = 0; i < kRound && steps > kRound; ++i) at.release();
    }
  }

  int warp_;
  int row_;
  GroupScales<T, kFormat> scales_;
};

/// Wide tiles in float8 have tokens as M. The wgmmas leave shared memory little bandwidth, and a thread then reads the
/// scales of 2 tokens instead of 32. Each half of the tile's rows must share a scale, or leave it to the epilogue.
template <class T>
class WarpProduct<T, Format::kFloat8, kWideTokens> {
 public:
  using Place = Cursor<Format::kFloat8, kWideTokens>;

  __device__ WarpProduct(const Product& product, const Task& task, int warp)
      : warp_(warp), token_(16 * warp + lane_index() / 4), scales_(product, task, {0, kHalfRows}, kStepDepth) {}

  template <class AwaitMemory>
  __device__ void run(Place& at, int steps, int span_steps, float* memory, const AwaitMemory& await_memory) {
    float totals[kCount] = {};
    for (int done = 0; done < steps; done += span_steps) {
      float of_span[kCount] = {};
#pragma unroll 1
      for (int left = min(span_steps, steps - done); left > 0; --left) multiply(of_span, at);
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i] += of_span[i];
    }
    await_memory();
    float* first = memory + token_ * kTotalsPitch + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      *reinterpret_cast<float2*>(first + i / 2 % 2 * 8 * kTotalsPitch + i / 4 * 8) = {totals[i], totals[i + 1]};
    }
  }

 private:
  static constexpr int kCount = kTileRows / 2;

  __device__ void multiply(float (&totals)[kCount], Place& at) {
    const RowScales of_halves = scales_.next();
    at.await_full();
    const float of_tokens[2] = {at.token_scales()[token_], at.token_scales()[token_ + 8]};
    float sums[kCount];
    start_float8_step<kWideTokens>(sums, at.record(), at.weights(), warp_);
    await_products<0>();
    settle(sums);
    at.release();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      totals[i] = fmaf(sums[i], of_halves.scales[i / (kCount / 2)] * of_tokens[i / 2 % 2], totals[i]);
    }
  }

  int warp_;
  int token_;
  GroupScales<T, Format::kFloat8> scales_;
};

}  // namespace tenon::cuda::quantized
