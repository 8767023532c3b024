#pragma once

#include "providers/cuda/norm.cuh"
#include "providers/cuda/nvidia/ggml_slice.cuh"

// What happens to activations before a product with GGUF blocks: perhaps a residual add and RMSNorm, and then rounding
// to int8. The kernels are compiled for each format, so the dtype is a run-time value here.
namespace tenon::cuda {

template <class Visitor>
__device__ void with_float_type(DType dtype, const Visitor& visitor) {
  if (dtype == DType::kBFloat16) return visitor(__nv_bfloat16());
  dtype == DType::kFloat16 ? visitor(__half()) : visitor(float());
}

/// Rows of floats, with a last stride of 1.
struct FloatRows {
  FloatRows() = default;
  explicit FloatRows(const Tensor& rows)
      : data(rows.data()), stride_bytes(rows.strides[0] * size_of(rows.dtype)), is_wide(have_wide_rows(rows)) {}

  template <class T>
  __device__ T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * stride_bytes);
  }

  std::byte* data = nullptr;
  int64_t stride_bytes = 0;
  bool is_wide = false;
};

__device__ inline float max_or_nan(float a, [[maybe_unused]] float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
#endif
  return a;
}

/// Writes run number `run` of a row of `depth` activations into its slice. Runs beyond the row are zeros.
template <class T>
__device__ void round_run(Int8Slice& target, const T* row, bool is_wide, int depth, int run) {
  using P = WidePack<T>;
  float x[kRunDepth] = {};
  if (run * kRunDepth < depth && is_wide) {
#pragma unroll
    for (int i = 0; i < kRunDepth; i += P::kSize) {
      const P pack = P::load(row + run * kRunDepth + i);
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) x[i + j] = pack[j];
    }
  } else if (run * kRunDepth < depth) {
#pragma unroll
    for (int i = 0; i < kRunDepth; ++i) x[i] = static_cast<float>(row[run * kRunDepth + i]);
  }
  float largest[4] = {};
#pragma unroll
  for (int i = 0; i < kRunDepth; ++i) largest[i % 4] = max_or_nan(largest[i % 4], fabsf(x[i]));
  const ops::Int8Scale int8(max_or_nan(max_or_nan(largest[0], largest[1]), max_or_nan(largest[2], largest[3])));

  uint32_t words[kRunDepth / 4];
  int sum = 0;
#pragma unroll
  for (int i = 0; i < kRunDepth / 4; ++i) {
    const auto rounded = [&](int j) { return __float_as_uint(x[4 * i + j] * int8.inverse + kIntegerBias); };
    const uint32_t bytes =
        __byte_perm(__byte_perm(rounded(0), rounded(1), 0x40), __byte_perm(rounded(2), rounded(3), 0x40), 0x5410);
    words[i] = int8.inverse == 0 ? 0 : bytes;
    sum = __dp4a(static_cast<int>(words[i]), 0x01010101, sum);
  }
  const int within = run % kSliceRuns;
  reinterpret_cast<uint4*>(target.values)[2 * within] = {words[0], words[1], words[2], words[3]};
  reinterpret_cast<uint4*>(target.values)[2 * within + 1] = {words[4], words[5], words[6], words[7]};
  target.scales[within] = int8.scale;
  target.sums[within] = static_cast<float>(sum) * int8.scale;
}

/// A fused_add_rms_norm of the input in place, on wide rows.
struct InputNorm {
  /// For a block of kNormThreads.
  template <class T>
  __device__ void apply(T* out, T* sum_out, const T* input, int row, int depth) const {
    normalize_row<WidePack<T>>(out, sum_out, input, residual.row<T>(row), static_cast<const T*>(weight), depth, epsilon,
                               adds_one);
  }

  bool is_applied = false;
  FloatRows residual;
  const void* weight = nullptr;
  float epsilon = 0;
  bool adds_one = false;
};

}  // namespace tenon::cuda
