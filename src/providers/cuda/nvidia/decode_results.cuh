#pragma once

#include "providers/cuda/nvidia/decode_warp.cuh"

// How attention_decode_kernel merges a sequence's spans, from first to last, and writes the output. A lane merges only
// the sums that it computed. A sequence with one part merges each span as it ends. One with several parts has a slot in
// the workspace for every span, and the last part to finish merges them.
namespace tenon::cuda::decode {

/// What a lane holds of a row's attention over whole spans.
template <int kColumns>
struct SpanRow {
  __device__ void append(const SpanRow& later) {
    const SpanMerge merge = statistics.append(later.statistics);
#pragma unroll
    for (int column = 0; column < kColumns; ++column) sums[column] = merge(sums[column], later.sums[column]);
  }

  /// An assignment would copy the padding too, and so go byte by byte.
  __device__ void copy_to(SpanRow& target) const {
    target.statistics = statistics;
#pragma unroll
    for (int column = 0; column < kColumns; ++column) target.sums[column] = sums[column];
  }

  float4 sums[kColumns] = {};
  RowStatistics statistics = {-INFINITY, 0};
};

template <class L>
class Results {
 public:
  using Row = SpanRow<L::kColumns>;

  __device__ Results(const Params& params, const Work<L::kTileKeys>& work, const WarpAttention<L>& attention, int warp)
      : params_(params), work_(work), attention_(attention), warp_(warp) {}

  /// `span` counts from the sequence's first visible one.
  __device__ void end_span(int span) {
#pragma unroll
    for (int half = 0; half < L::kHalves; ++half) {
      Row own;
      own.statistics = RowStatistics::of(attention_.rows[half].softmax);
#pragma unroll
      for (int column = 0; column < L::kColumns; ++column) own.sums[column] = attention_.rows[half].sums[column];
      if (work_.share.parts > 1) {
        if (exists(half)) own.copy_to(in_slot(span, half));
      } else if (span == 0) {
        own.copy_to(rows_[half]);
      } else {
        rows_[half].append(own);
      }
    }
  }

  __device__ void merge_parts() {
    constexpr int kAtOnce = std::max(8 / L::kColumns, 4);
#pragma unroll
    for (int half = 0; half < L::kHalves; ++half) {
      rows_[half] = {};
#pragma unroll 1
      for (int done = 0; exists(half) && done < work_.spans; done += kAtOnce) {
        Row spans[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) in_slot(min(done + i, work_.spans - 1), half).copy_to(spans[i]);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (done + i < work_.spans) rows_[half].append(spans[i]);
        }
      }
    }
  }

  __device__ void write(float value_scale) const {
    const Problem& p = params_.problem;
    const ops::Heads& gates = params_.rotation.gate;
    const int index = work_.queries.index;
#pragma unroll
    for (int half = 0; half < L::kHalves; ++half) {
      if (!exists(half)) continue;
      const QueryRows::Query query = work_.queries[attention_.row(half)];
      const float scale = rows_[half].statistics.normalizer(value_scale);
      Pair results[L::kColumns][2];
      for_each_pair([&](int column, int pair, int) {
        const float4& sums = rows_[half].sums[column];
        results[column][pair].set(0, (pair == 0 ? sums.x : sums.z) * scale);
        results[column][pair].set(1, (pair == 0 ? sums.y : sums.w) * scale);
      });
      if (gates.data != nullptr) apply_gates(gates.at<T>(0, index * p.max_queries + query.token, query.head), results);
      T* out = p.out.at<T>(index, query.token, query.head);
      for_each_pair([&](int column, int pair, int d) { results[column][pair].store(out + d); });
      if (p.lse != nullptr && attention_.dim(0, 0) == 0)
        *p.lse_at(index, query.token, query.head) = rows_[half].statistics.lse();
    }
  }

 private:
  using T = typename L::Element;
  using Pair = Pack<T, 2>;

  __device__ bool exists(int half) const {
    return attention_.row(half) < work_.queries.count && warp_ < L::kValueWarps;
  }

  /// Calls `visit(column, pair, dimension)` for those that the head has.
  template <class Visit>
  __device__ void for_each_pair(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < 2 * L::kColumns; ++i) {
      if (const int d = attention_.dim(i / 2, i % 2); d < params_.problem.head_dim) visit(i / 2, i % 2, d);
    }
  }

  __device__ void apply_gates(T* head, Pair (&results)[L::kColumns][2]) const {
    Pair gates[L::kColumns][2];
    for_each_pair([&](int column, int pair, int d) { gates[column][pair] = Pair::load(head + d); });
    for_each_pair([&](int column, int pair, int d) {
      const Pair gate = sigmoid_of(gates[column][pair]);
#pragma unroll
      for (int j = 0; j < Pair::kSize; ++j) results[column][pair].set(j, results[column][pair][j] * gate[j]);
      gate.store(head + d);
    });
  }

  __device__ Row& in_slot(int span, int half) const {
    const Division& division = params_.division;
    const int64_t slot = int64_t{work_.share.splits_before} * division.most_spans + span;
    const int64_t block = (slot * gridDim.y + blockIdx.y) * division.row_blocks + work_.row_block;
    const int64_t row = (block * L::kValueWarps + warp_) * division.block_rows + attention_.row(half);
    return reinterpret_cast<Row*>(params_.partials)[4 * row + lane_index() % 4];
  }

  const Params& params_;
  const Work<L::kTileKeys>& work_;
  const WarpAttention<L>& attention_;
  int warp_;
  Row rows_[L::kHalves];
};

}  // namespace tenon::cuda::decode
