#include "providers/cuda/nvidia/cluster.cuh"
#include "providers/cuda/nvidia/new_token.cuh"
#include "providers/cuda/tickets.h"

// Attention of one query token, which is bound by reading the cache. A block takes one KV head and a share of one
// sequence, cut by the lengths that the batch really has. Its warps take turns at tiles of 16 keys, each through a ring
// of its own, so they never wait for each other. Keys take the long side of the tensor cores, and the group's heads the
// short one. The block merges its warps, and the last block of a sequence merges the shares.
namespace tenon::cuda {
namespace {

constexpr int kTileKeys = 16;
constexpr int kStages = 2;
constexpr int kLeastTiles = 16;  // In a part that a ticket merges.
constexpr int kWarps = 6;        // Two such blocks fit a multiprocessor.
constexpr int kWarpsAlone = 8;
constexpr int kWarpsInCluster = 3;
constexpr int kChunk = 8;         // Elements in one copy.
constexpr int kMostBatch = 1024;  // Every block reads every length.

struct Params {
  Problem problem;
  Rotation rotation;
  float* partials;    ///< [share, KV head, Partial]
  unsigned* tickets;  ///< [sequence, KV head]
  int wanted_shares;
  int cluster_parts;  ///< If not 0, every sequence has this many parts, which are a cluster.
};

/// Attention over some keys, not yet divided by its total.
template <int kDim>
struct Partial {
  struct alignas(kWideBytes) Head {
    float sums[kDim];
    float largest;
    float total;
  };
  Head heads[kGroup];
};

struct Share {
  int index;  ///< Of the sequence. -1 for a block that is not needed.
  int part;
  int parts;
};

__device__ Problem::Keys tiles_of(const Problem& p, const Problem::Sequence& sequence) {
  const Problem::Keys keys = p.visible_keys(sequence, 0);
  return {keys.first / kTileKeys, ceil_div(keys.end, kTileKeys)};
}

__device__ int warp_sum(int value) {
#if __CUDA_ARCH__ >= 800
  value = __reduce_add_sync(kAllLanes, value);
#endif
  return value;
}

/// Cuts each sequence into equal parts of about the same size throughout the batch, and finds this block's.
__device__ Share find_share(const Params& params) {
  const Problem& p = params.problem;
  auto wanted = static_cast<int>(blockIdx.y);
  if (const int parts = params.cluster_parts; parts > 0) return {wanted / parts, wanted % parts, parts};
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  // Only the balance depends on this, so it need not be exact.
  const auto count_tiles = [&](int index) {
    const int keys = p.cache_seqlens != nullptr ? p.cache_seqlens[min(index, p.batch - 1)] : p.max_keys;
    return index < p.batch ? static_cast<float>(Problem::clamp(keys, min(p.max_keys, p.window_left))) / kTileKeys : 0;
  };
  float total = 0;
#pragma unroll 8
  for (int first = 0; first < p.batch; first += kWarpSize) total += count_tiles(first + lane);
  const float size = fmaxf(kLeastTiles, warp_reduce(total, Sum()) / params.wanted_shares);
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

/// Chunks are swizzled, which keeps the rows that ldmatrix reads together in different banks.
template <int kDim>
struct Tile {
  __device__ uint4* key(int row, int chunk) { return &keys[row][chunk ^ row % 8]; }
  __device__ uint4* value(int row, int chunk) { return &values[row][chunk ^ row % 8]; }

  uint4 keys[kTileKeys][kDim / kChunk];
  uint4 values[kTileKeys][kDim / kChunk];
};

/// Copies a warp's tiles in order. Rows past the last key become zeros, because 0 * NaN would be NaN.
template <class T, int kDim>
class TileLoader {
 public:
  __device__ TileLoader(const Problem& problem, int index, const Problem::Sequence& sequence, Problem::Keys tiles,
                        int step)
      : p_(problem), s_(sequence), index_(index), tile_(tiles.first), end_(tiles.end), step_(step) {}

  __device__ void start_next(Tile<kDim>& tile) {
    if (tile_ < end_) copy(tile);
    commit_copies();
    tile_ += step_;
  }

 private:
  __device__ void copy(Tile<kDim>& tile) {
    constexpr int kRowsAtOnce = kWarpSize / (kDim / kChunk);
    const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
    // Each lane looks up one of the next 32 tiles.
    if (turn_ == 0 && tile_ + lane * step_ < end_) {
      place_ = p_.locate(index_, s_.first_key + (tile_ + lane * step_) * kTileKeys);
    }
    const int block = __shfl_sync(kAllLanes, place_.block, turn_);
    const int first_row = __shfl_sync(kAllLanes, place_.row, turn_);
    turn_ = (turn_ + 1) % kWarpSize;

    const int chunk = lane % (kDim / kChunk);
    const int first = lane / (kDim / kChunk);
    const int valid_rows = s_.num_keys - tile_ * kTileKeys;
    const T* keys = p_.k.at<T>(block, first_row + first, blockIdx.x) + chunk * kChunk;
    const T* values = p_.v.at<T>(block, first_row + first, blockIdx.x) + chunk * kChunk;
#pragma unroll
    for (int row = 0; row < kTileKeys; row += kRowsAtOnce) {
      copy_streaming(tile.key(first + row, chunk), keys + row * p_.k.row_stride, first + row < valid_rows);
      copy_streaming(tile.value(first + row, chunk), values + row * p_.v.row_stride, first + row < valid_rows);
    }
  }

  const Problem& p_;
  Problem::Sequence s_;
  int index_;
  int tile_;
  int end_;
  int step_;
  int turn_ = 0;
  Problem::Place place_{};
};

/// One warp's running attention. Fragments have keys or dimensions for rows, and heads for columns.
template <class T, int kDim>
class WarpAttention {
 public:
  __device__ explicit WarpAttention(const typename NewToken<T, kDim>::Heads& heads) {
#pragma unroll
    for (int chunk = 0; chunk < kDim / kChunk; ++chunk) {
      queries_[chunk] = *reinterpret_cast<const uint32_t*>(&heads[lane_ / 4][chunk * kChunk + lane_ % 4 * 2]);
    }
  }

  /// `visible` counts from the tile's first key.
  __device__ void attend(Tile<kDim>& tile, Problem::Keys visible, float to_base2) {
    float chains[2][4] = {};
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) {
      uint32_t keys[4];
      load_matrices<false>(keys, tile.key(lane_ % 16, 2 * d + lane_ / 16));
      mma<T>(chains[d % 2], keys, queries_[2 * d], queries_[2 * d + 1]);
    }
    float scores[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = lane_ / 4 + i / 2 * 8;
      scores[i] = key >= visible.first && key < visible.end ? (chains[0][i] + chains[1][i]) * to_base2 : -INFINITY;
    }
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float largest = fmaxf(largest_[head], across_keys(fmaxf(scores[head], scores[head + 2]), Max()));
      const float shift = shift_for(largest);
      const float factor = fast_exp2(largest_[head] - shift);
      largest_[head] = largest;
      scores[head] = fast_exp2(scores[head] - shift);
      scores[head + 2] = fast_exp2(scores[head + 2] - shift);
      totals_[head] = fmaf(totals_[head], factor, scores[head] + scores[head + 2]);
#pragma unroll
      for (auto& sums : sums_) sums[head] *= factor, sums[head + 2] *= factor;
    }
    const uint32_t early_weights = transposed(pack_pair<T>(scores[0], scores[1]));
    const uint32_t late_weights = transposed(pack_pair<T>(scores[2], scores[3]));
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) {
      uint32_t values[4];
      load_matrices<true>(values, tile.value(lane_ / 16 * 8 + lane_ % 8, 2 * d + lane_ / 8 % 2));
      mma<T>(sums_[d], values, early_weights, late_weights);
    }
  }

  __device__ void store(Partial<kDim>& partial) const {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      auto& target = partial.heads[lane_ % 4 * 2 + head];
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) target.sums[8 * i + lane_ / 4] = sums_[i / 2][i % 2 * 2 + head];
      const float total = across_keys(totals_[head], Sum());
      if (lane_ < 4) target.largest = largest_[head], target.total = total;
    }
  }

 private:
  template <class Combine>
  __device__ static float across_keys(float value, Combine combine) {
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }

  int lane_ = static_cast<int>(threadIdx.x % kWarpSize);
  uint32_t queries_[kDim / kChunk];
  float sums_[kDim / 16][4] = {};
  float largest_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};  ///< Of this lane's keys only.
};

/// Four elements of one head's result.
struct Merged {
  /// Of `head_in(0)` and the next `count` - 1. Their loads do not wait for each other.
  template <class HeadIn>
  __device__ Merged(const HeadIn& head_in, int count, int d) {
    constexpr int kAtOnce = 8;
    for (int done = 0; done < count; done += kAtOnce) {
      float4 terms[kAtOnce];
      float2 statistics[kAtOnce];
      float most = largest;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const auto& source = *head_in(min(done + i, count - 1));
        terms[i] = *reinterpret_cast<const float4*>(source.sums + d);
        statistics[i] = *reinterpret_cast<const float2*>(&source.largest);
      }
#pragma unroll
      for (const float2& each : statistics) most = fmaxf(most, each.x);
      const float kept = fast_exp2(largest - shift_for(most));
      sums = {sums.x * kept, sums.y * kept, sums.z * kept, sums.w * kept};
      total *= kept;
      largest = most;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float factor = done + i < count ? fast_exp2(statistics[i].x - shift_for(most)) : 0;
        sums = {fmaf(terms[i].x, factor, sums.x), fmaf(terms[i].y, factor, sums.y), fmaf(terms[i].z, factor, sums.z),
                fmaf(terms[i].w, factor, sums.w)};
        total = fmaf(statistics[i].y, factor, total);
      }
    }
  }

  template <class T>
  __device__ void write(const Problem& p, int index, int head, int d) const {
    const float scale = total == 0 ? 0 : 1 / total;
    *reinterpret_cast<uint2*>(p.out.at<T>(index, 0, head) + d) = {pack_pair<T>(sums.x * scale, sums.y * scale),
                                                                  pack_pair<T>(sums.z * scale, sums.w * scale)};
    if (p.lse != nullptr && d == 0) *p.lse_at(index, 0, head) = total == 0 ? INFINITY : largest / kLog2E + logf(total);
  }

  float4 sums{};
  float largest = -INFINITY;
  float total = 0;
};

/// Merges the warps' partials, and then the parts of the sequence. Returns true in one of its blocks, once all have
/// read their inputs.
template <class T, int kDim, class OfWarp>
__device__ bool merge(const Params& params, const Share& share, const OfWarp& of_warp) {
  const Problem& p = params.problem;
  const auto for_each_four = [&](int first, int step, const auto& visit) {
    for (int i = 4 * first; i < p.group_size() * kDim; i += 4 * step) visit(i / kDim, i % kDim);
  };
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  const int first_head = static_cast<int>(blockIdx.x) * p.group_size();
  __shared__ Partial<kDim> for_cluster;
  Partial<kDim>* own = reinterpret_cast<Partial<kDim>*>(params.partials) + blockIdx.y * gridDim.x + blockIdx.x;
  if (params.cluster_parts > 0) own = &for_cluster;
  for_each_four(thread, threads, [&](int head, int d) {
    const Merged merged([&](int warp) { return &of_warp(warp).heads[head]; }, threads / kWarpSize, d);
    if (share.parts == 1) return merged.write<T>(p, share.index, first_head + head, d);
    *reinterpret_cast<float4*>(own->heads[head].sums + d) = merged.sums;
    if (d == 0) own->heads[head].largest = merged.largest, own->heads[head].total = merged.total;
  });
  if (share.parts == 1) return true;
  if constexpr (kHasWgmma) {
    if (params.cluster_parts > 0) {
      meet_cluster();
      const int turn = (thread / kWarpSize * share.parts + share.part) * kWarpSize + thread % kWarpSize;
      for_each_four(turn, threads * share.parts, [&](int head, int d) {
        const Merged merged([&](int part) { return in_block(part, &for_cluster.heads[head]); }, share.parts, d);
        merged.write<T>(p, share.index, first_head + head, d);
      });
      return share.part + 1 == share.parts;
    }
  }
  if (!arrives_last(params.tickets + share.index * gridDim.x + blockIdx.x, share.parts)) return false;
  for_each_four(thread, threads, [&](int head, int d) {
    const auto in_part = [&](int part) { return &own[(part - share.part) * static_cast<int>(gridDim.x)].heads[head]; };
    Merged(in_part, share.parts, d).write<T>(p, share.index, first_head + head, d);
  });
  return true;
}

template <class T, int kDim>
__global__ void __maxnreg__(128) attention_decode_kernel(const __grid_constant__ Params params) {
  using Token = NewToken<T, kDim>;
  using Ring = Tile<kDim>[kStages];
  static_assert(sizeof(Partial<kDim>) <= sizeof(Ring));
  extern __shared__ uint4 rings[];
  __shared__ __align__(kWideBytes) typename Token::Heads heads;
  const auto warps = static_cast<int>(blockDim.x / kWarpSize);
  const Problem& p = params.problem;
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize);
  Ring& ring = reinterpret_cast<Ring*>(rings)[warp];

  if (!params.rotation.starts_early) await_earlier_kernels();
  const Share share = find_share(params);
  if (share.index < 0) return;
  const Problem::Sequence sequence = p.sequence(share.index);
  const Problem::Keys visible = p.visible_keys(sequence, 0);
  const Problem::Keys all = tiles_of(p, sequence);
  const int each = (all.end - all.first) / share.parts;
  const int longer = (all.end - all.first) % share.parts;
  const auto cut = [&](int part) { return all.first + part * each + min(part, longer); };
  const Problem::Keys tiles{cut(share.part) + warp, cut(share.part + 1)};

  TileLoader<T, kDim> loader(p, share.index, sequence, tiles, warps);
#pragma unroll 1
  for (auto& tile : ring) loader.start_next(tile);
  Token token(p, params.rotation, share.index, static_cast<int>(blockIdx.x));
  await_earlier_kernels();
  token.make();
  token.share(heads);
  __syncthreads();

  WarpAttention<T, kDim> attention(heads);
  for (int tile = tiles.first, stage = 0; tile < tiles.end; tile += warps, stage = (stage + 1) % kStages) {
    const int first_key = tile * kTileKeys;
    await_copy_groups<kStages - 1>();
    __syncwarp();
    if (token.has_slot() && tile + 1 == all.end) {  // The cache does not have the last row yet.
      const auto chunk = static_cast<int>(threadIdx.x % kWarpSize);
      if (const int row = sequence.num_keys - 1 - first_key; chunk < kDim / kChunk) {
        *ring[stage].key(row, chunk) = reinterpret_cast<const uint4*>(heads[Token::kKey])[chunk];
        *ring[stage].value(row, chunk) = reinterpret_cast<const uint4*>(heads[Token::kValue])[chunk];
      }
      __syncwarp();
    }
    attention.attend(ring[stage], {visible.first - first_key, visible.end - first_key}, p.scale * kLog2E);
    __syncwarp();
    loader.start_next(ring[stage]);
  }
  attention.store(reinterpret_cast<Partial<kDim>&>(ring));
  __syncthreads();
  const auto of_warp = [&](int other) -> const auto& {
    return reinterpret_cast<const Partial<kDim>&>(reinterpret_cast<Ring*>(rings)[other]);
  };
  if (merge<T, kDim>(params, share, of_warp)) token.write_back();
  if constexpr (kHasWgmma) {
    if (params.cluster_parts > 0) meet_cluster();  // No block may end while another reads it.
  }
}

class Decoder {
 public:
  static Refusal refusal(const ops::FlashAttnWithKvcache& args) {
    const Problem p = args.problem();
    if (p.dtype == DType::kFloat32) return "is for float16 and bfloat16";
    if (p.max_queries != 1 || p.batch > kMostBatch) return text("is for one query of up to {} sequences", kMostBatch);
    if (p.head_dim != 64 && p.head_dim != 128) return "needs heads of 64 or 128";
    if (p.num_heads == 0 || p.group_size() > kGroup) return text("takes 1 to {} heads for each KV head", kGroup);
    if (p.softcap != 0 || p.slopes != nullptr || args.num_splits != 0) return "takes no softcap, ALiBi or num_splits";
    if (args.block_table && p.page_size % kTileKeys != 0) return "needs pages that are a multiple of 16";
    return has_wide_heads(args) ? Refusal() : "needs heads aligned to 16 bytes";
  }

  explicit Decoder(const Problem& p)
      : cluster_parts_(cluster_parts_for(p)),
        wanted_shares_(
            std::max({(works_alone(p) ? 1 : 2) * traits().multiprocessors / p.num_kv_heads, p.batch / 2, 1})),
        tickets_(int64_t{p.batch} * p.num_kv_heads) {
    // A sequence has at most one part more than its tiles fill.
    const int most_parts = std::max(ceil_div(p.max_keys, kTileKeys * kLeastTiles), 1);
    const auto shares = static_cast<int>(std::min<int64_t>(p.batch + wanted_shares_, int64_t{p.batch} * most_parts));
    const int warps = cluster_parts_ > 0 ? kWarpsInCluster : works_alone(p) ? kWarpsAlone : kWarps;
    visit_kernel(p, [&](auto kernel, size_t tile_bytes, size_t partial_bytes) {
      grid_ = {dim3(p.num_kv_heads, cluster_parts_ > 0 ? p.batch * cluster_parts_ : shares), warps * kWarpSize,
               warps * kStages * tile_bytes};
      workspace_bytes_ = int64_t{shares} * p.num_kv_heads * static_cast<int64_t>(partial_bytes);
      reserve_shared_memory(kernel, kWarpsAlone * kStages * tile_bytes);
    });
  }

  int64_t workspace_bytes() const { return workspace_bytes_; }

  void run(const Problem& p, const Rotation& rotation, const Launch& launch) const {
    const Params params{
        p, rotation, reinterpret_cast<float*>(launch.workspace), tickets_.data(), wanted_shares_, cluster_parts_};
    visit_kernel(p, [&](auto kernel, size_t, size_t) {
      const bool is_short = int64_t{grid_.blocks.x} * grid_.blocks.y <= traits().multiprocessors;
      prefer(kernel, cluster_parts_ > 0 ? Carveout::kOneOrTwoRows : is_short ? Carveout::kHalf : Carveout::kAll);
      if (cluster_parts_ == 0) return launch_kernel(kernel, grid_, launch, params);
      launch_clusters(kernel, grid_, dim3(1, cluster_parts_), launch, params);
    });
  }

 private:
  /// A few sequences have many parts each. One large block to a multiprocessor leaves half as many to merge.
  static bool works_alone(const Problem& p) {
    constexpr int kManyParts = 16;
    return int64_t{p.batch} * p.num_kv_heads * kManyParts <= traits().multiprocessors;
  }

  /// One multiprocessor reads too slowly for even a short sequence, and a cluster merges far sooner than a ticket does.
  static int cluster_parts_for(const Problem& p) {
    constexpr int kMostPartKeys = 512;
    constexpr int kMostBatchInClusters = 2;
    if (!traits().has_wgmma || p.batch == 0) return 0;
    // More blocks would keep the next product from starting early.
    const int parts = std::min(kMostClusterBlocks, traits().multiprocessors / 2 / p.num_kv_heads / p.batch);
    return p.batch <= kMostBatchInClusters && parts > 1 && p.max_keys <= parts * kMostPartKeys ? parts : 0;
  }

  template <class Visitor>
  static void visit_kernel(const Problem& p, const Visitor& visitor) {
    visit_half_type(p.dtype, [&](auto element) {
      using T = decltype(element);
      if (p.head_dim == 64) return visitor(attention_decode_kernel<T, 64>, sizeof(Tile<64>), sizeof(Partial<64>));
      visitor(attention_decode_kernel<T, 128>, sizeof(Tile<128>), sizeof(Partial<128>));
    });
  }

  int cluster_parts_;
  int wanted_shares_;
  Tickets tickets_;
  Grid grid_{};
  int64_t workspace_bytes_ = 0;
};

class DecodeAttention : public Kernel<ops::FlashAttnWithKvcache> {
 public:
  static constexpr std::string_view kName = "attention_decode_kernel";
  static constexpr bool kBatchInvariant = false;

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
