#include "ops/fused_add_rms_norm.h"
#include "providers/cuda/norm.cuh"

namespace tenon::cuda {
namespace {

template <class P, class T = typename P::Element>
__global__ void rms_norm_kernel(Rows<T> out, Rows<T> input, Rows<T> residual, const T* weight, int size,
                                float epsilon) {
  await_earlier_kernels();
  T* sum = residual.data != nullptr ? residual[blockIdx.x] : nullptr;
  normalize_row<P>(out[blockIdx.x], sum, input[blockIdx.x], sum, weight, size, epsilon);
}

void normalize(const ops::RmsNorm& args, const Tensor& residual, const Launch& launch) {
  const auto size = static_cast<int>(args.input.shape[-1]);
  visit_pack(args.out.dtype, have_wide_rows(args.out, args.input, args.weight, residual), [&](auto pack) {
    using P = decltype(pack);
    using T = typename P::Element;
    const int threads = std::clamp(round_up(size / P::kSize, kWarpSize), kWarpSize, kNormThreads);
    launch_kernel(rms_norm_kernel<P>, {static_cast<unsigned>(args.input.num_rows()), threads}, launch,
                  Rows<T>(args.out), Rows<T>(args.input), Rows<T>(residual), args.weight.data<T>(), size,
                  static_cast<float>(args.epsilon));
  });
}

struct RmsNorm : Kernel<ops::RmsNorm> {
  static constexpr std::string_view kName = "rms_norm_kernel";
  static void run(const Op& args, const Launch& launch) { normalize(args, {}, launch); }
};

struct FusedAddRmsNorm : Kernel<ops::FusedAddRmsNorm> {
  static constexpr std::string_view kName = "rms_norm_kernel";
  static void run(const Op& args, const Launch& launch) {
    normalize({args.input, args.input, args.weight, args.epsilon}, args.residual, launch);
  }
};

}  // namespace

void add_norm(Registry& registry) { registry.add_native<RmsNorm, FusedAddRmsNorm>(kDevice); }

}  // namespace tenon::cuda
