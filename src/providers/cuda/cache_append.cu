#include "providers/cuda/attention.cuh"

namespace tenon::cuda {
namespace {

/// A warp moves one head.
template <class T>
__global__ void cache_append_kernel(const ops::CacheAppend work) {
  await_earlier_kernels();
  const int64_t head = thread_in_grid() / kWarpSize;
  if (head < work.num_heads()) work.move_head<T>(head, static_cast<int>(threadIdx.x % kWarpSize), kWarpSize);
}

}  // namespace

void append_to_cache(const ops::CacheAppend& work, const Launch& launch) {
  visit_float_type(work.problem.dtype, [&](auto element) {
    launch_kernel(cache_append_kernel<decltype(element)>, Grid::covering(work.num_heads() * kWarpSize), launch, work);
  });
}

}  // namespace tenon::cuda
