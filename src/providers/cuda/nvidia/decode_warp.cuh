#pragma once

#include "providers/cuda/nvidia/decode_loader.cuh"
#include "providers/cuda/nvidia/decode_relay.cuh"
#include "providers/cuda/nvidia/widen_float8.cuh"

// One warp's part of a tile in attention_decode_kernel. The warps divide Q K^T and the exponentials by keys, and P V by
// dimensions. No sum runs along either axis, which is how decode keeps the order of prefill. Every warp follows the
// online softmax of every query. A lane holds parts of up to two rows, 8 apart, which `half` selects.
namespace tenon::cuda::decode {

template <class L>
class WarpAttention {
 public:
  using T = typename L::Element;

  /// What is loaded ahead of a tile's P V.
  struct Operands {
    uint32_t values[L::kColumns][L::kIsFloat8 ? L::kPieces / 2 : L::kPieces][4];
    float totals[L::kHalves];
  };

  __device__ WarpAttention(const Problem& p, const Work<L::kTileKeys>& work, typename L::Shared& shared, int warp)
      : shared_(shared), warp_(warp) {
#pragma unroll
    for (int half = 0; half < L::kHalves; ++half) {
      const Problem::Keys keys = p.visible_keys(work.sequence, work.queries[row(half)].token);
      const int first_own = warp * kPieceKeys + lane_index() % 4 * 2;
      visible_[half] = {keys.first - first_own, keys.end - first_own};
    }
  }

  __device__ static int row(int half) { return lane_index() / 4 + 8 * half; }

  /// The first of two neighbouring dimensions in a column's sums: x and y for `pair` 0, and z and w for 1.
  __device__ int dim(int column, int pair) const {
    const int quad_lane = lane_index() % 4;
    return 16 * (warp_ + column * L::kValueWarps) +
           (L::kIsFloat8 ? 4 * quad_lane + 2 * pair : 2 * quad_lane + 8 * pair);
  }

  /// Q K^T of this warp's piece, if it has one.
  __device__ void score(int stage, int tile, const ScoreScale& scale) {
    float products[2][4] = {};
    multiply_keys(shared_.keys[stage], products);
#pragma unroll
    for (int half = 0; half < L::kHalves; ++half) {
      float (&scores)[4] = scores_[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i] = products[i / 2][2 * half + i % 2];
      if (!scale.is_plain()) scale.adjust(scores);
      const int first = visible_[half].first - tile * L::kTileKeys;
      const int end = visible_[half].end - tile * L::kTileKeys;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scores[i] = i / 2 * 8 + i % 2 >= first && i / 2 * 8 + i % 2 < end ? scores[i] : -INFINITY;
      const float most = warp_reduce<4>(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])), Max());
      if (lane_index() % 4 == 0) shared_.most[row(half)][warp_] = most;
    }
  }

  /// Once the block has scored the tile.
  __device__ void find_most(float (&most)[L::kHalves]) const {
#pragma unroll
    for (int half = 0; half < L::kHalves; ++half) {
      using Run = Pack<float, std::min(L::kPieces, 4)>;
      Run runs[L::kPieces / Run::kSize];
#pragma unroll
      for (int i = 0; i < L::kPieces / Run::kSize; ++i) runs[i] = Run::load(shared_.most[row(half)] + i * Run::kSize);
      most[half] = runs[0][0];
#pragma unroll
      for (int i = 1; i < L::kPieces; ++i) most[half] = fmaxf(most[half], runs[i / Run::kSize][i % Run::kSize]);
    }
  }

  __device__ void raise(const float (&most)[L::kHalves], float to_base2) {
#pragma unroll
    for (int half = 0; half < L::kHalves; ++half) factors_[half] = rows[half].softmax.raise(most[half], to_base2);
  }

  /// Of this warp's piece, if it has one.
  __device__ void exponentiate(float to_base2) const {
#pragma unroll
    for (int half = 0; half < L::kHalves; ++half) {
      float weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[i] = rows[half].softmax.weight_of(scores_[half][i], to_base2);
      auto* pairs = reinterpret_cast<uint32_t*>(shared_.weights[row(half)] + warp_ * kPieceKeys) + lane_index() % 4;
      pairs[0] = pack_pair<T>(weights[0], weights[1]);
      pairs[4] = pack_pair<T>(weights[2], weights[3]);
      shared_.totals[half][warp_][lane_index()] = pairwise_sum<4>([&](int i) { return weights[i]; });
    }
  }

  /// Once the block has exponentiated the tile. This needs no sums, and so in a cluster does not wait for them.
  __device__ Operands load_operands(int stage) const {
    const int lane = lane_index();
    Operands operands{};
#pragma unroll
    for (int half = 0; half < L::kHalves; ++half) {
      operands.totals[half] = pairwise_sum<L::kPieces>([&](int piece) { return shared_.totals[half][piece][lane]; });
    }
#pragma unroll
    for (int piece = 0; piece < L::kPieces; ++piece) {
#pragma unroll
      for (int column = 0; column < L::kColumns; ++column) {
        uint4* values = shared_.values[stage];
        const int first_row = piece * kPieceKeys;
        const int first_chunk = column * L::kValueWarps * 16 / L::kChunkDim;
        if constexpr (!L::kIsFloat8) {
          load_matrices<true>(operands.values[column][piece],
                              L::at(values, lane % 16, 2 * warp_ + lane / 16, first_row, first_chunk));
        } else if (piece % 2 == 0) {
          load_matrices<true>(operands.values[column][piece / 2], L::at(values, lane, warp_, first_row, first_chunk));
        }
      }
    }
    return operands;
  }

  /// P V. ldmatrix moves float8 in pairs, so there a column's two fragments are its even and its odd dimensions.
  __device__ void weigh(const Operands& operands) {
    float fragments[L::kColumns][2][4] = {};
    for_each_sum(fragments, [&](int half, float sum, float& in_fragment) { in_fragment = sum * factors_[half]; });
#pragma unroll
    for (int piece = 0; piece < L::kPieces; ++piece) {
      uint32_t a[4];
      load_rows(a, shared_.weights, piece);
#pragma unroll
      for (int column = 0; column < L::kColumns; ++column) {
        uint32_t b[4];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if constexpr (L::kIsFloat8) {
            const uint32_t narrow = operands.values[column][piece / 2][piece % 2 * 2 + i];
            b[i] = widen_float8<T, 0, 2>(narrow), b[2 + i] = widen_float8<T, 1, 3>(narrow);
          } else {
            b[i] = operands.values[column][piece][i], b[2 + i] = operands.values[column][piece][2 + i];
          }
        }
        mma<T>(fragments[column][0], a, b[0], b[1]);
        mma<T>(fragments[column][1], a, b[2], b[3]);
      }
    }
    for_each_sum(fragments, [](int, float& sum, float in_fragment) { sum = in_fragment; });
#pragma unroll
    for (int half = 0; half < L::kHalves; ++half) rows[half].softmax.add(factors_[half], operands.totals[half]);
  }

  __device__ void start_span() {
#pragma unroll
    for (int half = 0; half < L::kHalves; ++half) rows[half] = {};
  }

  RunningRow<L::kColumns> rows[L::kHalves];

 private:
  /// The A operand of an MMA's step. If there are only 8 rows, it has them twice, and half of the results are dropped.
  template <class Rows>
  __device__ static void load_rows(uint32_t (&a)[4], const Rows& all, int step) {
    load_matrices<false>(a, all[lane_index() % L::kRows] + lane_index() / 16 * 8 + 16 * step);
  }

  __device__ void multiply_keys(uint4* keys, float (&products)[2][4]) const {
    const int lane = lane_index();
    const int first_row = warp_ * kPieceKeys;
#pragma unroll
    for (int step = 0; step < L::kDim / 16; ++step) {
      const int chunk = 16 * step / L::kChunkDim;
      uint32_t a[4];
      uint32_t b[4];
      load_rows(a, shared_.queries, step);
      if constexpr (L::kIsFloat8) {
        // ldmatrix would give a lane other dimensions than prefill does, which on some cards changes the rounding.
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto* pairs = reinterpret_cast<const uint16_t*>(L::at(keys, first_row + lane / 4, 0, i / 2 * 8, chunk));
          b[i] = widen_float8<T, 0, 1>(pairs[lane % 4 + i % 2 * 4]);
        }
      } else {
        load_matrices<false>(b, L::at(keys, first_row + lane / 16 * 8 + lane % 8, lane / 8 % 2, 0, chunk));
      }
      mma<T>(products[0], a, b[0], b[1]);
      mma<T>(products[1], a, b[2], b[3]);
    }
  }

  /// Calls `visit(half, a sum, its place in the fragments)`.
  template <class Visit>
  __device__ void for_each_sum(float (&fragments)[L::kColumns][2][4], const Visit& visit) {
#pragma unroll
    for (int i = 0; i < L::kHalves * L::kColumns; ++i) {
      const int half = i / L::kColumns;
      float4& four = rows[half].sums[i % L::kColumns];
      float (&both)[2][4] = fragments[i % L::kColumns];
      visit(half, four.x, both[0][2 * half]);
      visit(half, four.y, L::kIsFloat8 ? both[1][2 * half] : both[0][2 * half + 1]);
      visit(half, four.z, L::kIsFloat8 ? both[0][2 * half + 1] : both[1][2 * half]);
      visit(half, four.w, both[1][2 * half + 1]);
    }
  }

  typename L::Shared& shared_;
  int warp_;
  Problem::Keys visible_[L::kHalves];  ///< Counted from this lane's first key of tile 0.
  float scores_[L::kHalves][4];
  float factors_[L::kHalves];
};

}  // namespace tenon::cuda::decode
