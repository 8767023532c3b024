#include "providers/cuda/conv_delta_rule_norm.cuh"
#include "providers/cuda/nvidia/cluster.cuh"

// A decode step of Gated DeltaNet for so few sequences that it is bound by latency. A cluster takes each head, so that
// an SM loads, updates and stores only a quarter of a state. The bits are those of one block for each head.
namespace tenon::cuda {
namespace {

using namespace linear_attention;

struct Cluster {
  static constexpr int kBlocks = 4;
  static constexpr bool kIsDynamic = true;

  template <class T>
  __device__ static SharedToken<T>* shared_tokens() {
    extern __shared__ Quad memory[];
    return reinterpret_cast<SharedToken<T>*>(memory);
  }

  __device__ static void meet() {
    __syncwarp();
    if constexpr (kHasWgmma) meet_cluster();
  }

  __device__ static const float* in_block([[maybe_unused]] int rank, const float* shared) {
    if constexpr (kHasWgmma) shared = cuda::in_block(rank, shared);
    return shared;
  }
};

struct ClusterConvDeltaRuleNorm : DecodeKernel {
  static constexpr std::string_view kName = "conv_delta_rule_norm_kernel<Cluster>";

  using DecodeKernel::DecodeKernel;

  static Refusal supports(const Op& args) {
    if (args.x.dtype == DType::kFloat32) return "is for float16 and bfloat16";
    const int64_t blocks = args.state_indices.numel() * args.state.shape[1] * Cluster::kBlocks;
    return blocks > 0 && blocks <= 2 * int64_t{traits().multiprocessors} ? DecodeKernel::supports(args)
                                                                         : "is for a few heads";
  }

  void run(const Op& args, const Launch& launch) const {
    visit_half_type(args.x.dtype, [&](auto element) {
      using T = decltype(element);
      const auto kernel = conv_delta_rule_norm_kernel<T, Cluster>;
      prefer(kernel, Carveout::kAll);
      launch_clusters(kernel, grid<T, Cluster>(args), Cluster::kBlocks, launch, params<T>(args));
    });
  }
};

}  // namespace

void add_conv_delta_rule_norm_cluster(Registry& registry) { registry.add_native<ClusterConvDeltaRuleNorm>(kDevice); }

}  // namespace tenon::cuda
