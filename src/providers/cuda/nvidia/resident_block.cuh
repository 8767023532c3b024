#pragma once

#include <utility>

#include "providers/cuda/nvidia/cluster.cuh"
#include "providers/cuda/nvidia/new_token.cuh"

// What a block of attention_resident_kernel holds in shared memory, and how it gets there.
//
// A cluster takes one KV head of one sequence. Its pieces of keys go round-robin to its blocks. Its values are divided
// by dimensions, in columns of 16, so that no sum of P V crosses a block.
namespace tenon::cuda::resident {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kGroupRows = 8;  // The queries of one MMA.
constexpr int kColumnDim = 16;

struct Layout {
  /// Between the weights of neighbouring pieces. Those of a piece lie together, so they are sent in few packets.
  TENON_HOST_DEVICE int piece_stride() const { return 4 << log_distinct_rows; }
  TENON_HOST_DEVICE int weighing_warps() const { return columns * row_groups; }

  int blocks;  ///< Of a cluster.
  int rows;    ///< The queries of a KV head.
  int row_groups;
  int columns;  ///< Of a block.
  int most_pieces;
  int group_size;
  int group_scorers;      ///< The warps that score each group of queries.
  int log_distinct_rows;  ///< Fewer than 8 queries are repeated to fill an MMA's rows.
  // Offsets in shared memory, which starts with the Arrivals and then the queries.
  int tokens_at;
  int values_at;
  int weights_at;
  int maxima_at;
  int scores_at;
  int keys_at;
};

struct Params {
  Problem problem;
  Rotation rotation;
  Layout layout;
};

/// The two halves of a barrier of the cluster, which orders no memory.
__device__ inline void signal_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
__device__ inline void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

template <class V>
__device__ V* in_shared(int offset) {
  return reinterpret_cast<V*>(&shared_storage<std::byte>() + offset);
}

/// The inverse of in_shared. A pinned pointer would lose its address space, and cicc can hang on one made from an
/// integer.
__device__ inline int pinned_offset(const void* shared) {
  return pinned(static_cast<int>(static_cast<const std::byte*>(shared) - in_shared<std::byte>(0)));
}

/// The bytes that the cluster's blocks send to each of them are counted here.
struct Arrivals {
  Barrier maxima;
  Barrier weights;
};

/// One query's weights of the four keys of a piece that an MMA fragment gives a lane. As it is, it is the A operand of
/// P V, where the two floats fall in rows whose results are dropped.
struct alignas(kWideBytes) LaneWeights {
  uint32_t early;
  float total;
  uint32_t late;
  float factor;  ///< Of the sums of the tiles before the piece's.
};

template <class Element, int kHeadDim>
class Block {
 public:
  using T = Element;
  static constexpr int kDim = kHeadDim;
  static constexpr int kTileKeys = tile_keys(kDim);
  static constexpr int kTilePieces = kTileKeys / kPieceKeys;
  using Tokens = NewTokens<T, T, kDim, kThreads>;
  using Head = typename Tokens::Rotated;
  /// P V takes so many pieces without a test, and loads as many ahead.
  static constexpr int kRunPieces = std::min(kTilePieces, 4);
  /// A column of a piece, in the order in which the lanes of ldmatrix address it.
  using ValuePiece = uint4[2][kPieceKeys];

  /// Sets the offsets, and returns the bytes of all.
  static size_t arrange(Layout& layout, int new_tokens) {
    size_t bytes = sizeof(Arrivals) + layout.rows * sizeof(Head);
    const auto take = [&](size_t more) {
      return static_cast<int>(std::exchange(bytes, bytes + round_up(more, kWideBytes)));
    };
    const int own_pieces = ceil_div(layout.most_pieces, layout.blocks);
    layout.tokens_at = take(new_tokens * sizeof(typename Tokens::Token));
    layout.values_at = take(layout.columns * layout.most_pieces * sizeof(ValuePiece));
    layout.weights_at = take(layout.row_groups * layout.most_pieces * layout.piece_stride() * sizeof(LaneWeights));
    // P V loads a run of pieces past its operands' ends, so what follows them must not be written after the wait.
    layout.keys_at = take(own_pieces * kPieceKeys * sizeof(Head));
    layout.maxima_at = take(layout.rows * (layout.most_pieces + kRunPieces) * sizeof(float));
    layout.scores_at = take(own_pieces * layout.row_groups * kWarpSize * sizeof(float4));
    return bytes;
  }

  __device__ explicit Block(const Params& params)
      : p(params.problem),
        layout(params.layout),
        queries(static_cast<int>(blockIdx.z), static_cast<int>(blockIdx.y), layout.group_size, 0, layout.rows),
        tokens(p, params.rotation, queries, in_shared<Head>(sizeof(Arrivals)),
               in_shared<typename Tokens::Token>(layout.tokens_at)),
        sequence(p.sequence(queries.index)),
        seen{p.visible_keys(sequence, 0).first, p.visible_keys(sequence, p.max_queries - 1).end},
        first_key(seen.first / kTileKeys * kTileKeys),
        pieces(warp_uniform(Problem::clamp(ceil_div(seen.end - first_key, kPieceKeys), layout.most_pieces))) {}

  __device__ static int rank() { return static_cast<int>(blockIdx.x); }
  __device__ int tiles() const { return ceil_div(pieces, kTilePieces); }
  /// Counted from first_key.
  __device__ int first_new_key() const { return sequence.num_keys - tokens.count() - first_key; }
  __device__ int first_dim(int column) const { return (rank() * layout.columns + column) * kColumnDim; }

  __device__ Arrivals& arrivals() const { return *in_shared<Arrivals>(0); }
  __device__ Head& query(int row) const { return in_shared<Head>(sizeof(Arrivals))[row]; }
  /// The padding puts neighbouring rows in different banks.
  __device__ float* maxima(int row) const {
    return in_shared<float>(layout.maxima_at) + row * (layout.most_pieces + kRunPieces);
  }
  __device__ LaneWeights* weights(int row) const {
    return in_shared<LaneWeights>(layout.weights_at) + row / kGroupRows * layout.most_pieces * layout.piece_stride() +
           row % kGroupRows * 4;
  }
  __device__ float4* scores(int own, int row_group) const {
    return in_shared<float4>(layout.scores_at) + (own * layout.row_groups + row_group) * kWarpSize;
  }
  /// `own` counts this block's pieces.
  __device__ Head* keys(int own) const { return in_shared<Head>(layout.keys_at) + own * kPieceKeys; }
  __device__ ValuePiece* values(int column) const {
    return in_shared<ValuePiece>(layout.values_at) + column * layout.most_pieces;
  }

  /// One warp calls it. The last tile's missing pieces are never sent, and so are filled in here.
  __device__ void expect_messages() const {
    const int missing = tiles() * kTilePieces - pieces;
    const int lane = lane_index();
#pragma unroll 1
    for (int row = 0; row < layout.rows; ++row) {
      if (lane < missing) maxima(row)[pieces + lane] = -INFINITY;
      if (lane < 4 * missing) weights(row)[(pieces + lane / 4) * layout.piece_stride() + lane % 4] = {};
    }
    if (lane != 0) return;
    arrivals().maxima.init(1);
    arrivals().weights.init(1);
    arrivals().maxima.arrive_expecting(pieces * layout.rows * static_cast<int>(sizeof(float)));
    arrivals().weights.arrive_expecting(pieces * layout.rows * 4 * static_cast<int>(sizeof(LaneWeights)));
    publish_barriers();
  }

  /// Each warp starts its share of the copies. What no query sees, or lies past the head, becomes zeros,
  /// because 0 * NaN would be NaN.
  __device__ void start_copies(int warp) const {
    // The first lanes each find the page of a piece of values, and the others that of a piece of keys.
    constexpr int kTurns = kWarpSize / 2;
    static_assert(kTurns * kWarps * kPieceKeys >= kSpanKeysWithClusters);
    const int number = warp + lane_index() % kTurns * kWarps;
    const int piece = lane_index() < kTurns ? number : number * layout.blocks + rank();
    const Problem::Place place = locate(piece);
    const ops::Heads& cache = lane_index() < kTurns ? p.v : p.k;
    const auto first = reinterpret_cast<uintptr_t>(cache.at<T>(place.block, place.row, queries.kv_head));
    const auto source = [&](int lane) { return reinterpret_cast<const T*>(__shfl_sync(kAllLanes, first, lane)); };
#pragma unroll 1
    for (int own = warp, lane = kTurns; own * layout.blocks + rank() < pieces; own += kWarps, ++lane) {
      copy_keys(own, source(lane));
    }
    const int row = lane_index() / 2;
    const int chunk = lane_index() % 2;
#pragma unroll 1
    for (int column = 0; column < layout.columns; ++column) {
      const int d = first_dim(column) + chunk * kChunkDim;
      const int64_t offset = row * p.v.row_stride + d;
#pragma unroll 4
      for (int each = warp, lane = 0; each < round_up(pieces, kRunPieces); each += kWarps, ++lane) {
        copy_async(&values(column)[each][chunk][row], source(lane) + offset, row < rows_in(each) && d < p.head_dim);
      }
    }
  }

  const Problem& p;
  const Layout& layout;
  QueryRows queries;
  Tokens tokens;
  Problem::Sequence sequence;
  Problem::Keys seen;  ///< By any query.
  int first_key;       ///< Of the first tile with such keys. Tiles and pieces count from there.
  int pieces;

 private:
  static constexpr int kChunkDim = WidePack<T>::kSize;

  /// Without a window, the page table is read beside the sequence's length, rather than after it.
  __device__ Problem::Place locate(int piece) const {
    int key = piece * kPieceKeys;
    if (p.window_left < p.max_keys || p.cache_leftpad != nullptr) {
      key += sequence.first_key + first_key;
      asm volatile("");  // Or the compiler would select, and so wait.
    }
    return p.locate(queries.index, min(key, p.key_rows - 1));
  }

  /// It may be more than a piece has.
  __device__ int rows_in(int piece) const {
    const int key = first_key + piece * kPieceKeys;
    return key + kPieceKeys > seen.first ? seen.end - key : 0;
  }

  __device__ void copy_keys(int own, const T* source) const {
    constexpr int kRowLanes = 8;
    const int rows = rows_in(own * layout.blocks + rank());
#pragma unroll
    for (int first = 0; first < kPieceKeys; first += kWarpSize / kRowLanes) {
      const int row = first + lane_index() / kRowLanes;
#pragma unroll
      for (int first_d = 0; first_d < kDim; first_d += kRowLanes * kChunkDim) {
        const int d = first_d + lane_index() % kRowLanes * kChunkDim;
        copy_async(&keys(own)[row][d], source + row * p.k.row_stride + d, row < rows && d < p.head_dim);
      }
    }
  }
};

}  // namespace tenon::cuda::resident
