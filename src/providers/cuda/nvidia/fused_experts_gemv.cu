#include "providers/cuda/nvidia/few_choices.cuh"
#include "providers/cuda/nvidia/strips.cuh"

// fused_experts as two GEMVs in the frame of strips.cuh, for so few (token, expert) choices that sorting them would
// cost more than it saves. They sum K in the order of experts_mma_kernel. The parts of the down projection are a
// token's experts, so it also adds those up.
namespace tenon::cuda {
namespace {

using namespace strips;

constexpr int kRoundDepth = kRoundBytes / 2;
constexpr int kLeastThreads = 256;  // To copy the input.

template <class T>
struct Params {
  FewChoices<T> choices;
  Weights weights;
  Division division;
  const T* input;  ///< For each token, a row for each part.
  T* out;          ///< For each token, a row for each matrix.
  int64_t input_stride;
  int64_t out_stride;
  Activation activation;
  bool is_scaled;
};

/// Each part's row is padded with zeros to whole rounds. The block's warps divide among the parts, but for the last,
/// which may be routing.
template <class T>
__device__ void copy_input(const Params<T>& p) {
  constexpr int kAtOnce = 4;
  const int chunks = p.weights.row_bytes / kWideBytes;
  const int padded = round_up(p.weights.row_bytes, kRoundBytes) / kWideBytes;
  const int threads = p.division.parts > 1 ? kWarpSize : static_cast<int>(blockDim.x) - kWarpSize;
  const int part = p.division.parts > 1 ? warp_index() : static_cast<int>(threadIdx.x) < threads ? 0 : 1;
  const uint4* input = reinterpret_cast<const uint4*>(p.input + blockIdx.y * p.input_stride) + part * chunks;
  uint4* shared = &shared_storage<uint4>() + part * padded;
#pragma unroll 1
  for (int first = static_cast<int>(threadIdx.x) - part * threads; first < padded && part < p.division.parts;
       first += kAtOnce * threads) {
    uint4 words[kAtOnce] = {};
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (first + n * threads < chunks) words[n] = input[first + n * threads];
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (first + n * threads < padded) shared[first + n * threads] = words[n];
    }
  }
  __syncthreads();
}

/// Every column of the MMA is the one token.
template <class T>
__device__ void multiply_round(float (&sums)[4], const strips::Stream& stream, const T* input) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < kRoundDepth; k += 32) {
    uint32_t token[4];
    load_matrices<false>(token, input + k + lane / 8 * 8);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t weights[4];
      load_matrices<false>(weights, stream.chunk(lane % 16, k / 8 + 2 * half + lane / 16));
      mma<T>(sums, weights, token[2 * half], token[2 * half + 1]);
    }
  }
}

template <class T>
__global__ void __maxnreg__(72) experts_gemv_kernel(const __grid_constant__ Params<T> p) {
  const bool is_first = p.weights.gated;
  const auto token = static_cast<int>(blockIdx.y);
  const Share share = p.division.share(p.weights);
  // The first kernel waits before it lets the second start, so there only the activations need a wait.
  if (is_first) only_await_earlier_kernels();
  const int* experts = p.choices.share_experts(token);
  is_first ? copy_input(p) : __syncthreads();
  const int expert = share.exists ? experts[share.matrix + share.part] : -1;
  strips::Stream stream(p.weights, p.division, expert, share.strip, 0, expert >= 0 ? p.weights.row_bytes : 0);
  stream.fill();
  const float* weights = nullptr;
  if (p.is_scaled || !is_first) weights = p.choices.share_weights(token, /*records=*/!is_first && blockIdx.x == 0);
  if (is_first && p.is_scaled) __syncthreads();
  if (!is_first) {
    await_earlier_kernels();
    copy_input(p);
  }

  const T* input = &shared_storage<T>() + share.part * stream.rounds() * kRoundDepth;
  float sums[4] = {};
#pragma unroll 1
  for (int round = 0; round < stream.rounds(); ++round) {
    // The second kernel's first loads then arrive as this one's end.
    if (round == stream.rounds() / 4) start_next_kernel();
    stream.await_round();
    multiply_round(sums, stream, input + round * kRoundDepth);
    stream.release(round);
  }
  const float scale = p.is_scaled && expert >= 0 ? weights[share.matrix + share.part] : 1;
  const float result = add_parts(round_to<T>(scale * by_lane(sums[0], sums[2])), share, p.division.parts);
  write(p.out + token * p.out_stride + share.matrix * p.weights.columns, result, p.weights, share, p.activation);
}

template <class Op>
class GemvExperts : public Kernel<Op> {
 public:
  static constexpr std::string_view kName = "experts_gemv_kernel";

  static Refusal supports(const Op& args) {
    constexpr int kMostChoices = 24;
    constexpr int64_t kMostSize = 1 << 20;
    if (args.out.dtype == DType::kFloat32) return "is for float16 and bfloat16";
    if (args.topk_ids.numel() > kMostChoices) return text("is for at most {} choices of an expert", kMostChoices);
    if (args.w1.numel() == 0) return "needs weights";
    if (std::max(args.w2.shape[1], args.w2.shape[2]) > kMostSize) return "is too large";
    if (!have_wide_rows(args.hidden_states, args.w1, args.w2)) return "needs rows aligned to 16 bytes";
    if (Refusal refused = FewChoices<__half>::refusal(args, routing_of(args))) return refused;
    const Refusal refused = work_of(args, 0).refusal(kernel_for(args));
    return refused ? refused : work_of(args, 1).refusal(kernel_for(args));
  }

  explicit GemvExperts(const Op& args)
      : plans_{{kernel_for(args), work_of(args, 0)}, {kernel_for(args), work_of(args, 1)}} {
    // If it takes no more waves, each kernel shares its SM with the next, so that memory stays busy between them.
    const Plan first(kernel_for(args), work_of(args, 0, 128 << 10));
    const Plan second(kernel_for(args), work_of(args, 1, 80 << 10));
    if (traits().has_dependent_launch && first.fits_one_wave && second.fits_one_wave)
      plans_[0] = first, plans_[1] = second;
    this->workspace_bytes = args.topk_ids.numel() * args.w2.shape[2] * size_of(args.out.dtype);
  }

  void run(const Op& args, const Launch& launch) const {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      const FewChoices<T> choices(args, routing_of(args));
      const Activation activation = activation_named(args.activation);
      T* activations = reinterpret_cast<T*>(launch.workspace);
      const int64_t between = choices.count() * args.w2.shape[2];
      const bool scales_input = args.apply_router_weight_on_input;
      prefer(experts_gemv_kernel<T>, Carveout::kAll);
      launch_kernel(
          experts_gemv_kernel<T>, grid_of(plans_[0]), launch,
          {choices, Weights(args.w1, /*is_gated=*/true), plans_[0].division, args.hidden_states.template data<T>(),
           activations, args.hidden_states.strides[0], between, activation, scales_input});
      launch_kernel(experts_gemv_kernel<T>, grid_of(plans_[1]), launch,
                    {choices, Weights(args.w2, /*is_gated=*/false), plans_[1].division, activations,
                     args.out.template data<T>(), between, args.out.strides[0], activation, !scales_input});
    });
  }

 private:
  static KernelAddress kernel_for(const Op& args) {
    return args.out.dtype == DType::kFloat16 ? KernelAddress(experts_gemv_kernel<__half>)
                                             : experts_gemv_kernel<GPU_BFLOAT16>;
  }

  static Work work_of(const Op& args, int product, int most_bytes = kUsualBytes) {
    const Weights weights(product == 0 ? args.w1 : args.w2, /*is_gated=*/product == 0);
    const auto count = static_cast<int>(args.topk_ids.shape[1]);
    const int parts = product == 0 ? 1 : count;
    return {weights.strips * count / parts,
            static_cast<int>(args.out.shape[0]),
            parts,
            weights.row_bytes,
            parts * round_up(weights.row_bytes, kRoundBytes),
            /*spare_sms=*/0,
            most_bytes};
  }

  static Grid grid_of(const Plan& plan) {
    return {plan.grid.blocks, std::max(plan.grid.threads, kLeastThreads), plan.grid.shared_bytes};
  }

  Plan plans_[2];
};

}  // namespace

void add_fused_experts_gemv(Registry& registry) {
  registry.add_native<GemvExperts<ops::FusedExperts>, GemvExperts<ops::Routed<ops::FusedExperts>>>(kDevice);
}

}  // namespace tenon::cuda
