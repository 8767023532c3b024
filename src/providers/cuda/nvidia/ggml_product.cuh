#pragma once

#include "providers/cuda/experts.cuh"
#include "providers/cuda/nvidia/ggml_input.cuh"
#include "providers/cuda/tickets.h"

// Shared by the two kernels for GGUF blocks, above all the order of summation that makes them batch-invariant. K is cut
// into up to 8 splits, by the shape of the weights alone. Each is summed from zero by multiply_slice, and the splits
// are added in order, whether they were computed by one warp, by the warps of a block, or by several blocks.
namespace tenon::cuda {

constexpr int kMostSplits = 8;
constexpr int kFormats = kBlockFormats.size();

/// out = input * weights^T + bias, perhaps gated, for all the rows or for each expert's.
struct BlockProduct {
  /// Output columns in a tile. If gated, its upper 8 rows of weights are gates, and its lower 8 their ups.
  __host__ __device__ int tile_columns() const { return is_gated ? kTileWeights / 2 : kTileWeights; }
  __host__ __device__ int tiles() const { return ceil_div(columns, tile_columns()); }
  __host__ __device__ bool is_experts() const { return num_expert_tiles > 0; }

  int format = 0;  ///< In kBlockFormats.
  int brick_bytes = 0;
  const uint8_t* weights = nullptr;  ///< Packed.
  const uint8_t* ups = nullptr;
  bool is_gated = false;
  bool loads_early = false;  ///< The weights may be read before await_earlier_kernels.
  int columns = 0;
  int depth = 0;
  int slices = 0;
  int splits = 1;
  int split_slices = 0;

  DType dtype = DType::kFloat32;
  int rows = 0;  ///< Of the output.
  FloatRows input;
  InputNorm norm;
  FloatRows out;
  const void* bias = nullptr;
  Activation activation = Activation::kSilu;
  bool out_holds_gates = false;  ///< The products are then their ups.

  // Only for experts, whose rows of `out` are choices.
  const Tile* expert_tiles = nullptr;
  const int* sorted_choices = nullptr;
  int num_expert_tiles = 0;
  int choices_per_input = 1;
  Elements<float> choice_scales{Tensor()};
  bool scaled = false;
};

/// The rows of the output that a block computes.
class BlockRows {
 public:
  /// For experts, only after await_earlier_kernels.
  __device__ BlockRows(const BlockProduct& p, int index, int most)
      : tile_(p.is_experts() ? p.expert_tiles[index] : Tile{0, index * most, min(most, p.rows - index * most)}),
        p_(p) {}

  __device__ int count() const { return tile_.rows; }
  /// For experts, among the sorted choices.
  __device__ int first() const { return tile_.first; }
  __device__ int expert() const { return tile_.expert; }
  __device__ int of_output(int i) const {
    return p_.is_experts() ? p_.sorted_choices[tile_.first + i] : tile_.first + i;
  }
  __device__ int of_input(int i) const {
    return p_.is_experts() ? of_output(i) / p_.choices_per_input : tile_.first + i;
  }

 private:
  Tile tile_;
  const BlockProduct& p_;
};

/// One tile of weights in global memory, which a warp copies a slice at a time.
class WeightTile {
 public:
  WeightTile() = default;

  /// Bricks past the last column repeat the last, and their sums are not written.
  __device__ WeightTile(const BlockProduct& p, int expert, int tile) {
    const int count = ceil_div(p.columns, kBrickRows);
    const auto bricks = [&](const uint8_t* matrix, int index) {
      return matrix + int64_t{expert * count + min(index, count - 1)} * (p.slices * p.brick_bytes) +
             lane_index() * kWideBytes;
    };
    halves_[0] = bricks(p.weights, p.is_gated ? tile : 2 * tile);
    halves_[1] = p.is_gated ? bricks(p.ups, tile) : bricks(p.weights, 2 * tile + 1);
  }

  /// The copies have no eviction policy: with one, the ptxas of CUDA 13.0 makes illegal instructions of some of them.
  template <int kFormat>
  __device__ void copy(uint8_t* stage, int slice) const {
    constexpr int kBytes = kBrickBytes<kFormat>;
    const int own = lane_index() * kWideBytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kBytes; i += kWarpSize * kWideBytes) {
        if (i + kWarpSize * kWideBytes > kBytes && own + i >= kBytes) continue;
        copy_async(stage + half * kBytes + own + i, halves_[half] + slice * kBytes + i, /*valid=*/true);
      }
    }
  }

 private:
  const uint8_t* halves_[2];
};

/// The sums of some rows and some neighbouring tiles, in shared or global memory, with a part for each split that has
/// not been added yet.
struct PartialSums {
  /// Stores a warp's accumulator of one tile and kMmaRows rows, of which there may be fewer.
  __device__ void store(const float (&sums)[4], int part, int tile, int first_row, int rows) const {
    const int row = first_row + lane_index() % 4 * 2;
    float* const target = data + part * part_stride + row * row_stride + tile * kTileWeights + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (row + i % 2 < rows) target[i % 2 * row_stride + i / 2 * kTileWeights / 2] = sums[i];
    }
  }

  __device__ Pack<float, 4> total(int row, int first) const {
    using P = Pack<float, 4>;
    const float* const source = data + row * row_stride + first;
    if (parts == 1) return P::load(source);
    P terms[kMostSplits];
#pragma unroll
    for (int part = 0; part < kMostSplits; ++part)
      terms[part] = part < parts ? P::load(source + part * part_stride) : P{};
#pragma unroll
    for (int i = 4; i < 4 * kMostSplits; ++i) terms[0].values[i % 4] += terms[i / 4][i % 4];
    return terms[0];
  }

  float* data;
  int parts;
  int part_stride;
  int row_stride;
};

/// The epilogue, by a whole block. A thread takes four columns at a time.
template <class T>
__device__ void write_results(const BlockProduct& p, const BlockRows& rows, int first_tile, int tiles,
                              const PartialSums& sums) {
  const int width = tiles * p.tile_columns();
  const T* const bias = static_cast<const T*>(p.bias);
  for (auto i = static_cast<int>(threadIdx.x) * 4; i < rows.count() * width; i += static_cast<int>(blockDim.x) * 4) {
    const int row = i / width;
    const int within = i - row * width;
    const int column = first_tile * p.tile_columns() + within;
    const int count = min(4, p.columns - column);
    if (count <= 0) continue;
    const int choice = rows.of_output(row);
    const float scale = p.scaled ? p.choice_scales[choice] : 1;
    T* const out = p.out.row<T>(choice) + column;
    const auto product = [&](int place, int bias_place) {
      Pack<float, 4> total = sums.total(row, place);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float addend = bias != nullptr && j < count ? static_cast<float>(bias[bias_place + j]) : 0;
        total.set(j, round_to<T>(scale * total[j] + addend));
      }
      return total;
    };
    const int place = p.is_gated ? 2 * within - within % 8 : within;
    const Pack<float, 4> firsts = product(place, column);
    const Pack<float, 4> ups = p.is_gated ? product(place + 8, p.columns + column) : firsts;
    Pack<T, 4> results;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float gate = p.out_holds_gates && j < count ? static_cast<float>(out[j]) : firsts[j];
      results.set(j, p.is_gated || p.out_holds_gates ? gated<T>(p.activation, gate, ups[j]) : firsts[j]);
    }
    if (p.out.is_wide) {
      results.store(out);
      continue;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < count) out[j] = results.values[j];
    }
  }
}

/// Calls `visitor` with the index of the format as an integral_constant. A kernel holds the main loops of all formats,
/// so that the rest of it is compiled once.
template <int kFirst = 0, class Visitor>
__device__ __forceinline__ void visit_format(int format, const Visitor& visitor) {
  if constexpr (kFirst + 1 < kFormats) {
    if (format != kFirst) return visit_format<kFirst + 1>(format, visitor);
  }
  visitor(std::integral_constant<int, kFirst>());
}

/// Launches ggml_few_rows_kernel.
class FewRowsProduct {
 public:
  /// Whether the kernel suits this many rows in a block, and they fit its shared memory.
  static bool takes(const BlockProduct& product, int block_rows);

  void run(const BlockProduct& product, const Launch& launch) const;

 private:
  Tickets readers_{1};
};

/// ggml_round_rows_kernel and ggml_tiled_kernel, sized for one shape.
class TiledProduct {
 public:
  /// The rows in a block's tile: for a product, or for experts that have this many on average.
  static int tile_rows_for(const BlockProduct& product);
  static int tile_rows_for_experts(const BlockProduct& product, int64_t average_rows);

  TiledProduct(const BlockProduct& product, int tile_rows);

  int64_t workspace_bytes() const { return input_bytes_ + partial_bytes_; }
  void round_input(const BlockProduct& product, const Launch& launch) const;
  void multiply(const BlockProduct& product, const Launch& launch) const;

 private:
  int tile_rows_;
  bool splits_over_blocks_;
  int64_t input_bytes_;
  int64_t partial_bytes_;
  Tickets arrivals_;
};

}  // namespace tenon::cuda
