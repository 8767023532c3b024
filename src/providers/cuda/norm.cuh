#pragma once

#include "ops/fused_add_rms_norm.h"
#include "providers/cuda/kernel.cuh"

namespace tenon::cuda {

/// A row's squares are summed by this many threads, or by as many as it has packs, which gives the same bits.
constexpr int kNormThreads = 256;

void add_and_normalize(const ops::FusedAddRmsNorm& args, bool adds_one, const Launch& launch);

template <class P>
__device__ P add_packs(P left, const P& right) {
#pragma unroll
  for (int j = 0; j < P::kSize; ++j) left.set(j, left[j] + right[j]);
  return left;
}

/// A vector held as 32-bit words. As 16-bit elements, the compiler would give it twice the registers.
template <class P>
struct Held {
  using Words = std::conditional_t<sizeof(P) == 16, uint4, std::conditional_t<sizeof(P) == 8, uint2, P>>;

  __device__ void load(const typename P::Element* source) { words = *reinterpret_cast<const Words*>(source); }
  __device__ void set(const P& pack) { memcpy(&words, &pack, sizeof words); }
  __device__ P get() const {
    P pack;
    memcpy(&pack, &words, sizeof pack);
    return pack;
  }

  Words words = {};
};

/// The sum of squares of a head that `kLanes` lanes hold, `x` from its first half and `y` from its second. Every vector
/// width sums in the same order, so the bits do not depend on the width that the batch size selects.
template <int kLanes, class P>
__device__ float sum_squares(const P& x, const P& y, bool active = true) {
  float sums[P::kSize / 2];
#pragma unroll
  for (int j = 0; j < P::kSize; j += 2) {
    const float squares = fmaf(x[j], x[j], x[j + 1] * x[j + 1]) + fmaf(y[j], y[j], y[j + 1] * y[j + 1]);
    sums[j / 2] = warp_reduce<kLanes>(active ? squares : 0, Sum());
  }
#pragma unroll
  for (int distance = P::kSize / 4; distance > 0; distance /= 2) {
#pragma unroll
    for (int j = 0; j < distance; ++j) sums[j] += sums[j + distance];
  }
  return sums[0];
}

/// The whole block writes rms_norm(input + residual) to `out`, and the rounded sum to `sum_out`.
/// `residual`, `sum_out` and `weight` may be null, and the rows may alias. `adds_one` makes it gemma_rms_norm.
template <class P, class T = typename P::Element>
__device__ void normalize_row(T* out, T* sum_out, const T* input, const T* residual, const T* weight, int size,
                              float epsilon, bool adds_one = false) {
  const int first = static_cast<int>(threadIdx.x) * P::kSize;
  const int step = static_cast<int>(blockDim.x) * P::kSize;
  // A thread's first pack stays in registers, so a short row costs one trip to memory. The rest waits in `out`.
  P first_x{};
  P first_weight{};
  if (weight != nullptr && first < size) first_weight = P::load(weight + first);
  float squares = 0;
  for (int i = first; i < size; i += step) {
    const P x = residual != nullptr ? add_packs(P::load(input + i), P::load(residual + i)) : P::load(input + i);
    if (sum_out != nullptr) x.store(sum_out + i);
    if (i == first) {
      first_x = x;
    } else {
      x.store(out + i);
    }
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) squares = fmaf(x[j], x[j], squares);
  }
  const float scale = rsqrtf(block_reduce(squares, Sum()) / static_cast<float>(size) + epsilon);
  for (int i = first; i < size; i += step) {
    P x = i == first ? first_x : P::load(out + i);
    const P w = i == first || weight == nullptr ? first_weight : P::load(weight + i);
#pragma unroll
    for (int j = 0; j < P::kSize; ++j)
      x.set(j, weight != nullptr ? x[j] * scale * (adds_one ? 1 + w[j] : w[j]) : x[j] * scale);
    x.store(out + i);
  }
}

}  // namespace tenon::cuda
