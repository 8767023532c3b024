#include "providers/cuda/nvidia/cluster.cuh"
#include "providers/cuda/nvidia/decode_warp.cuh"
#include "providers/cuda/tickets.h"

// Decode attention with split-KV (flash-decoding), which is bound by reading the KV cache. A block takes the up to 8
// queries of one KV head (a QueryGroup), and one split of one sequence (a Share). The splits are computed on the device
// from the true lengths, so a captured graph stays balanced as sequences grow. Within a block, tiles of 16 keys go
// round-robin to the teams, which are single warps for heads of up to 128. Each warp has its own cp.async pipeline (its
// ring), so the main loop has no block-wide barrier.
//
// The block merges its warps' results in shared memory. A sequence's splits are then merged in the same launch: by the
// last block to finish, found with an atomic counter (Tickets), or on Hopper, for one or two short sequences, within a
// cluster through distributed shared memory.
namespace tenon::cuda {
namespace {

using namespace decode_warp;

constexpr int kLeastTiles = 16;  // The least work, in warps' tiles, of a split that is merged through global memory.
// A block has fewer warps than these where the card's shared memory does not hold their rings.
constexpr int kWarpsInPairs = 6;  // With two blocks on an SM.
constexpr int kWarpsAlone = kMostWarps;
constexpr int kMostBatch = 1024;  // Every block reads every length.

struct Params {
  Problem problem;
  Rotation rotation;
  float* partials;    ///< [share, KV head, slice, Partial]
  unsigned* tickets;  ///< [sequence, KV head]
  int wanted_shares;
  int cluster_parts;  ///< If not 0, every sequence has this many splits, which form a cluster.
};

struct Share {
  int index;  ///< Of the sequence. -1 for a block that is not needed.
  int part;
  int parts;
};

__device__ Problem::Keys tiles_of(const Problem& p, const Problem::Sequence& sequence) {
  return {p.visible_keys(sequence, 0).first / kTileKeys,
          ceil_div(p.visible_keys(sequence, p.max_queries - 1).end, kTileKeys)};
}

/// The range of tiles in the block's split, starting at this team's first.
__device__ Problem::Keys tiles_of_team(const Problem::Keys& all, const Share& share, int team) {
  const int each = (all.end - all.first) / share.parts;
  const int longer = (all.end - all.first) % share.parts;
  const auto cut = [&](int part) { return all.first + part * each + min(part, longer); };
  return {cut(share.part) + team, cut(share.part + 1)};
}

__device__ int warp_sum(int value) {
#if __CUDA_ARCH__ >= 800
  value = __reduce_add_sync(kAllLanes, value);
#endif
  return value;
}

/// Gives each sequence a number of splits in proportion to its length, and finds this block's by a prefix sum over
/// them.
__device__ Share find_share(const Params& params, int team_size) {
  const Problem& p = params.problem;
  auto wanted = static_cast<int>(blockIdx.y);
  if (const int parts = params.cluster_parts; parts > 0) return {wanted / parts, wanted % parts, parts};
  if (static_cast<int>(gridDim.y) == p.batch) return {wanted, 0, 1};
  const int lane = lane_index();
  // Only the balance depends on this, so it need not be exact.
  const auto count_tiles = [&](int index) {
    const int keys = p.cache_seqlens != nullptr ? p.cache_seqlens[min(index, p.batch - 1)] : p.max_keys;
    return index < p.batch ? static_cast<float>(Problem::clamp(keys, min(p.max_keys, p.window_left))) / kTileKeys : 0;
  };
  float total = 0;
#pragma unroll 8
  for (int first = 0; first < p.batch; first += kWarpSize) total += count_tiles(first + lane);
  total = warp_reduce(total, Sum());
  float size = fmaxf(static_cast<float>(kLeastTiles) / static_cast<float>(team_size), total / params.wanted_shares);
  // One block merges a sequence's splits, and should not have to read more than a split does.
  if (team_size > 1) size = fmaxf(size, sqrtf(total / p.batch * p.group_size() / kTileKeys));
  const float parts_of_tile = 1 / size;

  for (int first = 0; first < p.batch; first += kWarpSize) {
    const int parts = first + lane < p.batch ? max(1, __float2int_rn(count_tiles(first + lane) * parts_of_tile)) : 0;
    if (const int of_warp = warp_sum(parts); wanted >= of_warp) {
      wanted -= of_warp;
      continue;
    }
    int end = parts;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, distance);
      if (lane >= distance) end += earlier;
    }
    const int owner = __ffs(static_cast<int>(__ballot_sync(kAllLanes, end > wanted ? 1 : 0))) - 1;
    return {first + owner, wanted - __shfl_sync(kAllLanes, end - parts, owner), __shfl_sync(kAllLanes, parts, owner)};
  }
  return {-1, 0, 0};
}

/// Prefetches this warp's first tiles into L2 before the PDL wait. If earlier kernels still write the lengths or the
/// page table, the wrong tiles are prefetched, which is harmless.
template <class L>
__device__ void prefetch_likely_tiles(const Params& params) {
  const Problem& p = params.problem;
  const Share share = find_share(params, L::kTeam);
  if (share.index < 0) return;
  const QueryGroup queries(p, share.index, static_cast<int>(blockIdx.x));
  const Problem::Sequence s = p.sequence(share.index);
  const Problem::Keys tiles = tiles_of_team(tiles_of(p, s), share, L::team());
  for (int tile = tiles.first; tile < min(tiles.end, tiles.first + L::kStages * L::teams()); tile += L::teams()) {
    prefetch_tile<L>(p, queries, s.first_key + tile * kTileKeys, s.num_keys - tile * kTileKeys);
  }
}

/// Merges the teams' partial results, and then the sequence's splits. Returns true in one block for each sequence and
/// KV head, once all of them have read their inputs.
template <class L>
__device__ bool merge(const Params& params, const Share& share, const QueryGroup& queries, typename L::Warp* warps) {
  using Partial = typename L::Partial;
  constexpr int kPartsAtOnce = 8;
  const Problem& p = params.problem;
  // Calls `visit(query, slice, dimension in the slice)`.
  const auto for_each_four = [&](int first, int step, const auto& visit) {
#pragma unroll 1
    for (int i = 4 * first; i < queries.count * L::kDim; i += 4 * step) {
      if (i % L::kDim < p.head_dim) visit(i / L::kDim, i % L::kDim / L::kSliceDim, i % L::kSliceDim);
    }
  };
  const auto write = [&](const Merged& merged, int query, int slice, int d) {
    merged.write<typename L::Element>(p, params.rotation.gate, share.index, queries[query], slice * L::kSliceDim + d);
  };
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  const int stride = static_cast<int>(gridDim.x) * L::kTeam;
  Partial* own = reinterpret_cast<Partial*>(params.partials) + blockIdx.y * stride + blockIdx.x * L::kTeam;
  for_each_four(thread, threads, [&](int query, int slice, int d) {
    const auto in_team = [&](int team) { return &warps[team * L::kTeam + slice].results().of_warp.heads[query]; };
    const auto merged = Merged::of<kMostWarps / L::kTeam>(in_team, L::teams(), d);
    if (share.parts == 1) return write(merged, query, slice, d);
    auto& target = (params.cluster_parts > 0 ? warps[slice].results().of_block : own[slice]).heads[query];
    *reinterpret_cast<float4*>(target.sums + d) = merged.sums;
    if (d == 0) target.largest = merged.largest, target.total = merged.total;
  });
  if (share.parts == 1) return true;
  if constexpr (kHasWgmma) {
    if (params.cluster_parts > 0) {
      meet_cluster();
      const int turn = (thread / kWarpSize * share.parts + share.part) * kWarpSize + thread % kWarpSize;
      for_each_four(turn, threads * share.parts, [&](int query, int slice, int d) {
        const auto in_part = [&](int part) { return in_block(part, &warps[slice].results().of_block.heads[query]); };
        write(Merged::of<kMostClusterBlocks>(in_part, share.parts, d), query, slice, d);
      });
      return share.part + 1 == share.parts;
    }
  }
  if (!arrives_last(params.tickets + share.index * gridDim.x + blockIdx.x, share.parts)) return false;
  for_each_four(thread, threads, [&](int query, int slice, int d) {
    const auto in_part = [&](int part) { return &own[(part - share.part) * stride + slice].heads[query]; };
    write(Merged::of<kPartsAtOnce>(in_part, share.parts, d), query, slice, d);
  });
  return true;
}

/// Puts the new token's key and value in a tile, since the cache does not have them yet.
template <class L>
__device__ void insert_new_token(typename L::Tile& tile, int row, const typename L::Token::Shared& token) {
  if (const int chunk = lane_index(); chunk < L::kChunks) {
    *L::Tile::at(tile.keys, row, chunk) = reinterpret_cast<const uint4*>(token.cached[0] + L::first_dim())[chunk];
    *L::Tile::at(tile.values, row, chunk) = reinterpret_cast<const uint4*>(token.cached[1] + L::first_dim())[chunk];
  }
  __syncwarp();
}

template <class T, class Cached, int kDim>
__global__ void __maxnreg__(kDim <= 256 ? 128 : 168) attention_decode_kernel(const __grid_constant__ Params params) {
  using L = Layout<T, Cached, kDim>;
  // cp.async is slower where a line of the cache does not land on a line of shared memory.
  extern __shared__ __align__(kLineBytes) uint4 shared_warps[];
  __shared__ typename L::Token::Shared shared_token;
  auto* warps = reinterpret_cast<typename L::Warp*>(shared_warps);
  typename L::Warp& warp = warps[threadIdx.x / kWarpSize];
  const Problem& p = params.problem;

  if (!params.rotation.starts_early) {
    prefetch_likely_tiles<L>(params);
    await_earlier_kernels();
  }
  const Share share = find_share(params, L::kTeam);
  if (share.index < 0) return;
  const QueryGroup queries(p, share.index, static_cast<int>(blockIdx.x));
  const Problem::Sequence sequence = p.sequence(share.index);
  const Problem::Keys all = tiles_of(p, sequence);
  const Problem::Keys tiles = tiles_of_team(all, share, L::team());

  TileLoader<L> loader(p, queries, sequence, tiles);
#pragma unroll 1
  for (auto& tile : warp.ring) loader.start_next(tile);
  const typename L::Token token(p, params.rotation, queries);
  WarpAttention<L> attention(p, sequence, queries);
  await_earlier_kernels();
  attention.load_scales(queries);
  token.make(shared_token);
  __syncthreads();

  attention.load_queries(shared_token);
  for (int tile = tiles.first, stage = 0; tile < tiles.end; tile += L::teams(), stage = (stage + 1) % L::kStages) {
    await_copy_groups<L::kStages - 1>();
    __syncwarp();
    if (token.has_slot() && tile + 1 == all.end) {
      insert_new_token<L>(warp.ring[stage], sequence.num_keys - 1 - tile * kTileKeys, shared_token);
    }
    attention.attend(warps, stage, tile * kTileKeys);
    __syncwarp();
    loader.start_next(warp.ring[stage]);
  }
  attention.store(warp.results().of_warp);
  __syncthreads();
  if (merge<L>(params, share, queries, warps)) token.write_back(shared_token);
  if constexpr (kHasWgmma) {
    if (params.cluster_parts > 0) meet_cluster();  // No block may end while another reads it.
  }
}

/// What the host needs to know of one instance of the kernel.
struct Instance {
  template <class T, class Cached, int kDim>
  static Instance of() {
    using L = Layout<T, Cached, kDim>;
    return {attention_decode_kernel<T, Cached, kDim>, L::kTeam, L::Token::kThreads / kWarpSize,
            sizeof(typename L::Warp), sizeof(typename L::Partial) * L::kTeam};
  }

  static Instance for_problem(const Problem& p) {
    Instance instance{};
    visit_half_type(p.dtype, [&](auto element) {
      visit_head_dim(p.head_dim, [&](auto size) {
        using T = decltype(element);
        constexpr int kDim = decltype(size)::value;
        instance = p.has_float8_cache ? of<T, uint8_t, kDim>() : of<T, T, kDim>();
      });
    });
    return instance;
  }

  /// Whole teams, and no more than `most`.
  int warps_that_fit(int most, int blocks_per_sm) const {
    return std::min<int>(most, available_shared_memory(kernel, blocks_per_sm) / warp_bytes) / team_size * team_size;
  }

  void (*kernel)(Params);
  int team_size;
  int least_warps;
  size_t warp_bytes;
  size_t partial_bytes;
};

class Decoder {
 public:
  static Refusal refusal(const ops::FlashAttnWithKvcache& args) {
    const Problem p = args.problem();
    if (p.dtype == DType::kFloat32) return "is for float16 and bfloat16";
    if (p.batch > kMostBatch) return text("takes at most {} sequences", kMostBatch);
    if (p.num_heads == 0 || p.max_queries == 0) return "needs a query";
    if (int64_t{p.max_queries} * p.group_size() > kGroup)
      return text("takes at most {} queries for each KV head", kGroup);
    if (p.head_dim % kHeadDimMultiple != 0) return text("needs heads that are a multiple of {}", kHeadDimMultiple);
    if (p.slopes != nullptr || args.num_splits != 0) return "takes no ALiBi or num_splits";
    if (args.block_table && p.page_size % kTileKeys != 0) return "needs pages that are a multiple of 16";
    if (!has_wide_heads(args)) return "needs heads aligned to 16 bytes";
    const Instance instance = Instance::for_problem(p);
    return refusal_for_shared_memory(instance.kernel, instance.least_warps * instance.warp_bytes);
  }

  explicit Decoder(const Problem& p)
      : instance_(Instance::for_problem(p)),
        cluster_parts_(cluster_parts_for(p)),
        tickets_(int64_t{p.batch} * p.num_kv_heads) {
    const int warps_alone = instance_.warps_that_fit(kWarpsAlone, 1);
    const int warps_in_pairs = instance_.warps_that_fit(kWarpsInPairs, 2);
    // With 100 KiB on an SM and heads of 128, not even the smallest blocks fit in pairs.
    const bool fits_pairs = warps_in_pairs >= instance_.least_warps;
    const bool is_alone = !fits_pairs || has_many_parts(p);
    const bool is_small = cluster_parts_ > 0 || (fits_pairs && (has_many_short(p) || has_many_narrow(p)));
    const int warps = is_small ? instance_.least_warps : is_alone ? warps_alone : warps_in_pairs;

    wanted_shares_ = std::max({(is_alone ? 1 : 2) * traits().multiprocessors / p.num_kv_heads, p.batch / 2, 1});
    // The grid is an upper bound on the splits: rounding gives a sequence at most one more than its exact share.
    const int most_parts = has_many_short(p) ? 1 : std::max(ceil_div(most_tiles(p), kLeastTiles), 1);
    const auto shares = static_cast<int>(std::min<int64_t>(p.batch + wanted_shares_, int64_t{p.batch} * most_parts));
    grid_ = {dim3(p.num_kv_heads, cluster_parts_ > 0 ? p.batch * cluster_parts_ : shares), warps * kWarpSize,
             warps * instance_.warp_bytes};
    workspace_bytes_ = int64_t{shares} * p.num_kv_heads * static_cast<int64_t>(instance_.partial_bytes);
    // The most for any shape, since all share the kernel.
    reserve_shared_memory(instance_.kernel, warps_alone * instance_.warp_bytes);
  }

  int64_t workspace_bytes() const { return workspace_bytes_; }

  void run(const Problem& p, const Rotation& rotation, const Launch& launch) const {
    const Params params{
        p, rotation, reinterpret_cast<float*>(launch.workspace), tickets_.data(), wanted_shares_, cluster_parts_};
    const bool is_short = int64_t{grid_.blocks.x} * grid_.blocks.y <= traits().multiprocessors;
    prefer(instance_.kernel, cluster_parts_ > 0 ? Carveout::kOneOrTwoRows
                             : is_short         ? Carveout::kHalf
                                                : Carveout::kAll);
    if (cluster_parts_ == 0) return launch_kernel(instance_.kernel, grid_, launch, params);
    launch_clusters(instance_.kernel, grid_, dim3(1, cluster_parts_), launch, params);
  }

 private:
  /// The work of the longest sequence, in warps' tiles.
  int most_tiles(const Problem& p) const {
    return ceil_div(std::min(p.max_keys, p.window_left), kTileKeys) * instance_.team_size;
  }

  /// With few sequences, each has many splits. One large block per SM, instead of two, halves the number to merge.
  bool has_many_parts(const Problem& p) const {
    const int many_parts = instance_.team_size == 1 ? 16 : 2;  // A large head's partial results are larger too.
    return int64_t{p.batch} * p.num_kv_heads * many_parts <= traits().multiprocessors;
  }

  /// With many short sequences, a block's prologue and epilogue dominate. More and smaller blocks per SM hide them.
  bool has_many_short(const Problem& p) const {
    const int turns = std::max(ceil_div(most_tiles(p), kWarpsInPairs), 1);
    return int64_t{p.batch} * p.num_kv_heads >= int64_t{turns} * traits().multiprocessors;
  }

  /// Widening float8 takes time, so the SM needs most of its warps in their main loops at any moment.
  static bool has_many_narrow(const Problem& p) {
    constexpr int kSmallBlocksPerSm = 4;
    return p.has_float8_cache &&
           int64_t{p.batch} * p.num_kv_heads >= int64_t{kSmallBlocksPerSm} * traits().multiprocessors;
  }

  /// Even a short sequence needs the bandwidth of several SMs, and a cluster merges splits with far less latency than
  /// global memory and an atomic counter do. Returns 0 where clusters are not to be used.
  int cluster_parts_for(const Problem& p) const {
    constexpr int kMostPartTiles = 32;
    constexpr int kMostBatchInClusters = 2;
    if (!traits().has_wgmma || p.batch == 0) return 0;
    // More blocks would leave no room for PDL to start the next GEMM early.
    const int parts = std::min(kMostClusterBlocks, traits().multiprocessors / 2 / p.num_kv_heads / p.batch);
    return p.batch <= kMostBatchInClusters && parts > 1 && most_tiles(p) <= parts * kMostPartTiles ? parts : 0;
  }

  Instance instance_;
  int cluster_parts_;
  int wanted_shares_ = 0;
  Tickets tickets_;
  Grid grid_{};
  int64_t workspace_bytes_ = 0;
};

class DecodeAttention : public Kernel<ops::FlashAttnWithKvcache> {
 public:
  static constexpr std::string_view kName = "attention_decode_kernel";
  static constexpr bool kBatchInvariant = false;
  static constexpr bool kTakesFloat8Cache = true;

  static Refusal supports(const Op& args) { return Decoder::refusal(args); }
  explicit DecodeAttention(const Op& args) : decoder_(args.problem()) { workspace_bytes = decoder_.workspace_bytes(); }
  void run(const Op& args, const Launch& launch) const { decoder_.run(args.problem(), {}, launch); }

 private:
  Decoder decoder_;
};

class RopeCacheAttention : public Kernel<ops::RopeCacheAttention> {
 public:
  static constexpr std::string_view kName = "attention_decode_kernel";
  static constexpr bool kBatchInvariant = false;
  static constexpr bool kTakesFloat8Cache = true;

  static Refusal supports(const Op& args) {
    const Refusal refusal = refusal_for_rotation(args);
    return refusal ? refusal : Decoder::refusal(args.attention());
  }

  explicit RopeCacheAttention(const Op& args) : decoder_(args.attention().problem()) {
    workspace_bytes = decoder_.workspace_bytes();
  }

  void run(const Op& args, const Launch& launch) const {
    decoder_.run(args.attention().problem(), Rotation(args), launch);
  }

 private:
  Decoder decoder_;
};

}  // namespace

void add_attention_mma_decode(Registry& registry) {
  registry.add_native<ops::AfterAppend<DecodeAttention, append_to_cache>, RopeCacheAttention>(kDevice);
}

}  // namespace tenon::cuda
