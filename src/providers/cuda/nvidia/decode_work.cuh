#pragma once

#include "providers/cuda/nvidia/decode_scout.cuh"
#include "providers/cuda/nvidia/new_token.cuh"

// How attention_decode_kernel divides a call among its blocks. None of it changes a result's bits.
//
// blockIdx.x is a part of a KV head's queries and the block's rank in its cluster, y that head, and z a share of the
// keys: a run of one sequence's spans. The shares are computed on the device from the true lengths, so a captured graph
// stays balanced as sequences grow. A cluster's share is one span, whose tiles go round-robin to its blocks.
namespace tenon::cuda::decode {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

struct Division {
  int cluster_blocks;
  int block_rows;
  int row_blocks;
  int log_span_tiles;
  int most_spans;  ///< That a sequence's queries see.
  int wanted_shares;
  bool is_one_wave;  ///< All blocks can start while the kernel before still runs.
};

struct Params {
  Problem problem;
  Rotation rotation;
  Division division;
  Scouting scouting;
  std::byte* partials;
  unsigned* tickets;
};

struct Share {
  int index;  ///< Of the sequence. -1 for a block that is not needed.
  int part;
  int parts;
  int splits_before;  ///< The earlier sequences that have several parts, or an upper bound below wanted_shares.
};

__device__ inline int warp_sum(int value) {
#if __CUDA_ARCH__ >= 800
  value = __reduce_add_sync(kAllLanes, value);
#endif
  return value;
}

/// Gives each sequence parts in proportion to its length, and finds this block's by a prefix sum over them.
__device__ inline Share find_share(const Problem& p, const Division& division, int span_keys) {
  auto wanted = static_cast<int>(blockIdx.z);
  if (static_cast<int>(gridDim.z) == p.batch) return {wanted, 0, 1, 0};
  if (const int parts = division.most_spans; division.wanted_shares >= p.batch * parts) {
    return {wanted / parts, wanted % parts, parts, wanted / parts};
  }
  const int lane = lane_index();
  // Only the balance depends on this, so it need not be exact.
  const auto count_spans = [&](int index) {
    const int keys = p.cache_seqlens != nullptr ? p.cache_seqlens[min(index, p.batch - 1)] : p.max_keys;
    const auto seen = static_cast<float>(Problem::clamp(keys, min(p.max_keys, p.window_left)));
    return index < p.batch ? __fdividef(seen, static_cast<float>(span_keys)) : 0;
  };
  float total = 0;
#pragma unroll 8
  for (int first = 0; first < p.batch; first += kWarpSize) total += count_spans(first + lane);
  const float parts_of_span = __fdividef(static_cast<float>(division.wanted_shares), warp_reduce(total, Sum()) + 1);

  int splits_before = 0;
  for (int first = 0; first < p.batch; first += kWarpSize) {
    const float spans = count_spans(first + lane);
    const int fair = min(__float2int_rn(spans * parts_of_span), __float2int_ru(spans));
    const int parts = first + lane < p.batch ? max(fair, 1) : 0;
    const unsigned splits = __ballot_sync(kAllLanes, parts > 1 ? 1 : 0);
    if (const int of_warp = warp_sum(parts); wanted >= of_warp) {
      wanted -= of_warp;
      splits_before += __popc(splits);
      continue;
    }
    int end = parts;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, distance);
      if (lane >= distance) end += earlier;
    }
    const int owner = __ffs(static_cast<int>(__ballot_sync(kAllLanes, end > wanted ? 1 : 0))) - 1;
    return {first + owner, wanted - __shfl_sync(kAllLanes, end - parts, owner), __shfl_sync(kAllLanes, parts, owner),
            splits_before + __popc(splits & ((1U << owner) - 1))};
  }
  return {-1, 0, 0, 0};
}

/// What one block does, for tiles of kTileKeys.
template <int kTileKeys>
class Work {
 public:
  __device__ Work(const Problem& p, const Division& division)
      : share(find_share(p, division, kTileKeys << division.log_span_tiles)),
        row_block(division.row_blocks == 1 ? 0 : static_cast<int>(blockIdx.x) / division.cluster_blocks),
        rank(static_cast<int>(blockIdx.x) - row_block * division.cluster_blocks),
        queries(share.index, static_cast<int>(blockIdx.y), p.group_size(), row_block * division.block_rows,
                min(division.block_rows, p.max_queries * p.group_size() - row_block * division.block_rows)) {
    if (share.index < 0) return;
    sequence = p.sequence(share.index);
    keys = {p.visible_keys(sequence, 0).first, p.visible_keys(sequence, p.max_queries - 1).end};
    // A sequence with no keys still takes a tile, which writes its zeros.
    const int first = keys.first / kTileKeys;
    const int end = max(ceil_div(keys.end, kTileKeys), first + 1);
    first_span = first >> division.log_span_tiles;
    spans = ((end - 1) >> division.log_span_tiles) + 1 - first_span;
    share.parts = min(share.parts, spans);
    if (share.part >= share.parts) return;
    const auto cut = [&](int part) { return (first_span + spans * part / share.parts) << division.log_span_tiles; };
    first_tile = share.part == 0 ? first : cut(share.part);
    end_tile = share.part + 1 == share.parts ? end : cut(share.part + 1);
  }

  __device__ int first_own_tile() const { return first_tile + rank; }
  __device__ bool exists() const { return first_own_tile() < end_tile; }

  Share share;
  int row_block;
  int rank;
  QueryRows queries;
  Problem::Sequence sequence{};
  Problem::Keys keys{};  ///< That any query of the sequence sees.
  int first_span = 0;    ///< Of those keys.
  int spans = 0;
  int first_tile = 0;  ///< Of the share.
  int end_tile = 0;
};

}  // namespace tenon::cuda::decode
