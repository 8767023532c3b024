#include "providers/cuda/nvidia/attention_mma.cuh"

// Attention on mma.sync, for prefill without wgmma and for what the decode kernel declines. A block takes 64 rows of
// one KV head, 16 to a warp, or 32 rows of the largest heads. cp.async loads a tile's values while its keys are
// multiplied, and the next keys while the values are. The same kernel does split-KV for a decode whose grid would not
// fill the GPU. That cuts the keys anywhere, and so is not batch-invariant.
namespace tenon::cuda {
namespace {

using namespace tiled;

/// The tiles of one split of the block that starts at `first_row`.
template <int kDim>
__device__ Problem::Keys tiles_of(const Problem& p, const Problem::Sequence& sequence, int first_row, int split,
                                  int splits) {
  const int last_token =
      (min(first_row + kBlockRows<kDim>, sequence.num_queries * p.group_size()) - 1) / p.group_size();
  const int first = p.visible_keys(sequence, first_row / p.group_size()).first / tile_keys(kDim);
  const int end = ceil_div(p.visible_keys(sequence, last_token).end, tile_keys(kDim));
  const int each = ceil_div(max(end - first, 0), splits);
  return {first + split * each, min(end, first + (split + 1) * each)};
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, 2)
    attention_mma_kernel(const __grid_constant__ Problem p, const Partials partials, int span_tiles) {
  extern __shared__ uint4 shared_tiles[];
  auto& tiles = *reinterpret_cast<Tiles<T, kDim>*>(shared_tiles);
  // Late rows see the most keys, so they go first.
  const auto first_row = static_cast<int>((gridDim.x - 1 - blockIdx.x) / partials.splits * kBlockRows<kDim>);
  const auto split = static_cast<int>(blockIdx.x % partials.splits);
  await_earlier_kernels();
  const Problem::Sequence sequence = p.sequence(blockIdx.z);
  const int rows = sequence.num_queries * p.group_size();
  if (first_row >= rows) return;

  const auto [first_tile, end_tile] = tiles_of<kDim>(p, sequence, first_row, split, partials.splits);
  TileLoader<T, kDim> loader(p, sequence);
  loader.look_up(first_tile);
  if (first_tile < end_tile) loader.start(tiles.keys, p.k);
  const int warp_row = first_row + static_cast<int>(threadIdx.x / kWarpSize) / kSlices<kDim> * kWarpRows;
  WarpRows<T, kDim> warp(p, sequence, warp_row);
  int tile = first_tile;
  do {
    const bool has_earlier = tile != first_tile;
    for (const int end = min(end_tile, (tile / span_tiles + 1) * span_tiles); tile < end; ++tile) {
      loader.finish(tiles.keys);
      loader.start(tiles.values, p.v);
      loader.look_up(tile + 1);
      if (warp_row < rows) warp.score(tiles.keys, tile * tile_keys(kDim));
      loader.finish(tiles.values);
      if (tile + 1 < end_tile) loader.start(tiles.keys, p.k);
      if (warp_row < rows) warp.weigh(tiles.values);
    }
    warp.end_span(partials, split, has_earlier, /*is_last=*/tile >= end_tile);
  } while (tile < end_tile);
}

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
      visitor(attention_mma_kernel<T, kDim>, sizeof(Tiles<T, kDim>));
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
    if (args.block_table && problem.page_size % kPieceKeys != 0) return "needs pages that are a multiple of 16";
    if (!has_wide_heads(args)) return "needs heads aligned to 16 bytes";
    Refusal refusal = fits_grid(problem);
    if (refusal) return refusal;
    visit_kernel(problem, [&](auto kernel, size_t bytes) { refusal = refusal_for_shared_memory(kernel, bytes); });
    return refusal;
  }

  explicit MmaAttention(const Op& args, int splits = 1) : splits_(splits) {
    const Problem problem = args.problem();
    visit_kernel(problem, [](auto kernel, size_t bytes) { reserve_shared_memory(kernel, bytes); });
    // A sequence's true length may exceed max_keys, but not key_rows.
    if (splits > 1 || problem.key_rows > span_keys()) this->workspace_bytes = Partials::bytes(args.q, splits);
  }

  void run(const Op& args, const Launch& launch) const {
    const Problem problem = args.problem();
    const Partials partials{reinterpret_cast<float*>(launch.workspace), splits_, /*to_base2=*/1};
    visit_kernel(problem, [&](auto kernel, size_t bytes) {
      const dim3 blocks(row_blocks(problem) * splits_, problem.num_kv_heads, problem.batch);
      launch_kernel(kernel, {blocks, kThreads, bytes}, launch, problem, partials,
                    span_keys() / tile_keys(problem.head_dim));
    });
    merge_splits(problem, partials, launch);
  }

 private:
  int splits_;
};

struct MmaSplitting {
  static constexpr std::string_view kName = "attention_mma_kernel+attention_merge_kernel";
  static constexpr int kLeastKeys = tile_keys(/*head_dim=*/128);
  static int64_t blocks_for(const Problem& p) { return int64_t{row_blocks(p)} * p.num_kv_heads * p.batch; }
};

}  // namespace

void add_attention_mma(Registry& registry) { add_attention<MmaAttention, MmaSplitting>(registry); }

}  // namespace tenon::cuda
