#pragma once

#include "providers/cuda/nvidia/resident_block.cuh"

// The two kinds of warp in attention_resident_kernel. Their constructors run before the PDL wait, and so do all that
// they can.
namespace tenon::cuda::resident {

/// Stores to the twin of `target` in a block of the cluster, and counts the bytes on the twin of `barrier`.
__device__ inline void send_to_block(int rank, const float* target, float value, const Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 t, b; mapa.shared::cluster.u32 t, %0, %2; mapa.shared::cluster.u32 b, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [t], %3, [b]; }" ::"r"(shared_address(target)),
      "r"(barrier.address()), "r"(rank), "f"(value)
      : "memory");
}

__device__ inline void send_to_block(int rank, const LaneWeights* target, const LaneWeights& value,
                                     const Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 t, b; mapa.shared::cluster.u32 t, %0, %2; mapa.shared::cluster.u32 b, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [t], {%3, %4, %5, %6}, [b]; }" ::"r"(
          shared_address(target)),
      "r"(barrier.address()), "r"(rank), "r"(value.early), "r"(__float_as_uint(value.total)), "r"(value.late),
      "r"(__float_as_uint(value.factor))
      : "memory");
}

/// The greatest of one query's scores in kCount neighbouring pieces.
template <int kCount>
__device__ float greatest_of(const float* maxima) {
  using Run = Pack<float, std::min(kCount, 4)>;
  float most = -INFINITY;
#pragma unroll
  for (int first = 0; first < kCount; first += Run::kSize) {
    const Run run = Run::load(maxima + first);
#pragma unroll
    for (int i = 0; i < Run::kSize; ++i) most = first + i == 0 ? run[0] : fmaxf(most, run[i]);
  }
  return most;
}

/// Likewise in the first `pieces`, which the lanes of a quad share out. The whole warp must call it.
template <int kRunPieces>
__device__ float greatest_before(const float* maxima, int pieces) {
  float most = -INFINITY;
#pragma unroll 1
  for (int first = 0; first < pieces; first += 4 * kRunPieces) {
    const int own = first + lane_index() % 4 * kRunPieces;
    most = fmaxf(most, greatest_of<kRunPieces>(maxima + (own < pieces ? own : 0)));
  }
  return warp_reduce<4>(most, Max());
}

/// Q K^T and the exponentials of some of the block's pieces, for one group of queries. A tile's weights need only the
/// maxima of the tiles up to it, so all pieces are done at the same time.
template <class B>
class Scorer {
 public:
  /// `cached_tokens` has a bit for each new token that takes its place in the cache.
  __device__ Scorer(const B& block, int warp, unsigned cached_tokens)
      : block_(block), cached_tokens_(cached_tokens), stride_(block.layout.group_scorers) {
    const Layout& layout = block.layout;
    const int lane = lane_index();
    const int turn = layout.row_groups == 1 ? warp : warp / layout.row_groups;
    const int row_group = warp - turn * layout.row_groups;
    first_own_ = turn < stride_ ? turn : block.pieces;
    first_piece_ = warp_uniform(first_own_ * layout.blocks + B::rank());
    const auto row_of = [&](int in_mma) {
      return row_group * kGroupRows + (in_mma & ((1 << layout.log_distinct_rows) - 1));
    };
    const int row = min(row_of(lane / 4), layout.rows - 1);
    copy_ = pinned(row_of(lane / 4) < layout.rows ? lane / 4 >> layout.log_distinct_rows : layout.blocks);
    queries_ = pinned_offset(block.query(min(row_of(lane % 8), layout.rows - 1)) + lane / 16 * 8);
    first_keys_ = pinned_offset(keys_of(first_own_));
    scores_ = pinned_offset(block.scores(first_own_, row_group) + lane);
    maxima_ = pinned_offset(block.maxima(row));
    weights_ = pinned_offset(block.weights(row) + lane % 4);
    const Problem::Keys keys = block.p.visible_keys(block.sequence, block.queries[row].token);
    const int first_of_lane = block.first_key + lane % 4 * 2;
    visible_ = {pinned(keys.first - first_of_lane), pinned(keys.end - first_of_lane)};
  }

  /// Sends each piece's maxima to every block.
  __device__ void score(const ScoreScale& scale) const {
    const T* keys = in_shared<T>(first_keys_);
    for_each_piece([&](int turn, int piece, float4& kept) {
      if (turn > 0) keys = keys_of(first_own_ + turn * stride_);
      float scores[4];
      multiply(keys, scores);
      if (!scale.is_plain()) scale.adjust(scores);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = piece * kPieceKeys + i / 2 * 8 + i % 2;
        scores[i] = at >= visible_.first && at < visible_.end ? scores[i] : -INFINITY;
      }
      const float most = warp_reduce<4>(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])), Max());
      broadcast<2>(4 * copy_ + lane_index() % 4, 4 * copies(), in_shared<float>(maxima_) + piece, most,
                   block_.arrivals().maxima);
      kept = {scores[0], scores[1], scores[2], scores[3]};
    });
  }

  /// Once all the maxima have arrived. Sends each piece's weights to every block.
  __device__ void exponentiate(float to_base2) const {
    for_each_piece([&](int, int piece, const float4& kept) {
      const float4 scores = kept;
      const float* maxima = in_shared<float>(maxima_);
      const int first_of_tile = piece & -B::kTilePieces;
      const float most = greatest_of<B::kTilePieces>(maxima + first_of_tile);
      RowSoftmax softmax;
      softmax.raise(greatest_before<B::kRunPieces>(maxima, first_of_tile), to_base2);
      const float factor = softmax.raise(most, to_base2);
      float weights[] = {scores.x, scores.y, scores.z, scores.w};
#pragma unroll
      for (float& weight : weights) weight = softmax.weight_of(weight, to_base2);
      const LaneWeights message{pack_pair<T>(weights[0], weights[1]),
                                pairwise_sum<4>([&](int i) { return weights[i]; }),
                                pack_pair<T>(weights[2], weights[3]), factor};
      broadcast<kMostClusterBlocks>(copy_, copies(),
                                    in_shared<LaneWeights>(weights_) + piece * block_.layout.piece_stride(), message,
                                    block_.arrivals().weights);
    });
  }

 private:
  using T = typename B::T;

  /// Calls `visit(turn, piece, where this lane keeps its scores)`.
  template <class Visit>
  __device__ void for_each_piece(const Visit& visit) const {
    float4* kept = in_shared<float4>(scores_);
#pragma unroll 1
    for (int turn = 0, piece = first_piece_; piece < block_.pieces; ++turn, piece += stride_ * block_.layout.blocks) {
      visit(turn, piece, *kept);
      kept += stride_ * block_.layout.row_groups * kWarpSize;
    }
  }

  /// This lane's address for ldmatrix in one of the block's pieces.
  __device__ const T* keys_of(int own) const {
    const int row = lane_index() / 16 * 8 + lane_index() % 8;
    const int token = (own * block_.layout.blocks + B::rank()) * kPieceKeys + row - block_.first_new_key();
    const bool is_new = token >= 0 && token < kMostNewTokens && (cached_tokens_ >> token & 1) != 0;
    return (is_new ? block_.tokens[token].key : block_.keys(own)[row]) + lane_index() / 8 % 2 * 8;
  }

  __device__ void multiply(const T* keys, float (&scores)[4]) const {
    float products[2][4] = {};
#pragma unroll
    for (int d = 0; d < B::kDim; d += 16) {
      uint32_t a[4];
      uint32_t b[4];
      load_matrices<false>(a, in_shared<T>(queries_) + d);
      load_matrices<false>(b, keys + d);
      mma<T>(products[0], a, b[0], b[1]);
      mma<T>(products[1], a, b[2], b[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = products[i / 2][i % 2];
  }

  /// To the blocks from `first` on, in steps of `stride`. That and the number of blocks are powers of two.
  template <int kMost, class V>
  __device__ void broadcast(int first, int stride, const V* target, const V& value, const Barrier& barrier) const {
    const int blocks = block_.layout.blocks;
    const auto send = [&](int from, int to) {
#pragma unroll
      for (int i = from; i < to; ++i) send_to_block(first + i * stride, target, value, barrier);
    };
    if (first < blocks) {
      send(0, 1);
#pragma unroll
      for (int sent = 1; sent < kMost && sent * stride < blocks; sent *= 2) send(sent, 2 * sent);
    }
    __syncwarp();
  }

  __device__ int copies() const { return kGroupRows >> block_.layout.log_distinct_rows; }

  const B& block_;
  unsigned cached_tokens_;
  int stride_;  ///< Between this warp's pieces, among the block's.
  int first_own_;
  int first_piece_;
  int copy_;  ///< Of this lane's query in the MMA, or beyond the cluster. Each copy is sent to other blocks.
  // This lane's offsets in shared memory.
  int queries_;
  int first_keys_;
  int scores_;
  int maxima_;
  int weights_;
  Problem::Keys visible_;  ///< Counted from this lane's first key of piece 0.
};

/// P V of one column for one group of queries, and their output.
template <class B>
class Weigher {
 public:
  /// `number` counts the weighing warps.
  __device__ Weigher(const B& block, const ops::Heads& gates, int number)
      : block_(block),
        column_(number & (block.layout.columns - 1)),
        first_row_((number >> (__ffs(block.layout.columns) - 1)) * kGroupRows) {
    const Problem& p = block.p;
    const int row = first_row_ + lane_index() / 4;
    const int d = block.first_dim(column_) + lane_index() % 4 * 2;
    weights_ = pinned_offset(block.weights(min(row, block.layout.rows - 1)) + lane_index() % 4);
    values_ = pinned_offset(&block.values(column_)[0][0][0] + lane_index());
    if (row >= block.layout.rows || d >= p.head_dim) return;
    const int index = block.queries.index;
    const QueryRows::Query query = block.queries[row];
    out_ = p.out.at<T>(index, query.token, query.head) + d;
    if (gates.data != nullptr) gates_ = gates.at<T>(0, index * p.max_queries + query.token, query.head) + d;
  }

  /// Each gate becomes its own sigmoid.
  __device__ void open_gates() {
    if (gates_ == nullptr) return;
    const uint32_t words[] = {*reinterpret_cast<const uint32_t*>(gates_),
                              *reinterpret_cast<const uint32_t*>(gates_ + 8)};
    memcpy(opened_, words, sizeof words);
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      opened_[pair] = sigmoid_of(opened_[pair]);
      opened_[pair].store(gates_ + 8 * pair);
    }
  }

  /// The cache lacked them when the values were copied.
  __device__ void put_in_new_values(unsigned cached_tokens) const {
    const int token = lane_index() / 2;
    const int chunk = lane_index() % 2;
    const int key = block_.first_new_key() + token;
    if (first_row_ > 0 || (cached_tokens >> token & 1) == 0 || key < 0 || key >= block_.pieces * kPieceKeys) return;
    block_.values(column_)[key / kPieceKeys][chunk][key % kPieceKeys] =
        reinterpret_cast<const uint4*>(block_.tokens[token].cached[1] + block_.first_dim(column_))[chunk];
  }

  /// Once all the weights have arrived. The MMAs form one chain, so the operands are loaded a run of pieces ahead.
  __device__ void run() const {
    constexpr int kRun = B::kRunPieces;
    const int stride = block_.layout.piece_stride();
    const uint4* next_weights = in_shared<uint4>(weights_);
    const auto* next_values = in_shared<typename B::ValuePiece>(values_);
    uint4 weights[kRun];
    uint32_t values[kRun][4];
    const auto load = [&](int piece) {
      weights[piece % kRun] = next_weights[piece * stride];
      load_matrices<true>(values[piece % kRun], next_values + piece);
    };
#pragma unroll
    for (int piece = 0; piece < kRun; ++piece) load(piece);
    float sums[2][4] = {};
    RowSoftmax softmax;
#pragma unroll 1
    for (int left = block_.pieces; left > 0; left -= B::kTilePieces) {
      const float factor = __uint_as_float(weights[0].w);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i / 2][i % 2] *= factor;
      // Taken from the operands, these would be copied as soon as they are loaded, and so stall the chain.
      float totals[B::kTilePieces];
#pragma unroll
      for (int piece = 0; piece < B::kTilePieces; ++piece) {
        totals[piece] = reinterpret_cast<const volatile LaneWeights*>(next_weights)[piece * stride].total;
      }
#pragma unroll
      for (int piece = 0; piece < B::kTilePieces; ++piece) {
        if (piece == kRun && left <= kRun) break;
        const uint4& own = weights[piece % kRun];
        const uint32_t (&b)[4] = values[piece % kRun];
        mma<T>(sums[0], {own.x, own.y, own.z, own.w}, b[0], b[1]);
        mma<T>(sums[1], {own.x, own.y, own.z, own.w}, b[2], b[3]);
        load(piece + kRun);
      }
      softmax.add(factor, pairwise_sum<B::kTilePieces>([&](int piece) { return totals[piece]; }));
      next_weights += B::kTilePieces * stride;
      next_values += B::kTilePieces;
    }
    const RowStatistics statistics = RowStatistics::of(softmax);
    write(sums, statistics.normalizer(1));
    if (block_.p.lse != nullptr) write_lse(statistics.total);
  }

 private:
  using T = typename B::T;
  using Pair = Pack<T, 2>;

  __device__ void write(const float (&sums)[2][4], float scale) const {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      float results[] = {sums[pair][0] * scale, sums[pair][1] * scale};
      uint32_t rounded = pack_pair<T>(results[0], results[1]);
      Pair plain;
      memcpy(&plain, &rounded, sizeof plain);
      if (gates_ != nullptr) rounded = pack_pair<T>(plain[0] * opened_[pair][0], plain[1] * opened_[pair][1]);
      if (out_ != nullptr) *reinterpret_cast<uint32_t*>(out_ + 8 * pair) = rounded;
    }
  }

  __device__ void write_lse(float total) const {
    const Problem& p = block_.p;
    const int row = min(first_row_ + lane_index() / 4, block_.layout.rows - 1);
    RowSoftmax softmax;
    softmax.raise(greatest_before<B::kRunPieces>(block_.maxima(row), block_.tiles() * B::kTilePieces),
                  ScoreScale{p.scale, p.softcap}.to_base2());
    if (out_ == nullptr || block_.first_dim(column_) + lane_index() % 4 != 0) return;
    const QueryRows::Query query = block_.queries[row];
    *p.lse_at(block_.queries.index, query.token, query.head) = RowStatistics{softmax.largest, total}.lse();
  }

  const B& block_;
  int column_;
  int first_row_;
  T* out_ = nullptr;
  T* gates_ = nullptr;
  int weights_;
  int values_;
  Pair opened_[2] = {};
};

}  // namespace tenon::cuda::resident
