#pragma once

#include "providers/cuda/kernel.cuh"
#include "providers/cuda/nvidia/card.h"

// Wrappers of mma.sync, ldmatrix, cp.async and L2 prefetch, for compute capability 8.0 and later. In an m16n8
// accumulator fragment, lane 4 * group + quad_lane holds rows `group` and `group` + 8, at columns 2 * quad_lane and the
// next.
namespace tenon::cuda {

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

/// Keeps a lane's value in a register. ptxas would compute it again at each use, such as in every step of a loop or
/// after the PDL wait. The whole warp must call it.
template <class V>
__device__ V pinned(V value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

/// sums (16 x 8) += a (16 x 16) * b (16 x 8)
template <class T>
__device__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
#endif
}

/// Two floats, rounded into one register of a fragment.
template <class T>
__device__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | uint32_t{pair.y} << 16;
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | uint32_t{pair.y} << 16;
  }
}

/// Transposes an 8 x 8 matrix of which each lane holds one register.
__device__ inline uint32_t transposed(uint32_t fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Loads four 8 x 8 matrices from shared memory. Lane 8 * m + r gives the address of row r of matrix m.
template <bool kTransposed>
__device__ void load_matrices(uint32_t (&fragments)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(shared_address(row)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(shared_address(row)));
  }
}

/// Starts to copy 16 bytes to shared memory, or to zero them without reading if not `valid`.
__device__ inline void copy_async(void* shared, const void* global, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? kWideBytes : 0)
               : "memory");
#endif
}

/// Likewise for what is read once a step, and should be the first to leave the L2 cache.
__device__ inline void copy_streaming(void* shared, const void* global, bool valid) {
#if __CUDA_ARCH__ >= 800
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(shared_address(shared)),
      "l"(global), "r"(valid ? kWideBytes : 0), "l"(policy)
      : "memory");
#endif
}

/// Waits for this thread's copies.
__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/// Closes a group of this thread's copies.
__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits for all but the latest `kPending` groups.
template <int kPending>
__device__ void await_copy_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

/// The shared-memory carve-out: the percentage of an SM's largest shared memory that a kernel prefers, the rest being
/// L1. An SM changes it only when idle, so kernels that are to overlap under PDL must ask for the same one.
enum class Carveout : uint8_t {
  kRoomForL1 = 43,  ///< For a kernel that loads weights into registers, since loads in flight need room in L1.
  kAll = 100,
};

template <class Function>
void prefer(Function* kernel, Carveout carveout) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, static_cast<int>(carveout)),
        "dividing shared memory");
}

/// Loads weights that are read once a step, without letting them push the KV cache out of L2. The load is relaxed
/// because ptxas would move a plain read-only one below await_earlier_kernels.
__device__ inline uint4 load_streaming([[maybe_unused]] const void* source) {
  uint4 value{};
#if __CUDA_ARCH__ >= 800
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.relaxed.gpu.global.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(source), "l"(policy));
#endif
  return value;
}

constexpr int kLineBytes = 128;

__device__ inline void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

/// For a range that is aligned to 16 bytes. From sm_90 on it is one bulk TMA prefetch, which does not occupy the
/// load/store unit.
__device__ inline void prefetch_to_l2(const void* source, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#else
  for (int i = 0; i < bytes; i += kLineBytes) prefetch_to_l2(static_cast<const std::byte*>(source) + i);
#endif
}

}  // namespace tenon::cuda
