#include "providers/cuda/nvidia/linear_mma.cuh"
#include "providers/cuda/nvidia/linear_spans.h"

// Batch-invariant GEMM for many rows, which replaces cuBLASLt under `deterministic` on cards without wgmma. A block
// computes a square tile of the output, one span after another (linear_spans.h), with a multistage cp.async pipeline
// through shared memory.
namespace tenon::cuda {
namespace {

constexpr int kMostSkinnyRows = 16;
// With fewer rows, much of a large square would be empty.
constexpr int kLeastLargeRows = 512;

constexpr int kRowChunks = kSpanStepDepth * 2 / kWideBytes;

template <int kSideOfSquare, int kWarpsAcross, int kStagesInRing>
struct Tiling {
  static constexpr int kSide = kSideOfSquare;
  static constexpr int kStages = kStagesInRing;
  static constexpr int kThreads = 2 * kWarpsAcross * kWarpSize;
  static constexpr int kWarpRows = kSide / 2;
  static constexpr int kWarpColumns = kSide / kWarpsAcross;

  /// One step of K: the tile's activations, then its weights. The swizzle avoids bank conflicts.
  struct Stage {
    __device__ uint4* at(int operand, int row, int chunk) { return &chunks[operand][row][chunk ^ row % kRowChunks]; }

    uint4 chunks[2][kSide][kRowChunks];
  };
  static constexpr size_t kSharedBytes = sizeof(Stage) * kStages;
};

// A warp holds two sets of accumulators, the current span's and the total, which limits its tile to 64 x 32.
using Large = Tiling<128, 4, 3>;
using Medium = Tiling<64, 2, 4>;
using Small = Tiling<32, 2, 8>;

/// Copies a tile's steps of K to shared memory, one after another. Zeros follow the last.
template <class T, class Tiles>
class StepLoader {
 public:
  __device__ StepLoader(const ProductParams<T>& p, int first_row, int first_column)
      : depth_(p.depth), rows_(p.rows - first_row) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      // Nothing is written for rows and columns past the end.
      sources_[0][i] = p.input[min(first_row + row(i), p.rows - 1)];
      sources_[1][i] = p.weight[min(first_column + row(i), p.columns - 1)];
    }
  }

  __device__ void load_next(typename Tiles::Stage& stage) {
    const bool exists = k_ < depth_;
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      // Missing rows are zero-filled. If they repeated the last row, all blocks would contend for one line of L2.
      const bool is_read = exists && (i % 2 == 1 || row(i / 2) < rows_);
      copy_async(stage.at(i % 2, row(i / 2), chunk()), sources_[i % 2][i / 2] + (exists ? k_ : 0), is_read);
    }
    k_ += kSpanStepDepth;
    commit_copies();
  }

 private:
  static constexpr int kRowsInPass = Tiles::kThreads / kRowChunks;
  static constexpr int kPasses = Tiles::kSide / kRowsInPass;

  __device__ static int row(int pass) { return pass * kRowsInPass + static_cast<int>(threadIdx.x) / kRowChunks; }
  __device__ static int chunk() { return static_cast<int>(threadIdx.x) % kRowChunks; }

  const T* sources_[2][kPasses];
  int depth_;
  int rows_;
  int k_ = chunk() * WidePack<T>::kSize;
};

/// One warp's accumulators.
template <class T, class Tiles>
class WarpSums {
 public:
  __device__ WarpSums(int first_row, int first_column) : first_row_(first_row), first_column_(first_column) {}

  __device__ void multiply(typename Tiles::Stage& stage) {
    const int lane = lane_index();
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; chunk += 2) {
      uint32_t weights[kColumnTiles / 2][4];
#pragma unroll
      for (int n = 0; n < kColumnTiles / 2; ++n) {
        load_matrices<false>(weights[n],
                             stage.at(1, warp_column() + 16 * n + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
      }
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        uint32_t inputs[4];
        load_matrices<false>(inputs, stage.at(0, warp_row() + 16 * m + lane % 16, chunk + lane / 16));
#pragma unroll
        for (int n = 0; n < kColumnTiles; ++n) {
          mma<T>(span_[m][n], inputs, weights[n / 2][n % 2 * 2], weights[n / 2][n % 2 * 2 + 1]);
        }
      }
    }
  }

  __device__ void end_span() {
    for_each_sum([&](int m, int n, int i) {
      total_[m][n][i] += span_[m][n][i];
      span_[m][n][i] = 0;
    });
  }

  __device__ void store(const ProductParams<T>& p) {
    for_each_sum([&](int m, int n, int i) {
      if (p.bias != nullptr) total_[m][n][i] += static_cast<float>(p.bias[min(column_of(n, i), p.columns - 1)]);
    });
    for_each_sum([&](int m, int n, int i) {
      const int row = first_row_ + warp_row() + 16 * m + i / 2 * 8 + group();
      if (i % 2 == 1 || row >= p.rows || column_of(n, i) >= p.columns) return;
      T* target = p.out[row] + column_of(n, i);
      const bool has_pair = column_of(n, i + 1) < p.columns;
      if (has_pair && reinterpret_cast<uintptr_t>(target) % sizeof(uint32_t) == 0) {
        *reinterpret_cast<uint32_t*>(target) = pack_pair<T>(total_[m][n][i], total_[m][n][i | 1]);
        return;
      }
      target[0] = static_cast<T>(total_[m][n][i]);
      if (has_pair) target[1] = static_cast<T>(total_[m][n][i | 1]);
    });
  }

 private:
  static constexpr int kRowTiles = Tiles::kWarpRows / 16;
  static constexpr int kColumnTiles = Tiles::kWarpColumns / 8;

  template <class Visit>
  __device__ static void for_each_sum(const Visit& visit) {
#pragma unroll
    for (int each = 0; each < kRowTiles * kColumnTiles * 4; ++each) {
      visit(each / 4 / kColumnTiles, each / 4 % kColumnTiles, each % 4);
    }
  }

  __device__ static int warp_row() { return static_cast<int>(threadIdx.x) / kWarpSize % 2 * Tiles::kWarpRows; }
  __device__ static int warp_column() { return static_cast<int>(threadIdx.x) / kWarpSize / 2 * Tiles::kWarpColumns; }
  __device__ static int group() { return lane_index() / 4; }
  __device__ static int quad_lane() { return static_cast<int>(threadIdx.x) % 4; }
  __device__ int column_of(int n, int i) const {
    return first_column_ + warp_column() + 8 * n + 2 * quad_lane() + i % 2;
  }

  int first_row_;
  int first_column_;
  float span_[kRowTiles][kColumnTiles][4] = {};
  float total_[kRowTiles][kColumnTiles][4] = {};
};

template <class T, class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads)
    linear_mma_tiled_kernel(const __grid_constant__ ProductParams<T> p, const Spans spans) {
  extern __shared__ __align__(kLineBytes) uint4 ring_memory[];
  const auto stage_of = [&](int step) -> auto& {
    return reinterpret_cast<typename Tiles::Stage*>(ring_memory)[step % Tiles::kStages];
  };
  // Neighbouring blocks share their weights.
  const int first_row = static_cast<int>(blockIdx.x) * Tiles::kSide;
  const int first_column = static_cast<int>(blockIdx.y) * Tiles::kSide;
  await_earlier_kernels();

  StepLoader<T, Tiles> loader(p, first_row, first_column);
  for (int step = 0; step < Tiles::kStages - 1; ++step) loader.load_next(stage_of(step));
  WarpSums<T, Tiles> sums(first_row, first_column);
  for (int step = 0; step < spans.total_steps;) {
    for (const int end = min(step + spans.steps, spans.total_steps); step < end; ++step) {
      await_copy_groups<Tiles::kStages - 2>();
      __syncthreads();  // This stage has arrived, and every warp is done with the one before it.
      loader.load_next(stage_of(step + Tiles::kStages - 1));
      sums.multiply(stage_of(step));
    }
    sums.end_span();
  }
  await_copies();
  sums.store(p);
}

struct TiledLinear : Kernel<ops::Linear> {
  static constexpr std::string_view kName = "linear_mma_tiled_kernel";

  static Refusal supports(const Op& args) {
    if (args.input.num_rows() <= kMostSkinnyRows) return text("is for more than {} rows", kMostSkinnyRows);
    if (args.weight.numel() == 0) return "needs weights";
    const bool fits = args.input.num_rows() < 1 << 30 && args.weight.shape[0] <= Medium::kSide * kMaxGridHeight;
    Refusal refusal = fits ? refusal_for_tensor_cores(args) : "is too large";
    if (refusal) return refusal;
    visit_kernel(args, [&](auto kernel, const Grid& grid, const auto& /*params*/) {
      refusal = refusal_for_shared_memory(kernel, grid.shared_bytes);
    });
    return refusal;
  }

  explicit TiledLinear(const Op& args) {
    visit_kernel(args, [](auto kernel, const Grid& grid, const auto& /*params*/) {
      reserve_shared_memory(kernel, grid.shared_bytes);
    });
  }

  static void run(const Op& args, const Launch& launch) {
    visit_kernel(args, [&](auto kernel, const Grid& grid, const auto& params) {
      launch_kernel(kernel, grid, launch, params, spans_for(args.weight));
    });
  }

  /// Takes the largest tile that still gives two thirds of the SMs a block.
  template <class Visitor>
  static void visit_kernel(const Op& args, const Visitor& visitor) {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      const ProductParams<T> params(args, /*is_gated=*/false);
      const auto take_if_busy = [&](auto tiles, int64_t least_blocks) {
        using Tiles = decltype(tiles);
        const dim3 blocks(ceil_div(params.rows, Tiles::kSide), ceil_div(params.columns, Tiles::kSide));
        if (int64_t{blocks.x} * blocks.y < least_blocks) return false;
        visitor(linear_mma_tiled_kernel<T, Tiles>, Grid{blocks, Tiles::kThreads, Tiles::kSharedBytes}, params);
        return true;
      };
      const int64_t most = 2 * traits().multiprocessors / 3;
      if (params.rows >= kLeastLargeRows && take_if_busy(Large(), most)) return;
      if (!take_if_busy(Medium(), most)) take_if_busy(Small(), 0);
    });
  }
};

}  // namespace

void add_linear_mma_tiled(Registry& registry) { registry.add_native<TiledLinear>(kDevice); }

}  // namespace tenon::cuda
