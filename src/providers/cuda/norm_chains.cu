#include "ops/fused/norm_add_norm.h"
#include "ops/fused/rms_norm_pair.h"
#include "providers/cuda/norm.cuh"

// Several RMSNorms of a row in one kernel. A block takes a row, and each thread holds 16 bytes of it throughout.
namespace tenon::cuda {
namespace {

/// Each norm has its own, which saves a barrier.
using WarpSums = float[kMaxBlockThreads / kWarpSize];
static_assert(kMaxBlockThreads <= kWarpSize * kWarpSize);

/// This thread's part of any row. Threads past its end hold zeros.
template <class T>
class RowPart {
 public:
  using P = WidePack<T>;

  __device__ RowPart(int size, float epsilon)
      : size_(size), inverse_size_(1 / static_cast<float>(size)), epsilon_(epsilon) {}

  __device__ Held<P> load(const T* row) const {
    Held<P> part;
    if (row != nullptr && first_ < size_) part.load(row + first_);
    return part;
  }

  __device__ void store(const P& values, T* row) const {
    if (first_ < size_) values.store(row + first_);
  }

  /// The whole block must call this, and then __syncthreads() before `inverse_rms`.
  __device__ static void sum_squares(const P& values, WarpSums& sums) {
    float squares = 0;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) squares = fmaf(values[j], values[j], squares);
    squares = warp_reduce(squares, Sum());
    if (threadIdx.x % kWarpSize == 0) sums[threadIdx.x / kWarpSize] = squares;
  }

  __device__ float inverse_rms(const WarpSums& sums) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    const float squares = warp_reduce(lane < blockDim.x / kWarpSize ? sums[lane] : 0, Sum());
    return rsqrtf(squares * inverse_size_ + epsilon_);
  }

  __device__ P normed(const P& values, const Held<P>& weights, WarpSums& sums) const {
    sum_squares(values, sums);
    __syncthreads();
    return weighted(values, inverse_rms(sums), weights);
  }

  __device__ static P weighted(P values, float scale, const Held<P>& weights) {
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) values.set(j, values[j] * scale * weights.get()[j]);
    return values;
  }

  __device__ static P scaled(P values, float scale) {
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) values.set(j, values[j] * scale);
    return values;
  }

 private:
  int size_;
  float inverse_size_;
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
  bool are_immutable;
};

template <class T>
__global__ void __launch_bounds__(kMaxBlockThreads)
    norm_add_norm_kernel(Rows<T> inputs, Rows<T> others, Rows<T> residuals, ChainWeights<T> weights, int size,
                         float epsilon) {
  using Part = RowPart<T>;
  __shared__ WarpSums sums[4];
  const Part part(size, epsilon);
  T* const input = inputs[blockIdx.x];
  T* const residual = residuals[blockIdx.x];
  const T* const other = others.data != nullptr ? others[blockIdx.x] : nullptr;
  if (!weights.are_immutable) await_earlier_kernels();
  const auto input_weight = part.load(weights.of_input);
  const auto other_weight = part.load(weights.of_other);
  const auto weight = part.load(weights.of_block);
  const auto next_weight = part.load(weights.next);
  const float scale = weights.scale != nullptr ? static_cast<float>(*weights.scale) : 1;
  await_earlier_kernels();
  auto x = part.load(input).get();
  const auto earlier = part.load(residual);
  if (other != nullptr) {
    const auto y = part.load(other).get();
    Part::sum_squares(x, sums[0]);
    Part::sum_squares(y, sums[1]);
    __syncthreads();
    x = add_packs(Part::weighted(x, part.inverse_rms(sums[0]), input_weight),
                  Part::weighted(y, part.inverse_rms(sums[1]), other_weight));
  }
  x = part.normed(x, weight, sums[2]);
  const auto sum = Part::scaled(add_packs(earlier.get(), x), scale);
  part.store(sum, residual);
  part.store(weights.next != nullptr ? part.normed(sum, next_weight, sums[3]) : x, input);
}

template <class T>
struct PairOutput {
  Rows<T> rows;
  const T* weight;
};

template <class T>
__global__ void __launch_bounds__(kMaxBlockThreads)
    rms_norm_pair_kernel(Rows<T> inputs, PairOutput<T> first, PairOutput<T> second, bool are_immutable,
                         float first_scale, int size, float epsilon) {
  using Part = RowPart<T>;
  const Part part(size, epsilon);
  __shared__ WarpSums sums;
  if (!are_immutable) await_earlier_kernels();
  const auto first_weight = part.load(first.weight);
  const auto second_weight = part.load(second.weight);
  await_earlier_kernels();
  const auto x = part.load(inputs[blockIdx.x]).get();
  Part::sum_squares(x, sums);
  __syncthreads();
  const float scale = part.inverse_rms(sums);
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

/// If so, a kernel loads them before it waits for earlier ones.
template <class... Tensors>
bool are_immutable(const Tensors&... weights) {
  return ((!weights || weights.immutable) && ...);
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
      const ChainWeights<T> weights{
          args.input_weight.data<T>(),
          args.other_weight.data<T>(),
          args.weight.data<T>(),
          args.scale.data<T>(),
          args.next_weight.data<T>(),
          are_immutable(args.input_weight, args.other_weight, args.weight, args.scale, args.next_weight)};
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
                    are_immutable(args.first_weight, args.second_weight), static_cast<float>(args.first_scale),
                    static_cast<int>(args.input.shape[-1]), static_cast<float>(args.epsilon));
    });
  }
};

}  // namespace

void add_norm_chains(Registry& registry) { registry.add_native<NormAddNorm, RmsNormPair>(kDevice); }

}  // namespace tenon::cuda
