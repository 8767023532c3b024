#include "providers/cuda/attention.cuh"

namespace tenon::cuda {
namespace {

// For float32, and for whatever the tensor cores decline. A block takes one query head and walks the keys in tiles
// with an online softmax: first a thread scores one key, then it sums one or two elements of the values.
constexpr int kThreads = 128;
constexpr int kElementsPerThread = ops::kMaxHeadDim / kThreads;

template <class T>
__global__ void __launch_bounds__(kThreads) attention_simt_kernel(const Problem p) {
  __shared__ float query[ops::kMaxHeadDim];
  __shared__ float weights[kThreads];
  __shared__ const T* value_rows[kThreads];
  await_earlier_kernels();
  const auto thread = static_cast<int>(threadIdx.x);
  const auto token = static_cast<int>(blockIdx.x);
  const auto head = static_cast<int>(blockIdx.y);
  const auto index = static_cast<int>(blockIdx.z);
  const Problem::Sequence sequence = p.sequence(index);
  if (token >= sequence.num_queries) return;
  const int query_row = sequence.first_query + token;
  for (int d = thread; d < p.head_dim; d += kThreads)
    query[d] = static_cast<float>(p.q.at<T>(index, query_row, head)[d]);

  const int position = sequence.position(token);
  const Problem::Keys keys = p.visible_keys(sequence, token);
  float largest = -INFINITY;
  float total = 0;
  float sums[kElementsPerThread] = {};
  for (int tile = keys.first; tile < keys.end; tile += kThreads) {
    __syncthreads();
    float score = -INFINITY;
    if (tile + thread < keys.end) {
      const auto [block, row] = p.locate(index, sequence.first_key + tile + thread);
      const T* key = p.k.at<T>(block, row, head / p.group_size());
      value_rows[thread] = p.v.at<T>(block, row, head / p.group_size());
      score = 0;
      for (int d = 0; d < p.head_dim; ++d) score = fmaf(query[d], static_cast<float>(key[d]), score);
      score = adjust_score(p, score * p.scale, p.slope(index, head), position - tile - thread);
    }
    const float previous = largest;
    largest = fmaxf(largest, block_reduce(score, Max()));
    const float factor = expf(previous - shift_for(largest));
    const float weight = expf(score - shift_for(largest));
    weights[thread] = round_to<T>(weight);
    total = fmaf(total, factor, block_reduce(weight, Sum()));

    const int count = min(kThreads, keys.end - tile);
#pragma unroll
    for (int e = 0; e < kElementsPerThread; ++e) {
      const int d = thread + e * kThreads;
      if (d >= p.head_dim) break;
      sums[e] *= factor;
#pragma unroll 8
      for (int j = 0; j < count; ++j) sums[e] = fmaf(weights[j], static_cast<float>(value_rows[j][d]), sums[e]);
    }
  }

#pragma unroll
  for (int e = 0; e < kElementsPerThread; ++e) {
    const int d = thread + e * kThreads;
    if (d < p.head_dim) p.out.at<T>(index, query_row, head)[d] = static_cast<T>(total == 0 ? 0 : sums[e] / total);
  }
  if (p.lse != nullptr && thread == 0)
    *p.lse_at(index, query_row, head) = total == 0 ? INFINITY : largest + logf(total);
}

template <class Op>
struct SimtAttention : Kernel<Op> {
  static constexpr std::string_view kName = "attention_simt_kernel";

  static Refusal supports(const Op& args) { return fits_grid(args.problem()); }

  static void run(const Op& args, const Launch& launch) {
    const Problem problem = args.problem();
    const dim3 blocks(problem.max_queries, problem.num_heads, problem.batch);
    visit_float_type(problem.dtype, [&](auto element) {
      launch_kernel(attention_simt_kernel<decltype(element)>, {blocks, kThreads}, launch, problem);
    });
  }
};

}  // namespace

void add_attention_simt(Registry& registry) {
  registry.add_native<SimtAttention<ops::FlashAttnVarlenFunc>, AfterAppend<SimtAttention<ops::FlashAttnWithKvcache>>>(
      kDevice);
}

}  // namespace tenon::cuda
