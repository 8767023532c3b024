#include "providers/cuda/nvidia/quantized_gemv.cuh"
#include "providers/cuda/nvidia/quantized_providers.cuh"
#include "providers/cuda/tickets.h"

// Quantised products of one token, and 4-bit experts of a few, in the frame of strips.cuh. These are bound by latency,
// so there is no staging kernel: every block normalises and quantises the input itself. The order of summation is that
// of quantized_tile.cuh. A down projection of experts also adds up the token's experts.
namespace tenon::cuda::quantized::gemv {
namespace {

template <class T>
__device__ float weighted(float result, const Choice& choice, const Piece& piece) {
  return choice.expert >= 0 && piece.index == 0 ? round_to<T>(choice.weight * result) : 0;
}

template <class T, Format kFormat, Role kRole>
__global__ void __maxnreg__(96) quantized_gemv_kernel(const __grid_constant__ Params<T> p) {
  if constexpr (kHasWgmma || kFormat != Format::kFloat8) {
    const Product& product = p.product;
    const auto token = static_cast<int>(blockIdx.y);
    const Share share = p.division.share(p.weights);
    const Piece piece(p.layout, share);
    Stager<T, kFormat, kRole> stager(p);
    Choice choice{share.exists ? 0 : -1, 1};
    if constexpr (kRole == Role::kDense) {
      if (stager.has_norm() && blockIdx.x + 1 == gridDim.x) return stager.write_back();
      if (!product.has_immutable_weights) await_earlier_kernels();
    } else {
      // The first kernel waits before it lets the second start, so there only the activations need a wait.
      if (kRole == Role::kGatesAndUps) await_earlier_kernels_alone();
      const Choice* choices = p.choices->share(token, /*records=*/kRole == Role::kGatesAndUps && blockIdx.x == 0);
      kRole == Role::kGatesAndUps ? stager.stage() : __syncthreads();
      if (share.exists) choice = choices[share.matrix + piece.chain];
    }
    PieceProduct<T, kFormat, kRole> own(p, share, piece, choice.expert);
    const int row = p.weights.row(share.strip, lane_index() % kStripRows);
    const float scale = kFormat == Format::kFloat8 && product.scales_totals ? product.scale_of_row(0, row) : 1;
    if constexpr (kRole != Role::kGatesAndUps) {
      await_earlier_kernels();
      stager.stage();
    }
    const float bias = kRole == Role::kDense && product.bias != nullptr ? product.bias_of<T>(row) : 0;

    float result = own.run();
    if (kRole == Role::kDowns) result = weighted<T>(result, choice, piece);
    if (kRole != Role::kGatesAndUps) result = add_parts(result, share, p.division.parts);
    if (kRole != Role::kDowns) result = fmaf(result, scale, bias);
    T* out = reinterpret_cast<T*>(product.out) + token * product.out_stride + share.matrix * product.columns;
    write(out, result, p.weights, share, product.activation);
  }
}

/// One launch. `count` is the experts of a token.
template <Role kRole>
class Gemv {
 public:
  static Refusal refusal(const ProductCall& call, int count) {
    const ops::QuantizedMatrix& matrix = call.matrix;
    if (call.has_float8_input() && !traits().has_wgmma) return "needs Hopper for float8";
    if (Refusal refused = refusal_for_wgmma(call)) return refused;
    if (matrix.perm) return "needs columns that are not permuted";
    if (matrix.depth() % kStepDepth != 0 || call.out.shape[1] % 8 != 0) {
      return text("needs multiples of {} inputs and 8 outputs", kStepDepth);
    }
    if (call.norm.residual && matrix.depth() > kMostWarps * kWarpSize * kNormedPacks * kPackSize)
      return "normalises only shorter rows";
    return work_of(call, count, 1, layout_of(call, count, 1)).refusal(kernel_for(call));
  }

  Gemv(const ProductCall& call, int count, int tokens)
      : layout_(layout_of(call, count, 1)), plan_(kernel_for(call), work_of(call, count, tokens, layout_)) {
    for (int pieces = 2, chains = layout_.parts; chains * pieces <= kUsualWarps; ++pieces) {
      const Layout layout = layout_of(call, count, pieces);
      const Plan plan(kernel_for(call), work_of(call, count, tokens, layout));
      if (plan.fits_one_wave && plan.grid.threads <= kUsualWarps * kWarpSize) layout_ = layout, plan_ = plan;
    }
    // Two usual blocks lack the registers to share an SM, so they spread over all. The down projection's are smaller,
    // and start beside those of the gates.
    const int least_warps = kRole == Role::kDowns ? FewChoices<__half>::kMostCount : kUsualWarps;
    const int for_norm = call.norm.residual ? layout_.steps * kStepLanes / kNormedPacks : 0;
    plan_.grid.threads = round_up(std::max({plan_.grid.threads, for_norm, least_warps * kWarpSize}), kWarpgroupSize);
    if (call.norm.residual) readers_.emplace(1), ++plan_.grid.blocks.x;
  }

  void run(const ProductCall& call, const Launch& launch, const ops::FusedExperts* experts = nullptr,
           const ops::SoftmaxRouting& routing = {}) const {
    visit_kernel(call, [&](auto element, auto kernel) {
      using T = decltype(element);
      Params<T> params{Product(call, {}, nullptr, /*splits=*/false),
                       Weights(call.matrix.values, call.gating.has_value()),
                       plan_.division,
                       layout_,
                       call.input.data<T>(),
                       call.input.strides[0],
                       NormParams<T>(call.norm),
                       readers_ ? readers_->data() : nullptr,
                       call.scaling.value_or(ops::Fp8Scaling{}),
                       {}};
      params.product.scales_totals = call.has_float8_input() && call.matrix.groups() == 1;
      if (kRole != Role::kDense) {
        params.choices.emplace(*experts, routing);
        // The activations have a row for each choice.
        (kRole == Role::kDowns ? params.input_stride : params.product.out_stride) *= params.choices->count();
      }
      prefer(kernel, Carveout::kAll);
      launch_kernel(kernel, plan_.grid, launch, params);
    });
  }

 private:
  /// Of shared memory. The two kernels of experts share an SM, so that the second loads while the first runs.
  static constexpr int kMostBytes = kRole == Role::kDense ? kUsualBytes : (kRole == Role::kDowns ? 104 : 118) << 10;

  template <class Visitor>
  static void visit_kernel(const ProductCall& call, const Visitor& visitor) {
    if constexpr (kRole == Role::kDense) {
      if (call.has_float8_input())
        return visitor(GPU_BFLOAT16(), quantized_gemv_kernel<GPU_BFLOAT16, Format::kFloat8, kRole>);
    }
    visit_half_type(call.out.dtype, [&](auto element) {
      visitor(element, quantized_gemv_kernel<decltype(element), Format::kInt4, kRole>);
    });
  }

  static KernelAddress kernel_for(const ProductCall& call) {
    std::optional<KernelAddress> address;
    visit_kernel(call, [&](auto /*element*/, auto kernel) { address = kernel; });
    return *address;
  }

  static Layout layout_of(const ProductCall& call, int count, int pieces) {
    const Spans spans = spans_for(call);
    const int rows = kRole == Role::kDowns ? count : 1;
    return {format_of(call.matrix), rows * spans.count, spans.steps, rows * call.steps(), pieces};
  }

  static Work work_of(const ProductCall& call, int count, int tokens, const Layout& layout) {
    const auto strips = static_cast<int>(ceil_div(call.matrix.rows(), kStripRows));
    return {strips * (kRole == Role::kGatesAndUps ? count : 1),
            tokens,
            layout.parts,
            layout.piece_steps * row_bytes(format_of(call.matrix)),
            layout.bytes,
            /*spare_sms=*/call.norm.residual ? 1 : 0,
            kMostBytes};
  }

  Layout layout_;
  Plan plan_;
  std::optional<Tickets> readers_;
};

constexpr std::string_view kGemvName = "quantized_gemv_kernel";

template <class Op>
class DenseGemv : public Kernel<Op> {
 public:
  static constexpr std::string_view kName = kGemvName;

  static Refusal supports(const Op& args) {
    const ProductCall call = call_of(args);
    if (args.out.shape[0] != 1) return "is for one row";
    return Gemv<Role::kDense>::refusal(call, 1);
  }

  explicit DenseGemv(const Op& args) : gemv_(call_of(args), 1, 1) {}

  void run(const Op& args, const Launch& launch) const { gemv_.run(call_of(args), launch); }

 private:
  Gemv<Role::kDense> gemv_;
};

template <class Op>
class ExpertGemvs : public Kernel<Op> {
 public:
  static constexpr std::string_view kName = kGemvName;

  static Refusal supports(const Op& args) {
    if (!has_few_choices(args) || args.out.shape[0] > kMaxGridHeight) return "is for a few tokens";
    // In float8, it takes longer for every block to quantise all the activations than it does for a kernel to stage
    // them.
    if (args.use_fp8_w8a8) return "is for 4-bit weights";
    if (Refusal refused = FewChoices<__half>::refusal(args.outline(), routing_of(args))) return refused;
    const Refusal refused = Gemv<Role::kGatesAndUps>::refusal(call_of(args, 0), count_of(args));
    return refused ? refused : Gemv<Role::kDowns>::refusal(call_of(args, 1), count_of(args));
  }

  explicit ExpertGemvs(const Op& args)
      : gates_and_ups_(call_of(args, 0), count_of(args), static_cast<int>(args.out.shape[0])),
        downs_(call_of(args, 1), count_of(args), static_cast<int>(args.out.shape[0])) {
    this->workspace_bytes = call_of(args, 0).out.bytes();
  }

  void run(const Op& args, const Launch& launch) const {
    const ops::FusedExperts outline = args.outline();
    gates_and_ups_.run(call_of(args, 0, launch.workspace), launch, &outline, routing_of(args));
    ProductCall downs = call_of(args, 1, launch.workspace);
    downs.out = args.out;
    downs_.run(downs, launch, &outline, routing_of(args));
  }

 private:
  static int count_of(const Op& args) { return static_cast<int>(args.topk_ids.shape[1]); }

  Gemv<Role::kGatesAndUps> gates_and_ups_;
  Gemv<Role::kDowns> downs_;
};

}  // namespace
}  // namespace tenon::cuda::quantized::gemv

namespace tenon::cuda {

void add_quantized_gemv(Registry& registry) {
  using namespace quantized::gemv;
  registry.add_native<DenseGemv<ops::QuantizedProjection>, DenseGemv<ops::WeightOnlyLinear>,
                      ExpertGemvs<ops::QuantizedExperts>, ExpertGemvs<ops::Routed<ops::QuantizedExperts>>>(kDevice);
}

}  // namespace tenon::cuda
