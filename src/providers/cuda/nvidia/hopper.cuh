#pragma once

#include "providers/cuda/nvidia/mma.cuh"
#include "providers/cuda/nvidia/tensor_map.h"

// Wrappers of Hopper's mbarriers, TMA loads and register reallocation, for warp-specialised kernels. A kernel that uses
// them puts its body under `if constexpr (kHasWgmma)`, and is registered only if traits().has_wgmma.
namespace tenon::cuda {

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

/// Swizzled tiles start on a multiple of this in shared memory, and have rows of kSwizzleBytes.
constexpr int kTileAlignment = 8 * kSwizzleBytes;

/// The byte offset in a swizzled tile of a row's 16-byte chunk, which is one of 8.
__device__ inline int swizzled(int row, int chunk) { return row * kSwizzleBytes + (chunk ^ row % 8) * kWideBytes; }

/// The block's dynamic shared memory, for a kernel that has no static one.
template <class Storage>
__device__ Storage& shared_storage() {
  extern __shared__ __align__(kTileAlignment) std::byte aligned_shared_memory[];
  return *reinterpret_cast<Storage*>(aligned_shared_memory);
}

/// An mbarrier. A phase completes when all its arrivals and its expected TMA bytes have come.
class Barrier {
 public:
  /// One thread calls this, then publish_barriers, and the block synchronises.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  /// Arrives on this barrier's twin in a block of the cluster.
  __device__ void arrive_in_block(int rank) {
    asm volatile(
        "{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(
            address()),
        "r"(rank)
        : "memory");
  }

  /// Arrives, and makes the phase wait for copies of `bytes` too.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  /// Arrives once this thread's earlier copy_async calls are done.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// Waits for the end of a phase, counted from 0. Only its parity matters, and phase -1 has ended.
  __device__ void wait(int phase) {
    while (!has_ended(phase)) {
    }
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  __device__ bool has_ended(int phase) {
    uint32_t ended = 0;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address()), "r"(phase & 1)
                 : "memory");
    return ended != 0;
  }

  uint64_t state_;
};

__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// Orders this thread's ordinary accesses to shared memory with those of wgmma and TMA.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// __syncthreads for `threads` of the block. `id` is from 1 to 15.
__device__ inline void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Counts toward sync_threads without waiting.
__device__ inline void signal_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// The full and empty mbarriers of a producer-consumer pipeline in shared memory. Step n, counted from 0, uses stage n
/// % kStages.
template <int kStages>
class Ring {
 public:
  /// One thread calls this, and the block synchronises.
  __device__ void init(int filling_arrivals, int readers) {
    for (Barrier& barrier : full_) barrier.init(filling_arrivals);
    for (Barrier& barrier : empty_) barrier.init(readers);
    publish_barriers();
  }

  /// Returns the barrier on which to fill the stage.
  __device__ Barrier& await_empty(unsigned step) {
    empty_[step % kStages].wait(static_cast<int>(step / kStages) - 1);
    return full_[step % kStages];
  }

  __device__ void await_full(unsigned step) { full_[step % kStages].wait(static_cast<int>(step / kStages)); }

  /// Each reading warp calls this when all its lanes are done with the stage, which `kBlocks` of a cluster fill.
  template <int kBlocks = 1>
  __device__ void release(unsigned step) {
    if (lane_index() >= kBlocks) return;
    kBlocks == 1 ? empty_[step % kStages].arrive() : empty_[step % kStages].arrive_in_block(lane_index());
  }

  /// For a stage that each thread reads by itself, and so is a reader of.
  __device__ void release_alone(unsigned step) { empty_[step % kStages].arrive(); }

 private:
  Barrier full_[kStages];
  Barrier empty_[kStages];
};

/// True in one lane of the warp, all of which must call it. Unlike a test of the lane, it lets the compiler keep a
/// copy's operands in uniform registers.
__device__ inline bool is_elected() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Registers per thread after setmaxnreg, for a block of one producer and two consumer warpgroups.
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

/// A warpgroup gives up registers, so that another may claim them. The kernel needs __launch_bounds__(threads, 1).
template <int kPerThread>
__device__ void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kPerThread));
}

template <int kPerThread>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kPerThread));
}

/// The L2 eviction policy of a TMA load. The values are what createpolicy makes for a fraction of 1.
enum class Eviction : uint64_t {
  kNormal = 0x1000000000000000,
  kFirst = 0x12F0000000000000,
};

/// Starts a TMA load of the box at `at`, innermost axis first. Elements outside the tensor become zeros, and the whole
/// box counts toward `barrier`'s expected bytes. The map must be a __grid_constant__ parameter.
template <int kRank>
__device__ void load_box(void* shared, const TensorMap& map, const int (&at)[kRank], Barrier& barrier,
                         Eviction eviction = Eviction::kNormal) {
#define TENON_LOAD_BOX(rank, coordinates, ...)                                                      \
  asm volatile("cp.async.bulk.tensor." rank                                                         \
               ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"                \
               " [%0], [%1, {" coordinates "}], [%2], %3;" ::"r"(shared_address(shared)),           \
               "l"(&map), "r"(barrier.address()), "l"(static_cast<uint64_t>(eviction)), __VA_ARGS__ \
               : "memory")
  if constexpr (kRank == 2) {
    TENON_LOAD_BOX("2d", "%4, %5", "r"(at[0]), "r"(at[1]));
  } else if constexpr (kRank == 3) {
    TENON_LOAD_BOX("3d", "%4, %5, %6", "r"(at[0]), "r"(at[1]), "r"(at[2]));
  } else {
    static_assert(kRank == 4);
    TENON_LOAD_BOX("4d", "%4, %5, %6, %7", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
  }
#undef TENON_LOAD_BOX
}

/// A multicast load_box: it writes the same address, and signals the same barrier, in each block of the cluster.
template <int kBlocks>
__device__ void load_box_for_cluster(void* shared, const TensorMap& map, const int (&at)[2], Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(barrier.address()), "r"(at[0]), "r"(at[1]), "h"(static_cast<uint16_t>((1 << kBlocks) - 1))
      : "memory");
}

/// Asks the L2 cache for the box of a map of four axes.
__device__ inline void prefetch_box(const TensorMap& map, const int (&at)[4]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at[0]), "r"(at[1]),
               "r"(at[2]), "r"(at[3]));
}

__device__ inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

/// Stores four 8 x 8 matrices to shared memory, the reverse of load_matrices.
template <bool kTransposed>
__device__ void store_matrices(void* row, const uint32_t (&fragments)[4]) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
                 "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
                 "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])
                 : "memory");
  }
}

}  // namespace tenon::cuda
