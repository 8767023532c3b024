#include "providers/cuda/attention.cuh"

// The kernels around attention: the append of new keys and values to the cache, and the merge of split-KV's partial
// results.
namespace tenon::cuda {
namespace {

/// A warp moves one head.
template <class T>
__global__ void cache_append_kernel(const ops::CacheAppend work) {
  await_earlier_kernels();
  const int64_t head = thread_in_grid() / kWarpSize;
  if (head < work.num_heads()) work.move_head<T>(head, static_cast<int>(threadIdx.x % kWarpSize), kWarpSize);
}

constexpr int kMostMergeThreads = 256;
constexpr int kSplitsInFlight = 16;

/// A block merges the splits of one query head, a thread for each element or two.
template <class T>
__global__ void __launch_bounds__(kMostMergeThreads) attention_merge_kernel(const Problem p, const Partials partials) {
  const float* first = partials.at(p, blockIdx.z, blockIdx.x, blockIdx.y, 0);
  await_earlier_kernels();
  for (auto d = static_cast<int>(threadIdx.x); d < p.head_dim; d += kMostMergeThreads) {
    Softmax all;
    for (int done = 0; done < partials.splits; done += kSplitsInFlight) {
      Softmax splits[kSplitsInFlight];
#pragma unroll
      for (int i = 0; i < kSplitsInFlight; ++i) {
        const float* partial = first + min(done + i, partials.splits - 1) * (p.head_dim + Partials::kStatistics);
        splits[i] = {partial[p.head_dim], partial[p.head_dim + 1], partial[d]};
      }
#pragma unroll
      for (int i = 0; i < kSplitsInFlight; ++i) {
        all.merge(done + i < partials.splits ? splits[i] : Softmax(), partials.to_base2);
      }
    }
    all.write<T>(p, blockIdx.x, d, partials.to_base2);
  }
}

}  // namespace

void merge_splits(const Problem& problem, const Partials& partials, const Launch& launch) {
  if (partials.splits == 1) return;
  const Grid grid{dim3(problem.max_queries, problem.num_heads, problem.batch),
                  std::min(round_up(problem.head_dim, kWarpSize), kMostMergeThreads)};
  visit_float_type(problem.dtype, [&](auto element) {
    launch_kernel(attention_merge_kernel<decltype(element)>, grid, launch, problem, partials);
  });
}

void append_to_cache(const ops::CacheAppend& work, const Launch& launch) {
  visit_float_type(work.problem.dtype, [&](auto element) {
    launch_kernel(cache_append_kernel<decltype(element)>, Grid::covering(work.num_heads() * kWarpSize), launch, work);
  });
}

}  // namespace tenon::cuda
