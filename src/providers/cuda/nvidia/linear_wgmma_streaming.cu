#include "ops/fused/add_norm_linear.h"
#include "providers/cuda/norm.cuh"
#include "providers/cuda/nvidia/cluster.cuh"
#include "providers/cuda/nvidia/linear_mma.cuh"
#include "providers/cuda/nvidia/wgmma.cuh"

// GEMM for a decode batch on Hopper, which is bound by reading the weights. The operands are swapped (swap-AB): weights
// are wgmma's M dimension, which is fixed at 64, and the batch's rows are N, which can be as small as 16. A block
// streams 128 rows of weights through a TMA pipeline, with one producer thread and two consumer warpgroups. Under PDL
// it fills the pipeline with weights before the previous kernel ends. Two blocks fit an SM, so that one kernel's loads
// overlap the other's tail.
//
// Split-K gives every SM work: K is cut into "spans", one for each block of a cluster, and the partial sums are reduced
// through distributed shared memory. They are added to the bias in order, so the kernel is batch-invariant if the
// splits depend only on the weights' shape.
namespace tenon::cuda {
namespace {

constexpr int kTileRows = 128;  // Of the weights. If gated, 8 gate rows alternate with their 8 up rows.
constexpr int kStageDepth = 64;
constexpr int kTileBytes = kTileRows * kSwizzleBytes;
constexpr int kMultipliers = 2 * kWarpgroupSize;
constexpr int kThreads = kMultipliers + kWarpSize;
constexpr int kMostStages = 6;
constexpr int kLeastBlockRows = 16;
constexpr int kMostBlockRows = 128;
constexpr int kMostLoneBlocks = 3;  // In a cluster of one block per SM. Larger ones are not all resident.
// Split-K's partial sums in shared memory. A slot is one thread's accumulator fragment: two batch rows by output
// columns n and n + 8. The padding avoids bank conflicts.
constexpr int kSlots = kTileRows / 2;
using Slots = float4[kSlots + 2];

/// The tiling, split-K and pipeline depth of one GEMM.
struct Schedule {
  int steps;  ///< Of kStageDepth, in the whole depth.
  int spans;
  int span_steps;
  int block_rows;
  int stages;
  int prefetched_steps;  ///< Those past the ring go to the L2 cache.
  Eviction eviction = Eviction::kNormal;
};

template <class T>
struct Params {
  TensorMap weights;
  TensorMap input;
  ProductParams<T> product;
  Schedule schedule;
};

/// The start of shared memory. The pipeline's stages follow, each a tile of weights and then one of activations.
struct alignas(kTileAlignment) Header {
  Barrier filled[kMostStages];
  Barrier emptied[kMostStages];
};

__host__ __device__ constexpr int stage_bytes(int block_rows) { return kTileBytes + block_rows * kSwizzleBytes; }

[[maybe_unused]] __device__ void add(float4& totals, const float4& terms) {
  totals = {totals.x + terms.x, totals.y + terms.y, totals.z + terms.z, totals.w + terms.w};
}

/// Where one slot of the block's tile goes.
template <class T>
class SlotColumns {
 public:
  __device__ SlotColumns(const ProductParams<T>& params, unsigned slot)
      : p_(params),
        column_(static_cast<int>(p_.gated ? blockIdx.y * kSlots + slot
                                          : blockIdx.y * kTileRows + slot / 8 * 16 + slot % 8)) {
    if (p_.bias == nullptr || column_ >= p_.columns) return;
    first_bias_ = p_.bias[column_];
    second_bias_ = p_.bias[p_.gated ? column_ + p_.columns : min(column_ + 8, p_.columns - 1)];
  }

  __device__ float4 biases() const { return {first_bias_, first_bias_, second_bias_, second_bias_}; }

  __device__ void write(float4 totals, int row) const {
    if (p_.gated) {
      totals.x = gated<T>(p_.activation, round_to<T>(totals.x), round_to<T>(totals.z));
      totals.y = gated<T>(p_.activation, round_to<T>(totals.y), round_to<T>(totals.w));
    }
    const bool has_first = column_ < p_.columns;
    const bool has_second = !p_.gated && column_ + 8 < p_.columns;
    T* upper = p_.out[row] + column_;
    T* lower = upper + p_.out.stride;
    if (row < p_.rows && has_first) upper[0] = static_cast<T>(totals.x);
    if (row < p_.rows && has_second) upper[8] = static_cast<T>(totals.z);
    if (row + 1 < p_.rows && has_first) lower[0] = static_cast<T>(totals.y);
    if (row + 1 < p_.rows && has_second) lower[8] = static_cast<T>(totals.w);
  }

 private:
  const ProductParams<T>& p_;
  int column_;
  float first_bias_ = 0;
  float second_bias_ = 0;
};

template <class T, int kRows>
class Block {
 public:
  __device__ explicit Block(const Params<T>& params) : p_(params), s_(params.schedule) {
    if (threadIdx.x == kMultipliers) {
      prefetch_map(p_.weights);
      prefetch_map(p_.input);
      for (int stage = 0; stage < s_.stages; ++stage) {
        header_.filled[stage].init(1);
        header_.emptied[stage].init(kMultipliers / kWarpSize);
      }
      publish_barriers();
    }
    __syncthreads();
  }

  /// The producer, which is one thread.
  __device__ void load() const {
    const int early = min(s_.stages, steps_);
    if (!p_.product.immutable_weight) await_earlier_kernels();
    for (int step = 0; step < early; ++step) load_weights(step, step);
    for (int step = early; step < min(s_.prefetched_steps, steps_); ++step) {
      with_box(step, [&](const int (&at)[4]) { prefetch_box(p_.weights, at); });
    }
    await_earlier_kernels();
    for (int step = 0; step < early; ++step) load_input(step, step);
    Cursor at;
    for (int step = early; step < steps_; ++step, at.advance(s_.stages)) {
      header_.emptied[at.stage].wait(at.lap);
      load_weights(step, at.stage);
      load_input(step, at.stage);
    }
  }

  __device__ void compute() const {
    await_earlier_kernels();
    const SlotColumns<T> columns(p_.product, s_.spans == 1 ? threadIdx.x / 4 : threadIdx.x % kSlots);
    float sums[kRows / 2];
    multiply(sums);
    const auto fragment = [&](int j) { return float4{sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]}; };
    if (s_.spans == 1) {
#pragma unroll
      for (int j = 0; j < kRows / 8; ++j) {
        float4 totals = columns.biases();
        add(totals, fragment(j));
        columns.write(totals, first_row_ + 8 * j + 2 * static_cast<int>(threadIdx.x % 4));
      }
      return;
    }
    sync_threads(1, kMultipliers);  // The partial sums overwrite the pipeline's stages.
#pragma unroll
    for (int j = 0; j < kRows / 8; ++j) slots()[4 * j + threadIdx.x % 4][threadIdx.x / 4] = fragment(j);
    meet_cluster();
    if (s_.spans == 2) {
      gather<2>(columns);
    } else {
      s_.spans <= 4 ? gather<4>(columns) : gather<kMostClusterBlocks>(columns);
    }
    meet_cluster();  // No block may end while another reads it.
  }

 private:
  struct Cursor {
    __device__ void advance(int stages) {
      if (++stage == stages) stage = 0, ++lap;
    }

    int stage = 0;
    int lap = 0;
  };

  __device__ int depth_at(int step) const { return (span_ * s_.span_steps + step) * kStageDepth; }
  __device__ std::byte* stage_at(int stage) const {
    return reinterpret_cast<std::byte*>(&header_ + 1) + stage * stage_bytes(kRows);
  }
  __device__ Slots* slots() const { return reinterpret_cast<Slots*>(stage_at(0)); }

  template <class Visit>
  __device__ void with_box(int step, const Visit& visit) const {
    const auto row = static_cast<int>(blockIdx.y * kTileRows);
    visit({depth_at(step), p_.product.gated ? 0 : row, 0, p_.product.gated ? row / 16 : 0});
  }

  __device__ void load_weights(int step, int stage) const {
    Barrier& filled = header_.filled[stage];
    filled.arrive_expecting(stage_bytes(kRows));
    with_box(step, [&](const int (&at)[4]) { load_box(stage_at(stage), p_.weights, at, filled, s_.eviction); });
  }

  __device__ void load_input(int step, int stage) const {
    load_box(stage_at(stage) + kTileBytes, p_.input, {depth_at(step), first_row_}, header_.filled[stage]);
  }

  __device__ void multiply(float (&sums)[kRows / 2]) const {
    const int half = warp_uniform(static_cast<int>(threadIdx.x) / kWarpgroupSize);
    Cursor at;
    for (int step = 0; step < steps_; ++step, at.advance(s_.stages)) {
      const SharedTile weights(stage_at(at.stage) + half * kTileBytes / 2);
      const SharedTile input(stage_at(at.stage) + kTileBytes);
      header_.filled[at.stage].wait(at.lap);
      begin_products();
#pragma unroll
      for (int k = 0; k < kSwizzleBytes; k += 32) wgmma<T, kRows>(sums, weights + k, input + k, step + k > 0);
      commit_products();
      if (step + s_.stages >= steps_) continue;
      // The kernel is memory-bound, so releasing the stage at once is worth more than keeping wgmmas in flight.
      await_products<0>();
      if (threadIdx.x % kWarpSize == 0) header_.emptied[at.stage].arrive();
    }
    await_products<0>();
    settle(sums);
  }

  /// Split-K's reduction. The slots are divided among the cluster's threads, and each issues several remote loads
  /// before it uses any.
  template <int kMostSpans>
  __device__ void gather(const SlotColumns<T>& columns) const {
    constexpr int kPairsInBlock = kMultipliers / kSlots;
    constexpr int kAtOnce = std::max(1, std::min(kRows / 2 / kPairsInBlock, 16) / kMostSpans);
    const int pairs = ceil_div(min(kRows, p_.product.rows - first_row_), 2);
    const int stride = kPairsInBlock * s_.spans;
    for (int first = static_cast<int>(threadIdx.x / kSlots) * s_.spans + span_; first < pairs;
         first += kAtOnce * stride) {
      float4 parts[kAtOnce][kMostSpans];
#pragma unroll
      for (int i = 0; i < kAtOnce * kMostSpans; ++i) {
        const float4* slot = &slots()[min(first + i / kMostSpans * stride, pairs - 1)][threadIdx.x % kSlots];
        parts[i / kMostSpans][i % kMostSpans] = *in_block(min(i % kMostSpans, s_.spans - 1), slot);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float4 totals = columns.biases();
#pragma unroll
        for (int span = 0; span < kMostSpans; ++span) {
          if (span < s_.spans) add(totals, parts[i][span]);
        }
        const int pair = first + i * stride;
        columns.write(totals, pair < pairs ? first_row_ + 2 * pair : p_.product.rows);
      }
    }
  }

  const Params<T>& p_;
  const Schedule& s_;
  Header& header_ = shared_storage<Header>();
  int span_ = static_cast<int>(blockIdx.x) % s_.spans;
  int first_row_ = static_cast<int>(blockIdx.x) / s_.spans * kRows;
  int steps_ = min(s_.span_steps, s_.steps - span_ * s_.span_steps);
};

template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, 2) linear_streaming_kernel(const __grid_constant__ Params<T> params) {
  if constexpr (kHasWgmma) {
    const Block<T, kRows> block(params);
    if (warp_uniform(static_cast<int>(threadIdx.x)) < kMultipliers) {
      block.compute();
    } else if (is_elected()) {
      block.load();
    }
  }
}

template <class T>
auto kernel_for(int block_rows) {
  if (block_rows == kLeastBlockRows) return linear_streaming_kernel<T, kLeastBlockRows>;
  if (block_rows == 32) return linear_streaming_kernel<T, 32>;
  if (block_rows == 64) return linear_streaming_kernel<T, 64>;
  return linear_streaming_kernel<T, kMostBlockRows>;
}

Schedule schedule_for(int rows, int tiles, int steps, bool is_invariant) {
  constexpr int kLeastSpanSteps = 2;
  constexpr int kLongSpanSteps = 16;
  constexpr int kLeastSplitRows = 32;
  constexpr int kRingBytes = 108 << 10;
  constexpr int kPrefetchedBytes = 8 << 20;  // More would crowd the L2 cache.
  const int multiprocessors = traits().multiprocessors;
  Schedule s{};
  s.steps = steps;
  s.block_rows = kLeastBlockRows;
  while (s.block_rows < std::min(rows, kMostBlockRows)) s.block_rows *= 2;
  int spans = std::clamp(std::min(multiprocessors / tiles, steps / kLeastSpanSteps), 1, kMostClusterBlocks);
  // With many rows and short splits, the reduction costs more than splitting the rows and reading the weights twice.
  while (!is_invariant && spans > 1 && s.block_rows > std::max(kLeastSplitRows, 8 * (steps / spans))) {
    spans /= 2;
    s.block_rows /= 2;
  }
  // A block of 128 rows saturates its SM's bandwidth, so with a long split it gets the SM alone, and more stages.
  const bool is_heavy = s.block_rows == kMostBlockRows && steps >= kLongSpanSteps * spans;
  if (!is_invariant && is_heavy && spans == kMostLoneBlocks + 1) spans = kMostLoneBlocks;
  s.span_steps = ceil_div(steps, spans);
  s.spans = ceil_div(steps, s.span_steps);
  const auto blocks = [&] { return int64_t{tiles} * s.spans * ceil_div(rows, s.block_rows); };
  while (s.block_rows > kLeastSplitRows && 2 * blocks() <= multiprocessors) s.block_rows /= 2;
  const bool is_alone = is_heavy && s.spans <= kMostLoneBlocks && blocks() <= multiprocessors;
  s.stages = std::min({(is_alone ? 2 : 1) * kRingBytes / stage_bytes(s.block_rows), kMostStages, s.span_steps});
  s.prefetched_steps = rows <= kMostBlockRows ? kPrefetchedBytes / kTileBytes / (tiles * s.spans) : 0;
  s.eviction = rows <= s.block_rows ? Eviction::kFirst : Eviction::kNormal;
  return s;
}

class Product {
 public:
  static Refusal refusal(const ops::Linear& args, bool is_invariant) {
    constexpr int kLeastRows = 3;  // linear_mma_kernel has less latency.
    const int64_t rows = args.input.num_rows();
    if (!is_invariant && (rows < kLeastRows || rows > kMostBlockRows)) {
      return text("is for {} to {} rows", kLeastRows, kMostBlockRows);
    }
    if (!is_mappable(args.input) || !is_mappable(args.weight)) return "needs weights, and rows aligned to 16 bytes";
    const bool fits =
        args.weight.shape[0] <= kTileRows * kMaxGridHeight && std::max(rows, args.input.shape[-1]) < 1 << 30;
    return fits ? refusal_for_tensor_cores(args) : "is too large";
  }

  Product(const ops::Linear& args, bool gated, bool is_invariant) : gated_(gated) {
    const auto rows = static_cast<int>(args.input.num_rows());
    const auto tiles = static_cast<int>(ceil_div(args.weight.shape[0], kTileRows));
    s_ = schedule_for(rows, tiles, static_cast<int>(ceil_div(args.weight.shape[1], kStageDepth)), is_invariant);
    const size_t gathered_bytes = s_.spans > 1 ? sizeof(Slots) * s_.block_rows / 2 : 0;
    grid_ = {dim3(s_.spans * ceil_div(rows, s_.block_rows), tiles), kThreads,
             sizeof(Header) + std::max<size_t>(s_.stages * stage_bytes(s_.block_rows), gathered_bytes)};
    visit_half_type(args.out.dtype, [&](auto element) {
      // Products of other shapes share the kernel, and so its reservation.
      const auto kernel = kernel_for<decltype(element)>(s_.block_rows);
      reserve_shared_memory(kernel, available_shared_memory(kernel));
    });
  }

  void run(const ops::Linear& args, const Launch& launch, Activation activation = Activation::kSilu) const {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      const ProductParams<T> p(args, gated_, activation);
      const MapAxis along{p.depth, 1, kStageDepth};
      const int64_t stride = p.weight.stride;
      const auto map_of = [&](const T* data, std::initializer_list<MapAxis> axes) {
        return swizzled_map(data, args.out.dtype, axes, Fetch::kTwoLines);
      };
      const TensorMap weights =
          gated_ ? map_of(p.weight.data,
                          {along, {8, stride, 8}, {2, p.columns * stride, 2}, {p.columns / 8, 8 * stride, kSlots / 8}})
                 : map_of(p.weight.data, {along, {p.columns, stride, kTileRows}, {1, 0, 1}, {1, 0, 1}});
      const TensorMap input = map_of(p.input.data, {along, {p.rows, p.input.stride, s_.block_rows}});
      launch_clusters(kernel_for<T>(s_.block_rows), grid_, s_.spans, launch, Params<T>{weights, input, p, s_});
    });
  }

 private:
  bool gated_;
  Schedule s_{};
  Grid grid_{};
};

template <bool kInvariant>
class StreamingLinear : public Kernel<ops::Linear> {
 public:
  static constexpr std::string_view kName = "linear_streaming_kernel";
  static constexpr bool kBatchInvariant = kInvariant;

  static Refusal supports(const ops::Linear& args) { return Product::refusal(args, kInvariant); }
  explicit StreamingLinear(const ops::Linear& args) : product_(args, /*gated=*/false, kInvariant) {}
  void run(const ops::Linear& args, const Launch& launch) const { product_.run(args, launch); }

 private:
  Product product_;
};

/// The norm stays a kernel of its own, during which the weights arrive.
template <bool kInvariant>
class StreamingAddNormLinear : public Kernel<ops::AddNormLinear> {
 public:
  static constexpr std::string_view kName = "rms_norm_kernel+linear_streaming_kernel";
  static constexpr bool kBatchInvariant = kInvariant;

  static Refusal supports(const Op& args) {
    if (!args.gated || args.out.shape[-1] % 8 != 0) return "is for a multiple of 8 gates";
    return Product::refusal(args.product(), kInvariant);
  }

  explicit StreamingAddNormLinear(const Op& args) : product_(args.product(), args.gated, kInvariant) {}

  void run(const Op& args, const Launch& launch) const {
    add_and_normalize(args.norm(), args.gemma_norm, launch);
    product_.run(args.product(), launch, activation_named(args.activation));
  }

 private:
  Product product_;
};

}  // namespace

void add_linear_wgmma_streaming(Registry& registry) {
  registry.add_native<StreamingLinear<false>, StreamingAddNormLinear<false>>(kDevice);
}

void add_linear_wgmma_invariant(Registry& registry) {
  registry.add_native<StreamingLinear<true>, StreamingAddNormLinear<true>>(kDevice);
}

}  // namespace tenon::cuda
