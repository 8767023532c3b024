#include "providers/cuda/experts.cuh"

// The portable parts of fused_experts: the sort for few tokens, the sum over each token's experts, and a grouped GEMM
// without tensor cores. As in linear_simt_kernel, a warp computes one output column and its lanes divide K.
namespace tenon::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTileRows = 8;
constexpr int kSumThreads = 128;

/// A block sorts the choices of one expert, and writes its tiles. The last empties the tiles that are left over.
__global__ void __launch_bounds__(kThreads) experts_route_kernel(Tile* tiles, int* sorted_choices, Router router) {
  __shared__ int filled;
  await_earlier_kernels();
  const auto expert = static_cast<int>(blockIdx.x);
  if (threadIdx.x == 0) filled = 0;
  int first = 0;
  int rows = 0;
#pragma unroll 4
  for (auto choice = static_cast<int>(threadIdx.x); choice < router.choices; choice += kThreads) {
    const int other = router.expert_of(choice);
    first += other < expert ? 1 : 0;
    rows += other == expert ? 1 : 0;
  }
  first = block_reduce(first, Sum());
  rows = expert < router.experts ? block_reduce(rows, Sum()) : 0;

  const int first_tile = router.first_tile(expert, first);
  const int end_tile = expert < router.experts ? router.first_tile(expert + 1, first + rows) : router.num_tiles();
  for (auto i = static_cast<int>(threadIdx.x); i < end_tile - first_tile; i += kThreads) {
    const int done = i * router.tile_rows;
    tiles[first_tile + i] = {expert, first + done, max(0, min(router.tile_rows, rows - done))};
  }
  for (auto choice = static_cast<int>(threadIdx.x); choice < router.choices && rows > 0; choice += kThreads) {
    if (router.expert_of(choice) == expert) sorted_choices[first + atomicAdd(&filled, 1)] = choice;
  }
}

template <class P, int kParts, class T = typename P::Element>
__global__ void __launch_bounds__(kThreads)
    experts_product_kernel(const ExpertProduct<T, kParts> p, Activation activation) {
  await_earlier_kernels();
  const Tile tile = p.tiles[blockIdx.x];
  if (tile.rows == 0) return;
  const int* choices = p.sorted_choices + tile.first;
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  const T* inputs[kTileRows];
#pragma unroll
  for (int r = 0; r < kTileRows; ++r) inputs[r] = r < tile.rows ? p.input_row(choices[r]) : nullptr;
  for (auto column = static_cast<int>(blockIdx.y * kWarps + threadIdx.x / kWarpSize); column < p.columns;
       column += static_cast<int>(gridDim.y) * kWarps) {
    float sums[kTileRows][kParts] = {};
#pragma unroll 2
    for (int k = lane * P::kSize; k < p.depth; k += kWarpSize * P::kSize) {
      P w[kParts];
#pragma unroll
      for (int part = 0; part < kParts; ++part) w[part] = P::load(p.weight_row(tile.expert, part, column) + k);
#pragma unroll
      for (int r = 0; r < kTileRows; ++r) {
        if (r >= tile.rows) break;
        const P x = P::load(inputs[r] + k);
#pragma unroll
        for (int i = 0; i < kParts * P::kSize; ++i) {
          sums[r][i % kParts] = fmaf(x[i / kParts], w[i % kParts][i / kParts], sums[r][i % kParts]);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kTileRows; ++r) {
      if (r >= tile.rows) break;
#pragma unroll
      for (float& sum : sums[r]) sum = warp_reduce(sum, Sum());
      const float result = p.result(p.scale_of(choices[r]), sums[r][0], sums[r][kParts - 1], activation);
      if (lane == 0) p.out[int64_t{choices[r]} * p.columns + column] = static_cast<T>(result);
    }
  }
}

template <class P, class Id, class T = typename P::Element>
__global__ void experts_sum_kernel(T* out, int64_t out_stride, const T* results, const Id* chosen, int64_t token_stride,
                                   int64_t id_stride, Router router, int64_t tokens, int64_t size) {
  constexpr int kAtOnce = 8;
  const int64_t place = thread_in_grid() * P::kSize;
  const int64_t token = place / size;
  const int64_t column = place - token * size;
  const int64_t first = token * router.count;
  await_earlier_kernels();
  if (token >= tokens) return;
  float sums[P::kSize] = {};
  for (int done = 0; done < router.count; done += kAtOnce) {
    // What no expert wrote is loaded too, so that no load waits for another.
    P terms[kAtOnce];
    Id ids[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int k = min(done + j, router.count - 1);
      terms[j] = P::load(results + (first + k) * size + column);
      ids[j] = chosen[token * token_stride + k * id_stride];
    }
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      if (done + j >= router.count || router.expert_with(ids[j]) == router.experts) continue;
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) sums[i] += terms[j][i];
    }
  }
  P total;
#pragma unroll
  for (int i = 0; i < P::kSize; ++i) total.set(i, sums[i]);
  total.store(out + token * out_stride + column);
}

struct GroupedExperts : Kernel<ops::FusedExperts> {
  static constexpr std::string_view kName = "experts_product_kernel";

  explicit GroupedExperts(const Op& args) { workspace_bytes = ExpertSteps(args, kTileRows).workspace_bytes(); }

  static void run(const Op& args, const Launch& launch) {
    visit_pack(args.out.dtype, have_wide_rows(args.hidden_states, args.w1, args.w2), [&](auto pack) {
      using P = decltype(pack);
      ExpertSteps(args, kTileRows).run<typename P::Element>(launch, [&](auto product) {
        const dim3 blocks(product.num_tiles, std::min<int64_t>(ceil_div(product.columns, kWarps), kMaxGridHeight));
        launch_kernel(experts_product_kernel<P, decltype(product)::kParts>, {blocks, kThreads}, launch, product,
                      activation_named(args.activation));
      });
    });
  }
};

}  // namespace

Router router_of(const ops::FusedExperts& args, int tile_rows) {
  return {Index(args.topk_ids),
          args.expert_map.data<int32_t>(),
          args.expert_map ? args.expert_map.numel() : -1,
          static_cast<int>(args.w1.shape[0]),
          static_cast<int>(args.topk_ids.numel()),
          static_cast<int>(args.topk_ids.shape[1]),
          tile_rows};
}

ExpertSteps::ExpertSteps(const ops::FusedExperts& args, int tile_rows)
    : args_(&args),
      router_(router_of(args, tile_rows)),
      column_bytes_(router_.choices * size_of(args.out.dtype)),
      choices_offset_(round_up(router_.num_tiles() * int64_t{sizeof(Tile)}, Buffer::kAlignment)),
      counts_offset_(choices_offset_ + router_.choices * int64_t{sizeof(int)}),
      activations_offset_(round_up(
          counts_offset_ + int64_t{sizeof(int)} * (kQueues + kMostSortChunks * router_.experts), Buffer::kAlignment)),
      results_offset_(activations_offset_ + round_up(column_bytes_ * args.w2.shape[2], Buffer::kAlignment)) {}

ExpertSteps ExpertSteps::unsorted(const ops::FusedExperts& args) {
  ExpertSteps steps(args, /*tile_rows=*/1);
  steps.sorts_ = false;
  return steps;
}

void ExpertSteps::sort(const Launch& launch) const {
  auto* tiles = reinterpret_cast<Tile*>(launch.workspace);
  auto* sorted_choices = reinterpret_cast<int*>(launch.workspace + choices_offset_);
  if (sorts_in_chunks(router_.choices, router_.experts)) {
    sort_in_chunks(router_, tiles, sorted_choices, reinterpret_cast<int*>(launch.workspace + counts_offset_), launch);
  } else {
    launch_kernel(experts_route_kernel, {static_cast<unsigned>(router_.experts + 1), kThreads}, launch, tiles,
                  sorted_choices, router_);
  }
}

void ExpertSteps::sum(const Launch& launch) const {
  const Tensor& out = args_->out;
  visit_pack(out.dtype, have_wide_rows(out), [&](auto pack) {
    using P = decltype(pack);
    using T = typename P::Element;
    const Tensor& ids = args_->topk_ids;
    const auto start = [&](auto id) {
      launch_kernel(experts_sum_kernel<P, decltype(id)>, Grid::covering(out.numel() / P::kSize, kSumThreads), launch,
                    out.data<T>(), out.strides[0], reinterpret_cast<const T*>(launch.workspace + results_offset_),
                    ids.data<decltype(id)>(), ids.strides[0], ids.strides[1], router_, out.shape[0], out.shape[1]);
    };
    if (ids.dtype == DType::kInt64) return start(int64_t());
    start(int32_t());
  });
}

void add_fused_experts(Registry& registry) { registry.add_native<GroupedExperts>(kDevice); }

}  // namespace tenon::cuda
