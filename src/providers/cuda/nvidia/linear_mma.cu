#include "ops/fused/add_norm_linear.h"
#include "providers/cuda/norm.cuh"
#include "providers/cuda/nvidia/linear_mma.cuh"
#include "providers/cuda/tickets.h"

// Skinny GEMM for decode, which is bound by reading the weights. A block computes 8 to 24 output columns, and its 8
// warps split K (the chains of linear_mma.cuh) and reduce through shared memory. Weights are loaded from global memory
// straight into mma fragments. Under PDL, the first loads are issued before the wait for the previous kernel.
//
// add_norm_linear_kernel also fuses the residual add and RMSNorm before the GEMM, and the gated activation after it.
namespace tenon::cuda {
namespace {

constexpr int kWarps = kChains;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileColumns = 8;
constexpr int kLoadsInFlight = 8;
constexpr int kLeastDeep = 4096;
/// The 16-byte loads that a thread keeps in flight if K is at least kLeastDeep. Two blocks then use most of an SM's
/// registers.
constexpr int deep_loads(int tiles) { return tiles == 1 ? 16 : 12; }
static_assert(kThreads == kNormThreads, "fused and separate norms must sum in the same order");

// In the fused kernel every block computes the norm redundantly, which only pays for very few rows.
constexpr int kMostFusedRows = 2;
constexpr int kFusedBlocksAtOnce = 3;  // On an SM.
constexpr int kMostFusedBytes = 36 << 10;
constexpr int kSharedRowPadding = 32;  // Puts neighbouring rows in different banks.

template <class T>
struct Params : ProductParams<T> {
  explicit Params(const ops::AddNormLinear& args)
      : Params(args.product(), args.gated, activation_named(args.activation)) {}

  explicit Params(const ops::Linear& args, bool is_gated = false, Activation of_gates = Activation::kSilu)
      : ProductParams<T>(args, is_gated, of_gates) {
    // Prefetching larger weights into L2 evicts more than it gains.
    constexpr int64_t kMostPrefetchedBytes = 14 << 20;
    const int64_t most_bytes = std::min<int64_t>(kMostPrefetchedBytes, traits().l2_bytes / 3);
    if (args.weight.bytes() > most_bytes) prefetched_steps = is_deep() ? 1 : 0;
  }

  /// Whether a block of two tiles loads all its weights at the start.
  bool is_shallow() const { return this->depth <= kLoadsInFlight / 2 * kStepDepth; }
  bool is_deep() const { return this->depth >= kLeastDeep; }

  int prefetched_steps = kLoadsInFlight;  ///< Prefetched to L2, beyond those that are loaded at the start.
  unsigned early_blocks = kFusedBlocksAtOnce * traits().multiprocessors;
};

/// One block's share of the product, kRows by kTiles * 8.
template <class T, int kRows, int kTiles, int kLoads = kLoadsInFlight>
class BlockProduct {
 public:
  /// Starts loading weights, and waits for earlier kernels.
  __device__ explicit BlockProduct(const Params<T>& params) : p_(params) {
    if (!p_.immutable_weight) await_earlier_kernels();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      weight_rows_[tile] = p_.weight[weight_row(tile, group_)];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) load_weights(step, tile, first_k_ + step * kStepDepth);
    }
    if (threadIdx.x < kTiles * kTileColumns && blockIdx.x < p_.early_blocks)
      prefetch_row(static_cast<int>(threadIdx.x));
    if (p_.immutable_weight) await_earlier_kernels();
  }

  template <bool kIsShallow = false>
  __device__ void run(const Matrix<T>& input) {
    float sums[kRowTiles][kTiles][4] = {};
    for (int round = 0; round < (kIsShallow ? 1 : p_.depth); round += kSteps * kStepDepth) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int k = round + step * kStepDepth + first_k_;
#pragma unroll
        for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
          const uint4 upper = load_input(input, 16 * row_tile, k);
          const uint4 lower = kRows > 8 ? load_input(input, 16 * row_tile + 8, k) : uint4{};
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) {
            multiply_turn<T>(sums[row_tile][tile], upper, lower, weights_[step][tile]);
          }
        }
#pragma unroll
        for (int tile = 0; tile < (kIsShallow ? 0 : kTiles); ++tile) load_weights(step, tile, k + kSteps * kStepDepth);
      }
    }
    finish(sums);
  }

 private:
  static constexpr int kSteps = kLoads / kTiles;
  static constexpr int kRowTiles = ceil_div(kRows, 16);

  __device__ int first_row() const { return static_cast<int>(blockIdx.y) * kRows; }

  __device__ int column(int tile, int i) const {
    return static_cast<int>(p_.gated ? blockIdx.x : blockIdx.x * kTiles + tile) * kTileColumns + i;
  }

  /// Columns past the end repeat the last, and are not written.
  __device__ int weight_row(int tile, int i) const {
    return min(column(tile, i), p_.columns - 1) + (p_.gated ? tile * p_.columns : 0);
  }

  __device__ void load_weights(int step, int tile, int k) {
    weights_[step][tile] = k < p_.depth ? load_streaming(weight_rows_[tile] + k) : uint4{};
  }

  __device__ void prefetch_row(int row_in_block) const {
    constexpr int kLoaded = kSteps * kStepDepth;
    const int depth = min(min(p_.prefetched_steps, kSteps) * kStepDepth, p_.depth - kLoaded);
    const T* row = p_.weight[weight_row(row_in_block / kTileColumns, row_in_block % kTileColumns)];
    if (depth > 0) prefetch_to_l2(row + kLoaded, depth * static_cast<int>(sizeof(T)));
  }

  __device__ uint4 load_input(const Matrix<T>& input, int row_in_block, int k) const {
    const int row = first_row() + row_in_block + group_;
    return row < p_.rows && k < p_.depth ? *reinterpret_cast<const uint4*>(input[row] + k) : uint4{};
  }

  __device__ void finish(const float (&sums)[kRowTiles][kTiles][4]) const {
    __shared__ float2 of_warp[kWarps][kTiles][kRows][kTileColumns / 2];
#pragma unroll
    for (int eighth = 0; eighth < kRows / 8; ++eighth) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const float* pair = &sums[eighth / 2][tile][eighth % 2 * 2];
        of_warp[threadIdx.x / kWarpSize][tile][8 * eighth + group_][threadIdx.x % 4] = {pair[0], pair[1]};
      }
    }
    __syncthreads();

    const auto row = static_cast<int>(threadIdx.x / kTileColumns);
    const auto i = static_cast<int>(threadIdx.x % kTileColumns);
    if (row >= kRows || first_row() + row >= p_.rows) return;
    float results[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      results[tile] = p_.bias != nullptr ? static_cast<float>(p_.bias[weight_row(tile, i)]) : 0;
#pragma unroll
      for (const auto& partial : of_warp) results[tile] += reinterpret_cast<const float*>(partial[tile][row])[i];
    }
    if (p_.gated) results[0] = gated<T>(p_.activation, round_to<T>(results[0]), round_to<T>(results[kTiles - 1]));
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (column(tile, i) >= p_.columns || (p_.gated && tile > 0)) break;
      p_.out[first_row() + row][column(tile, i)] = static_cast<T>(results[tile]);
    }
  }

  const Params<T>& p_;
  int group_ = static_cast<int>(threadIdx.x % kWarpSize / 4);
  int first_k_ = static_cast<int>(threadIdx.x / kWarpSize * 4 + threadIdx.x % 4) * kLaneDepth;
  const T* weight_rows_[kTiles];
  uint4 weights_[kSteps][kTiles];
};

template <class T, int kRows, int kTiles, int kLoads = kLoadsInFlight>
__global__ void __launch_bounds__(kThreads, 2) linear_mma_kernel(const __grid_constant__ Params<T> params) {
  BlockProduct<T, kRows, kTiles, kLoads>(params).run(params.input);
}

/// With no loop to keep loads in flight, it takes more blocks to an SM to keep memory busy.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) linear_mma_shallow_kernel(const __grid_constant__ Params<T> params) {
  BlockProduct<T, 8, 2>(params).template run<true>(params.input);
}

template <class T>
struct NormParams {
  Matrix<T> residual;
  const T* weight;
  float epsilon;
  bool adds_one;
  unsigned* readers;  ///< Zero between launches.
};

// The operator updates input and residual in place, yet every block reads them. So the grid has one extra block, the
// last, which spins until the others have counted themselves done with reading, and then writes both. With three tiles,
// the register cap lets two blocks share an SM with one of the attention kernel, so that PDL can start it early.
template <class T, int kTiles>
__global__ void __maxnreg__(kTiles == 2 ? 80 : 96)
    add_norm_linear_kernel(const __grid_constant__ Params<T> p, const NormParams<T> norm) {
  using P = WidePack<T>;
  extern __shared__ uint4 shared_rows[];
  const Matrix<T> normalized(reinterpret_cast<T*>(shared_rows), p.depth + kSharedRowPadding);
  BlockProduct<T, 8, kTiles, kTiles * kLoadsInFlight / 2> product(p);
  for (int row = 0; row < p.rows; ++row) {
    normalize_row<P, T>(normalized[row], nullptr, p.input[row], norm.residual[row], norm.weight, p.depth, norm.epsilon,
                        norm.adds_one);
  }
  __syncthreads();

  if (blockIdx.x + 1 < gridDim.x) {
    if (threadIdx.x == 0) atomicAdd(norm.readers, 1);
    product.run(normalized);
    return;
  }
  if (threadIdx.x == 0) {
    volatile unsigned* readers = norm.readers;
    while (*readers != blockIdx.x) {
    }
    *readers = 0;
  }
  __syncthreads();
  for (int row = 0; row < p.rows; ++row) {
    for (auto i = static_cast<int>(threadIdx.x) * P::kSize; i < p.depth; i += kThreads * P::kSize) {
      add_packs(P::load(p.input[row] + i), P::load(norm.residual[row] + i)).store(norm.residual[row] + i);
      P::load(normalized[row] + i).store(p.input[row] + i);
    }
  }
}

struct MmaLinear : Kernel<ops::Linear> {
  static constexpr std::string_view kName = "linear_mma_kernel";
  static constexpr int kMostBlockRows = kThreads / kTileColumns;

  static Refusal supports(const Op& args) {
    return args.input.num_rows() > kMostBlockRows * kMaxGridHeight ? "has too many rows"
                                                                   : refusal_for_tensor_cores(args);
  }

  static void run(const Op& args, const Launch& launch) {
    visit_half_type(args.out.dtype, [&](auto element) {
      const Params<decltype(element)> params(args);
      if (params.rows <= 8) return run_rows<8>(params, launch);
      if (params.rows <= 16) return run_rows<16>(params, launch);
      run_rows<kMostBlockRows>(params, launch);
    });
  }

  template <int kRows, class T>
  static void run_rows(const Params<T>& params, const Launch& launch) {
    // Two tiles of columns halve the reads of the input, and are used if that still leaves a block for every SM.
    int tiles = params.columns >= 2 * kTileColumns * traits().multiprocessors ? 2 : 1;
    // Three spare a short second wave, whose few blocks could not keep memory busy.
    if (kRows == 8 && ceil_div(params.columns, 2 * kTileColumns * traits().multiprocessors) == 3) tiles = 3;
    const dim3 blocks(ceil_div(params.columns, tiles * kTileColumns), ceil_div(params.rows, kRows));
    auto kernel = tiles == 2 ? linear_mma_kernel<T, kRows, 2> : linear_mma_kernel<T, kRows, 1>;
    if constexpr (kRows == 8) {
      if (params.is_deep()) {
        kernel =
            tiles == 2 ? linear_mma_kernel<T, kRows, 2, deep_loads(2)> : linear_mma_kernel<T, kRows, 1, deep_loads(1)>;
      }
      if (tiles == 3) kernel = linear_mma_kernel<T, kRows, 3, deep_loads(3)>;
      if (tiles == 2 && params.is_shallow()) kernel = linear_mma_shallow_kernel<T>;
    }
    prefer(kernel, Carveout::kOneOrTwoRows);
    launch_kernel(kernel, {blocks, kThreads}, launch, params);
  }
};

unsigned blocks_for(const ops::AddNormLinear& args) {
  return ceil_div(args.out.shape[-1], args.gated ? kTileColumns : 2 * kTileColumns);
}

/// For grids of several waves, in which the fused kernel would repeat the norm in each wave.
struct NormThenLinear : Kernel<ops::AddNormLinear> {
  static constexpr std::string_view kName = "rms_norm_kernel+linear_mma_kernel";

  static Refusal supports(const Op& args) {
    if (args.input.num_rows() > kMostFusedRows) return text("is for at most {} rows", kMostFusedRows);
    if (blocks_for(args) <= unsigned{kFusedBlocksAtOnce} * traits().multiprocessors) return "is for more columns";
    return MmaLinear::supports(args.product());
  }

  static void run(const Op& args, const Launch& launch) {
    add_and_normalize(args.norm(), args.gemma_norm, launch);
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      const Params<T> params(args);
      const auto kernel = params.is_shallow() ? linear_mma_shallow_kernel<T> : linear_mma_kernel<T, 8, 2>;
      prefer(kernel, Carveout::kOneOrTwoRows);
      launch_kernel(kernel, {blocks_for(args), kThreads}, launch, params);
    });
  }
};

class AddNormLinear : public Kernel<ops::AddNormLinear> {
 public:
  static constexpr std::string_view kName = "add_norm_linear_kernel";

  static Refusal supports(const Op& args) {
    if (args.input.num_rows() > kMostFusedRows || shared_bytes(args) > kMostFusedBytes) {
      return text("is for at most {} rows of {} bytes together", kMostFusedRows, kMostFusedBytes);
    }
    if (args.weight.numel() == 0) return "needs weights";
    if (!have_wide_rows(args.residual, args.norm_weight)) return "needs rows aligned to 16 bytes";
    return MmaLinear::supports(args.product());
  }

  explicit AddNormLinear(const Op& /*args*/) : readers_(1) {}

  void run(const Op& args, const Launch& launch) const {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      const Params<T> params(args);
      const NormParams<T> norm{Matrix<T>(args.residual), args.norm_weight.data<T>(), static_cast<float>(args.epsilon),
                               args.gemma_norm, readers_.data()};
      const bool takes_three = !args.gated && params.is_deep() && blocks_for(args) > 2U * traits().multiprocessors;
      const auto kernel = takes_three ? add_norm_linear_kernel<T, 3> : add_norm_linear_kernel<T, 2>;
      const unsigned blocks = takes_three ? ceil_div(params.columns, 3 * kTileColumns) : blocks_for(args);
      prefer(kernel, Carveout::kOneOrTwoRows);
      launch_kernel(kernel, {blocks + 1, kThreads, shared_bytes(args)}, launch, params, norm);
    });
  }

 private:
  static size_t shared_bytes(const Op& args) {
    return args.input.num_rows() * (args.input.shape[-1] + kSharedRowPadding) * size_of(args.input.dtype);
  }

  Tickets readers_;
};

}  // namespace

void add_linear_mma(Registry& registry) {
  for (Provider provider : {native_provider<MmaLinear>(kDevice), native_provider<NormThenLinear>(kDevice),
                            native_provider<AddNormLinear>(kDevice)}) {
    provider.batch_invariant = !traits().has_wgmma;  // There, products of more rows sum in another order.
    registry.add(std::move(provider));
  }
}

}  // namespace tenon::cuda
