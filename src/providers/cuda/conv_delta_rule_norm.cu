#include "providers/cuda/conv_delta_rule_norm.cuh"

// A decode step of Gated DeltaNet, with one block for each head.
namespace tenon::cuda {
namespace {

using namespace linear_attention;

struct OneBlock {
  static constexpr int kBlocks = 1;
  static constexpr bool kIsDynamic = false;

  template <class T>
  __device__ static SharedToken<T>* shared_tokens() {
    __shared__ SharedToken<T> tokens[kTokensAtOnce];
    return tokens;
  }

  __device__ static void meet() { __syncthreads(); }
  __device__ static const float* in_block(int /*rank*/, const float* shared) { return shared; }
};

struct ConvDeltaRuleNorm : DecodeKernel {
  using DecodeKernel::DecodeKernel;

  void run(const Op& args, const Launch& launch) const {
    visit_float_type(args.x.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(conv_delta_rule_norm_kernel<T, OneBlock>, grid<T, OneBlock>(args), launch, params<T>(args));
    });
  }
};

}  // namespace

void add_conv_delta_rule_norm(Registry& registry) { registry.add_native<ConvDeltaRuleNorm>(kDevice); }

}  // namespace tenon::cuda
