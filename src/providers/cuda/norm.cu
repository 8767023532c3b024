#include "ops/gemma_rms_norm.h"
#include "providers/cuda/norm.cuh"

// RMSNorm, with an optional residual add. A block normalises one row, and keeps it in registers if it fits.
namespace tenon::cuda {
namespace {

template <class P, class T = typename P::Element>
__global__ void rms_norm_kernel(Rows<T> out, Rows<T> input, Rows<T> residual, const T* weight, int size, float epsilon,
                                bool adds_one, bool /*immutable_weight*/) {
  await_earlier_kernels();
  T* sum = residual.data != nullptr ? residual[blockIdx.x] : nullptr;
  normalize_row<P>(out[blockIdx.x], sum, input[blockIdx.x], sum, weight, size, epsilon, adds_one);
}

/// normalize_row, to the bit, for a row that fits in `kPacks` for each thread, which loads them all at once.
template <class P, int kPacks, class T = typename P::Element>
__global__ void __launch_bounds__(kNormThreads)
    rms_norm_kernel(Rows<T> out, Rows<T> input, Rows<T> residual, const T* weight, int size, float epsilon,
                    bool adds_one, bool immutable_weight) {
  T* results = out[blockIdx.x];
  const T* inputs = input[blockIdx.x];
  T* sums = residual.data != nullptr ? residual[blockIdx.x] : nullptr;
  const auto for_each_pack = [&](const auto& visit) {
#pragma unroll
    for (int n = 0; n < kPacks; ++n) {
      const int i = (n * kNormThreads + static_cast<int>(threadIdx.x)) * P::kSize;
      if (i < size) visit(n, i);
    }
  };
  Held<P> rows[kPacks];
  Held<P> addends[kPacks];
  Held<P> weights[kPacks];
  // A model's weight comes from memory, and the rows from the L2 cache, so it should not wait with them.
  if (immutable_weight) for_each_pack([&](int n, int i) { weights[n].load(weight + i); });
  await_earlier_kernels();
  for_each_pack([&](int n, int i) {
    rows[n].load(inputs + i);
    if (sums != nullptr) addends[n].load(sums + i);
    if (weight != nullptr && !immutable_weight) weights[n].load(weight + i);
  });
  float squares = 0;
  for_each_pack([&](int n, int i) {
    if (sums != nullptr) {
      rows[n].set(add_packs(rows[n].get(), addends[n].get()));
      rows[n].get().store(sums + i);
    }
    const P x = rows[n].get();
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) squares = fmaf(x[j], x[j], squares);
  });
  const float scale = rsqrtf(block_reduce(squares, Sum()) / static_cast<float>(size) + epsilon);
  for_each_pack([&](int n, int i) {
    P x = rows[n].get();
    const P w = weights[n].get();
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) x.set(j, x[j] * scale * (weight == nullptr ? 1 : (adds_one ? 1 + w[j] : w[j])));
    x.store(results + i);
  });
}

template <class P>
auto kernel_for(int size) {
  if constexpr (P::kSize > 1) {
    const int packs = ceil_div(size / P::kSize, kNormThreads);
    if (packs <= 1) return rms_norm_kernel<P, 1>;
    if (packs <= 2) return rms_norm_kernel<P, 2>;
    if (packs <= 4) return rms_norm_kernel<P, 4>;
  }
  return rms_norm_kernel<P>;
}

void normalize(const ops::RmsNorm& args, const Tensor& residual, bool adds_one, const Launch& launch) {
  const auto size = static_cast<int>(args.input.shape[-1]);
  visit_pack(args.out.dtype, have_wide_rows(args.out, args.input, args.weight, residual), [&](auto pack) {
    using P = decltype(pack);
    using T = typename P::Element;
    const int threads = std::clamp(round_up(size / P::kSize, kWarpSize), kWarpSize, kNormThreads);
    launch_kernel(kernel_for<P>(size), {static_cast<unsigned>(args.input.num_rows()), threads}, launch,
                  Rows<T>(args.out), Rows<T>(args.input), Rows<T>(residual), args.weight.data<T>(), size,
                  static_cast<float>(args.epsilon), adds_one, args.weight && args.weight.immutable);
  });
}

template <class Op>
struct Norm : Kernel<Op> {
  static constexpr std::string_view kName = "rms_norm_kernel";
  static void run(const Op& args, const Launch& launch) {
    normalize({args.out, args.input, args.weight, args.epsilon}, {}, Op::kAddsOne, launch);
  }
};

template <class Op>
struct AddAndNorm : Kernel<Op> {
  static constexpr std::string_view kName = "rms_norm_kernel";
  static void run(const Op& args, const Launch& launch) {
    normalize({args.input, args.input, args.weight, args.epsilon}, args.residual, Op::kAddsOne, launch);
  }
};

}  // namespace

void add_and_normalize(const ops::FusedAddRmsNorm& args, bool adds_one, const Launch& launch) {
  normalize({args.input, args.input, args.weight, args.epsilon}, args.residual, adds_one, launch);
}

void add_norm(Registry& registry) {
  registry.add_native<Norm<ops::RmsNorm>, Norm<ops::GemmaRmsNorm>, AddAndNorm<ops::FusedAddRmsNorm>,
                      AddAndNorm<ops::GemmaFusedAddRmsNorm>>(kDevice);
}

}  // namespace tenon::cuda
