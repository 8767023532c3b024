#include "ops/fused/add_norm_linear.h"
#include "providers/cuda/norm.cuh"
#include "providers/cuda/nvidia/cluster.cuh"
#include "providers/cuda/nvidia/product_wgmma.cuh"

// GEMM for prefill on Hopper, on the persistent main loop of product_wgmma.cuh. The gated form applies its activation
// in the epilogue, so the gate and up projections are never written to memory.
//
// A cluster of two blocks takes adjacent tiles of rows and the same weights. Each block loads half of those weights and
// multicasts them to both by TMA. The saved L2 reads matter in a long prefill, which runs at the card's power limit.
namespace tenon::cuda {
namespace {

using namespace wgmma_product;

constexpr int kClusterBlocks = 2;
constexpr int kClusterRows = kClusterBlocks * kRows;
/// Tile rasterisation: clusters go down this many tiles before they go across, so that the activations stay in L2.
[[maybe_unused]] constexpr int kBandHeight = 8;

struct Params {
  TensorMap input;
  TensorMap weights;
  void* out;
  int64_t out_stride;
  int rows;
  int columns;
  int depth;
  Activation activation;
};

/// Calls `visit(first row, first column)` for this block's share.
template <bool kGated, class Visit>
__device__ void for_each_tile(const Params& p, const Visit& visit) {
  constexpr int kColumns = tile_columns(kGated);
  const int down = ceil_div(p.rows, kClusterRows);
  const int across = ceil_div(p.columns, kColumns);
  const int own_row = static_cast<int>(blockIdx.x % kClusterBlocks) * kRows;
  const auto clusters = static_cast<int>(gridDim.x / kClusterBlocks);
  for (auto index = static_cast<int>(blockIdx.x / kClusterBlocks); index < down * across; index += clusters) {
    const int band_start = index / (kBandHeight * across) * kBandHeight;
    const int height = min(kBandHeight, down - band_start);
    const int in_band = index - band_start * across;
    visit((band_start + in_band % height) * kClusterRows + own_row, in_band / height * kColumns);
  }
}

template <bool kGated>
__device__ void feed(const Params& p, Shared& shared) {
  const auto half = static_cast<int>(blockIdx.x % kClusterBlocks);
  const int weight_offset = half * (kGated ? p.columns : kHalfWeightRows);
  unsigned step = 0;
  for_each_tile<kGated>(p, [&](int row, int column) {
    for (int k = 0; k < steps_for(p.depth) * kStepDepth; k += kStepDepth, ++step) {
      Stage& stage = shared.stages[step % kStages];
      Barrier& full = shared.ring.await_empty(step);
      full.arrive_expecting(sizeof stage);
      load_box(stage.input, p.input, {k, row}, full);
      load_box_for_cluster<kClusterBlocks>(stage.weights[half], p.weights, {k, column + weight_offset}, full);
    }
  });
}

template <class T, bool kGated>
__device__ void multiply(const Params& p, Shared& shared) {
  Consumer<T, kGated, kClusterBlocks> consumer(shared, p.depth, p.activation);
  for_each_tile<kGated>(p, [&](int first_row, int column) {
    consumer.start();
    Target<T> target{p.columns - column};
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + consumer.row(half);
      if (row < p.rows) target.rows[half] = static_cast<T*>(p.out) + row * p.out_stride + column;
    }
    consumer.finish(target);
  });
  consumer.flush();
}

template <class T, bool kGated>
__global__ void TENON_CLUSTER_OF(kClusterBlocks) __launch_bounds__(kThreads, 1)
    linear_wgmma_kernel(const __grid_constant__ Params p) {
  if constexpr (kHasWgmma) {
    auto& shared = shared_storage<Shared>();
    if (threadIdx.x == 0) {
      shared.ring.init(1, kClusterBlocks * kConsumerWarps);
      prefetch_map(p.input);
      prefetch_map(p.weights);
    }
    sync_cluster();
    await_earlier_kernels();
    const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);
    if (warp < kWarpgroupWarps) {
      release_registers<kProducerRegisters>();
      if (warp == 0 && is_elected()) feed<kGated>(p, shared);
      __syncwarp();
      sync_cluster();  // The other block may still signal this one's barriers.
    } else {
      claim_registers<kConsumerRegisters>();
      multiply<T, kGated>(p, shared);
      sync_cluster();
    }
  }
}

TensorMap matrix_map(const Tensor& matrix, int box_rows) {
  return swizzled_map(matrix.data(), matrix.dtype,
                      {{matrix.shape[1], 1, kStepDepth}, {matrix.shape[0], matrix.strides[0], box_rows}});
}

/// cuBLASLt has tiles of many sizes, and wins where wave quantisation wastes much of this kernel's one size, unless K
/// is so small that launch overhead dominates. The gated form can afford more waste, since it saves a kernel.
bool suits_tiles(const ops::Linear& args, bool gated) {
  constexpr int64_t kLeastRows = kClusterRows + 1;
  const double least_fill = gated ? 0.8 : 0.93;
  const int64_t rows = args.out.shape[0];
  const int64_t tiles =
      ceil_div(rows, kClusterRows) * kClusterBlocks * ceil_div(args.out.shape[1], tile_columns(gated));
  const auto room = static_cast<double>(round_up(tiles, traits().multiprocessors) * kRows * tile_columns(gated));
  const bool is_shallow = args.input.shape[1] <= (kLeastSteps + 1) * kStepDepth;
  return rows >= kLeastRows && (is_shallow || static_cast<double>(args.out.numel()) >= least_fill * room);
}

template <bool kGated>
struct WgmmaProduct : Kernel<ops::Linear> {
  static Refusal supports(const Op& args) {
    if (args.out.dtype == DType::kFloat32) return "is for float16 and bfloat16";
    if (args.bias || args.input.rank() != 2) return "is for a matrix of rows, with no bias";
    if (!is_mappable(args.input) || !is_mappable(args.weight) || !have_wide_rows(args.out)) {
      return "needs weights, and rows aligned to 16 bytes";
    }
    return suits_tiles(args, kGated) ? Refusal() : "would leave much of the GPU idle";
  }

  explicit WgmmaProduct(const Op& args) {
    visit_half_type(args.out.dtype, [](auto element) {
      reserve_shared_memory(linear_wgmma_kernel<decltype(element), kGated>, sizeof(Shared));
    });
  }

  static void run(const Op& args, const Launch& launch, Activation activation = Activation::kSilu) {
    const Params params{matrix_map(args.input, kRows),
                        matrix_map(args.weight, kHalfWeightRows),
                        args.out.data(),
                        args.out.strides[0],
                        static_cast<int>(args.out.shape[0]),
                        static_cast<int>(args.out.shape[1]),
                        static_cast<int>(args.input.shape[1]),
                        activation};
    visit_half_type(args.out.dtype, [&](auto element) {
      launch_kernel(linear_wgmma_kernel<decltype(element), kGated>, whole_gpu(sizeof(Shared), kClusterBlocks), launch,
                    params);
    });
  }
};

struct WgmmaLinear : WgmmaProduct<false> {
  static constexpr std::string_view kName = "linear_wgmma_kernel";
  /// The kernels for fewer rows sum in another order.
  static constexpr bool kBatchInvariant = false;

  using WgmmaProduct::WgmmaProduct;
};

class WgmmaAddNormLinear : public Kernel<ops::AddNormLinear> {
 public:
  static constexpr std::string_view kName = "rms_norm_kernel+linear_wgmma_kernel";
  static constexpr bool kBatchInvariant = false;

  static Refusal supports(const Op& args) {
    return args.gated ? WgmmaProduct<true>::supports(args.product()) : "is for a gated product";
  }

  explicit WgmmaAddNormLinear(const Op& args) : product_(args.product()) {}

  void run(const Op& args, const Launch& launch) const {
    add_and_normalize(args.norm(), args.gemma_norm, launch);
    product_.run(args.product(), launch, activation_named(args.activation));
  }

 private:
  WgmmaProduct<true> product_;
};

}  // namespace

void add_linear_wgmma(Registry& registry) { registry.add_native<WgmmaLinear, WgmmaAddNormLinear>(kDevice); }

}  // namespace tenon::cuda
