#include "providers/cuda/nvidia/attention_mma.cuh"
#include "providers/cuda/nvidia/new_token.cuh"

// Batch-invariant attention on mma.sync, for prefill and decode. A block takes 64 rows of one KV head, 16 to a warp, or
// 32 rows of the largest heads. It double-buffers tiles of keys and values with cp.async. The same kernel does split-KV
// for a decode whose grid would not fill the GPU, and is then not batch-invariant.
namespace tenon::cuda {
namespace {

using namespace tiled;

/// The tiles of one split of the block that starts at `first_row`.
template <int kDim>
__device__ Problem::Keys tiles_of(const Problem& p, const Problem::Sequence& sequence, int first_row, int split,
                                  int splits) {
  const int last_token =
      (min(first_row + kBlockRows<kDim>, sequence.num_queries * p.group_size()) - 1) / p.group_size();
  const int first = p.visible_keys(sequence, first_row / p.group_size()).first / kTileKeys<kDim>;
  const int end = ceil_div(p.visible_keys(sequence, last_token).end, kTileKeys<kDim>);
  const int each = ceil_div(max(end - first, 0), splits);
  return {first + split * each, min(end, first + (split + 1) * each)};
}

template <class T, int kDim, int kTeam>
__global__ void __launch_bounds__(kThreads, 2)
    attention_mma_kernel(const __grid_constant__ Problem p, const Partials partials) {
  constexpr int kKeys = kTileKeys<kDim>;
  extern __shared__ uint4 shared_tiles[];
  auto* tiles = reinterpret_cast<Tile<T, kDim>*>(shared_tiles);
  // Late rows see the most keys, so they go first.
  const auto first_row = static_cast<int>((gridDim.x - 1 - blockIdx.x) / partials.splits * kBlockRows<kDim>);
  const auto split = static_cast<int>(blockIdx.x % partials.splits);
  if (partials.splits > 1) {
    // A split is short, so its first loads count. If earlier kernels still write the lengths or the page table, the
    // wrong tile is prefetched, which is harmless.
    const Problem::Sequence likely = p.sequence(blockIdx.z);
    TileLoader<T, kDim>(p, likely, tiles_of<kDim>(p, likely, first_row, split, partials.splits).first).prefetch();
  }
  await_earlier_kernels();
  const Problem::Sequence sequence = p.sequence(blockIdx.z);
  const int rows = sequence.num_queries * p.group_size();
  if (first_row >= rows) return;

  const auto [first_tile, end_tile] = tiles_of<kDim>(p, sequence, first_row, split, partials.splits);
  TileLoader<T, kDim> loader(p, sequence, first_tile);
  if (first_tile < end_tile) loader.start_next(tiles[first_tile % 2]);
  const int warp_row = first_row + static_cast<int>(threadIdx.x / kWarpSize) / kTeam * kWarpRows;
  WarpRows<T, kDim, kTeam> warp(p, sequence, warp_row, [&](int token, int head) {
    return p.q.at<T>(blockIdx.z, sequence.first_query + token, head);
  });
  for (int tile = first_tile; tile < end_tile; ++tile) {
    await_copies();
    loader.widen(tiles[tile % 2]);
    __syncthreads();
    if (tile + 1 < end_tile) loader.start_next(tiles[(tile + 1) % 2]);
    if (warp_row < rows) warp.attend(tiles[tile % 2], tile * kKeys);
  }
  warp.finish(partials, split);
}

constexpr int kDeepStages = 4;
constexpr int kMostDeepHeadDim = 128;

/// Batch-invariant decode for so few sequences that latency dominates, with the new token's norm, RoPE and cache write
/// fused in. Under PDL it fills a four-stage pipeline while earlier kernels run, except for the last tile, which must
/// wait for the new key.
template <class T, int kDim>
__global__ void __launch_bounds__(kThreads)
    rope_attention_mma_kernel(const __grid_constant__ Problem p, const __grid_constant__ Rotation rotation) {
  extern __shared__ uint4 shared_tiles[];
  auto* tiles = reinterpret_cast<Tile<T, kDim>*>(shared_tiles);
  if (!rotation.starts_early) await_earlier_kernels();
  const Problem::Sequence sequence = p.sequence(blockIdx.z);
  const int first_tile = p.visible_keys(sequence, 0).first / kKeyTile;
  const int count = ceil_div(sequence.num_keys, kKeyTile) - first_tile;
  TileLoader<T, kDim> loader(p, sequence, first_tile);
  int loaded = 0;
  const auto load_up_to = [&](int end) {
#pragma unroll 1
    for (; loaded < end; ++loaded) {
      if (loaded < count) loader.template start_next</*kMayBeFloat8=*/false>(tiles[loaded % kDeepStages]);
      commit_copies();
    }
  };
  load_up_to(min(kDeepStages - 1, count - 1));
  using Token = NewToken<T, T, kDim>;
  auto& shared_token = reinterpret_cast<typename Token::Shared&>(tiles[kDeepStages - 1]);  // Not yet in use.
  const QueryGroup queries(p, blockIdx.z, blockIdx.y);
  const Token token(p, rotation, queries);
  await_earlier_kernels();
  token.make(shared_token);
  __syncthreads();
  token.write_back(shared_token);
  WarpRows<T, kDim, kWarps> warp(p, sequence, 0,
                                 [&](int, int head) { return shared_token.heads[head - queries[0].head]; });
  __syncthreads();

  load_up_to(kDeepStages - 1);
  for (int tile = 0; tile < count; ++tile) {
    await_copy_groups<kDeepStages - 2>();
    __syncthreads();
    load_up_to(tile + kDeepStages);
    warp.attend(tiles[tile % kDeepStages], (first_tile + tile) * kKeyTile);
  }
  warp.finish({nullptr, /*splits=*/1}, 0);
}

int64_t num_groups(const Problem& problem) { return int64_t{problem.batch} * problem.num_kv_heads; }

int row_blocks(const Problem& problem) {
  int rows = 0;
  visit_head_dim(problem.head_dim, [&](auto size) { rows = kBlockRows<decltype(size)::value>; });
  return ceil_div(problem.max_queries * problem.group_size(), rows);
}

/// Calls `visitor(kernel, shared bytes)` with the instance that suits the problem.
template <class Visitor>
void visit_kernel(const Problem& problem, const Visitor& visitor) {
  visit_half_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    visit_head_dim(problem.head_dim, [&](auto size) {
      constexpr int kDim = decltype(size)::value;
      // Warps that share rows each repeat the softmax, which only pays while the GPU is not full.
      const bool takes_team = problem.max_queries * problem.group_size() <= kWarpRows &&
                              num_groups(problem) <= 2 * traits().multiprocessors;
      visitor(takes_team ? attention_mma_kernel<T, kDim, kWarps> : attention_mma_kernel<T, kDim, kSlices<kDim>>,
              2 * sizeof(Tile<T, kDim>));
    });
  });
}

template <class Op>
class MmaAttention : public Kernel<Op> {
 public:
  static constexpr std::string_view kName = "attention_mma_kernel";
  static constexpr bool kTakesFloat8Cache = true;

  static Refusal supports(const Op& args) {
    const Problem problem = args.problem();
    if (problem.dtype == DType::kFloat32) return "is for float16 and bfloat16";
    if (args.block_table && problem.page_size % kPageMultiple != 0) return "needs pages that are a multiple of 16";
    if (!has_wide_heads(args)) return "needs heads aligned to 16 bytes";
    Refusal refusal = fits_grid(problem);
    if (refusal) return refusal;
    visit_kernel(problem, [&](auto kernel, size_t bytes) { refusal = refusal_for_shared_memory(kernel, bytes); });
    return refusal;
  }

  explicit MmaAttention(const Op& args, int splits = 1) : splits_(splits) {
    visit_kernel(args.problem(), [](auto kernel, size_t bytes) { reserve_shared_memory(kernel, bytes); });
    this->workspace_bytes = Partials::bytes(args.q, splits);
  }

  void run(const Op& args, const Launch& launch) const {
    const Problem problem = args.problem();
    const Partials partials{reinterpret_cast<float*>(launch.workspace), splits_, /*to_base2=*/1};
    visit_kernel(problem, [&](auto kernel, size_t bytes) {
      const dim3 blocks(row_blocks(problem) * splits_, problem.num_kv_heads, problem.batch);
      launch_kernel(kernel, {blocks, kThreads, bytes}, launch, problem, partials);
    });
    merge_splits(problem, partials, launch);
  }

 private:
  int splits_;
};

struct RopeAttention : Kernel<ops::RopeCacheAttention> {
  static constexpr std::string_view kName = "rope_attention_mma_kernel";

  static Refusal supports(const Op& args) {
    if (num_groups(args.attention().problem()) > traits().multiprocessors) return "is for fewer sequences";
    if (args.key.shape[2] > kMostDeepHeadDim) return text("needs heads of at most {}", kMostDeepHeadDim);
    if (args.gate) return "has no gate";
    Refusal refusal = refusal_for_rotation(args);
    if (!refusal) refusal = MmaAttention<ops::FlashAttnWithKvcache>::supports(args.attention());
    if (refusal) return refusal;
    visit_deep_kernel(args, [&](auto kernel, size_t bytes) { refusal = refusal_for_shared_memory(kernel, bytes); });
    return refusal;
  }

  explicit RopeAttention(const Op& args) {
    visit_deep_kernel(args, [](auto kernel, size_t bytes) { reserve_shared_memory(kernel, bytes); });
  }

  static void run(const Op& args, const Launch& launch) {
    const Problem problem = args.attention().problem();
    visit_deep_kernel(args, [&](auto kernel, size_t bytes) {
      launch_kernel(kernel, {dim3(1, problem.num_kv_heads, problem.batch), kThreads, bytes}, launch, problem,
                    Rotation(args));
    });
  }

  template <class Visitor>
  static void visit_deep_kernel(const Op& args, const Visitor& visitor) {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      if (args.key.shape[2] <= 64) return visitor(rope_attention_mma_kernel<T, 64>, kDeepStages * sizeof(Tile<T, 64>));
      visitor(rope_attention_mma_kernel<T, kMostDeepHeadDim>, kDeepStages * sizeof(Tile<T, kMostDeepHeadDim>));
    });
  }
};

struct MmaSplitting {
  static constexpr std::string_view kName = "attention_mma_kernel+attention_merge_kernel";
  static constexpr int kLeastKeys = kKeyTile;
  static int64_t blocks_for(const Problem& p) { return int64_t{row_blocks(p)} * p.num_kv_heads * p.batch; }
};

}  // namespace

void add_attention_mma(Registry& registry) {
  add_attention<MmaAttention, MmaSplitting>(registry);
  if (traits().has_dependent_launch) registry.add_native<RopeAttention>(kDevice);
}

}  // namespace tenon::cuda
