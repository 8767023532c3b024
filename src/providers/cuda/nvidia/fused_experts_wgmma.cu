#include "providers/cuda/experts.cuh"
#include "providers/cuda/nvidia/product_wgmma.cuh"

// The experts' products for many tokens on Hopper. The copy engine brings the weights, and the first warpgroup gathers
// a tile's rows. Blocks that run together share a tile's rows and an expert's weights through the L2 cache.
namespace tenon::cuda {
namespace {

using namespace wgmma_product;

/// Below this many rows for an expert, the weights' bytes set the time, and smaller blocks stream them as well.
constexpr int kLeastMeanRows = 12;

/// Calls `visit(tile, first column)` for this block's share.
template <class T, int kParts, class Visit>
__device__ void for_each_tile(const ExpertProduct<T, kParts>& p, const Visit& visit) {
  constexpr int kColumns = tile_columns(kParts == 2);
  const int across = ceil_div(p.columns, kColumns);
  const auto tile_at = [&](int index) { return index / across < p.num_tiles ? p.tiles[index / across] : Tile{}; };
  Tile next = tile_at(static_cast<int>(blockIdx.x));
  for (auto index = static_cast<int>(blockIdx.x); index < p.num_tiles * across; index += static_cast<int>(gridDim.x)) {
    const Tile tile = next;
    next = tile_at(index + static_cast<int>(gridDim.x));
    if (warp_uniform(tile.rows) > 0) visit(tile, index % across * kColumns);
  }
}

template <class T, int kParts>
__device__ void feed(const ExpertProduct<T, kParts>& p, const TensorMap& weights, Shared& shared) {
  constexpr int kRowsInPass = kWarpgroupSize / 8;
  constexpr int kPasses = kRows / kRowsInPass;
  const auto chunk = static_cast<int>(threadIdx.x % 8);
  const auto first_row = static_cast<int>(threadIdx.x / 8);
  const bool is_first_warp = warp_uniform(static_cast<int>(threadIdx.x)) == 0;
  unsigned step = 0;
  for_each_tile(p, [&](const Tile& tile, int column) {
    unsigned sources[kPasses];  // In chunks of 16 bytes, to spare registers.
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int choice = p.sorted_choices[tile.first + min(first_row + pass * kRowsInPass, tile.rows - 1)];
      sources[pass] = static_cast<unsigned>((p.input_row(choice) - p.input) / 8);
    }
    const int second_column = column + (kParts == 2 ? p.columns : kHalfWeightRows);
    for (int k = 0; k < steps_for(p.depth) * kStepDepth; k += kStepDepth, ++step) {
      Stage& stage = shared.stages[step % kStages];
      Barrier& full = shared.ring.await_empty(step);
      if (is_first_warp && is_elected()) {
        full.arrive_expecting(sizeof stage.weights);
        load_box(stage.weights[0], weights, {k, column, tile.expert}, full);
        load_box(stage.weights[1], weights, {k, second_column, tile.expert}, full);
      }
      const bool is_inside = k + 8 * chunk < p.depth;
      const auto* input = reinterpret_cast<const uint4*>(p.input + (is_inside ? k + 8 * chunk : 0));
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        copy_async(&stage.input[swizzled(first_row, chunk) + pass * kRowsInPass * kSwizzleBytes], input + sources[pass],
                   is_inside && first_row + pass * kRowsInPass < tile.rows);
      }
      full.arrive_after_copies();
    }
  });
  await_copies();
}

template <class T, int kParts>
__device__ void multiply(const ExpertProduct<T, kParts>& p, Shared& shared) {
  Consumer<T, kParts == 2> consumer(shared, p.depth);
  for_each_tile(p, [&](const Tile& tile, int column) {
    if (consumer.first_row() >= warp_uniform(tile.rows)) return consumer.skip();
    int choices[2];
    for (int half = 0; half < 2; ++half)
      choices[half] = p.sorted_choices[tile.first + min(consumer.row(half), tile.rows - 1)];
    consumer.start();
    Target<T> target{p.columns - column};
    for (int half = 0; half < 2; ++half) {
      if (consumer.row(half) < tile.rows) target.rows[half] = p.out + int64_t{choices[half]} * p.columns + column;
      if (p.scaled) target.scales[half] = p.scales.data[choices[half]];
    }
    consumer.finish(target);
  });
  consumer.flush();
}

template <class T, int kParts>
__global__ void __launch_bounds__(kThreads, 1) experts_wgmma_kernel(const __grid_constant__ ExpertProduct<T, kParts> p,
                                                                    const __grid_constant__ TensorMap weights) {
  if constexpr (kHasWgmma) {
    auto& shared = shared_storage<Shared>();
    if (threadIdx.x == 0) {
      shared.ring.init(kWarpgroupSize + 1, kConsumerWarps);
      prefetch_map(weights);
    }
    __syncthreads();
    await_earlier_kernels();
    if (warp_uniform(static_cast<int>(threadIdx.x)) < kWarpgroupSize) {
      release_registers<kProducerRegisters>();
      feed(p, weights, shared);
    } else {
      claim_registers<kConsumerRegisters>();
      multiply(p, shared);
    }
  }
}

struct WgmmaExperts : Kernel<ops::FusedExperts> {
  static constexpr std::string_view kName = "experts_wgmma_kernel";
  /// The kernel for fewer tokens sums in another order.
  static constexpr bool kBatchInvariant = false;

  static Refusal supports(const Op& args) {
    constexpr int64_t kMostInputBytes = int64_t{UINT32_MAX} * kWideBytes;
    const int64_t choices = args.topk_ids.numel();
    if (args.out.dtype == DType::kFloat32) return "is for float16 and bfloat16";
    if (choices <= kLeastMeanRows * args.w1.shape[0]) return "is for more tokens";
    if (std::max(args.hidden_states.span_bytes(), choices * args.w2.shape[2] * 2) > kMostInputBytes) {
      return "has too many tokens";
    }
    if (!args.topk_weights.is_contiguous()) return "needs contiguous topk_weights";
    const bool aligned = have_wide_rows(args.hidden_states) && is_mappable(args.w1) && is_mappable(args.w2);
    return aligned ? Refusal() : "needs weights, and rows aligned to 16 bytes";
  }

  explicit WgmmaExperts(const Op& args) {
    workspace_bytes = ExpertSteps(args, kRows).workspace_bytes();
    visit_half_type(args.out.dtype, [](auto element) {
      reserve_shared_memory(experts_wgmma_kernel<decltype(element), 1>, sizeof(Shared));
      reserve_shared_memory(experts_wgmma_kernel<decltype(element), 2>, sizeof(Shared));
    });
  }

  static void run(const Op& args, const Launch& launch) {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      ExpertSteps(args, kRows).run<T>(launch, [&](auto product) {
        constexpr int kParts = decltype(product)::kParts;
        const TensorMap weights = swizzled_map(product.weights, args.out.dtype,
                                               {{product.depth, 1, kStepDepth},
                                                {kParts * product.columns, product.weight_stride, kHalfWeightRows},
                                                {args.w1.shape[0], product.expert_stride, 1}});
        launch_kernel(experts_wgmma_kernel<T, kParts>, whole_gpu(), launch, product, weights);
      });
    });
  }
};

}  // namespace

void add_fused_experts_wgmma(Registry& registry) { registry.add_native<WgmmaExperts>(kDevice); }

}  // namespace tenon::cuda
