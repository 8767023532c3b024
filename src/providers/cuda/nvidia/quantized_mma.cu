#include "providers/cuda/nvidia/quantized_providers.cuh"
#include "providers/cuda/tickets.h"

// Quantised products on mma.sync, for every format and every card from Ampere on. A cp.async pipeline brings the
// stages. A float8 input is widened when it is staged, so the card needs no float8 instructions. With split-K, the
// blocks leave their totals in the workspace, and the last to arrive writes the tile.
namespace tenon::cuda::quantized {
namespace {

constexpr int kRingBytes = 99 << 10;  // What the smallest cards allow.

__host__ __device__ constexpr StagedLayout layout_for(Format format, int tile_tokens, bool has_scales) {
  return {format == Format::kInt4 ? Staging::kForNibbles : Staging::kForBytes, tile_tokens, has_scales};
}

struct Params {
  Product product;
  const std::byte* weights;
  int64_t expert_stride;  ///< In bytes, as are the next two.
  int64_t row_stride;
  int row_length;
  bool has_token_scales;
  float* partial_totals;
  unsigned* tickets;
};

template <class T, Format kFormat, int kTokens>
class Block {
 public:
  static constexpr int kStageBytes = stage_bytes(kFormat, layout_for(kFormat, kTokens, kFormat == Format::kFloat8));
  // With few tokens, two blocks fit an SM.
  static constexpr int kStages = std::clamp(kRingBytes / (kTokens > kLeastTileTokens ? 1 : 2) / kStageBytes, 3, 4);
  static constexpr int kSharedBytes = std::max(kStages * kStageBytes, totals_bytes(kTokens));

  __device__ Block(const Params& params, const Task& task) : params_(params), p_(params.product), task_(task) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rows_[pass] = params.weights + task.tile.expert * params.expert_stride +
                    p_.weight_row(task, loaded_row(pass)) * params.row_stride;
    }
  }

  __device__ void run() const {
    const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
    const int row = 16 * warp + lane_index() / 4;
    if (!p_.has_immutable_weights) await_earlier_kernels();
    GroupScales<T, kFormat> scales(p_, task_, {row, row + 8}, p_.has_fine_groups ? kFineGroup : kStepDepth);
    for (int step = task_.first_step; step < task_.first_step + kStages - 1; ++step) load_weights(step);
    await_earlier_kernels();
    for (int step = task_.first_step; step < task_.first_step + kStages - 1; ++step) load_input(step);

    Totals<kTokens> totals;
    for (int step = task_.first_step; step < task_.end_step;) {
      Totals<kTokens> of_span;
      for (const int end = min(step + p_.spans.steps, task_.end_step); step < end; ++step) {
        await_copy_groups<kStages - 2>();
        __syncthreads();  // This stage has arrived, and every warp is done with the one before it.
        load_weights(step + kStages - 1);
        load_input(step + kStages - 1);
        multiply(of_span, scales, step, warp);
      }
      totals.add(of_span);
    }
    write(totals, row);
  }

 private:
  static constexpr int kChunks = row_bytes(kFormat) / kWideBytes;
  static constexpr int kPasses = kTileRows * kChunks / kMultipliers;

  __device__ static int loaded_row(int pass) { return static_cast<int>(pass * kMultipliers + threadIdx.x) / kChunks; }
  __device__ static std::byte* stage_at(int step) {
    return &shared_storage<std::byte>() + step % kStages * kStageBytes;
  }
  __device__ static std::byte* input_at(int step) { return stage_at(step) + weight_tile_bytes(kFormat); }
  __device__ StagedLayout layout() const {
    return layout_for(kFormat, kTokens, kFormat == Format::kFloat8 && params_.has_token_scales);
  }

  __device__ void load_weights(int step) const {
    if (step >= task_.end_step) return;
    const int chunk = static_cast<int>(threadIdx.x) % kChunks;
    const int offset = step * row_bytes(kFormat) + chunk * kWideBytes;
    const bool exists = offset < params_.row_length;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_async(stage_at(step) + weight_chunk<kFormat>(loaded_row(pass), chunk), rows_[pass] + (exists ? offset : 0),
                 exists);
    }
  }

  __device__ void load_input(int step) const {
    const int bytes = step < task_.end_step ? layout().record_bytes() : 0;
    const std::byte* record = p_.record(task_, step, bytes);
    for (int i = static_cast<int>(threadIdx.x) * kWideBytes; i < bytes; i += kMultipliers * kWideBytes) {
      copy_async(input_at(step) + i, record + i, true);
    }
    commit_copies();
  }

  __device__ void multiply(Totals<kTokens>& totals, GroupScales<T, kFormat>& scales, int step, int warp) const {
    const NarrowFragments<T, kFormat> weights(stage_at(step), warp);
    float sums[kTokens / 8][4];
    RowScales of_rows;
#pragma unroll
    for (int index = 0; index < kFragments; index += 2) {
      if (index == 0 || p_.has_fine_groups) {
        of_rows = scales.next();
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) sums[i / 4][i % 4] = 0;
      }
      multiply_fragments(sums, weights, index, of_rows, stage_at(step));
      if (index + 2 < kFragments && !p_.has_fine_groups) continue;
      if (layout().has_scales) {
        const auto* of_tokens = reinterpret_cast<const float*>(input_at(step) + layout().values_bytes());
        totals.add_scaled(sums[0], of_rows, of_tokens);
      } else {
        totals.add_scaled(sums[0], of_rows);
      }
    }
  }

  __device__ void write(const Totals<kTokens>& totals, int row) const {
    constexpr int kTotals = kTokens * kTotalsPitch;
    const int parts = p_.blocks_per_tile();
    const int tile = static_cast<int>(blockIdx.x) / parts;
    float* first = &shared_storage<float>();
    if (p_.splits_k) {
      first = params_.partial_totals + int64_t{tile} * parts * kTotals;
      totals.store(first + blockIdx.x % parts * kTotals, row);
      if (!arrives_last(params_.tickets + tile, parts)) return;
    } else {
      __syncthreads();  // The totals overwrite the stages.
      totals.store(first, row);
      __syncthreads();
    }
    const TileWriter<T> writer(p_, task_, static_cast<int>(threadIdx.x) / kWarpSize, kMultipliers / kWarpSize);
    writer.template write<2, kMostSpans>(parts, [&](int part, int offset) { return first + part * kTotals + offset; });
  }

  const Params& params_;
  const Product& p_;
  const Task& task_;
  const std::byte* rows_[kPasses];
};

template <class T, Format kFormat, int kTokens>
__global__ void __launch_bounds__(kMultipliers, kTokens > 32 ? 1 : 2)
    quantized_mma_kernel(const __grid_constant__ Params params) {
  const Task task = params.product.task(static_cast<int>(blockIdx.x));
  if (task.tile.rows == 0) return await_earlier_kernels();
  Block<T, kFormat, kTokens>(params, task).run();
}

struct Variant {
  void (*kernel)(Params);
  size_t shared_bytes;
};

template <class T, Format kFormat>
Variant variant_for(int tile_tokens) {
  const auto with = [](auto tokens) {
    constexpr int kTokens = decltype(tokens)::value;
    static_assert(Block<T, kFormat, kTokens>::kSharedBytes <= kRingBytes);
    return Variant{quantized_mma_kernel<T, kFormat, kTokens>, Block<T, kFormat, kTokens>::kSharedBytes};
  };
  if (tile_tokens == kLeastTileTokens) return with(std::integral_constant<int, kLeastTileTokens>());
  return tile_tokens == 32 ? with(std::integral_constant<int, 32>()) : with(std::integral_constant<int, 64>());
}

class MmaMultiplier {
 public:
  static constexpr std::string_view kName = "stage_input_kernel+quantized_mma_kernel";

  static Refusal refusal(const ProductCall& call) { return refusal_for_tiles(call); }
  static int tile_tokens(int tokens) { return tokens <= kLeastTileTokens ? kLeastTileTokens : tokens <= 32 ? 32 : 64; }

  MmaMultiplier(const ProductCall& call, const TokenTiles& tiles)
      : layout_(layout_for(format_of(call.matrix), tiles.tile_tokens, call.has_float8_input())),
        staged_bytes_(int64_t{tiles.count} * call.steps() * layout_.record_bytes()) {
    const int num_tiles = tiles.count * weight_tiles_for(call);
    const int spans = spans_for(call).count;
    if (spans > 1 && num_tiles < traits().multiprocessors) {
      tickets_.emplace(num_tiles);
      partial_bytes_ = int64_t{num_tiles} * spans * totals_bytes(tiles.tile_tokens);
    }
    visit_half_type(call.out.dtype, [&](auto element) {
      using T = decltype(element);
      const Format format = format_of(call.matrix);
      variant_ = format == Format::kInt4    ? variant_for<T, Format::kInt4>(tiles.tile_tokens)
                 : format == Format::kUInt8 ? variant_for<T, Format::kUInt8>(tiles.tile_tokens)
                                            : variant_for<T, Format::kFloat8>(tiles.tile_tokens);
    });
    reserve_shared_memory(variant_.kernel, variant_.shared_bytes);
  }

  int64_t workspace_bytes() const { return staged_bytes_ + partial_bytes_; }

  void run(const ProductCall& call, const TokenTiles& tiles, std::byte* workspace, const Launch& launch) const {
    stage_input(call, tiles, layout_, workspace, launch);
    const Tensor& weights = call.matrix.values;
    const int64_t size = size_of(weights.dtype);
    const Params params{Product(call, tiles, workspace, /*splits=*/tickets_.has_value()),
                        weights.data(),
                        weights.rank() == 3 ? weights.strides[0] * size : 0,
                        weights.strides[-2] * size,
                        static_cast<int>(weights.shape[-1] * size),
                        layout_.has_scales,
                        reinterpret_cast<float*>(workspace + staged_bytes_),
                        tickets_ ? tickets_->data() : nullptr};
    const auto blocks = static_cast<unsigned>(params.product.num_tasks());
    launch_kernel(variant_.kernel, {blocks, kMultipliers, variant_.shared_bytes}, launch, params);
  }

 private:
  StagedLayout layout_;
  int64_t staged_bytes_;
  int64_t partial_bytes_ = 0;
  std::optional<Tickets> tickets_;
  Variant variant_{};
};

}  // namespace
}  // namespace tenon::cuda::quantized

namespace tenon::cuda {

void add_quantized_mma(Registry& registry) { quantized::add_providers<quantized::MmaMultiplier>(registry); }

}  // namespace tenon::cuda
