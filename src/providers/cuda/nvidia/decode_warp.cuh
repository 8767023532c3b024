#pragma once

#include "providers/cuda/nvidia/fast_tanh.cuh"
#include "providers/cuda/nvidia/new_token.cuh"
#include "providers/cuda/nvidia/team_barrier.cuh"
#include "providers/cuda/nvidia/widen_float8.cuh"

// One warp's work in decode attention: loading tiles of 16 keys, the online softmax over them, and merging partial
// results. The operands are swapped, S^T = K Q^T: keys are the 16 rows of the mma, and the block's up to 8 queries its
// 8 columns, so less of it is padding.
//
// A warp holds at most 128 of a head's dimensions, its slice. A larger head is shared by a team of warps, which add up
// their scores through shared memory. So a warp needs the same registers and shared memory for every large head.
namespace tenon::cuda::decode_warp {

constexpr int kTileKeys = 16;
constexpr int kMostSliceDim = 128;
constexpr int kMostWarps = 8;

/// The sizes for heads of at most kHeadDim. `CachedElement` is T, or uint8_t for a float8 cache.
template <class T, class CachedElement, int kHeadDim>
struct Layout {
  using Element = T;
  using Cached = CachedElement;
  using Token = NewToken<T, Cached, kHeadDim>;
  static constexpr bool kIsFloat8 = sizeof(Cached) == 1;
  static constexpr int kDim = kHeadDim;
  static constexpr int kSliceDim = std::min(kDim, kMostSliceDim);
  static constexpr int kTeam = kDim / kSliceDim;
  static constexpr int kChunkDim = kWideBytes / sizeof(Cached);  ///< A chunk is one copy.
  static constexpr int kChunks = kSliceDim / kChunkDim;
  static constexpr int kStages = kIsFloat8 ? 4 : 2;  ///< As many bytes are in flight for either cache.

  __device__ static int team() { return static_cast<int>(threadIdx.x) / kWarpSize / kTeam; }
  __device__ static int teams() { return static_cast<int>(blockDim.x) / kWarpSize / kTeam; }
  __device__ static int member() { return static_cast<int>(threadIdx.x) / kWarpSize % kTeam; }
  __device__ static int first_dim() { return member() * kSliceDim; }

  /// Chunks are swizzled, which keeps the rows that ldmatrix reads together in different banks.
  struct Tile {
    /// A chunk of `keys` or `values`, whose row and column are each a lane's own part plus a constant with other bits.
    /// Apart, the constants become immediate offsets, instead of each address taking a register.
    __device__ static uint4* at(uint4* rows, int lane_row, int lane_chunk, int row = 0, int chunk = 0) {
      const auto swizzle = [](int of_row) { return kChunks >= 8 ? of_row & 7 : of_row >> 1 & 3; };
      int own = lane_row * kChunks + (lane_chunk ^ swizzle(lane_row) ^ (swizzle(row) ^ chunk % 8));
      asm("" : "+r"(own));  // Or the compiler would join the two again.
      return rows + own + (row * kChunks + chunk / 8 * 8);
    }

    uint4 keys[kTileKeys * kChunks];
    uint4 values[kTileKeys * kChunks];
  };

  /// Attention of a slice over a range of keys: for each query, the unnormalised accumulators, maximum score and
  /// softmax denominator.
  struct Partial {
    struct alignas(kWideBytes) Head {
      float sums[kSliceDim];
      float largest;
      float total;
    };
    Head heads[kGroup];
  };

  struct Results {
    Partial of_warp;
    Partial of_block;  ///< In the first team, for the other blocks of a cluster.
  };

  /// A warp's shared memory.
  struct Storage {
    __device__ Results& results() { return reinterpret_cast<Results&>(ring); }

    Tile ring[kStages];
  };

  /// In a team, the scores of a warp's slice for even and for odd tiles, so that one barrier for each tile is enough.
  struct TeamStorage : Storage {
    float4 scores[2][kWarpSize];
  };

  using Warp = std::conditional_t<kTeam == 1, Storage, TeamStorage>;
  static_assert(sizeof(Results) <= sizeof(Storage));
};

/// Asks the L2 cache for the tile that starts at a sequence's row `first_row`. The whole warp calls it.
template <class L>
__device__ void prefetch_tile(const Problem& p, const QueryGroup& queries, int first_row, int valid_rows) {
  using Cached = typename L::Cached;
  constexpr int kLineElements = kLineBytes / sizeof(Cached);
  const Problem::Place place = p.locate(queries.index, first_row);
  const int row = place.row + min(lane_index() % kTileKeys, valid_rows - 1);
  const Cached* head = (lane_index() < kTileKeys ? p.k : p.v).template at<Cached>(place.block, row, queries.kv_head);
#pragma unroll
  for (int d = 0; d < L::kSliceDim; d += kLineElements) {
    if (L::first_dim() + d < p.head_dim) prefetch_to_l2(head + L::first_dim() + d);
  }
}

/// Copies a warp's tiles in order. What lies past the last key or past the head becomes zeros, because 0 * NaN would be
/// NaN.
template <class L>
class TileLoader {
 public:
  __device__ TileLoader(const Problem& problem, const QueryGroup& queries, const Problem::Sequence& sequence,
                        Problem::Keys tiles)
      : p_(problem), queries_(queries), s_(sequence), tile_(tiles.first), end_(tiles.end) {}

  __device__ void start_next(typename L::Tile& tile) {
    if (tile_ < end_) copy(tile);
    commit_copies();
    tile_ += L::teams();
  }

 private:
  using Cached = typename L::Cached;

  __device__ void copy(typename L::Tile& tile) {
    constexpr int kRowsAtOnce = kWarpSize / L::kChunks;
    const int lane = lane_index();
    // Each lane looks up one of the next 32 tiles.
    if (turn_ == 0 && tile_ + lane * L::teams() < end_) {
      place_ = p_.locate(queries_.index, s_.first_key + (tile_ + lane * L::teams()) * kTileKeys);
    }
    const int block = __shfl_sync(kAllLanes, place_.block, turn_);
    const int first_row = __shfl_sync(kAllLanes, place_.row, turn_);
    turn_ = (turn_ + 1) % kWarpSize;

    const int chunk = lane % L::kChunks;
    const int first = lane / L::kChunks;
    const int d = L::first_dim() + chunk * L::kChunkDim;
    const int valid_rows = d < p_.head_dim ? s_.num_keys - tile_ * kTileKeys - first : 0;
    const Cached* keys = p_.k.at<Cached>(block, first_row + first, queries_.kv_head) + d;
    const Cached* values = p_.v.at<Cached>(block, first_row + first, queries_.kv_head) + d;
#pragma unroll
    for (int row = 0; row < kTileKeys; row += kRowsAtOnce) {
      copy_streaming(L::Tile::at(tile.keys, first, chunk, row), keys, row < valid_rows);
      copy_streaming(L::Tile::at(tile.values, first, chunk, row), values, row < valid_rows);
      keys += kRowsAtOnce * p_.k.row_stride;
      values += kRowsAtOnce * p_.v.row_stride;
    }
  }

  const Problem& p_;
  const QueryGroup& queries_;
  Problem::Sequence s_;
  int tile_;
  int end_;
  int turn_ = 0;
  Problem::Place place_{};
};

/// One warp's online softmax. A fragment's rows are keys (scores) or head dimensions (output), and its columns are
/// queries.
///
/// ldmatrix moves float8 in pairs, which gives a lane other elements than an mma expects. Only the order of the
/// dimensions differs, so the queries are loaded, and the sums stored, in that order too.
template <class L>
class WarpAttention {
 public:
  using T = typename L::Element;

  __device__ WarpAttention(const Problem& p, const Problem::Sequence& sequence, const QueryGroup& queries) : p_(p) {
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      visible_[column] = p.visible_keys(sequence, queries[min(lane_ % 4 * 2 + column, queries.count - 1)].token);
    }
  }

  __device__ void load_scales(const QueryGroup& queries) {
    if constexpr (L::kIsFloat8) {
      scale_ *= p_.k_descale.at(queries.index, queries.kv_head);
      value_scale_ = p_.v_descale.at(queries.index, queries.kv_head);
    }
  }

  __device__ void load_queries(const typename L::Token::Shared& token) {
    const T* query = token.heads[lane_ / 4] + L::first_dim();
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int d = L::kIsFloat8 ? i / 2 * 16 + lane_ % 4 * 4 + i % 2 * 2 : i * 8 + lane_ % 4 * 2;
      queries_[i] = *reinterpret_cast<const uint32_t*>(query + d);
    }
  }

  __device__ void attend(typename L::Warp* warps, int stage, int first_key) {
    typename L::Tile& tile = warps[threadIdx.x / kWarpSize].ring[stage];
    float4 products = multiply_keys(tile);
    if constexpr (L::kTeam > 1) products = sum_over_team(warps + L::team() * L::kTeam, stage % 2, products);
    float scores[4] = {products.x, products.y, products.z, products.w};
    float to_base2 = scale_ * kLog2E;
    if (p_.softcap > 0) {
#pragma unroll
      for (float& score : scores) score = fast_tanh(score * scale_ * fast_reciprocal(p_.softcap));
      to_base2 = p_.softcap * kLog2E;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = first_key + lane_ / 4 + i / 2 * 8;
      scores[i] = key >= visible_[i % 2].first && key < visible_[i % 2].end ? scores[i] * to_base2 : -INFINITY;
    }
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const float largest = fmaxf(largest_[column], across_keys(fmaxf(scores[column], scores[column + 2]), Max()));
      const float shift = shift_for(largest);
      const float factor = fast_exp2(largest_[column] - shift);
      largest_[column] = largest;
      scores[column] = fast_exp2(scores[column] - shift);
      scores[column + 2] = fast_exp2(scores[column + 2] - shift);
      totals_[column] = fmaf(totals_[column], factor, scores[column] + scores[column + 2]);
#pragma unroll
      for (auto& sums : sums_) sums[column] *= factor, sums[column + 2] *= factor;
    }
    add_values(tile, transposed(pack_pair<T>(scores[0], scores[1])), transposed(pack_pair<T>(scores[2], scores[3])));
  }

  __device__ void store(typename L::Partial& partial) const {
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      auto& target = partial.heads[lane_ % 4 * 2 + column];
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int d = L::kIsFloat8 ? i / 2 * 16 + lane_ / 4 * 2 + i % 2 : i * 8 + lane_ / 4;
        target.sums[d] = sums_[i / 2][i % 2 * 2 + column] * value_scale_;
      }
      const float total = across_keys(totals_[column], Sum());
      if (lane_ < 4) target.largest = largest_[column], target.total = total;
    }
  }

 private:
  static constexpr int kSteps = L::kSliceDim / 16;

  __device__ float4 multiply_keys(typename L::Tile& tile) const {
    float chains[2][4] = {};
#pragma unroll
    for (int i = 0; i < L::kChunks / 2; ++i) {
      uint32_t keys[4];
      load_matrices<false>(keys, L::Tile::at(tile.keys, lane_ % 16, lane_ / 16, 0, 2 * i));
      if constexpr (L::kIsFloat8) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const uint32_t early = keys[2 * j];
          const uint32_t late = keys[2 * j + 1];
          const uint32_t wide[4] = {widen_float8<T, 0, 1>(early), widen_float8<T, 0, 1>(late),
                                    widen_float8<T, 2, 3>(early), widen_float8<T, 2, 3>(late)};
          mma<T>(chains[j], wide, queries_[4 * i + 2 * j], queries_[4 * i + 2 * j + 1]);
        }
      } else {
        mma<T>(chains[i % 2], keys, queries_[2 * i], queries_[2 * i + 1]);
      }
    }
    return {chains[0][0] + chains[1][0], chains[0][1] + chains[1][1], chains[0][2] + chains[1][2],
            chains[0][3] + chains[1][3]};
  }

  /// Every member adds in the same order, so all of them get the same softmax.
  __device__ float4 sum_over_team(typename L::Warp* team, int parity, float4 own) const {
    team[L::member()].scores[parity][lane_] = own;
    sync_team<L::kTeam, kMostWarps / L::kTeam>();
    float4 sum = team[0].scores[parity][lane_];
#pragma unroll
    for (int member = 1; member < L::kTeam; ++member) {
      const float4 term = team[member].scores[parity][lane_];
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    return sum;
  }

  __device__ void add_values(typename L::Tile& tile, uint32_t early_weights, uint32_t late_weights) {
#pragma unroll
    for (int i = 0; i < L::kChunks / 2; ++i) {
      uint32_t values[4];
      load_matrices<true>(values, L::Tile::at(tile.values, lane_ / 16 * 8 + lane_ % 8, lane_ / 8 % 2, 0, 2 * i));
      if constexpr (L::kIsFloat8) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const uint32_t early = values[j];
          const uint32_t late = values[j + 2];
          const uint32_t wide[4] = {widen_float8<T, 0, 2>(early), widen_float8<T, 1, 3>(early),
                                    widen_float8<T, 0, 2>(late), widen_float8<T, 1, 3>(late)};
          mma<T>(sums_[2 * i + j], wide, early_weights, late_weights);
        }
      } else {
        mma<T>(sums_[i], values, early_weights, late_weights);
      }
    }
  }

  template <class Combine>
  __device__ static float across_keys(float value, Combine combine) {
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }

  const Problem& p_;
  int lane_ = lane_index();
  float scale_ = p_.scale;
  float value_scale_ = 1;
  Problem::Keys visible_[2];
  uint32_t queries_[2 * kSteps];
  float sums_[kSteps][4] = {};
  float largest_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};  ///< Of this lane's keys only.
};

/// Four elements of one head's result.
struct Merged {
  /// Merges the partial results `head_in(0)` to `head_in(count - 1)`, with kAtOnce loads in flight.
  template <int kAtOnce, class HeadIn>
  __device__ static Merged of(const HeadIn& head_in, int count, int d) {
    Merged all;
    for (int done = 0; done < count; done += kAtOnce) {
      float4 terms[kAtOnce];
      float2 statistics[kAtOnce];
      float most = all.largest;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const auto& source = *head_in(min(done + i, count - 1));
        terms[i] = *reinterpret_cast<const float4*>(source.sums + d);
        statistics[i] = *reinterpret_cast<const float2*>(&source.largest);
      }
#pragma unroll
      for (const float2& each : statistics) most = fmaxf(most, each.x);
      float4& sums = all.sums;
      const float kept = fast_exp2(all.largest - shift_for(most));
      sums = {sums.x * kept, sums.y * kept, sums.z * kept, sums.w * kept};
      all.total *= kept;
      all.largest = most;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float factor = done + i < count ? fast_exp2(statistics[i].x - shift_for(most)) : 0;
        sums = {fmaf(terms[i].x, factor, sums.x), fmaf(terms[i].y, factor, sums.y), fmaf(terms[i].z, factor, sums.z),
                fmaf(terms[i].w, factor, sums.w)};
        all.total = fmaf(statistics[i].y, factor, all.total);
      }
    }
    return all;
  }

  /// `gates` has no data if the output is not gated.
  template <class T>
  __device__ void write(const Problem& p, const ops::Heads& gates, int index, QueryGroup::Query query, int d) const {
    using Four = Pack<T, 4>;
    const float scale = total == 0 ? 0 : 1 / total;
    const uint2 pairs = {pack_pair<T>(sums.x * scale, sums.y * scale), pack_pair<T>(sums.z * scale, sums.w * scale)};
    Four out;
    memcpy(&out, &pairs, sizeof out);
    if (gates.data != nullptr) {
      T* place = gates.at<T>(0, index, query.head) + d;
      Four gate = Four::load(place);
#pragma unroll
      for (int j = 0; j < Four::kSize; ++j) {
        gate.set(j, fast_reciprocal(1 + fast_exp2(-kLog2E * gate[j])));
        out.set(j, out[j] * gate[j]);
      }
      gate.store(place);
    }
    out.store(p.out.at<T>(index, query.token, query.head) + d);
    if (p.lse == nullptr || d != 0) return;
    *p.lse_at(index, query.token, query.head) = total == 0 ? INFINITY : largest / kLog2E + logf(total);
  }

  float4 sums{};
  float largest = -INFINITY;
  float total = 0;
};

}  // namespace tenon::cuda::decode_warp
