#pragma once

#include "providers/cuda/nvidia/few_choices.cuh"
#include "providers/cuda/nvidia/quantized_input.cuh"
#include "providers/cuda/nvidia/quantized_wgmma.cuh"
#include "providers/cuda/nvidia/strips.cuh"

// How a block of quantized_gemv_kernel stages its input, and how its warps multiply.
namespace tenon::cuda::quantized::gemv {

using namespace strips;

constexpr int kPacks = 3;  // That a thread loads together.
constexpr int kUsualWarps = 12;

enum class Role : uint8_t { kDense, kGatesAndUps, kDowns };

/// Divides by multiplying, for numbers of steps.
struct Divisor {
  explicit Divisor(int value) : reciprocal(static_cast<unsigned>(ceil_div(int64_t{1} << 31, value))) {}
  __device__ int into(int number) const {
    return static_cast<int>(uint64_t{reciprocal} * static_cast<unsigned>(number) >> 31);
  }

  unsigned reciprocal;
};

/// How a strip's steps are divided among warps, and a block's shared memory before the rings.
///
/// A chain is the steps that one total adds up in order: a span, or one expert's. A warp alone is slow, so a chain may
/// be cut into pieces, each of which is a part of the strip. The later ones only leave their sums and scales in shared
/// memory, and the first one's warp continues the chain with those.
///
/// For 4-bit weights, the input is kept as a row. For float8 it is a swizzled tile with a row for each step of each
/// part, since the warps of a wgmma share its 8 columns. Each step's scale and magnitude follow.
struct Layout {
  Layout(Format format, int chains, int steps_in_chain, int all_steps, int most_pieces)
      : steps(all_steps),
        chain_steps(steps_in_chain),
        piece_steps(round_up(ceil_div(chain_steps, most_pieces), kRoundBytes / row_bytes(format))),
        pieces(ceil_div(chain_steps, piece_steps)),
        parts(chains * pieces) {
    while (1 << part_bits < parts) ++part_bits;
    // A round of 4-bit weights may go three steps past the last.
    scales_offset = format == Format::kInt4 ? (steps + 3) * kStepDepth * 2
                                            : round_up((piece_steps << part_bits) * kSwizzleBytes, kTileAlignment);
    terms_offset = scales_offset + round_up(2 * steps * static_cast<int>(sizeof(float)), kWideBytes);
    bytes = terms_offset +
            kUsualWarps / pieces * (pieces - 1) * piece_steps * kTermsInStep * static_cast<int>(sizeof(float4));
  }

  __device__ static std::byte* values() { return &shared_storage<std::byte>(); }
  __device__ float* scales() const { return reinterpret_cast<float*>(values() + scales_offset); }
  __device__ float* magnitudes() const { return scales() + steps; }

  /// For the later pieces of one of the block's chains, a sum and a scale of each of a thread's two rows.
  __device__ float4& terms(int chain, int step) const {
    const int place = (chain * (pieces - 1) - 1) * piece_steps + step;
    return reinterpret_cast<float4*>(values() + terms_offset)[place * kTermsInStep + lane_index() / 4];
  }

  __device__ int row_of(int part, int step_in_piece) const { return step_in_piece << part_bits | part; }
  __device__ int row_of(int step) const {
    const int chain = by_chain.into(step);
    const int in_chain = step - chain * chain_steps;
    const int piece = by_piece.into(in_chain);
    return row_of(chain * pieces + piece, in_chain - piece * piece_steps);
  }

  static constexpr int kTermsInStep = kStripRows / 2;

  int steps;
  int chain_steps;
  int piece_steps;
  int pieces;
  int parts;
  Divisor by_chain{chain_steps};
  Divisor by_piece{piece_steps};
  int part_bits = 0;
  int scales_offset;
  int terms_offset;
  int bytes;
};

template <class T>
struct Params {
  Product product;
  Weights weights;
  Division division;
  Layout layout;
  T* input;
  int64_t input_stride;
  NormParams<T> norm;
  unsigned* readers;  ///< Of a normed input. Zero between launches.
  ops::Fp8Scaling scaling;
  std::optional<FewChoices<T>> choices;
};

template <class T, Format kFormat, Role kRole>
class Stager {
 public:
  /// Loads the norm's weight.
  __device__ explicit Stager(const Params<T>& params) : p_(params) {
    if (!has_norm()) return;
    if (!p_.norm.is_immutable) await_earlier_kernels();
    load(norm_weights_, p_.norm.weight, 0);
  }

  __device__ bool has_norm() const { return kRole == Role::kDense && p_.norm.residual != nullptr; }

  /// The whole block must call it.
  __device__ void stage() {
    if (has_norm()) {
      WidePack<T> sums[kNormedPacks];
      normalize(sums);
      if (threadIdx.x == 0) atomicAdd(p_.readers, 1);
    }
    const bool is_scaled_by_row = kFormat == Format::kFloat8 && p_.scaling.groups == 1 && p_.scaling.fixed == nullptr;
    if (is_scaled_by_row) {
      for_each_pack([&](int pack, const Words& words) {
        const float greatest = warp_reduce<kStepLanes>(magnitude(words.get()), Max());
        if (pack < num_packs() && pack % kStepLanes == 0) p_.layout.magnitudes()[pack / kStepLanes] = greatest;
      });
      __syncthreads();
    }
    for_each_pack([&](int pack, const Words& words) {
      if constexpr (kFormat == Format::kFloat8) {
        store_float8(pack, words.get(), is_scaled_by_row);
      } else if (pack < num_packs()) {
        reinterpret_cast<uint4*>(Layout::values())[pack] = paired_for_nibbles(words.words);
      }
    });
    if constexpr (kFormat == Format::kFloat8) fence_async_proxy();
    __syncthreads();
  }

  /// The operator updates the input and the residual in place, yet every block reads them. So the grid has one more
  /// block, the last, which writes them once the others have counted themselves done.
  __device__ void write_back() {
    await_earlier_kernels();
    WidePack<T> sums[kNormedPacks];
    normalize(sums);
    if (threadIdx.x == 0) {
      volatile unsigned* readers = p_.readers;
      while (*readers != blockIdx.x) {
      }
      *readers = 0;
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kNormedPacks; ++n) {
      const int pack = own_pack(0, n);
      if (pack >= num_packs()) continue;
      sums[n].store(p_.norm.residual + pack * kPackSize);
      packs_[n].get().store(p_.input + pack * kPackSize);
    }
  }

 private:
  using Words = Held<WidePack<T>>;

  __device__ int num_packs() const { return p_.layout.steps * kStepLanes; }
  __device__ static int own_pack(int first, int n) { return first + static_cast<int>(n * blockDim.x + threadIdx.x); }

  template <int kCount>
  __device__ void load(Words (&packs)[kCount], const T* row, int first) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      packs[n] = {};
      if (own_pack(first, n) < num_packs()) packs[n].load(row + own_pack(first, n) * kPackSize);
    }
  }

  __device__ void normalize(WidePack<T> (&sums)[kNormedPacks]) {
    Words inputs[kNormedPacks];
    Words addends[kNormedPacks];
    load(inputs, p_.input, 0);
    load(addends, p_.norm.residual, 0);
#pragma unroll
    for (int n = 0; n < kNormedPacks; ++n) sums[n] = add_packs(inputs[n].get(), addends[n].get());
    const float scale = p_.norm.scale_for(sums, num_packs() * kPackSize);
#pragma unroll
    for (int n = 0; n < kNormedPacks; ++n) packs_[n].set(p_.norm.normalized(sums[n], scale, norm_weights_[n].get()));
  }

  /// Visits whole warps, so a pack may be past the end.
  template <class Visit>
  __device__ void for_each_pack(const Visit& visit) {
#pragma unroll 1
    for (int first = 0; first < num_packs(); first += kPacks * static_cast<int>(blockDim.x)) {
      if (!has_norm()) load(packs_, p_.input + blockIdx.y * p_.input_stride, first);
#pragma unroll
      for (int n = 0; n < kPacks; ++n) {
        if (own_pack(first, n) - lane_index() < num_packs()) visit(own_pack(first, n), packs_[n]);
      }
    }
  }

  __device__ void store_float8(int pack, const WidePack<T>& values, bool is_scaled_by_row) const {
    const int step = min(pack / kStepLanes, p_.layout.steps - 1);
    const int lane = pack % kStepLanes;
    float greatest = magnitude(values);
    if (is_scaled_by_row) {
#pragma unroll 1
      for (int i = lane; i < p_.layout.steps; i += kStepLanes) greatest = fmaxf(greatest, p_.layout.magnitudes()[i]);
    }
    const float scale = p_.scaling.scale_for(warp_reduce<kStepLanes>(greatest, Max()));
    if (pack >= num_packs()) return;
    const int row = p_.layout.row_of(step);
    reinterpret_cast<uint2*>(Layout::values() + swizzled(row, lane / 2))[lane % 2] = narrowed(values, scale);
    if (lane == 0) p_.layout.scales()[step] = scale;
  }

  const Params<T>& p_;
  Words norm_weights_[kNormedPacks];
  Words packs_[kPacks];
};

/// A warp's place among the chains.
struct Piece {
  __device__ Piece(const Layout& layout, const Share& share)
      : chain(share.part / layout.pieces),
        chain_in_block(warp_index() / layout.pieces),
        index(share.part % layout.pieces),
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

/// One warp's products. It starts to load its scales and weights when it is made.
template <class T, Format kFormat, Role kRole>
class PieceProduct {
 public:
  __device__ PieceProduct(const Params<T>& params, const Share& share, const Piece& piece, int expert)
      : p_(params),
        share_(share),
        piece_(piece),
        chain_steps_(expert >= 0 ? piece.chain_steps : 0),
        steps_(max(min(p_.layout.piece_steps, chain_steps_ - piece.first_step), 0)),
        scales_(p_.product, max(expert, 0), {own_row(0), own_row(1)}, weight_step(), kStepDepth),
        stream_(p_.weights, p_.division, expert, share.strip, weight_step() * row_bytes(kFormat),
                (weight_step() + steps_) * row_bytes(kFormat)) {}

  /// The first piece's warp gets the chain's total of the strip's row `lane % 16`, and the others 0. The whole block
  /// must call it.
  __device__ float run() {
    // All four warps of a warpgroup must issue each wgmma, if any has work.
    const int rounds = kFormat == Format::kInt4 ? stream_.rounds() : issues_ ? p_.layout.piece_steps / kRoundSteps : 0;
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      stream_.await_round();
      if constexpr (kFormat == Format::kInt4) {
        multiply_nibbles(round * kRoundSteps);
      } else {
        multiply_float8(round * kRoundSteps);
      }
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
  static constexpr int kRoundSteps = kRoundBytes / row_bytes(kFormat);
  static constexpr int kStepChunks = row_bytes(kFormat) / kWideBytes;

  __device__ static int first_in_warpgroup() { return warp_index() / kWarpgroupWarps * kWarpgroupWarps; }
  __device__ int weight_step() const { return kRole == Role::kDense ? piece_.input_step : piece_.first_step; }
  __device__ int own_row(int half) const { return p_.weights.row(share_.strip, 8 * half + lane_index() / 4); }

  __device__ void add(const float4& terms) {
    totals_[0] = fmaf(terms.x, terms.y, totals_[0]);
    totals_[1] = fmaf(terms.z, terms.w, totals_[1]);
  }

  /// `step` is in the piece.
  __device__ void add_or_leave(int step, const float4& terms) {
    if (step < steps_ && piece_.index == 0) add(terms);
    if (step < steps_ && piece_.index > 0 && lane_index() % 4 == 0)
      p_.layout.terms(piece_.chain_in_block, piece_.first_step + step) = terms;
  }

  /// Every column of the MMA is the one token.
  __device__ void multiply_nibbles(int first) {
    static_assert(kRoundSteps == GroupScales<T, kFormat>::kRound);
    scales_.start_round();
    const uint4* input =
        reinterpret_cast<const uint4*>(Layout::values()) + (piece_.input_step + first) * kStepLanes + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < kRoundSteps; ++i) {
      const NarrowFragments<T, kFormat> weights(
          [&](int row, int chunk) { return stream_.chunk(row, i * kStepChunks + chunk); });
      const RowScales of_rows = scales_.in_round(i);
      float sums[4] = {};
#pragma unroll
      for (int index = 0; index < kFragments; index += 2) {
        const uint4 token = input[i * kStepLanes + 2 * index];
        uint32_t fragment[4];
        weights.widen(fragment, index, of_rows);
        mma<T>(sums, fragment, token.x, token.y);
        weights.widen(fragment, index + 1, of_rows);
        mma<T>(sums, fragment, token.z, token.w);
      }
      add_or_leave(first + i, {sums[0], of_rows.scales[0], sums[2], of_rows.scales[1]});
    }
  }

  __device__ void multiply_float8(int first) {
    constexpr int kSlices = kStepChunks / 2;
    uint32_t weights[kRoundSteps * kSlices][4] = {};
    if (first < steps_) {
#pragma unroll
      for (int i = 0; i < kRoundSteps * kSlices; ++i) {
        load_matrices<false>(weights[i], stream_.chunk(lane_index() % 16, 2 * i + lane_index() / 16));
      }
    }
    float sums[kRoundSteps * 4];
    begin_products();
#pragma unroll
    for (int i = 0; i < kRoundSteps * kSlices; ++i) {
      const int step = i % kRoundSteps;
      const int slice = i / kRoundSteps;
      const SharedTile input(Layout::values() + p_.layout.row_of(leading_part_, first + step) / 8 * kTileAlignment);
      wgmma_float8_of_8(&sums[4 * step], weights[step * kSlices + slice], input + 32 * slice, slice > 0);
    }
    commit_products();
    RowScales of_rows[kRoundSteps];
    float of_token[kRoundSteps];
#pragma unroll
    for (int i = 0; i < kRoundSteps; ++i) {
      of_rows[i] = scales_.next();
      of_token[i] = p_.layout.scales()[min(piece_.input_step + first + i, p_.layout.steps - 1)];
    }
    await_products<0>();
    settle(sums);
#pragma unroll
    for (int i = 0; i < kRoundSteps; ++i) {
      const int column = p_.layout.row_of(share_.part, first + i) % 8;
      const auto own_sum = [&](int half) {
        return __shfl_sync(kAllLanes, column % 2 == 0 ? sums[4 * i + 2 * half] : sums[4 * i + 2 * half + 1], column / 2,
                           4);
      };
      add_or_leave(first + i,
                   {own_sum(0), of_rows[i].scales[0] * of_token[i], own_sum(1), of_rows[i].scales[1] * of_token[i]});
    }
  }

  /// As wgmma_float8, for 8 columns and with `a` in registers.
  __device__ static void wgmma_float8_of_8(float* d, const uint32_t (&a)[4], SharedTile b, bool accumulate) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %4, 0;"
        "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, {%5, %6, %7, %8}, %9, p, 1, 1; }"
        : TENON_OPERANDS_8
        : "r"(static_cast<int>(accumulate)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()));
  }

  const Params<T>& p_;
  const Share& share_;
  const Piece& piece_;
  bool issues_ = first_in_warpgroup() < p_.division.block_strips() * p_.division.parts;
  int leading_part_ = p_.division.parts > 8 ? first_in_warpgroup() : 0;  ///< So many parts are all of one strip.
  int chain_steps_;
  int steps_;
  GroupScales<T, kFormat> scales_;
  strips::Stream stream_;
  float totals_[2] = {};
};

}  // namespace tenon::cuda::quantized::gemv
