#include "ops/fused/norm_add_norm.h"
#include "ops/fused/rms_norm_pair.h"
#include "providers/cuda/norm.cuh"

// Several RMSNorms of a row in one kernel. A block takes a row, and each thread holds 16 bytes of it throughout.
namespace tenon::cuda {
namespace {

/// This thread's part of any row. Threads past its end hold zeros.
template <class T>
class RowPart {
 public:
  using P = WidePack<T>;

  __device__ RowPart(int size, float epsilon) : size_(size), epsilon_(epsilon) {}

  __device__ P load(const T* row) const { return row != nullptr && first_ < size_ ? P::load(row + first_) : P{}; }
  __device__ void store(const P& values, T* row) const {
    if (first_ < size_) values.store(row + first_);
  }

  /// The whole block must call it.
  __device__ float inverse_rms(const P& values) const {
    float squares = 0;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) squares = fmaf(values[j], values[j], squares);
    return rsqrtf(block_reduce(first_ < size_ ? squares : 0, Sum()) / static_cast<float>(size_) + epsilon_);
  }

  __device__ P normed(const P& values, const P& weights) const {
    return weighted(values, inverse_rms(values), weights);
  }

  __device__ static P weighted(P values, float scale, const P& weights) {
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) values.set(j, values[j] * scale * weights[j]);
    return values;
  }

  __device__ static P scaled(P values, float scale) {
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) values.set(j, values[j] * scale);
    return values;
  }

 private:
  int size_;
  float epsilon_;
  int first_ = static_cast<int>(threadIdx.x) * P::kSize;
};

template <class T>
struct ChainWeights {
  const T* of_input;
  const T* of_other;
  const T* of_block;
  const T* scale;
  const T* next;
};

template <class T>
__global__ void __launch_bounds__(kMaxBlockThreads)
    norm_add_norm_kernel(Rows<T> inputs, Rows<T> others, Rows<T> residuals, ChainWeights<T> weights, int size,
                         float epsilon) {
  const RowPart<T> part(size, epsilon);
  T* const input = inputs[blockIdx.x];
  T* const residual = residuals[blockIdx.x];
  const T* const other = others.data != nullptr ? others[blockIdx.x] : nullptr;
  await_earlier_kernels();
  auto x = part.load(input);
  auto sum = part.load(residual);
  const auto y = part.load(other);
  const auto input_weight = part.load(weights.of_input);
  const auto other_weight = part.load(weights.of_other);
  const auto weight = part.load(weights.of_block);
  const float scale = weights.scale != nullptr ? static_cast<float>(*weights.scale) : 1;
  if (other != nullptr) {
    x = part.normed(x, input_weight);
    x = add_packs(x, part.normed(y, other_weight));
  }
  const auto next_weight = part.load(weights.next);
  x = part.normed(x, weight);
  sum = RowPart<T>::scaled(add_packs(sum, x), scale);
  part.store(sum, residual);
  part.store(weights.next != nullptr ? part.normed(sum, next_weight) : x, input);
}

template <class T>
struct PairOutput {
  Rows<T> rows;
  const T* weight;
};

template <class T>
__global__ void __launch_bounds__(kMaxBlockThreads)
    rms_norm_pair_kernel(Rows<T> inputs, PairOutput<T> first, PairOutput<T> second, float first_scale, int size,
                         float epsilon) {
  using Part = RowPart<T>;
  const Part part(size, epsilon);
  await_earlier_kernels();
  const auto x = part.load(inputs[blockIdx.x]);
  const auto first_weight = part.load(first.weight);
  const auto second_weight = part.load(second.weight);
  const float scale = part.inverse_rms(x);
  part.store(Part::scaled(Part::weighted(x, scale, first_weight), first_scale), first.rows[blockIdx.x]);
  part.store(Part::weighted(x, scale, second_weight), second.rows[blockIdx.x]);
}

int64_t row_bytes(const Tensor& rows) { return rows.shape[-1] * size_of(rows.dtype); }

template <class... Tensors>
Refusal refusal_for_rows(const Tensor& input, const Tensors&... others) {
  constexpr int kMostBytes = kMaxBlockThreads * kWideBytes;
  if (row_bytes(input) == 0 || row_bytes(input) > kMostBytes) return text("is for rows of 1 to {} bytes", kMostBytes);
  return have_wide_rows(input, others...) ? Refusal() : "needs rows aligned to 16 bytes";
}

Grid grid_for(const Tensor& rows) {
  return {static_cast<unsigned>(rows.num_rows()), round_up(static_cast<int>(row_bytes(rows) / kWideBytes), kWarpSize)};
}

struct NormAddNorm : Kernel<ops::NormAddNorm> {
  static constexpr std::string_view kName = "norm_add_norm_kernel";

  static Refusal supports(const Op& args) {
    if (args.other && (!args.input_weight || !args.other_weight)) return "needs a weight for each norm";
    if (args.scale && (args.scale.numel() != 1 || args.scale.dtype != args.input.dtype)) {
      return "is for one scale of the input's dtype";
    }
    return refusal_for_rows(args.input, args.other, args.residual, args.input_weight, args.other_weight, args.weight,
                            args.next_weight);
  }

  static void run(const Op& args, const Launch& launch) {
    visit_float_type(args.input.dtype, [&](auto element) {
      using T = decltype(element);
      const ChainWeights<T> weights{args.input_weight.data<T>(), args.other_weight.data<T>(), args.weight.data<T>(),
                                    args.scale.data<T>(), args.next_weight.data<T>()};
      launch_kernel(norm_add_norm_kernel<T>, grid_for(args.input), launch, Rows<T>(args.input), Rows<T>(args.other),
                    Rows<T>(args.residual), weights, static_cast<int>(args.input.shape[-1]),
                    static_cast<float>(args.epsilon));
    });
  }
};

struct RmsNormPair : Kernel<ops::RmsNormPair> {
  static constexpr std::string_view kName = "rms_norm_pair_kernel";

  static Refusal supports(const Op& args) {
    return refusal_for_rows(args.input, args.first_weight, args.first, args.second_weight, args.second);
  }

  static void run(const Op& args, const Launch& launch) {
    visit_float_type(args.input.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(rms_norm_pair_kernel<T>, grid_for(args.input), launch, Rows<T>(args.input),
                    PairOutput<T>{Rows<T>(args.first), args.first_weight.data<T>()},
                    PairOutput<T>{Rows<T>(args.second), args.second_weight.data<T>()},
                    static_cast<float>(args.first_scale), static_cast<int>(args.input.shape[-1]),
                    static_cast<float>(args.epsilon));
    });
  }
};

}  // namespace

void add_norm_chains(Registry& registry) { registry.add_native<NormAddNorm, RmsNormPair>(kDevice); }

}  // namespace tenon::cuda
