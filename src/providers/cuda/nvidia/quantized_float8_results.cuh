#pragma once

#include "providers/cuda/nvidia/gated_pair.cuh"
#include "providers/cuda/nvidia/quad_transpose.cuh"
#include "providers/cuda/nvidia/quantized_input.cuh"
#include "providers/cuda/nvidia/quantized_wgmma.cuh"

// The epilogue of float8_tiles_kernel, straight from registers. A quad holds two tokens, and a lane has two of each
// 8 columns. The lanes trade them, so that each stores 16 bytes.
namespace tenon::cuda::quantized {

constexpr StagedLayout kFloat8Layout = hopper_layout(Format::kFloat8, kWideTokens);
constexpr int kValuesBytes = kFloat8Layout.values_bytes();
constexpr int kSums = kTileRows / 2;  ///< Of a thread, in a panel.

/// In shared memory.
template <int kPanels>
struct alignas(kWideBytes) EpilogueOperands {
  float2 scales_and_biases[kPanels][kTileRows];
  int rows[kWideTokens];  ///< Of the output, or -1.
  float row_scales[kWideTokens];
};

/// The tensor cores wait for the epilogue. So the usual call, with nothing to scale or add and no activation but SiLU,
/// has code of its own (kIsPlain).
template <int kPanels, bool kGated, bool kIsPlain>
class Float8Results {
 public:
  using T = GPU_BFLOAT16;

  /// `token` is the first of the thread's two, which are 8 apart.
  __device__ Float8Results(const Product& product, const EpilogueOperands<kPanels>& operands,
                           const float (&totals)[kPanels][kSums], int token)
      : p_(product),
        operands_(operands),
        totals_(totals),
        token_(token),
        rows_{operands.rows[token], operands.rows[token + 8]},
        row_scales_{operands.row_scales[token], operands.row_scales[token + 8]} {}

  __device__ void write(const Task& task) const {
#pragma unroll
    for (int first = 0; first < kPanels * kColumns; first += 32) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 chunk = transposed_in_quad(four_pairs(first, half));
        const int column = task.weight_tile * kColumns + first + 8 * quad_lane();
        if (rows_[half] >= 0 && column < p_.columns) {
          *reinterpret_cast<uint4*>(reinterpret_cast<T*>(p_.out) + rows_[half] * p_.out_stride + column) = chunk;
        }
      }
    }
  }

  /// Quantises the tile as one group, and writes it as a record of the next product, with the bits of stage_input.
  __device__ void stage(std::byte* record, const ops::Fp8Scaling& scaling) const {
    static_assert(kPanels * kColumns == kStepDepth);
    constexpr int kPacks = kStepDepth / 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      WidePack<T> packs[kPacks];
      float greatest = 0;
#pragma unroll
      for (int n = 0; n < kPacks; ++n) {
        const uint4 pairs = four_pairs(32 * n, half);
        memcpy(&packs[n], &pairs, sizeof pairs);
        greatest = fmaxf(greatest, magnitude(packs[n]));
      }
      const float scale = scaling.scale_for_magnitude(warp_reduce<4>(greatest, Max()));
      const int token = token_ + 8 * half;
#pragma unroll
      for (int n = 0; n < kPacks; n += 2) {
        const uint2 low = narrowed</*kMayOverflow=*/false>(packs[n], scale);
        const uint2 high = narrowed</*kMayOverflow=*/false>(packs[n + 1], scale);
        const uint4 of_lanes = transposed_in_quad({low.x, low.y, high.x, high.y});
        const uint4 chunk = {lows(of_lanes.x, of_lanes.y), lows(of_lanes.z, of_lanes.w), highs(of_lanes.x, of_lanes.y),
                             highs(of_lanes.z, of_lanes.w)};
        if (rows_[half] >= 0) *reinterpret_cast<uint4*>(record + swizzled(token, 2 * n + quad_lane())) = chunk;
      }
      if (rows_[half] >= 0 && quad_lane() == 0) {
        reinterpret_cast<float*>(record + kValuesBytes)[token] = scale;
      }
    }
  }

 private:
  static constexpr int kColumns = kGated ? kHalfRows : kTileRows;  ///< Of the output, in a panel.

  __device__ static int quad_lane() { return lane_index() % 4; }

  /// The lane's two sums among the panel's 8 rows of weights from `row`, as T.
  __device__ uint32_t pair_at(int panel, int row, int half) const {
    const float* pair = &totals_[panel][row / 2 + 2 * half];
    if (kIsPlain) return pack_pair<T>(pair[0], pair[1]);
    const float4 terms = reinterpret_cast<const float4*>(operands_.scales_and_biases[panel] + row)[quad_lane()];
    return pack_pair<T>(fmaf(pair[0], row_scales_[half] * terms.x, terms.y),
                        fmaf(pair[1], row_scales_[half] * terms.z, terms.w));
  }

  /// The lane's results among the tile's 32 columns from `first`.
  __device__ uint4 four_pairs(int first, int half) const {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first % kColumns + 8 * i;
      pairs[i] = pair_at(first / kColumns, row, half);
      if constexpr (kGated) {
        pairs[i] = gated_pair<T>(kIsPlain ? Activation::kSilu : p_.activation, pairs[i],
                                 pair_at(first / kColumns, row + kHalfRows, half));
      }
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  const Product& p_;
  const EpilogueOperands<kPanels>& operands_;
  const float (&totals_)[kPanels][kSums];
  int token_;
  int rows_[2];
  float row_scales_[2];
};

}  // namespace tenon::cuda::quantized
