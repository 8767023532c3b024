#pragma once

#include "providers/cuda/norm.cuh"
#include "providers/cuda/nvidia/linear_mma.cuh"

// The residual add and RMSNorm that every block of add_norm_linear_kernel computes for itself. It has the bits of
// normalize_row, and is arranged for latency: short rows take one trip to memory, all together.
namespace tenon::cuda {

template <class T>
struct NormParams {
  Matrix<T> input;
  Matrix<T> residual;
  const T* weight;
  int size;
  float epsilon;
  bool adds_one;
  unsigned* readers;  ///< Zero between launches.
  unsigned blocks;
};

/// For a block of kNormThreads. The operator updates the input and the residual in place, yet every block
/// reads them. So each block counts itself done with reading, and the last one writes both.
template <class T, int kRows>
class FewRowsNorm {
 public:
  /// It need not wait for earlier kernels. `normalized` is in shared memory, with room for as many rows again.
  __device__ FewRowsNorm(const NormParams<T>& params, const Matrix<T>& normalized)
      : p_(params), normalized_(normalized), sums_(normalized[kRows], normalized.stride) {
    // Zeros fill up the product's last step.
    const int spare = p_.size + first_;
    for (int row = 0; row < kRows && spare < normalized.stride; ++row) P{}.store(normalized[row] + spare);
    // These were last used a whole step ago, so they have left the L2 cache.
    for (int i = first_; i < p_.size; i += kStride) prefetch_to_l2(p_.weight + i);
    if (threadIdx.x == 0) prefetch_to_l2(p_.readers);
  }

  /// The block synchronises, and then sees the normalised rows.
  __device__ void run() {
    __shared__ Pack<float, kWarps> of_warp[kRows];
    // A thread's first pack stays in registers, and the others wait in shared memory.
    Held<P> first_weight;
    Held<P> first_sums[kRows];
    float squares[kRows] = {};
    if (first_ < p_.size) {
      first_weight.load(p_.weight + first_);
      add(first_, first_sums, squares);
    }
#pragma unroll 1
    for (int i = first_ + kStride; i < p_.size; i += kStride) {
      Held<P> sums[kRows];
      add(i, sums, squares);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float sum = warp_reduce(squares[row], Sum());
      if (lane_index() == 0) of_warp[row].values[threadIdx.x / kWarpSize] = sum;
    }
    __syncthreads();
    // Nothing waits for the count until the product has been written.
    if (threadIdx.x == kNormThreads - 1) earlier_readers_ = atomicInc(p_.readers, p_.blocks - 1);

    float scales[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) scales[row] = scale_of(of_warp[row]);
    if (first_ < p_.size) normalize(first_, first_sums, first_weight.get(), scales);
#pragma unroll 1
    for (int i = first_ + kStride; i < p_.size; i += kStride) {
      Held<P> sums[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) sums[row].load(sums_[row] + i);
      normalize(i, sums, P::load(p_.weight + i), scales);
    }
    __syncthreads();
  }

  /// The warp that counted does it, in the last block to have read.
  __device__ void write_in_place() const {
    if (threadIdx.x / kWarpSize != kWarps - 1) return;
    if (__shfl_sync(kAllLanes, earlier_readers_, kWarpSize - 1) != p_.blocks - 1) return;
#pragma unroll 4
    for (int i = lane_index() * P::kSize; i < p_.size; i += kWarpSize * P::kSize) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        P::load(sums_[row] + i).store(p_.residual[row] + i);
        P::load(normalized_[row] + i).store(p_.input[row] + i);
      }
    }
  }

 private:
  using P = WidePack<T>;
  static constexpr int kWarps = kNormThreads / kWarpSize;
  static constexpr int kStride = kNormThreads * P::kSize;

  /// The loads are held as words. Those of a Pack would each be unpacked, and so awaited, before the next began.
  __device__ void add(int i, Held<P> (&sums)[kRows], float (&squares)[kRows]) const {
    Held<P> addends[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sums[row].load(p_.input[row] + i);
      addends[row].load(p_.residual[row] + i);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const P left = sums[row].get();
      const P right = addends[row].get();
      const auto pair = [&](int j) { return pack_pair<T>(left[j] + right[j], left[j + 1] + right[j + 1]); };
      sums[row].words = {pair(0), pair(2), pair(4), pair(6)};
      const P x = sums[row].get();
      x.store(sums_[row] + i);
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) squares[row] = fmaf(x[j], x[j], squares[row]);
    }
  }

  __device__ float scale_of(const Pack<float, kWarps> squares) const {
    float sum = squares[0];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) sum += squares[warp];
    return rsqrtf(sum / static_cast<float>(p_.size) + p_.epsilon);
  }

  __device__ void normalize(int i, const Held<P> (&sums)[kRows], const P w, const float (&scales)[kRows]) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      P x = sums[row].get();
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) x.set(j, x[j] * scales[row] * (p_.adds_one ? 1 + w[j] : w[j]));
      x.store(normalized_[row] + i);
    }
  }

  const NormParams<T>& p_;
  Matrix<T> normalized_;
  Matrix<T> sums_;
  int first_ = static_cast<int>(threadIdx.x) * P::kSize;
  unsigned earlier_readers_ = 0;
};

}  // namespace tenon::cuda
