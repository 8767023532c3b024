#pragma once

#include "ops/cache_append.h"
#include "ops/flash_attn_varlen_func.h"
#include "providers/cuda/kernel.cuh"

// Shared by the attention kernels: softcap and ALiBi, the online softmax, the append to the KV cache, and split-KV
// (flash-decoding), in which several blocks each attend to a range of one sequence's keys and a second kernel merges
// their results.
namespace tenon::cuda {

using Problem = ops::AttentionProblem;

constexpr float kLog2E = 1.4426950408889634F;

/// Applies softcap and ALiBi to a scaled score.
__device__ inline float adjust_score(const Problem& p, float score, float slope, int distance) {
  if (p.softcap > 0) score = p.softcap * tanhf(score / p.softcap);
  return fmaf(-slope, fabsf(static_cast<float>(distance)), score);
}

/// What the online softmax subtracts from its scores: the running maximum, or 0 while that is -inf, which would give
/// NaN.
__device__ inline float shift_for(float largest) { return largest == -INFINITY ? 0 : largest; }

/// The state of the online softmax for one output element: running maximum, denominator and unnormalised accumulator.
/// `to_base2` turns a score into an exponent of two.
struct Softmax {
  __device__ void merge(const Softmax& other, float to_base2) {
    const float previous = largest;
    largest = fmaxf(largest, other.largest);
    const float old_factor = exp2f((previous - shift_for(largest)) * to_base2);
    const float new_factor = exp2f((other.largest - shift_for(largest)) * to_base2);
    total = fmaf(total, old_factor, other.total * new_factor);
    sum = fmaf(sum, old_factor, other.sum * new_factor);
  }

  /// As element `d` of head blockIdx.y of sequence blockIdx.z.
  template <class T>
  __device__ void write(const Problem& p, int query_row, int d, float to_base2) const {
    p.out.at<T>(blockIdx.z, query_row, blockIdx.y)[d] = static_cast<T>(total == 0 ? 0 : sum / total);
    if (p.lse == nullptr || d != 0) return;
    *p.lse_at(blockIdx.z, query_row, blockIdx.y) = total == 0 ? INFINITY : largest * (to_base2 / kLog2E) + logf(total);
  }

  float largest = -INFINITY;
  float total = 0;
  float sum = 0;
};

/// The workspace of split-KV. Each [sequence, query, head, split] has head_dim unnormalised accumulators, then the
/// maximum score and the softmax denominator.
struct Partials {
  static constexpr int kStatistics = 2;

  static int64_t bytes(const Tensor& q, int splits) {
    return q.num_rows() * splits * (q.shape[-1] + kStatistics) * size_of(DType::kFloat32);
  }

  __device__ float* at(const Problem& p, int index, int token, int head, int split) const {
    const int64_t row = (int64_t{index} * p.max_queries + token) * p.num_heads + head;
    return data + (row * splits + split) * (p.head_dim + kStatistics);
  }

  float* data;
  int splits;
  float to_base2;
};

void append_to_cache(const ops::CacheAppend& work, const Launch& launch);
/// Does nothing for one split.
void merge_splits(const Problem& problem, const Partials& partials, const Launch& launch);

inline Refusal fits_grid(const Problem& problem) {
  return problem.batch <= kMaxGridHeight && problem.num_heads <= kMaxGridHeight
             ? Refusal()
             : text("takes at most {} sequences and heads", kMaxGridHeight);
}

/// Calls `visitor` with the least of 64, 128, 256 and 512 that holds a head, as a std::integral_constant.
template <int kDim = 64, class Visitor>
void visit_head_dim(int head_dim, const Visitor& visitor) {
  if constexpr (kDim < ops::kMaxHeadDim) {
    if (head_dim > kDim) return visit_head_dim<2 * kDim>(head_dim, visitor);
  }
  visitor(std::integral_constant<int, kDim>());
}

inline bool has_wide_heads(const ops::FlashAttnVarlenFunc& args) {
  return have_wide_rows(args.q, args.k, args.v, args.out);
}

inline bool has_wide_heads(const ops::FlashAttnWithKvcache& args) {
  return have_wide_rows(args.q, args.k_cache, args.v_cache, args.out);
}

/// Adds split-KV to a decode kernel whose grid would not fill the GPU. Splitting gives its `kName`, the `kLeastKeys` of
/// a split, and `blocks_for`, the size of the unsplit grid.
template <class Attention, class Splitting>
class SplitAttention : public Attention {
 public:
  static constexpr std::string_view kName = Splitting::kName;
  static constexpr bool kBatchInvariant = false;

  static Refusal supports(const ops::FlashAttnWithKvcache& args) {
    return choose_splits(args) > 1 ? Attention::supports(args) : "has nothing to gain from splitting";
  }

  explicit SplitAttention(const ops::FlashAttnWithKvcache& args) : Attention(args, choose_splits(args)) {}

 private:
  static int choose_splits(const ops::FlashAttnWithKvcache& args) {
    constexpr int kBlocksPerMultiprocessor = 2;
    const Problem problem = args.problem();
    const int64_t blocks = std::max<int64_t>(Splitting::blocks_for(problem), 1);
    const int64_t wanted =
        args.num_splits > 0 ? args.num_splits : kBlocksPerMultiprocessor * traits().multiprocessors / blocks;
    return static_cast<int>(std::min<int64_t>(wanted, ceil_div(problem.max_keys, Splitting::kLeastKeys)));
  }
};

/// Adds a kernel for both operators, and its split form.
template <template <class> class Attention, class Splitting>
void add_attention(Registry& registry) {
  using Decode = Attention<ops::FlashAttnWithKvcache>;
  registry.add_native<Attention<ops::FlashAttnVarlenFunc>,
                      ops::AfterAppend<SplitAttention<Decode, Splitting>, append_to_cache>,
                      ops::AfterAppend<Decode, append_to_cache>>(kDevice);
}

}  // namespace tenon::cuda
