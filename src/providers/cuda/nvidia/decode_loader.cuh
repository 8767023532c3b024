#pragma once

#include "providers/cuda/nvidia/decode_work.cuh"

// The shared memory of attention_decode_kernel, and how it brings tiles of keys and values there.
namespace tenon::cuda::decode {

constexpr int kBufferBytes = 32 << 10;  // Of keys, and as much again of values.

/// The sizes for heads of at most kHeadDim, and kHalfCount times 8 queries. `CachedElement` is T, or uint8_t for a
/// float8 cache.
template <class T, class CachedElement, int kHeadDim, int kHalfCount>
struct Layout {
  using Element = T;
  using Cached = CachedElement;
  using Tokens = NewTokens<T, Cached, kHeadDim, kThreads>;
  static constexpr bool kIsFloat8 = sizeof(Cached) == 1;
  static constexpr int kDim = kHeadDim;
  static constexpr int kHalves = kHalfCount;  ///< Of the 16 rows of an MMA.
  static constexpr int kRows = 8 * kHalves;
  static constexpr int kTileKeys = tile_keys(kDim);
  static constexpr int kPieces = kTileKeys / kPieceKeys;
  static constexpr int kChunkDim = kWideBytes / sizeof(Cached);  ///< A chunk is one copy.
  static constexpr int kChunks = kDim / kChunkDim;
  static constexpr int kStages = kBufferBytes / (kTileKeys * kDim * sizeof(Cached));
  /// In P V, a column is 16 dimensions. They go round-robin to the first kValueWarps.
  static constexpr int kValueWarps = std::min(kDim / 16, kWarps);
  static constexpr int kColumns = kDim / 16 / kValueWarps;

  /// Chunks are swizzled, which keeps the rows that ldmatrix reads together in different banks. A chunk's row and
  /// column are each a lane's own part plus a constant with other bits. Apart, the constants become immediate offsets,
  /// instead of each address taking a register.
  __device__ static uint4* at(uint4* tile, int lane_row, int lane_chunk, int row = 0, int chunk = 0) {
    const auto swizzle = [](int of_row) { return kChunks >= 8 ? of_row & 7 : of_row >> 1 & 3; };
    // The swizzle comes after the base. Otherwise ptxas folds the base into cp.async, and with a cache hint miscompiles
    // it.
    uint32_t own =
        (shared_address(tile) + (lane_row * kChunks + lane_chunk) * kWideBytes) ^ swizzle(lane_row) * kWideBytes;
    asm("" : "+r"(own));  // Or the compiler would join the two parts again.
    const uint32_t address =
        (own ^ (swizzle(row) ^ chunk % 8) * kWideBytes) + (row * kChunks + chunk / 8 * 8) * kWideBytes;
    return static_cast<uint4*>(__cvta_shared_to_generic(address));
  }

  /// The new tokens follow it, and in a cluster the Relay's mailboxes follow those.
  struct Shared {
    __device__ typename Tokens::Token* tokens() { return reinterpret_cast<typename Tokens::Token*>(this + 1); }

    uint4 keys[kStages][kTileKeys * kChunks];
    uint4 values[kStages][kTileKeys * kChunks];
    Scout scout;
    typename Tokens::Rotated queries[kRows];
    // What the warp of each piece tells the others: a row's greatest score, its rounded weights, and a lane's sum of
    // them.
    float most[kRows][kPieces];
    T weights[kRows][kTileKeys + WidePack<T>::kSize];
    float totals[kHalves][kPieces][kWarpSize];
  };
};

/// Copies a block's tiles in order. The first warps each take a piece of the keys, which only they read, and the last
/// ones a piece of the values. What no query sees, or lies past the head, becomes zeros, because 0 * NaN would be NaN.
template <class L>
class TileLoader {
 public:
  __device__ TileLoader(const Params& params, const Work<L::kTileKeys>& work, int warp)
      : p_(params.problem), work_(work), step_(params.division.cluster_blocks), warp_(warp) {
    look_up();
  }

  __device__ bool has_keys() const { return L::kPieces == kWarps || warp_ < L::kPieces; }
  __device__ bool has_values() const { return L::kPieces == kWarps || warp_ >= kWarps - L::kPieces; }
  __device__ int first_row() const { return warp_ % L::kPieces * kPieceKeys; }

  /// Asks the L2 cache for the next tile.
  __device__ void prefetch() const {
    const int rows = rows_in(tile_);
    if (!has_keys() || rows <= 0 || tile_ >= work_.end_tile) return;
    const ops::Heads& cache = lane_index() < kPieceKeys ? p_.k : p_.v;
    const Cached* head = source_of(cache, min(lane_index() % kPieceKeys, rows - 1));
    // A bulk prefetch for each lane would take far longer, since the lanes would issue theirs one after another.
    constexpr int kLineDim = kLineBytes / sizeof(Cached);
#pragma unroll
    for (int d = 0; d < L::kDim; d += kLineDim) {
      if (d < p_.head_dim) prefetch_to_l2(head + d);
    }
  }

  __device__ void start_keys(uint4* tile) const {
    if (has_keys() && tile_ < work_.end_tile) copy(tile, p_.k);
    commit_copies();
  }

  /// And moves on to the next tile.
  __device__ void start_values(uint4* tile) {
    if (has_values() && tile_ < work_.end_tile) copy(tile, p_.v);
    commit_copies();
    tile_ += step_;
    turn_ = (turn_ + 1) % kWarpSize;
    if (turn_ == 0) look_up();
  }

  /// Waits for this warp's oldest copies, of keys or of values, and puts in the new tokens that the cache lacks.
  template <bool kIsValues>
  __device__ void finish(uint4* tile, int number, const typename L::Tokens& tokens) const {
    await_copy_groups<2 * L::kStages - 1>();
    __syncwarp();
    const int first_new = work_.sequence.num_keys - tokens.count() - number * L::kTileKeys - first_row();
    if (first_new >= kPieceKeys || !(kIsValues ? has_values() : has_keys())) return;
#pragma unroll 1
    for (int token = max(-first_new, 0); token < min(tokens.count(), kPieceKeys - first_new); ++token) {
      const auto* head = reinterpret_cast<const uint4*>(tokens[token].cached[kIsValues ? 1 : 0]);
#pragma unroll
      for (int first = 0; first < L::kChunks; first += kWarpSize) {
        const int chunk = first + lane_index();
        if (chunk < L::kChunks && tokens[token].slot.block >= 0)
          *L::at(tile, first_row() + first_new + token, chunk) = head[chunk];
      }
    }
    __syncwarp();
  }

 private:
  using Cached = typename L::Cached;

  /// The rows of this warp's piece to load. It may be more than a piece has, or negative.
  __device__ int rows_in(int tile) const {
    const int key = tile * L::kTileKeys + first_row();
    return key + kPieceKeys > work_.keys.first ? work_.keys.end - key : 0;
  }

  /// Each lane finds the page of one of the next 32 tiles.
  __device__ void look_up() {
    const int tile = tile_ + lane_index() * step_;
    if (tile >= work_.end_tile || rows_in(tile) <= 0) return;
    place_ = p_.locate(work_.queries.index, work_.sequence.first_key + tile * L::kTileKeys + first_row());
  }

  __device__ const Cached* source_of(const ops::Heads& cache, int row) const {
    return cache.at<Cached>(__shfl_sync(kAllLanes, place_.block, turn_),
                            __shfl_sync(kAllLanes, place_.row, turn_) + row, blockIdx.y);
  }

  __device__ void copy(uint4* tile, const ops::Heads& cache) const {
    constexpr int kRowLanes = std::min(L::kChunks, kWarpSize);
    constexpr int kRowsAtOnce = kWarpSize / kRowLanes;
    const int lane_row = lane_index() / kRowLanes;
    const int lane_chunk = lane_index() % kRowLanes;
    const int rows = rows_in(tile_) - lane_row;
    const Cached* source = source_of(cache, lane_row) + lane_chunk * L::kChunkDim;
#pragma unroll
    for (int row = 0; row < kPieceKeys; row += kRowsAtOnce, source += kRowsAtOnce * cache.row_stride) {
#pragma unroll
      for (int chunk = 0; chunk < L::kChunks; chunk += kRowLanes) {
        const int valid_rows = (chunk + lane_chunk) * L::kChunkDim < p_.head_dim ? rows : 0;
        copy_streaming(L::at(tile, first_row() + lane_row, lane_chunk, row, chunk), source + chunk * L::kChunkDim,
                       row < valid_rows);
      }
    }
  }

  const Problem& p_;
  const Work<L::kTileKeys>& work_;
  int step_;
  int warp_;
  int tile_ = work_.first_own_tile();
  int turn_ = 0;
  Problem::Place place_{};
};

}  // namespace tenon::cuda::decode
