#pragma once

#include "ops/activation.h"
#include "providers/cuda/device.h"
#include "providers/cuda/providers.h"

// Building blocks of every kernel: element types, vectorised loads, warp and block reductions, PDL and the launch. The
// warp size (kWarpSize) and the largest block (kMaxBlockThreads) depend on the vendor, and a block is always whole
// warps.
namespace tenon::cuda {

constexpr int kWideBytes = 16;  // The widest single load.

template <class Visitor>
void visit_half_type(DType dtype, const Visitor& visitor) {
  dtype == DType::kBFloat16 ? visitor(GPU_BFLOAT16()) : visitor(__half());
}

/// Calls `visitor` with a value of the device's type for a float dtype.
template <class Visitor>
void visit_float_type(DType dtype, const Visitor& visitor) {
  dtype == DType::kFloat32 ? visitor(float()) : visit_half_type(dtype, visitor);
}

/// Calls `visitor` with an unsigned integer of the dtype's size.
template <class Visitor>
void visit_word(DType dtype, const Visitor& visitor) {
  if (size_of(dtype) == sizeof(uint64_t)) return visitor(uint64_t());
  if (size_of(dtype) == sizeof(uint32_t)) return visitor(uint32_t());
  if (size_of(dtype) == sizeof(uint16_t)) return visitor(uint16_t());
  visitor(uint8_t());
}

/// A vector of consecutive elements, loaded or stored by one instruction.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  using Element = T;
  static constexpr int kSize = kWidth;

  __device__ static Pack load(const T* source) { return *reinterpret_cast<const Pack*>(source); }
  __device__ void store(T* target) const { *reinterpret_cast<Pack*>(target) = *this; }
  __device__ float operator[](int i) const { return static_cast<float>(values[i]); }
  __device__ void set(int i, float value) { values[i] = static_cast<T>(value); }

  T values[kWidth];
};

template <class T>
using WidePack = Pack<T, kWideBytes / sizeof(T)>;

template <class... Tensors>
bool have_wide_rows(const Tensors&... tensors) {
  return (tensors.has_aligned_rows(kWideBytes) && ...);
}

/// Calls `visitor` with a Pack of the dtype: the widest if `wide`, else of one element.
template <class Visitor>
void visit_pack(DType dtype, bool wide, const Visitor& visitor) {
  visit_float_type(dtype, [&](auto element) {
    using T = decltype(element);
    wide ? visitor(WidePack<T>()) : visitor(Pack<T, 1>());
  });
}

template <class T>
__device__ float round_to(float value) {
  return static_cast<float>(static_cast<T>(value));
}

/// The arithmetic of silu_and_mul and gelu_tanh_and_mul, shared so that fused and separate kernels agree to the bit.
/// The approximate instructions are far more precise than a 16-bit T, and keep branches out of a GEMM's epilogue.
template <class T>
__device__ float gated(Activation activation, float gate, float up) {
  const float z = activation == Activation::kSilu ? gate : gate * fmaf(gate * gate, kGeluCubic, kGeluLinear);
  return round_to<T>(std::is_same_v<T, float> ? gate / (1 + expf(-z)) : __fdividef(gate, 1 + __expf(-z))) * up;
}

__device__ inline float2 rotate(float x, float y, float cos, float sin) {
  return {fmaf(-y, sin, x * cos), fmaf(x, sin, y * cos)};
}

struct Sum {
  template <class V>
  __device__ V operator()(V a, V b) const {
    return a + b;
  }
};

struct Max {
  template <class V>
  __device__ V operator()(V a, V b) const {
    return max(a, b);
  }
};

/// Every lane of each group of `kLanes` gets the group's result. The whole warp must call it.
template <int kLanes = kWarpSize, class V, class Combine>
__device__ V warp_reduce(V value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance, kWarpSize));
  }
  return value;
}

/// Tells the compiler that a value is the same in the whole warp, all of which must call it.
__device__ inline int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0, kWarpSize); }

/// Every thread of the block gets the result. Warps are combined in order.
template <class V, class Combine>
__device__ V block_reduce(V value, Combine combine) {
  __shared__ V of_warp[kMaxBlockThreads / kWarpSize];
  value = warp_reduce(value, combine);
  __syncthreads();  // An earlier reduction may still be reading.
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

__device__ inline int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

/// With programmatic dependent launch (PDL), the next kernel in the stream starts once every block of this one has
/// called this, or has ended.
__device__ inline void start_next_kernel() {
#if defined(GPU_START_NEXT_KERNEL)
  GPU_START_NEXT_KERNEL();
#endif
}

/// So a kernel may start while its predecessors still run. Every thread must call this, or one of the next two, before
/// it touches anything but immutable tensors.
__device__ inline void only_await_earlier_kernels() {
#if defined(GPU_AWAIT_EARLIER_KERNELS)
  GPU_AWAIT_EARLIER_KERNELS();
#endif
}

/// The usual way.
__device__ inline void await_earlier_kernels() {
  start_next_kernel();
  only_await_earlier_kernels();
}

/// It waits first. So the next kernel may read what this one's predecessors wrote without a wait of its own.
__device__ inline void await_earlier_kernels_alone() {
  only_await_earlier_kernels();
  start_next_kernel();
}

/// Counts this block on an atomic counter from Tickets. True in the last of `blocks` to arrive, which then sees all
/// that the others wrote before they arrived. The counter is left at zero.
__device__ inline bool arrives_last(unsigned* ticket, unsigned blocks) {
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(ticket, blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_count(is_last ? 1 : 0) != 0;
}

struct Grid {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;

  /// One thread for each of `count` items.
  static Grid covering(int64_t count, int threads = 256) {
    return {static_cast<unsigned>(ceil_div(count, threads)), threads};
  }
};

template <class... Parameters>
void launch_kernel(void (*kernel)(Parameters...), const Grid& grid, const Launch& launch,
                   std::decay_t<Parameters>... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  void* addresses[] = {static_cast<void*>(&arguments)...};
  check(start_kernel(kernel, grid.blocks, dim3(grid.threads), addresses, grid.shared_bytes, stream_of(launch),
                     traits().has_dependent_launch),
        "launching a kernel");
}

/// The most blocks in a grid's second and third dimensions.
constexpr int64_t kMaxGridHeight = 65535;

/// The rows of a tensor whose last stride is 1.
template <class T>
struct Rows {
  explicit Rows(const Tensor& tensor) : data(tensor.data<T>()), map(tensor ? tensor.row_map() : IndexMap({}, {})) {}
  __device__ T* operator[](int64_t row) const { return data + map(row); }

  T* data;
  IndexMap map;
};

/// The elements of a tensor of any strides, in row-major order.
template <class T>
struct Elements {
  explicit Elements(const Tensor& tensor) : data(tensor.data<T>()), map(tensor.element_map()) {}
  __device__ T& operator[](int64_t position) const { return data[map(position)]; }

  T* data;
  IndexMap map;
};

/// Likewise for integers of four or eight bytes.
struct Index {
  explicit Index(const Tensor& tensor)
      : data(tensor.data()), map(tensor.element_map()), is_wide(tensor.dtype == DType::kInt64) {}

  __device__ int64_t operator[](int64_t i) const {
    return is_wide ? static_cast<const int64_t*>(data)[map(i)] : static_cast<const int32_t*>(data)[map(i)];
  }

  __device__ void set(int64_t i, int64_t value) const {
    if (is_wide) {
      static_cast<int64_t*>(data)[map(i)] = value;
    } else {
      static_cast<int32_t*>(data)[map(i)] = static_cast<int32_t>(value);
    }
  }

  void* data;
  IndexMap map;
  bool is_wide;
};

}  // namespace tenon::cuda
