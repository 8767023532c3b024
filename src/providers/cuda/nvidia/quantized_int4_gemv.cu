#include "providers/cuda/nvidia/quantized_gemv_call.cuh"

// 4-bit weights for one token, and for the experts of a few, in the frame of strips.cuh.
namespace tenon::cuda::quantized::gemv {
namespace {

constexpr int kUsualWarps = 12;
constexpr int kInputPacks = 5;  // With the usual warps, a row of 15,360.
constexpr int kStepBytes = row_bytes(Format::kInt4);
constexpr int kRoundSteps = kRoundBytes / kStepBytes;

/// How a strip's steps are divided among warps, and a block's shared memory before the rings.
///
/// A chain is the steps that one total adds up in order: a span, or one expert's. A warp alone is slow, so a chain may
/// be cut into pieces, each of which is a part of the strip. The later ones only leave their sums and scales in shared
/// memory, and the first one's warp continues the chain with those.
struct Layout {
  Layout(int chains, int steps_in_chain, int all_steps, int most_pieces)
      : steps(all_steps),
        chain_steps(steps_in_chain),
        piece_steps(round_up(ceil_div(chain_steps, most_pieces), kRoundSteps)),
        pieces(ceil_div(chain_steps, piece_steps)),
        parts(chains * pieces),
        terms_offset((steps + kRoundSteps - 1) * kStepDepth * 2),
        bytes(terms_offset +
              kUsualWarps / pieces * (pieces - 1) * piece_steps * kTermsInStep * static_cast<int>(sizeof(float4))) {}

  /// The input, which a round may read past.
  __device__ static std::byte* values() { return &shared_storage<std::byte>(); }

  /// For the later pieces of one of the block's chains, a sum and a scale of each of a thread's two rows.
  __device__ float4& terms(int chain, int step) const {
    const int place = (chain * (pieces - 1) - 1) * piece_steps + step;
    return reinterpret_cast<float4*>(values() + terms_offset)[place * kTermsInStep + lane_index() / 4];
  }

  static constexpr int kTermsInStep = kStripRows / 2;

  int steps;
  int chain_steps;
  int piece_steps;
  int pieces;
  int parts;
  int terms_offset;
  int bytes;
  Divisor by_pieces{pieces};
};

template <class T>
struct Params {
  Operands<T> operands;
  Division division;
  Layout layout;
  NextWeights next;
};

/// The whole block must call it, and synchronises.
template <class T, Role kRole>
__device__ void stage(Input<T, kRole, kInputPacks>& input) {
  input.normalize();
  input.for_each_pack([&](int pack, const auto& words) {
    if (pack < input.num_packs()) reinterpret_cast<uint4*>(Layout::values())[pack] = paired_for_nibbles(words.words);
  });
  __syncthreads();
}

/// A warp's place among the chains.
struct Piece {
  __device__ Piece(const Layout& layout, const Share& share)
      : chain(layout.by_pieces.into(share.part)),
        chain_in_block(layout.by_pieces.into(warp_index())),
        index(share.part - chain * layout.pieces),
        first_step(index * layout.piece_steps),
        input_step(chain * layout.chain_steps + first_step),
        chain_steps(min(layout.chain_steps, layout.steps - chain * layout.chain_steps)) {}

  int chain;  ///< In the strip.
  int chain_in_block;
  int index;
  int first_step;  ///< In the chain.
  int input_step;
  int chain_steps;
};

/// One warp's products. It starts to load its first scales and weights when it is made.
template <class T, Role kRole>
class PieceProduct {
 public:
  __device__ PieceProduct(const Params<T>& params, const Share& share, const Piece& piece, int expert)
      : p_(params),
        piece_(piece),
        chain_steps_(expert >= 0 ? piece.chain_steps : 0),
        steps_(max(min(p_.layout.piece_steps, chain_steps_ - piece.first_step), 0)),
        scales_(p_.operands.product, max(expert, 0), {row_of(share, 0), row_of(share, 1)}, weight_step(), kStepDepth),
        stream_(p_.operands.weights, p_.division, expert, share.strip, weight_step() * kStepBytes,
                (weight_step() + steps_) * kStepBytes) {}

  /// A dense product leaves this until it has asked for its input.
  __device__ void fill_ring() const { stream_.fill(); }

  /// The first piece's warp gets the chain's total of the strip's row `lane % 16`, and the others 0. The whole block
  /// must call it.
  __device__ float run() {
    scales_.start_round();
#pragma unroll 1
    for (int round = 0; round < stream_.rounds(); ++round) {
      stream_.await_round();
      const bool is_last = round + 1 == stream_.rounds();
      if (kRole == Role::kDense && is_last) p_.next.prefetch();
      const int first = round * kRoundSteps;
#pragma unroll 1
      for (int turn = 0; turn < min(kRoundSteps, steps_ - first); turn += 2) multiply_pair(first + turn, turn);
      if (is_last) break;
      scales_.start_round();  // An SM's loads come back in order, so the scales go before the next weights.
      stream_.release(round);
    }
    if (p_.layout.pieces > 1) __syncthreads();
#pragma unroll 4
    for (int step = p_.layout.piece_steps; step < (piece_.index == 0 ? chain_steps_ : 0); ++step) {
      add(p_.layout.terms(piece_.chain_in_block, step));
    }
    return by_lane(totals_[0], totals_[1]);
  }

 private:
  __device__ int weight_step() const { return kRole == Role::kDense ? piece_.input_step : piece_.first_step; }
  __device__ int row_of(const Share& share, int half) const {
    return p_.operands.weights.row(share.strip, 8 * half + lane_index() / 4);
  }

  __device__ void add(const float4& terms) {
    totals_[0] = fmaf(terms.x, terms.y, totals_[0]);
    totals_[1] = fmaf(terms.z, terms.w, totals_[1]);
  }

  /// Two steps, of which the first is `step` in the piece and `turn` in the round. Their chains of MMAs interleave, and
  /// there are no registers for more. Every column of the MMA is the one token.
  __device__ void multiply_pair(int step, int turn) {
    static_assert(kRoundSteps == GroupScales<T, Format::kInt4>::kRound);
    const uint4* input =
        reinterpret_cast<const uint4*>(Layout::values()) + (piece_.input_step + step) * kStepLanes + lane_index() % 4;
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const NarrowFragments<T, Format::kInt4> weights(kSlotBytes / 2, [&](int row, int chunk) {
        return stream_.chunk(row, (turn + i) * (kStepBytes / kWideBytes) + chunk);
      });
      const RowScales of_rows = scales_.in_round(turn + i);
#pragma unroll
      for (int index = 0; index < kFragments; index += 2) {
        const uint4 token = input[i * kStepLanes + 2 * index];
        uint32_t fragment[4];
        weights.widen(fragment, index, of_rows);
        mma<T>(sums[i], fragment, token.x, token.y);
        weights.widen(fragment, index + 1, of_rows);
        mma<T>(sums[i], fragment, token.z, token.w);
      }
    }
    piece_.index == 0 ? add_pair(sums, step, turn) : leave_pair(sums, step, turn);
  }

  __device__ void add_pair(const float (&sums)[2][4], int step, int turn) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const RowScales of_rows = scales_.in_round(turn + i);
      if (i == 0 || step + i < steps_) add({sums[i][0], of_rows.scales[0], sums[i][2], of_rows.scales[1]});
    }
  }

  /// A quad's lane leaves the step whose scales it holds.
  __device__ void leave_pair(const float (&sums)[2][4], int step, int turn) const {
    const int i = lane_index() % kRoundSteps - turn;
    if (i < 0 || i > 1 || step + i >= steps_) return;
    const RowScales& of_rows = scales_.own();
    p_.layout.terms(piece_.chain_in_block, piece_.first_step + step + i) = {
        i == 0 ? sums[0][0] : sums[1][0], of_rows.scales[0], i == 0 ? sums[0][2] : sums[1][2], of_rows.scales[1]};
  }

  const Params<T>& p_;
  const Piece& piece_;
  int chain_steps_;
  int steps_;
  GroupScales<T, Format::kInt4> scales_;
  strips::Stream stream_;
  float totals_[2] = {};
};

template <class T, Role kRole>
__global__ void __maxnreg__(96) int4_gemv_kernel(const __grid_constant__ Params<T> p) {
  const Product& product = p.operands.product;
  const Weights& weights = p.operands.weights;
  const Share share = kRole == Role::kGatesAndUps ? p.division.share(weights) : p.division.share();
  const Piece piece(p.layout, share);
  Input<T, kRole, kInputPacks> input(p.operands);
  const auto token = static_cast<int>(blockIdx.y);
  int expert = share.exists ? 0 : -1;
  if constexpr (kRole == Role::kDense) {
    if (input.writes_back()) return input.write_back();
    if (!product.has_immutable_weights) await_earlier_kernels();
  } else {
    // The first kernel waits before it lets the second start, so there only the activations need a wait.
    if (kRole == Role::kGatesAndUps) only_await_earlier_kernels();
    const int* experts = p.operands.choices->share_experts(token);
    if (kRole == Role::kGatesAndUps) input.start_loads();  // Any earlier, and registers would spill.
    kRole == Role::kGatesAndUps ? stage(input) : __syncthreads();
    if (share.exists) expert = experts[share.matrix + piece.chain];
  }
  PieceProduct<T, kRole> own(p, share, piece, expert);
  if (kRole != Role::kDense) own.fill_ring();
  if (kRole == Role::kGatesAndUps) start_next_kernel();  // Its loads then queue behind these.
  const float* router_weights =
      kRole == Role::kDowns ? p.operands.choices->share_weights(token, /*records=*/blockIdx.x == 0) : nullptr;
  if constexpr (kRole != Role::kGatesAndUps) {
    await_earlier_kernels();
    input.start_loads();
    if (kRole == Role::kDense) own.fill_ring();
    stage(input);
  }
  const int row = weights.row(share.strip, lane_index() % kStripRows);
  const float bias = kRole == Role::kDense && product.bias != nullptr ? product.bias_of<T>(row) : 0;

  float result = own.run();
  if (kRole == Role::kDowns)
    result = expert >= 0 && piece.index == 0 ? round_to<T>(router_weights[piece.chain] * result) : 0;
  if (kRole != Role::kGatesAndUps) result = add_parts(result, share, p.division.parts);
  write(p.operands.out(share.matrix), result + bias, weights, share, product.activation);
}

struct Named {
  static constexpr std::string_view kName = "int4_gemv_kernel";
};

template <Role kRole>
class Int4Gemv : public Named {
 public:
  static Refusal refusal(const ProductCall& call, int count) {
    if (format_of(call.matrix) != Format::kInt4) return "is for 4-bit weights";
    if (Refusal refused = refusal_for_gemv(call)) return refused;
    return work_of(call, count, 1, layout_of(call, count, 1)).refusal(kernel_for(call));
  }

  Int4Gemv(const ProductCall& call, int count, int tokens)
      : layout_(layout_of(call, count, 1)), plan_(kernel_for(call), work_of(call, count, tokens, layout_)) {
    for (int pieces = 2, chains = layout_.parts; chains * pieces <= kUsualWarps; ++pieces) {
      const Layout layout = layout_of(call, count, pieces);
      const Plan plan(kernel_for(call), work_of(call, count, tokens, layout));
      if (plan.fits_one_wave && plan.grid.threads <= kUsualWarps * kWarpSize) layout_ = layout, plan_ = plan;
    }
    // Two usual blocks lack the registers to share an SM, so they spread over all. The down projection's are smaller,
    // and start beside those of the gates.
    const int least_warps = kRole == Role::kDowns ? FewChoices<__half>::kMostCount : kUsualWarps;
    plan_.grid.threads =
        round_up(std::max({plan_.grid.threads, threads_for_norm(call), least_warps * kWarpSize}), kWarpgroupSize);
    if (call.norm.residual) readers_.emplace(1), ++plan_.grid.blocks.x;
  }

  void run(const ProductCall& call, const Launch& launch, const ops::FusedExperts* experts,
           const ops::SoftmaxRouting& routing) const {
    visit_half_type(call.out.dtype, [&](auto element) {
      using T = decltype(element);
      prefer(int4_gemv_kernel<T, kRole>, Carveout::kAll);
      launch_kernel(int4_gemv_kernel<T, kRole>, plan_.grid, launch,
                    {Operands<T>(call, kRole, readers_, experts, routing), plan_.division, layout_,
                     next_weights(call, plan_.grid, launch, traits().l2_bytes / 4)});
    });
  }

 private:
  /// Of shared memory. The two kernels of experts share an SM, so that the second loads while the first runs.
  static constexpr int kMostBytes = kRole == Role::kDense ? kUsualBytes : (kRole == Role::kDowns ? 104 : 118) << 10;

  static KernelAddress kernel_for(const ProductCall& call) {
    return call.out.dtype == DType::kFloat16 ? KernelAddress(int4_gemv_kernel<__half, kRole>)
                                             : int4_gemv_kernel<GPU_BFLOAT16, kRole>;
  }

  static Layout layout_of(const ProductCall& call, int count, int pieces) {
    const Spans spans = spans_for(call);
    const int rows = kRole == Role::kDowns ? count : 1;
    return {rows * spans.count, spans.steps, rows * call.steps(), pieces};
  }

  static Work work_of(const ProductCall& call, int count, int tokens, const Layout& layout) {
    const auto strips = static_cast<int>(ceil_div(call.matrix.rows(), kStripRows));
    return {strips * (kRole == Role::kGatesAndUps ? count : 1),
            tokens,
            layout.parts,
            layout.piece_steps * kStepBytes,
            layout.bytes,
            /*spare_sms=*/call.norm.residual ? 1 : 0,
            kMostBytes};
  }

  Layout layout_;
  Plan plan_;
  std::optional<Tickets> readers_;
};

}  // namespace
}  // namespace tenon::cuda::quantized::gemv

namespace tenon::cuda {

void add_quantized_int4_gemv(Registry& registry) {
  using namespace quantized::gemv;
  registry.add_native<DenseGemv<ops::QuantizedProjection, Int4Gemv>, DenseGemv<ops::WeightOnlyLinear, Int4Gemv>,
                      ExpertGemvs<ops::QuantizedExperts, Int4Gemv>,
                      ExpertGemvs<ops::Routed<ops::QuantizedExperts>, Int4Gemv>>(kDevice);
}

}  // namespace tenon::cuda
