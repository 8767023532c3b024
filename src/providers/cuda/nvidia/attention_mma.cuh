#pragma once

#include "providers/cuda/nvidia/attention_order.cuh"
#include "providers/cuda/nvidia/team_barrier.cuh"
#include "providers/cuda/nvidia/widen_float8.cuh"

// The building blocks of FlashAttention-2-style attention on mma.sync. The query heads of a GQA group are packed into
// the M dimension: a row is one head of one query token, so a KV head's keys and values are read once for its whole
// group.
namespace tenon::cuda::tiled {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpRows = 16;
constexpr int kChunk = 8;  // Elements in one copy.

/// A warp's registers hold the queries and sums of at most 256 dimensions, so a larger head is cut into slices, each
/// with a warp of its own.
template <int kDim>
constexpr int kSlices = std::max(kDim / 256, 1);

template <int kDim>
constexpr int kBlockRows = kWarps / kSlices<kDim> * kWarpRows;

/// Of keys or of values. The padding keeps the rows that ldmatrix reads together in different banks.
template <class T, int kDim>
using Tile = T[tile_keys(kDim)][kDim + kChunk];

template <class T, int kDim>
struct Tiles {
  Tile<T, kDim> keys;
  Tile<T, kDim> values;
};

/// Starts to copy 8 bytes to shared memory, or to zero them without reading if not `valid`.
__device__ inline void copy_narrow(void* shared, const void* global, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 8 : 0)
               : "memory");
#endif
}

/// Copies a block's tiles. A warp takes whole pieces, or half of a piece's dimensions. Rows past the last key become
/// zeros, because 0 * NaN would be NaN.
template <class T, int kDim>
class TileLoader {
 public:
  __device__ TileLoader(const Problem& problem, const Problem::Sequence& sequence) : p_(problem), s_(sequence) {}

  /// Finds the pages of the tile that `start` then copies.
  __device__ void look_up(int tile) {
    key_ = tile * tile_keys(kDim) + warp_row();
    const int own_key = key_ + lane_index() % kWarpPieces * kPieceKeys;
    if (own_key < s_.num_keys) place_ = p_.locate(blockIdx.z, s_.first_key + own_key);
  }

  __device__ void start(Tile<T, kDim>& tile, const ops::Heads& cache) const {
    p_.has_float8_cache ? copy<uint8_t>(tile, cache, copy_narrow) : copy<T>(tile, cache, copy_async);
  }

  /// Waits for the whole block's copies. A chunk of float8 arrives in the first half of its place, and the thread that
  /// copied it widens it there.
  __device__ void finish(Tile<T, kDim>& tile) const {
    await_copies();
    if (p_.has_float8_cache) {
#pragma unroll 4
      for (int row = lane_row(); row < kWarpPieces * kPieceKeys; row += kRowsAtOnce) {
        T* chunk = &tile[warp_row() + row][dim()];
        *reinterpret_cast<uint4*>(chunk) = widen_float8<T>(*reinterpret_cast<uint2*>(chunk));
      }
    }
    __syncthreads();
  }

 private:
  static constexpr int kPieces = tile_keys(kDim) / kPieceKeys;
  static constexpr int kWarpPieces = std::max(kPieces / kWarps, 1);
  static constexpr int kWarpsInRow = std::max(kWarps / kPieces, 1);
  static constexpr int kLanesInRow = kDim / kWarpsInRow / kChunk;
  static constexpr int kRowsAtOnce = kWarpSize / kLanesInRow;

  __device__ static int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
  __device__ static int warp_row() { return warp() / kWarpsInRow * kWarpPieces * kPieceKeys; }
  __device__ static int lane_row() { return lane_index() / kLanesInRow; }
  __device__ static int dim() { return (warp() % kWarpsInRow * kLanesInRow + lane_index() % kLanesInRow) * kChunk; }

  template <class Cached, class Copy>
  __device__ void copy(Tile<T, kDim>& tile, const ops::Heads& cache, const Copy& copy_chunk) const {
    const int valid_rows = dim() < p_.head_dim ? s_.num_keys - key_ : 0;
#pragma unroll
    for (int piece = 0; piece < kWarpPieces; ++piece) {
      const int block = __shfl_sync(kAllLanes, place_.block, piece);
      const int first_row = __shfl_sync(kAllLanes, place_.row, piece);
      const Cached* source = cache.at<Cached>(block, first_row + lane_row(), blockIdx.y) + dim();
#pragma unroll 4
      for (int pass = 0; pass < kPieceKeys / kRowsAtOnce; ++pass) {
        const int row = piece * kPieceKeys + pass * kRowsAtOnce + lane_row();
        copy_chunk(&tile[warp_row() + row][dim()], source, row < valid_rows);
        source += kRowsAtOnce * cache.row_stride;
      }
    }
  }

  const Problem& p_;
  const Problem::Sequence& s_;
  int key_ = 0;
  Problem::Place place_{};
};

/// The online softmax and output accumulators of one warp's 16 rows and one slice. A lane holds parts of two rows, 8
/// apart, which `half` selects.
template <class T, int kDim>
class WarpRows {
 public:
  __device__ WarpRows(const Problem& problem, const Problem::Sequence& sequence, int first_row)
      : p_(problem), s_(sequence), first_row_(first_row) {
    seen_by_all_ = {p_.visible_keys(s_, (first_row + kWarpRows - 1) / p_.group_size()).first,
                    p_.visible_keys(s_, first_row / p_.group_size()).end};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T* query = p_.q.at<T>(blockIdx.z, s_.first_query + token(half), head(half));
#pragma unroll
      for (int chunk = 0; chunk < kSliceDim / kChunk; ++chunk) {
        const bool valid = token(half) < s_.num_queries && dim(chunk) < p_.head_dim;
        queries_[chunk / 2][chunk % 2 * 2 + half] = valid ? *reinterpret_cast<const uint32_t*>(query + dim(chunk)) : 0;
      }
    }
  }

  /// Q K^T and the softmax's step.
  __device__ void score(const Tile<T, kDim>& keys, int first_key) {
    float scores[kKeys / 8][4] = {};
    if constexpr (kSlices<kDim> == 1) {
      multiply_keys(keys, scores);
    } else {
      multiply_keys_in_turns(keys, scores);
    }
    if (!is_plain() || first_key < seen_by_all_.first || first_key + kKeys > seen_by_all_.end) {
      adjust(scores, first_key + lane_index() % 4 * 2);
    }
    exponentiate(scores, 0);
    exponentiate(scores, 1);
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      weights_[i / 4][i % 4] = pack_pair<T>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    }
  }

  /// P V.
  __device__ void weigh(const Tile<T, kDim>& values) {
    const int lane = lane_index();
#pragma unroll
    for (int j = 0; j < kKeys / 16; ++j) {
#pragma unroll
      for (int d = 0; d < kSliceDim / 16; ++d) {
        uint32_t fragments[4];
        load_matrices<true>(fragments, &values[16 * j + lane % 16][slice() * kSliceDim + 16 * d + lane / 16 * 8]);
        mma<T>(sums_[2 * d], weights_[j], fragments[0], fragments[1]);
        mma<T>(sums_[2 * d + 1], weights_[j], fragments[2], fragments[3]);
      }
    }
  }

  /// Merges the span with the `earlier` ones, which were set aside in the split's partial result. If it is the last of
  /// the only split, this writes the output instead of setting the sums aside.
  __device__ void end_span(const Partials& partials, int split, bool has_earlier, bool is_last) {
    // A packed batch numbers its tokens through all sequences.
    const int index = p_.cu_seqlens_q != nullptr ? 0 : static_cast<int>(blockIdx.z);
    const float value_scale = p_.v_descale.at(blockIdx.z, blockIdx.y);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query_row = s_.first_query + token(half);
      const bool exists = token(half) < s_.num_queries;
      float* partial = partials.at(p_, index, query_row, head(half), split);
      auto& set_aside = *reinterpret_cast<RowStatistics*>(partial + p_.head_dim);
      RowStatistics row = RowStatistics::of(softmax_[half]);
      softmax_[half] = {};
      if (has_earlier && exists) {
        const RowStatistics span = row;
        row = set_aside;
        const SpanMerge merge = row.append(span);
        for_each_sum(half, [&](int d, float& a, float& b) {
          const float2 earlier = *reinterpret_cast<const float2*>(partial + d);
          a = merge(earlier.x, a), b = merge(earlier.y, b);
        });
      }
      sync_slices();  // All have read the statistics.
      if (!exists) continue;
      const bool leads = slice() == 0 && lane_index() % 4 == 0;
      if (is_last && partials.splits == 1) {
        T* out = p_.out.at<T>(blockIdx.z, query_row, head(half));
        const float scale = row.normalizer(value_scale);
        for_each_sum(half, [&](int d, float a, float b) {
          *reinterpret_cast<uint32_t*>(out + d) = pack_pair<T>(a * scale, b * scale);
        });
        if (p_.lse != nullptr && leads) *p_.lse_at(blockIdx.z, query_row, head(half)) = row.lse();
      } else {
        const float scale = is_last ? value_scale : 1;
        for_each_sum(
            half, [&](int d, float a, float b) { *reinterpret_cast<float2*>(partial + d) = {a * scale, b * scale}; });
        if (leads) set_aside = row;
      }
    }
    for (auto& sums : sums_) sums[0] = sums[1] = sums[2] = sums[3] = 0;
  }

 private:
  static constexpr int kKeys = tile_keys(kDim);
  static constexpr int kSliceDim = kDim / kSlices<kDim>;
  using Scores = float[kKeys / 8][4];

  __device__ static int slice() { return static_cast<int>(threadIdx.x / kWarpSize) % kSlices<kDim>; }
  __device__ static int dim(int chunk) { return slice() * kSliceDim + chunk * kChunk + lane_index() % 4 * 2; }
  __device__ int row(int half) const { return first_row_ + lane_index() / 4 + 8 * half; }
  __device__ int token(int half) const { return row(half) / p_.group_size(); }
  __device__ int head(int half) const {
    return static_cast<int>(blockIdx.y) * p_.group_size() + row(half) % p_.group_size();
  }

  __device__ static void sync_slices() {
    if constexpr (kSlices<kDim> == 1) {
      __syncwarp();
    } else {
      sync_team<kSlices<kDim>, kWarps / kSlices<kDim>>();
    }
  }

  __device__ void multiply_keys(const Tile<T, kDim>& keys, Scores& scores) const {
    const int lane = lane_index();
#pragma unroll
    for (int d = 0; d < kSliceDim / 32; ++d) {
#pragma unroll
      for (int j = 0; j < kKeys / 8; ++j) {
        uint32_t fragments[4];
        load_matrices<false>(fragments, &keys[8 * j + lane % 8][slice() * kSliceDim + 32 * d + lane / 8 * 8]);
        mma<T>(scores[j], queries_[2 * d], fragments[0], fragments[1]);
        mma<T>(scores[j], queries_[2 * d + 1], fragments[2], fragments[3]);
      }
    }
  }

  /// A score is one chain over the whole head, so each slice's warp carries on from the one before.
  __device__ void multiply_keys_in_turns(const Tile<T, kDim>& keys, Scores& scores) const {
    __shared__ float of_teams[kWarps / kSlices<kDim>][kSlices<kDim>][kKeys / 2][kWarpSize];
    auto& of_slices = of_teams[threadIdx.x / kWarpSize / kSlices<kDim>];
#pragma unroll 1
    for (int turn = 0; turn < kSlices<kDim>; ++turn) {
      if (turn == slice()) {
        multiply_keys(keys, scores);
#pragma unroll
        for (int i = 0; i < kKeys / 2; ++i) of_slices[turn][i][lane_index()] = scores[i / 4][i % 4];
      }
      sync_slices();
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] = of_slices[turn][i][lane_index()];
    }
  }

  /// Calls `visit(key - the lane's first key, score)` for this lane's scores of one row.
  template <class Visit>
  __device__ static void for_each_score(Scores& scores, int half, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) visit(i / 2 * 8 + i % 2, scores[i / 2][2 * half + i % 2]);
  }

  template <class Visit>
  __device__ void for_each_sum(int half, const Visit& visit) {
#pragma unroll
    for (int chunk = 0; chunk < kSliceDim / kChunk; ++chunk) {
      if (dim(chunk) < p_.head_dim) visit(dim(chunk), sums_[chunk][2 * half], sums_[chunk][2 * half + 1]);
    }
  }

  __device__ bool is_plain() const { return scale_.is_plain() && p_.slopes == nullptr; }

  /// Applies the options to the scores, and hides the keys that a row does not see.
  __device__ void adjust(Scores& scores, int lane_key) const {
    if (!scale_.is_plain() && p_.slopes == nullptr) {
#pragma unroll
      for (auto& fragment : scores) scale_.adjust(fragment);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (p_.slopes != nullptr) {
        const float slope = p_.slope(blockIdx.z, head(half));
        const int distance = s_.position(token(half)) - lane_key;
        for_each_score(scores, half,
                       [&](int j, float& s) { s = adjust_score(p_, s * scale_.scale, slope, distance - j); });
      }
      const Problem::Keys keys = p_.visible_keys(s_, token(half));
      const int first = keys.first - lane_key;
      const int end = keys.end - lane_key;
      for_each_score(scores, half, [&](int j, float& s) { s = j >= first && j < end ? s : -INFINITY; });
    }
  }

  /// Turns one row's scores into unnormalised probabilities, and rescales its accumulators.
  __device__ void exponentiate(Scores& scores, int half) {
    const float to_base2 = p_.slopes != nullptr ? kLog2E : scale_.to_base2();
    RowSoftmax& softmax = softmax_[half];
    float most = -INFINITY;
    for_each_score(scores, half, [&](int, float& s) { most = fmaxf(most, s); });
    const float factor = softmax.raise(warp_reduce<4>(most, Max()), to_base2);
    for_each_score(scores, half, [&](int, float& s) { s = softmax.weight_of(s, to_base2); });
    softmax.add(factor, pairwise_sum<kKeys / 4>([&](int i) { return scores[i / 2][2 * half + i % 2]; }));
    // The maximum soon settles, and a large head has many sums for each score.
    if (kSliceDim > kKeys * 2 && __all_sync(kAllLanes, static_cast<int>(factor == 1)) != 0) return;
#pragma unroll
    for (auto& sums : sums_) {
      sums[2 * half] *= factor;
      sums[2 * half + 1] *= factor;
    }
  }

  const Problem& p_;
  const Problem::Sequence& s_;
  int first_row_;
  ScoreScale scale_{p_.scale * p_.k_descale.at(blockIdx.z, blockIdx.y), p_.softcap};
  Problem::Keys seen_by_all_;
  uint32_t queries_[kSliceDim / 16][4];
  uint32_t weights_[kKeys / 16][4];
  float sums_[kSliceDim / kChunk][4] = {};
  RowSoftmax softmax_[2];
};

}  // namespace tenon::cuda::tiled
