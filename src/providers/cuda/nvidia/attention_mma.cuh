#pragma once

#include "providers/cuda/attention.cuh"
#include "providers/cuda/nvidia/mma.cuh"
#include "providers/cuda/nvidia/team_barrier.cuh"
#include "providers/cuda/nvidia/widen_float8.cuh"

// The building blocks of FlashAttention-2-style attention on mma.sync. The query heads of a GQA group are packed into
// the M dimension: a row is one head of one query token, so a KV head's keys and values are read once for its whole
// group. The online softmax takes keys in tiles that start at multiples of their size, in prefill and decode alike, so
// a row's bits depend on neither the batch nor the phase.
namespace tenon::cuda::tiled {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpRows = 16;
constexpr int kPageMultiple = 16;
constexpr int kChunk = 8;  // Elements in one copy.

/// A tile of larger heads has fewer keys, so that two tiles fit any card.
template <int kDim>
constexpr int kTileKeys = std::min(kKeyTile, kKeyTile * 128 / kDim);

/// A warp's registers hold the queries and sums of at most 256 dimensions, so a larger head is cut into slices.
template <int kDim>
constexpr int kSlices = std::max(kDim / 256, 1);

template <int kDim>
constexpr int kBlockRows = kWarps / kSlices<kDim> * kWarpRows;

/// The padding keeps the rows that ldmatrix reads together in different banks.
template <class T, int kDim>
struct Tile {
  T keys[kTileKeys<kDim>][kDim + kChunk];
  T values[kTileKeys<kDim>][kDim + kChunk];
};

/// Starts to copy 8 bytes to shared memory, or to zero them without reading if not `valid`.
__device__ inline void copy_narrow(void* shared, const void* global, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 8 : 0)
               : "memory");
#endif
}

/// Copies a block's tiles in order. A warp takes 16 rows of each, which lie in one page, and up to 128 dimensions of
/// them. It looks that page up a tile ahead. Rows past the last key become zeros, because 0 * NaN would be NaN.
template <class T, int kDim>
class TileLoader {
 public:
  __device__ TileLoader(const Problem& problem, const Problem::Sequence& sequence, int first_tile)
      : p_(problem), s_(sequence), key_(first_tile * kTileKeys<kDim> + warp_row()) {
    look_up();
  }

  template <bool kMayBeFloat8 = true>
  __device__ void start_next(Tile<T, kDim>& tile) {
    if (kMayBeFloat8 && p_.has_float8_cache) {
      copy<uint8_t>(tile, copy_narrow);
    } else {
      copy<T>(tile, copy_async);
    }
    key_ += kTileKeys<kDim>;
    look_up();
  }

  /// Asks the L2 cache for the next tile.
  __device__ void prefetch() const {
    const int row = lane_index() % kPageMultiple;
    if (key_ + row >= s_.num_keys) return;
    const ops::Heads& cache = lane_index() < kPageMultiple ? p_.k : p_.v;
    const int head_bytes = p_.head_dim * (p_.has_float8_cache ? 1 : static_cast<int>(sizeof(T)));
    const auto* head = p_.has_float8_cache
                           ? cache.at<uint8_t>(place_.block, place_.row + row, blockIdx.y)
                           : reinterpret_cast<uint8_t*>(cache.at<T>(place_.block, place_.row + row, blockIdx.y));
    for (int i = warp() % kWarpsInRow * kLineBytes; i < head_bytes; i += kWarpsInRow * kLineBytes) {
      prefetch_to_l2(head + i);
    }
  }

  /// A chunk of float8 arrives in the first half of its place. The thread that copied it widens it there, once the copy
  /// is done and before the block synchronises.
  __device__ void widen(Tile<T, kDim>& tile) const {
    if (!p_.has_float8_cache) return;
#pragma unroll 2
    for (int row = lane_row(); row < kPageMultiple; row += kRowsAtOnce) {
      T* key = &tile.keys[warp_row() + row][dim()];
      T* value = &tile.values[warp_row() + row][dim()];
      const uint2 narrow[2] = {*reinterpret_cast<uint2*>(key), *reinterpret_cast<uint2*>(value)};
      *reinterpret_cast<uint4*>(key) = widen_float8<T>(narrow[0]);
      *reinterpret_cast<uint4*>(value) = widen_float8<T>(narrow[1]);
    }
  }

 private:
  static constexpr int kWarpsInRow = kWarps * kPageMultiple / kTileKeys<kDim>;
  static constexpr int kLanesInRow = kDim / kWarpsInRow / kChunk;
  static constexpr int kRowsAtOnce = kWarpSize / kLanesInRow;

  __device__ static int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
  __device__ static int warp_row() { return warp() / kWarpsInRow * kPageMultiple; }
  __device__ static int lane_row() { return lane_index() / kLanesInRow; }
  __device__ static int dim() { return (warp() % kWarpsInRow * kLanesInRow + lane_index() % kLanesInRow) * kChunk; }

  template <class Cached, class Copy>
  __device__ void copy(Tile<T, kDim>& tile, const Copy& copy_chunk) const {
    const int valid_rows = dim() < p_.head_dim ? s_.num_keys - key_ : 0;
    const Cached* keys = p_.k.at<Cached>(place_.block, place_.row + lane_row(), blockIdx.y) + dim();
    const Cached* values = p_.v.at<Cached>(place_.block, place_.row + lane_row(), blockIdx.y) + dim();
#pragma unroll
    for (int pass = 0; pass < kPageMultiple / kRowsAtOnce; ++pass) {
      const int row = pass * kRowsAtOnce + lane_row();
      copy_chunk(&tile.keys[warp_row() + row][dim()], keys, row < valid_rows);
      copy_chunk(&tile.values[warp_row() + row][dim()], values, row < valid_rows);
      keys += kRowsAtOnce * p_.k.row_stride;
      values += kRowsAtOnce * p_.v.row_stride;
    }
  }

  __device__ void look_up() {
    if (key_ < s_.num_keys) place_ = p_.locate(blockIdx.z, s_.first_key + key_);
  }

  const Problem& p_;
  Problem::Sequence s_;
  int key_;
  Problem::Place place_{};
};

/// The online softmax and output accumulators of one warp's 16 rows. A lane holds parts of two rows. A team of kTeam
/// warps works on the same rows: one warp for each slice of the head, or all four if the block has only 16 rows. They
/// divide the slices and then the keys for Q K^T, and the head dimension for P V. So every team gives the same bits.
template <class T, int kDim, int kTeam>
class WarpRows {
 public:
  static constexpr int kKeys = kTileKeys<kDim>;

  /// `query_of(token, head)` gives the address of a query.
  template <class QueryOf>
  __device__ WarpRows(const Problem& problem, const Problem::Sequence& sequence, int first_row, const QueryOf& query_of)
      : p_(problem), s_(sequence) {
    seen_by_all_ = {p_.visible_keys(s_, (first_row + kWarpRows - 1) / p_.group_size()).first,
                    p_.visible_keys(s_, first_row / p_.group_size()).end};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane_ / 4 + 8 * half;
      token_[half] = row / p_.group_size();
      head_[half] = static_cast<int>(blockIdx.y) * p_.group_size() + row % p_.group_size();
      const T* query = query_of(token_[half], head_[half]);
#pragma unroll
      for (int chunk = 0; chunk < kSliceDim / kChunk; ++chunk) {
        const int d = slice() * kSliceDim + chunk * kChunk + lane_ % 4 * 2;
        const bool valid = token_[half] < s_.num_queries && d < p_.head_dim;
        queries_[chunk / 2][chunk % 2 * 2 + half] = valid ? *reinterpret_cast<const uint32_t*>(query + d) : 0;
      }
    }
  }

  __device__ void attend(const Tile<T, kDim>& tile, int first_key) {
    float scores[kKeys / 8][4];
    score(tile, scores);
    if (!is_plain() || first_key < seen_by_all_.first || first_key + kKeys > seen_by_all_.end) {
      adjust(scores, 0, first_key + lane_ % 4 * 2);
      if (has_lower_rows_) adjust(scores, 1, first_key + lane_ % 4 * 2);
    }
    exponentiate(scores, 0);
    if (has_lower_rows_) exponentiate(scores, 1);
#pragma unroll
    for (int j = 0; j < kKeys / 16; ++j) {
      const float (&low)[4] = scores[2 * j];
      const float (&high)[4] = scores[2 * j + 1];
      const uint32_t weights[4] = {pack_pair<T>(low[0], low[1]), pack_pair<T>(low[2], low[3]),
                                   pack_pair<T>(high[0], high[1]), pack_pair<T>(high[2], high[3])};
#pragma unroll
      for (int d = 0; d < kOwnDims / 16; ++d) {
        uint32_t values[4];
        load_matrices<true>(values, &tile.values[16 * j + lane_ % 16][member_ * kOwnDims + 16 * d + lane_ / 16 * 8]);
        mma<T>(sums_[2 * d], weights, values[0], values[1]);
        mma<T>(sums_[2 * d + 1], weights, values[2], values[3]);
      }
    }
  }

  __device__ void finish(const Partials& partials, int split) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = warp_reduce<4>(totals_[half], Sum());
      if (token_[half] >= s_.num_queries) continue;
      const int query_row = s_.first_query + token_[half];
      if (partials.splits > 1) {
        float* partial = partials.at(p_, blockIdx.z, token_[half], head_[half], split);
        for_each_sum(half, [&](int d, float a, float b) { *reinterpret_cast<float2*>(partial + d) = {a, b}; });
        if (is_first()) *reinterpret_cast<float2*>(partial + p_.head_dim) = {largest_[half], total};
        continue;
      }
      T* out = p_.out.at<T>(blockIdx.z, query_row, head_[half]);
      const float scale = total == 0 ? 0 : 1 / total;
      for_each_sum(half, [&](int d, float a, float b) {
        *reinterpret_cast<uint32_t*>(out + d) = pack_pair<T>(a * scale, b * scale);
      });
      if (p_.lse != nullptr && is_first()) {
        *p_.lse_at(blockIdx.z, query_row, head_[half]) = total == 0 ? INFINITY : largest_[half] / kLog2E + logf(total);
      }
    }
  }

 private:
  static constexpr int kSliceDim = kDim / kSlices<kDim>;
  static constexpr int kOwnDims = kDim / kTeam;
  static constexpr int kOwnKeys = kKeys / (kTeam / kSlices<kDim>);

  __device__ int slice() const { return member_ % kSlices<kDim>; }
  __device__ int first_own_key() const { return member_ / kSlices<kDim> * kOwnKeys; }

  /// Of the threads that hold a row.
  __device__ bool is_first() const { return member_ == 0 && lane_ % 4 == 0; }

  __device__ void score(const Tile<T, kDim>& tile, float (&scores)[kKeys / 8][4]) const {
    float own[kOwnKeys / 8][4] = {};
#pragma unroll
    for (int d = 0; d < kSliceDim / 32; ++d) {
#pragma unroll
      for (int j = 0; j < kOwnKeys / 8; ++j) {
        uint32_t keys[4];
        const int key = first_own_key() + 8 * j + lane_ % 8;
        load_matrices<false>(keys, &tile.keys[key][slice() * kSliceDim + 32 * d + lane_ / 8 * 8]);
        mma<T>(own[j], queries_[2 * d], keys[0], keys[1]);
        mma<T>(own[j], queries_[2 * d + 1], keys[2], keys[3]);
      }
    }
    if constexpr (kTeam == 1) {
      memcpy(scores, own, sizeof own);
    } else {
      __shared__ float4 of_teams[kWarps / kTeam][kSlices<kDim>][kKeys / 8][kWarpSize];
      const auto team = static_cast<int>(threadIdx.x / kWarpSize) / kTeam;
#pragma unroll
      for (int j = 0; j < kOwnKeys / 8; ++j) {
        of_teams[team][slice()][first_own_key() / 8 + j][lane_] = {own[j][0], own[j][1], own[j][2], own[j][3]};
      }
      sync_team<kTeam, kWarps / kTeam>();
#pragma unroll
      for (int j = 0; j < kKeys / 8; ++j) {
        float4 sum = of_teams[team][0][j][lane_];
#pragma unroll
        for (int other = 1; other < kSlices<kDim>; ++other) {
          const float4 term = of_teams[team][other][j][lane_];
          sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
        }
        scores[j][0] = sum.x, scores[j][1] = sum.y, scores[j][2] = sum.z, scores[j][3] = sum.w;
      }
    }
  }

  /// Calls `visit(key - the lane's first key, score)` for this lane's scores of one row.
  template <class Visit>
  __device__ static void for_each_score(float (&scores)[kKeys / 8][4], int half, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) visit(i / 2 * 8 + i % 2, scores[i / 2][2 * half + i % 2]);
  }

  template <class Visit>
  __device__ void for_each_sum(int half, const Visit& visit) const {
    const float descale = p_.v_descale.at(blockIdx.z, blockIdx.y);
#pragma unroll
    for (int chunk = 0; chunk < kOwnDims / kChunk; ++chunk) {
      const int d = member_ * kOwnDims + chunk * kChunk + lane_ % 4 * 2;
      if (d < p_.head_dim) visit(d, sums_[chunk][2 * half] * descale, sums_[chunk][2 * half + 1] * descale);
    }
  }

  /// Plain scores stay unscaled until they are exponentiated, where the scale costs nothing.
  __device__ bool is_plain() const { return scale_ > 0 && p_.softcap == 0 && p_.slopes == nullptr; }

  /// Applies the options to one row's scores, and hides the keys that it does not see.
  __device__ void adjust(float (&scores)[kKeys / 8][4], int half, int lane_key) const {
    if (!is_plain()) {
      const float slope = p_.slope(blockIdx.z, head_[half]);
      const int distance = s_.position(token_[half]) - lane_key;
      for_each_score(scores, half, [&](int j, float& s) { s = adjust_score(p_, s * scale_, slope, distance - j); });
    }
    const Problem::Keys keys = p_.visible_keys(s_, token_[half]);
    const int first = keys.first - lane_key;
    const int end = keys.end - lane_key;
    for_each_score(scores, half, [&](int j, float& s) { s = j >= first && j < end ? s : -INFINITY; });
  }

  /// The online softmax's step for one row: turns scores into unnormalised probabilities, and rescales the
  /// accumulators.
  __device__ void exponentiate(float (&scores)[kKeys / 8][4], int half) {
    const float to_base2 = is_plain() ? scale_ * kLog2E : kLog2E;
    float most = -INFINITY;
    for_each_score(scores, half, [&](int, float& s) { most = fmaxf(most, s); });
    const float largest = fmaxf(largest_[half], warp_reduce<4>(most, Max()) * to_base2);
    const float shift = shift_for(largest);
    const float factor = fast_exp2(largest_[half] - shift);
    largest_[half] = largest;
    totals_[half] *= factor;
    for_each_score(scores, half, [&](int, float& s) {
      s = fast_exp2(fmaf(s, to_base2, -shift));
      totals_[half] += s;
    });
    // The maximum soon settles, and a large head has many sums for each score.
    if (kOwnDims > kKeys * 2 && __all_sync(kAllLanes, static_cast<int>(factor == 1)) != 0) return;
#pragma unroll
    for (auto& sums : sums_) {
      sums[2 * half] *= factor;
      sums[2 * half + 1] *= factor;
    }
  }

  const Problem& p_;
  Problem::Sequence s_;
  float scale_ = p_.scale * p_.k_descale.at(blockIdx.z, blockIdx.y);
  int lane_ = lane_index();
  int member_ = static_cast<int>(threadIdx.x / kWarpSize) % kTeam;
  bool has_lower_rows_ = kTeam < kWarps || s_.num_queries * p_.group_size() > kWarpRows / 2;
  Problem::Keys seen_by_all_;
  int token_[2];
  int head_[2];
  uint32_t queries_[kSliceDim / 16][4];
  float sums_[kOwnDims / kChunk][4] = {};
  float largest_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};  ///< Of this lane's keys only.
};

}  // namespace tenon::cuda::tiled
