#include "providers/cuda/experts.cuh"
#include "providers/cuda/nvidia/product_wgmma.cuh"

// Grouped GEMM for fused_experts with many tokens on Hopper, on the persistent main loop of product_wgmma.cuh. The
// producer warpgroup loads weights by TMA, and gathers the tile's scattered rows of activations by cp.async. Blocks
// take tiles from one atomic queue, so tiles that need the same rows or weights run at the same time and share them
// through L2.
namespace tenon::cuda {
namespace {

using namespace wgmma_product;

struct Task {
  Tile tile;  ///< An empty one ends the queue.
  int first_column;
};

struct SharedWithTasks : Shared {
  static constexpr int kTasks = 2;

  /// Calls `visit(task)` for each that the block takes. Every warp must.
  template <class Visit>
  __device__ void for_each_task(const Visit& visit) {
    for (int round = 0;; ++round) {
      task_ring.await_full(round);
      const Task task = tasks[round % kTasks];
      task_ring.release_alone(round);
      if (warp_uniform(task.tile.rows) == 0) return;
      visit(task.tile, task.first_column);
    }
  }

  Task tasks[kTasks];
  Ring<kTasks> task_ring;
};

template <class T, int kParts>
__device__ Task task_at(const ExpertProduct<T, kParts>& p, int number) {
  constexpr int kColumns = tile_columns(kParts == 2);
  const int across = ceil_div(p.columns, kColumns);
  return {number / across < p.num_tiles ? p.tiles[number / across] : Tile{}, number % across * kColumns};
}

template <class T, int kParts>
__device__ void feed(const ExpertProduct<T, kParts>& p, const TensorMap& weights, SharedWithTasks& shared) {
  constexpr int kRowsInPass = kWarpgroupSize / 8;
  constexpr int kPasses = kRows / kRowsInPass;
  const auto chunk = static_cast<int>(threadIdx.x % 8);
  const auto first_row = static_cast<int>(threadIdx.x / 8);
  const bool is_first_warp = warp_uniform(static_cast<int>(threadIdx.x)) == 0;
  unsigned step = 0;
  int round = 0;
  const auto publish = [&](const Task& task) {
    Barrier& full = shared.task_ring.await_empty(round);
    shared.tasks[round++ % SharedWithTasks::kTasks] = task;
    full.arrive();
  };
  if (threadIdx.x == 0) publish(task_at(p, static_cast<int>(blockIdx.x)));
  shared.for_each_task([&](const Tile& tile, int column) {
    unsigned sources[kPasses];  // In chunks of 16 bytes, to spare registers.
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int choice = p.sorted_choices[tile.first + min(first_row + pass * kRowsInPass, tile.rows - 1)];
      sources[pass] = static_cast<unsigned>((p.input_row(choice) - p.input) / 8);
    }
    const int second_column = column + (kParts == 2 ? p.columns : kHalfWeightRows);
    int taken = 0;
    Task next{};
    for (int k = 0, steps_left = steps_for(p.depth); steps_left > 0; k += kStepDepth, --steps_left, ++step) {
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
      // The next task is claimed late, for balance. Its atomic and its lookup each get a K step to hide their latency.
      if (threadIdx.x == 0 && steps_left == 3) taken = atomicAdd(p.taken, 1);
      if (threadIdx.x == 0 && steps_left == 2) next = task_at(p, static_cast<int>(gridDim.x) + taken);
    }
    if (threadIdx.x == 0) publish(next);
  });
  await_copies();
}

template <class T, int kParts>
__device__ void multiply(const ExpertProduct<T, kParts>& p, Activation activation, SharedWithTasks& shared) {
  Consumer<T, kParts == 2> consumer(shared, p.depth, activation);
  shared.for_each_task([&](const Tile& tile, int column) {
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
__global__ void __launch_bounds__(kThreads, 1)
    experts_wgmma_kernel(const __grid_constant__ ExpertProduct<T, kParts> p, const __grid_constant__ TensorMap weights,
                         const Activation activation) {
  if constexpr (kHasWgmma) {
    auto& shared = shared_storage<SharedWithTasks>();
    if (threadIdx.x == 0) {
      shared.ring.init(kWarpgroupSize + 1, kConsumerWarps);
      shared.task_ring.init(1, kThreads);
      prefetch_map(weights);
    }
    __syncthreads();
    await_earlier_kernels();
    if (warp_uniform(static_cast<int>(threadIdx.x)) < kWarpgroupSize) {
      release_registers<kProducerRegisters>();
      feed(p, weights, shared);
    } else {
      claim_registers<kConsumerRegisters>();
      multiply(p, activation, shared);
    }
  }
}

struct WgmmaExperts : Kernel<ops::FusedExperts> {
  static constexpr std::string_view kName = "experts_wgmma_kernel";

  static Refusal supports(const Op& args) {
    constexpr int64_t kMostInputBytes = int64_t{UINT32_MAX} * kWideBytes;
    const int64_t choices = args.topk_ids.numel();
    if (args.out.dtype == DType::kFloat32) return "is for float16 and bfloat16";
    if (!sorts_in_chunks(choices, args.w1.shape[0]))
      return text("is for many tokens, and at most {} experts", kMostSortedExperts);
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
      reserve_shared_memory(experts_wgmma_kernel<decltype(element), 1>, sizeof(SharedWithTasks));
      reserve_shared_memory(experts_wgmma_kernel<decltype(element), 2>, sizeof(SharedWithTasks));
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
        launch_kernel(experts_wgmma_kernel<T, kParts>, whole_gpu(sizeof(SharedWithTasks)), launch, product, weights,
                      activation_named(args.activation));
      });
    });
  }
};

}  // namespace

void add_fused_experts_wgmma(Registry& registry) { registry.add_native<WgmmaExperts>(kDevice); }

}  // namespace tenon::cuda
