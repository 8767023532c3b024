#pragma once

#include "providers/cuda/attention.cuh"
#include "providers/cuda/nvidia/fast_tanh.cuh"

// The order of arithmetic that all attention on tensor cores follows, so that a query gets the same bits in prefill, in
// decode and as a draft. Positions count from a sequence's first key.
//
// - A score is one chain of k16 MMAs over the head. mma.sync and wgmma give such a chain the same bits.
// - The online softmax steps through tiles of keys. P V is one chain of k16 MMAs, which is rescaled between tiles.
// - The softmax starts afresh in each span of tiles, and the spans' results are merged from first to last. So split-KV
//   may cut a decode at any span's edge, and prefill, which does not split, sets its accumulators aside there.
//
// A key that a query does not see changes nothing, and so neither does a whole tile or span of them.
namespace tenon::cuda {

/// The keys of one k16 MMA in P V. They lie in one page.
constexpr int kPieceKeys = 16;

/// A tile of larger heads has fewer keys, so that one of keys and one of values fit any card.
constexpr int tile_keys(int head_dim) { return head_dim <= 128 ? 128 : head_dim <= 256 ? 64 : 32; }

/// Each span costs prefill a merge. A cluster can divide a span's decode, but without one only short spans fill a GPU.
constexpr int kSpanKeysWithClusters = 2048;
constexpr int kSpanKeysWithoutClusters = 512;

inline int span_keys() { return traits().has_wgmma ? kSpanKeysWithClusters : kSpanKeysWithoutClusters; }

/// How products of queries and keys become exponents of two.
struct ScoreScale {
  /// Plain products stay unscaled until they are exponentiated, where the scale costs nothing.
  __device__ bool is_plain() const { return softcap == 0 && scale > 0; }

  /// For products that are not plain.
  template <int kCount>
  __device__ void adjust(float (&products)[kCount]) const {
    if (softcap > 0) {
      const float factor = scale * fast_reciprocal(softcap);
#pragma unroll
      for (int i = 0; i < kCount; ++i) products[i] = fast_tanh(products[i] * factor);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) products[i] *= scale;
    }
  }

  __device__ float to_base2() const { return (is_plain() ? scale : softcap > 0 ? softcap : 1) * kLog2E; }

  float scale;  ///< With that of float8 keys.
  float softcap;
};

/// `term(kFirst) + ... + term(kFirst + kCount - 1)`, as a balanced tree.
template <int kCount, int kFirst = 0, class Term>
__device__ float pairwise_sum(const Term& term) {
  if constexpr (kCount == 1) {
    return term(kFirst);
  } else {
    const float early = pairwise_sum<kCount / 2, kFirst>(term);
    return early + pairwise_sum<kCount / 2, kFirst + kCount / 2>(term);
  }
}

/// A row's online softmax within a span. Each lane of a quad holds the keys that an MMA fragment gives it.
struct RowSoftmax {
  /// Takes a tile's greatest score. Returns the factor by which all earlier sums must be rescaled.
  __device__ float raise(float most, float to_base2) {
    const float previous = largest;
    largest = fmaxf(largest, most * to_base2);
    return fast_exp2(previous - shift_for(largest));
  }

  __device__ float weight_of(float score, float to_base2) const {
    return fast_exp2(fmaf(score, to_base2, -shift_for(largest)));
  }

  /// `weights` is the pairwise_sum of this lane's part of a tile.
  __device__ void add(float factor, float weights) { total = fmaf(total, factor, weights); }

  float largest = -INFINITY;  ///< As an exponent of two.
  float total = 0;            ///< Of this lane's keys only.
};

/// The factors that put two sums on one scale.
struct SpanMerge {
  __device__ float add(float earlier_sum, float rescaled_later) const {
    return fmaf(earlier_sum, earlier, rescaled_later);
  }
  __device__ float operator()(float earlier_sum, float later_sum) const { return add(earlier_sum, later_sum * later); }

  __device__ float4 operator()(const float4& a, const float4& b) const {
    return {(*this)(a.x, b.x), (*this)(a.y, b.y), (*this)(a.z, b.z), (*this)(a.w, b.w)};
  }

  float earlier;
  float later;
};

/// A row's maximum and denominator over whole spans.
struct alignas(2 * sizeof(float)) RowStatistics {
  /// The whole warp must call it.
  __device__ static RowStatistics of(const RowSoftmax& span) {
    return {span.largest, warp_reduce<4>(span.total, Sum())};
  }

  __device__ SpanMerge append(const RowStatistics& span) {
    const float previous = largest;
    largest = fmaxf(largest, span.largest);
    const SpanMerge merge{fast_exp2(previous - shift_for(largest)), fast_exp2(span.largest - shift_for(largest))};
    total = merge(total, span.total);
    return merge;
  }

  /// What turns the sums into the output.
  __device__ float normalizer(float value_scale) const { return total == 0 ? 0 : __fdividef(value_scale, total); }
  __device__ float lse() const { return total == 0 ? INFINITY : (largest + __log2f(total)) * (1 / kLog2E); }

  float largest;
  float total;
};

}  // namespace tenon::cuda
