#pragma once

#include "ops/fp8_scaling.h"
#include "ops/quantized_matrix.h"
#include "providers/cuda/experts.cuh"
#include "providers/cuda/nvidia/hopper.cuh"

// What every product with quantised weights on tensor cores comes down to: two kernels. The first stages the input in
// the workspace, exactly as the second wants it in shared memory. It also does the norm, the float8 quantisation and
// the gathering of an expert's tokens. The second streams the weights, in the checkpoint's own layout.
//
// Weights are the M dimension of the MMA and tokens are N, so that a few tokens need little padding. The weights are
// widened exactly, or not at all. After each group of K, the accumulators are scaled and added to float32 totals.
namespace tenon::cuda::quantized {

constexpr int kStepDepth = 128;  ///< The K of one stage of a pipeline.
constexpr int kLeastTileTokens = 8;

/// A [tokens, top-k] tensor by choice. Elements would do, but its divisions make a kernel's code far longer, and a
/// kernel of a few microseconds spends much of them fetching instructions.
template <class T>
struct ByChoice {
  ByChoice() = default;
  explicit ByChoice(const Tensor& tensor)
      : data(tensor.data<T>()), top_k(tensor.shape[1]), token_stride(tensor.strides[0]), stride(tensor.strides[1]) {}
  __device__ T operator[](unsigned choice) const {
    return data[choice / top_k * token_stride + choice % top_k * stride];
  }

  const T* data = nullptr;
  unsigned top_k = 1;
  int64_t token_stride = 0;
  int64_t stride = 0;
};

/// Which tokens each tile of the input holds.
struct TokenTiles {
  __device__ Tile operator[](int index) const {
    if (sorted != nullptr) return sorted[index];
    if (!is_routed) return {0, index * tile_tokens, min(tile_tokens, tokens - index * tile_tokens)};
    const int expert = expert_ids[index];
    return {expert, index, expert >= 0 && expert < experts ? 1 : 0};
  }

  /// The output row of a tile's token. With experts, it is the choice.
  __device__ int row_of(const Tile& tile, int token) const {
    return sorted != nullptr ? sorted_choices[tile.first + token] : tile.first + token;
  }

  int tokens;  ///< With experts, the choices.
  int tile_tokens;
  int count;
  bool is_routed = false;
  int experts = 0;
  ByChoice<int32_t> expert_ids = {};  ///< If the choices are not sorted. Each is then a tile.
  const Tile* sorted = nullptr;
  const int* sorted_choices = nullptr;
};

struct AddedNorm {
  Tensor residual;
  Tensor weight;
  float epsilon = 0;
  bool adds_one = false;
  bool writes_input = true;  ///< Staging need not, if the call will overwrite it.
};

struct ProductCall {
  ops::QuantizedMatrix matrix;  ///< One, or a stack of experts.
  Tensor input;
  Tensor out;
  Tensor bias = {};
  AddedNorm norm = {};
  std::optional<ops::Fp8Scaling> scaling = {};  ///< Quantises the input.
  Tensor input_scales = {};                     ///< [tokens, groups], of an input that is float8 already.
  std::optional<Activation> gating = {};
  Tensor row_scales = {};  ///< The router's weights.
  int rows_per_input = 1;  ///< Output rows.

  bool has_float8_input() const { return scaling || input_scales; }
  int steps() const { return static_cast<int>(ceil_div(matrix.depth(), kStepDepth)); }
  /// The tokens that a tile should have room for: all, or twice the average expert's.
  int usual_tile_tokens() const {
    const int64_t rows = out.shape[0];
    return static_cast<int>(matrix.values.rank() == 3 ? ceil_div(2 * rows, matrix.values.shape[0]) : rows);
  }
  /// Whether the weights' scales change within a step.
  bool has_fine_groups() const { return matrix.groups() > 1 && matrix.depth() / matrix.groups() % kStepDepth != 0; }
};

/// How staged values are stored. An MMA fragment wants scattered elements of K in each lane, but a lane's word of
/// weights holds consecutive ones. So the input is permuted to match, within each 32 or 16 elements of K.
enum class Staging : uint8_t { kForNibbles, kForBytes, kFloat8 };

/// A record is one step of one tile: its values as swizzled panels, and then any float32 scale of each token.
struct StagedLayout {
  __host__ __device__ constexpr int panel_bytes() const { return tile_tokens * kSwizzleBytes; }
  __host__ __device__ constexpr int values_bytes() const {
    return (staging == Staging::kFloat8 ? 1 : 2) * panel_bytes();
  }
  __host__ __device__ constexpr int record_bytes() const {
    return values_bytes() + (has_scales ? tile_tokens * static_cast<int>(sizeof(float)) : 0);
  }

  Staging staging;
  int tile_tokens;
  bool has_scales;
};

Refusal refusal_to_stage(const ProductCall& call);

/// Writes the records of each tile, step after step. Under PDL, the next kernel may read the routing before it waits.
void stage_input(const ProductCall& call, const TokenTiles& tiles, const StagedLayout& layout, std::byte* staged,
                 const Launch& launch);

}  // namespace tenon::cuda::quantized
