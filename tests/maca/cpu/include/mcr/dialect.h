#pragma once

// The part of the kernel language that the portable tier may use, for the emulator and for clang's amdgcn target.
#if defined(__HIP__)

#define __host__ __attribute__((host))
#define __device__ __attribute__((device, always_inline))  // Or all kernels would share their shared memory.
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))

#define threadIdx dim3(__builtin_amdgcn_workitem_id_x())
#define blockIdx \
  dim3(__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(), __builtin_amdgcn_workgroup_id_z())
#define blockDim dim3(__builtin_amdgcn_workgroup_size_x())
#define gridDim \
  dim3(__builtin_amdgcn_grid_size_x() / blockDim.x, __builtin_amdgcn_grid_size_y(), __builtin_amdgcn_grid_size_z())
#define __syncthreads __builtin_amdgcn_s_barrier

__device__ inline uint64_t exchange_bits(uint64_t /*mask*/, uint64_t bits, int distance, int /*width*/) {
  const int source = 4 * (threadIdx.x % 64 ^ distance);
  const uint32_t low = __builtin_amdgcn_ds_bpermute(source, bits);
  return low | static_cast<uint64_t>(__builtin_amdgcn_ds_bpermute(source, bits >> 32)) << 32;
}

// The code is never linked, so the maths library needs no more than declarations.
extern "C" {
__device__ float expf(float), exp2f(float), logf(float), tanhf(float), sqrtf(float), fabsf(float), floorf(float),
    rintf(float), log1pf(float);
__device__ float fmaf(float, float, float), fmaxf(float, float), fminf(float, float), nextafterf(float, float);
__device__ double ceil(double), floor(double), fabs(double), exp(double), log(double), pow(double, double);
__device__ double fmax(double, double), fmin(double, double);
__device__ void* memcpy(void*, const void*, size_t);
}
__device__ inline bool isnan(float value) { return __builtin_isnan(value); }

extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, size_t, void*);

#else

#include <math.h>

#define __host__
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size
#define __syncthreads emulator::wait_for_block
#define exchange_bits emulator::exchange

#endif

struct alignas(8) float2 {
  float x, y;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

template <class V>
__device__ V min(V a, V b) {
  return b < a || a != a ? b : a;
}

template <class V>
__device__ V max(V a, V b) {
  return b > a || a != a ? b : a;
}

template <class V>
__device__ V atomicAdd(V* target, std::common_type_t<V> amount) {
  return __atomic_fetch_add(target, amount, __ATOMIC_RELAXED);
}

__device__ inline unsigned atomicInc(unsigned* target, unsigned most) {
  unsigned old = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(target, &old, old >= most ? 0 : old + 1, false, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
  }
  return old;
}

__device__ inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <class V>
__device__ V __shfl_xor_sync(uint64_t mask, V value, int distance, int width) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = exchange_bits(mask, bits, distance, width);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class V>
__device__ V __shfl_sync(uint64_t mask, V value, int lane, int width) {
  return __shfl_xor_sync(mask, value, static_cast<int>(threadIdx.x % width) ^ lane, width);
}

__device__ inline int __syncthreads_count(bool holds) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  atomicAdd(&count, holds ? 1 : 0);
  __syncthreads();
  const int result = count;
  __syncthreads();
  return result;
}

__device__ inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
__device__ inline int __ffs(int bits) { return __builtin_ffs(bits); }
__device__ inline float __fdividef(float dividend, float divisor) { return dividend / divisor; }
#define __expf expf  // glibc declares the name, and does not export it.
__device__ inline float rsqrtf(float value) { return 1 / sqrtf(value); }
__device__ inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
