#include "ops/fused/mul_sigmoid.h"
#include "ops/tanh.h"
#include "providers/cuda/kernel.cuh"

// PyTorch's pointwise operators on floats. A thread computes 16 bytes if the rows are aligned, and else one element.
namespace tenon::cuda {
namespace {

struct Sigmoid {
  __device__ static float of(float x) { return 1 / (1 + expf(-x)); }
};

struct Tanh {
  __device__ static float of(float x) { return tanhf(x); }
};

/// `Factors` is as wide as P, or is one element that serves the whole of it.
template <class P, class Factors, class T = typename P::Element, class Other = typename Factors::Element>
__global__ void mul_kernel(Elements<T> out, Elements<T> input, Elements<Other> other, int64_t count, bool is_gate) {
  await_earlier_kernels();
  const int64_t i = thread_in_grid() * P::kSize;
  if (i >= count) return;
  P values = P::load(&input[i]);
  Factors factors = Factors::load(&other[i]);
  if (is_gate) {
#pragma unroll
    for (int j = 0; j < Factors::kSize; ++j) factors.set(j, Sigmoid::of(factors[j]));
  }
#pragma unroll
  for (int j = 0; j < P::kSize; ++j) values.set(j, values[j] * factors[j % Factors::kSize]);
  values.store(&out[i]);
}

void multiply(const ops::Mul& args, bool is_gate, const Launch& launch) {
  const Tensor input = args.input.broadcast_to(args.out.shape);
  const Tensor other = args.other.broadcast_to(args.out.shape);
  const bool is_wide = args.out.rank() > 0 && have_wide_rows(args.out, input);
  const bool has_wide_factors = is_wide && other.dtype == input.dtype && have_wide_rows(other);
  visit_pack(args.out.dtype, has_wide_factors || (is_wide && other.strides[-1] == 0), [&](auto pack) {
    using P = decltype(pack);
    using T = typename P::Element;
    const auto run_with = [&](auto factors) {
      using Factors = decltype(factors);
      launch_kernel(mul_kernel<P, Factors>, Grid::covering(args.out.numel() / P::kSize), launch, Elements<T>(args.out),
                    Elements<T>(input), Elements<typename Factors::Element>(other), args.out.numel(), is_gate);
    };
    if (has_wide_factors) return run_with(pack);
    other.dtype == DType::kFloat32 ? run_with(Pack<float, 1>()) : run_with(Pack<T, 1>());
  });
}

struct Mul : Kernel<ops::Mul> {
  static constexpr std::string_view kName = "mul_kernel";
  static void run(const Op& args, const Launch& launch) { multiply(args, /*is_gate=*/false, launch); }
};

struct MulSigmoid : Kernel<ops::MulSigmoid> {
  static constexpr std::string_view kName = "mul_kernel";
  static void run(const Op& args, const Launch& launch) {
    multiply({args.input, args.gate, args.input}, /*is_gate=*/true, launch);
  }
};

template <class P, class Function, class T = typename P::Element>
__global__ void unary_kernel(Elements<T> out, Elements<T> input, int64_t count) {
  await_earlier_kernels();
  const int64_t i = thread_in_grid() * P::kSize;
  if (i >= count) return;
  P values = P::load(&input[i]);
#pragma unroll
  for (int j = 0; j < P::kSize; ++j) values.set(j, Function::of(values[j]));
  values.store(&out[i]);
}

template <class Op, class Function>
struct Unary : Kernel<Op> {
  static constexpr std::string_view kName = "unary_kernel";

  static void run(const Op& args, const Launch& launch) {
    visit_pack(args.out.dtype, args.out.rank() > 0 && have_wide_rows(args.out, args.input), [&](auto pack) {
      using P = decltype(pack);
      using T = typename P::Element;
      launch_kernel(unary_kernel<P, Function>, Grid::covering(args.out.numel() / P::kSize), launch,
                    Elements<T>(args.out), Elements<T>(args.input), args.out.numel());
    });
  }
};

}  // namespace

void add_pointwise(Registry& registry) {
  registry.add_native<Mul, MulSigmoid, Unary<ops::Sigmoid, Sigmoid>, Unary<ops::Tanh, Tanh>>(kDevice);
}

}  // namespace tenon::cuda
