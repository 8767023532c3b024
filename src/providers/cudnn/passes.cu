#include "providers/cudnn/passes.h"

// A block takes one KV head of one sequence.
namespace tenon::cudnn {
namespace {

using Problem = ops::AttentionProblem;

constexpr int kThreads = 256;

__device__ bool is_finite(DType dtype, uint16_t bits) {
  const int exponent = dtype == DType::kFloat16 ? 0x7C00 : 0x7F80;
  return (bits & exponent) != exponent;
}

/// Calls `visit(value, place to keep it)` for this thread's share of the values that follow the last one in its page.
template <class Visit>
__device__ void for_each_unused(const Scratch& scratch, const Problem& p, int num_keys, const Visit& visit) {
  if (num_keys == 0) return;
  const Problem::Place last = p.locate(blockIdx.x, num_keys - 1);
  uint16_t* kept = scratch.set_aside + (int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * p.page_size * p.head_dim;
  for (int i = (last.row + 1) * p.head_dim + static_cast<int>(threadIdx.x); i < p.page_size * p.head_dim;
       i += kThreads) {
    visit(p.v.at<uint16_t>(last.block, i / p.head_dim, blockIdx.y)[i % p.head_dim], kept[i]);
  }
}

__global__ void before_cudnn_kernel(const Scratch scratch, const Problem p) {
  const auto index = static_cast<int>(blockIdx.x);
  const Problem::Sequence sequence = p.sequence(index);
  int found = 0;
  for_each_unused(scratch, p, sequence.num_keys,
                  [&](uint16_t value, uint16_t&) { found += is_finite(p.dtype, value) ? 0 : 1; });
  found = __syncthreads_or(found);
  if (threadIdx.x == 0) scratch.has_set_aside[index * gridDim.y + blockIdx.y] = found;
  if (found != 0) {
    for_each_unused(scratch, p, sequence.num_keys, [&](uint16_t& value, uint16_t& kept) {
      kept = value;
      if (!is_finite(p.dtype, kept)) value = 0;
    });
  }

  if (blockIdx.y != 0) return;
  const int pages = p.key_rows / p.page_size;
  for (auto page = static_cast<int>(threadIdx.x); page < pages; page += kThreads) {
    const int row = Problem::clamp(sequence.num_keys - 1, page * p.page_size);  // Unused pages repeat the last.
    scratch.blocks[int64_t{index} * pages + page] = p.locate(index, row).block;
  }
  if (threadIdx.x != 0) return;
  scratch.query_counts[index] = sequence.num_queries;
  scratch.key_counts[index] = sequence.num_keys;
  const auto set_offsets = [&](int entry, int row) {
    scratch.query_offsets[entry] = static_cast<int32_t>(row * p.q.row_stride);
    scratch.out_offsets[entry] = static_cast<int32_t>(row * p.out.row_stride);
  };
  set_offsets(index, sequence.first_query);
  if (index + 1 == p.batch) set_offsets(p.batch, sequence.first_query + sequence.num_queries);
}

__global__ void after_cudnn_kernel(const Scratch scratch, const Problem p) {
  const Problem::Sequence sequence = p.sequence(blockIdx.x);
  if (scratch.has_set_aside[blockIdx.x * gridDim.y + blockIdx.y] != 0) {
    for_each_unused(scratch, p, sequence.num_keys, [&](uint16_t& value, uint16_t kept) {
      if (!is_finite(p.dtype, kept)) value = kept;
    });
  }
  for (int query = 0; query < sequence.num_queries && p.visible_keys(sequence, query).end == 0; ++query) {
    for (auto i = static_cast<int>(threadIdx.x); i < p.group_size() * p.head_dim; i += kThreads) {
      const int head = static_cast<int>(blockIdx.y) * p.group_size() + i / p.head_dim;
      p.out.at<uint16_t>(blockIdx.x, sequence.first_query + query, head)[i % p.head_dim] = 0;
    }
  }
}

void start(void (*kernel)(Scratch, Problem), Scratch scratch, Problem problem, const Launch& launch) {
  void* arguments[] = {&scratch, &problem};
  const cudaError_t status = cudaLaunchKernel(kernel, dim3(problem.batch, problem.num_kv_heads), dim3(kThreads),
                                              arguments, 0, static_cast<cudaStream_t>(launch.stream.handle()));
  if (status != cudaSuccess) throw Error(text("cudnn: launching a kernel failed: {}", cudaGetErrorString(status)));
}

}  // namespace

void before_attention(const Scratch& scratch, const Problem& problem, const Launch& launch) {
  start(before_cudnn_kernel, scratch, problem, launch);
}

void after_attention(const Scratch& scratch, const Problem& problem, const Launch& launch) {
  start(after_cudnn_kernel, scratch, problem, launch);
}

}  // namespace tenon::cudnn
