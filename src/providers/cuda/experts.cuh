#pragma once

#include "ops/fused_experts.h"
#include "providers/cuda/kernel.cuh"

// Shared by the kernels of fused_experts, which is two grouped GEMMs: gate and up, gated, and then down. A choice is
// a (token, expert) pair. Choices are sorted by expert and cut into tiles of rows, so that a tile reads its expert's
// weights once. A row's result does not depend on the tile that it falls in. `out` is written only by the last kernel,
// so it may alias hidden_states.
namespace tenon::cuda {

struct Tile {
  int expert;
  int first;  ///< In the sorted choices.
  int rows;   ///< May be 0.
};

struct Router {
  /// `experts` stands for none, and so sorts last.
  __device__ int expert_of(int64_t choice) const { return expert_with(ids[choice]); }
  __device__ int expert_with(int64_t id) const {
    if (map_size >= 0) id = id >= 0 && id < map_size ? map[id] : -1;
    return id >= 0 && id < experts ? static_cast<int>(id) : experts;
  }

  /// The index of an expert's first tile, given the number of choices that sort before it. It is an upper bound on the
  /// tiles of the earlier experts, so a block can compute it without a prefix sum over their counts.
  __host__ __device__ int first_tile(int expert, int earlier) const {
    const int by_size = earlier / tile_rows + expert;
    return earlier < by_size ? earlier : by_size;
  }
  __host__ __device__ int num_tiles() const { return first_tile(experts, choices); }

  Index ids;
  const int32_t* map;
  int64_t map_size;  ///< -1 without a map.
  int experts;
  int choices;
  int count;
  int tile_rows;
};

constexpr int kMostSortedExperts = kMaxBlockThreads;
constexpr int kMostSortChunks = 32;

constexpr int kQueues = 2;  ///< One for each product.

/// Whether to use the two-kernel counting sort. With few rows for each expert, one kernel in which every expert's block
/// scans all choices is quicker.
inline bool sorts_in_chunks(int64_t choices, int64_t experts) {
  constexpr int kMostScannedRows = 12;
  return choices > kMostScannedRows * experts && experts > 0 && experts <= kMostSortedExperts;
}

/// Puts all empty tiles last. `counters` holds kQueues that it zeroes, then kMostSortChunks for each expert as scratch.
void sort_in_chunks(const Router& router, Tile* tiles, int* sorted_choices, int* counters, const Launch& launch);

/// out[choice] = scale * weights[expert] * input[choice / choices_per_input]
/// With two parts, they are a gate and its up column, and the result is the activated gate times up.
template <class T, int kPartsOfColumn>
struct ExpertProduct {
  static constexpr int kParts = kPartsOfColumn;

  __device__ const T* input_row(int choice) const { return input + choice / choices_per_input * input_stride; }
  __device__ const T* weight_row(int expert, int part, int column) const {
    return weights + expert * expert_stride + (part * columns + column) * weight_stride;
  }
  __device__ float scale_of(int choice) const { return scaled ? scales[choice] : 1.0F; }
  __device__ static float result(float scale, float first_sum, float last_sum,
                                 Activation activation = Activation::kSilu) {
    return kParts == 1 ? scale * first_sum
                       : gated<T>(activation, round_to<T>(scale * first_sum), round_to<T>(scale * last_sum));
  }

  const Tile* tiles;
  const int* sorted_choices;
  int* taken;  ///< For a queue of the tiles. It starts at 0 if the choices were sorted in chunks.
  T* out;
  const T* input;
  const T* weights;
  Elements<float> scales;
  int64_t input_stride;
  int64_t expert_stride;
  int64_t weight_stride;
  int num_tiles;
  int choices_per_input;
  int columns;
  int depth;
  bool scaled;
};

Router router_of(const ops::FusedExperts& args, int tile_rows);

/// The steps of one call, and its workspace.
class ExpertSteps {
 public:
  ExpertSteps(const ops::FusedExperts& args, int tile_rows);
  /// Each choice is then a tile, and the products must read the routing themselves.
  static ExpertSteps unsorted(const ops::FusedExperts& args);

  int64_t workspace_bytes() const { return results_offset_ + column_bytes_ * args_->w2.shape[1]; }

  /// `multiply` launches the kernel of an ExpertProduct<T, 1 or 2>.
  template <class T, class Multiply>
  void run(const Launch& launch, const Multiply& multiply) const {
    T* activations = reinterpret_cast<T*>(launch.workspace + activations_offset_);
    T* results = reinterpret_cast<T*>(launch.workspace + results_offset_);
    const Tensor& hidden = args_->hidden_states;
    if (sorts_) sort(launch);
    multiply(product<T, 2>(launch, activations, hidden.data<T>(), hidden.strides[0], args_->w1));
    multiply(product<T, 1>(launch, results, activations, args_->w2.shape[2], args_->w2));
    sum(launch);
  }

 private:
  template <class T, int kParts>
  ExpertProduct<T, kParts> product(const Launch& launch, T* out, const T* input, int64_t input_stride,
                                   const Tensor& weights) const {
    constexpr bool kIsFirst = kParts == 2;
    return {reinterpret_cast<const Tile*>(launch.workspace),
            reinterpret_cast<const int*>(launch.workspace + choices_offset_),
            reinterpret_cast<int*>(launch.workspace + counts_offset_) + (kIsFirst ? 0 : 1),
            out,
            input,
            weights.data<T>(),
            Elements<float>(args_->topk_weights),
            input_stride,
            weights.strides[0],
            weights.strides[1],
            router_.num_tiles(),
            kIsFirst ? router_.count : 1,
            static_cast<int>(weights.shape[1] / kParts),
            static_cast<int>(weights.shape[2]),
            args_->apply_router_weight_on_input == kIsFirst};
  }

  void sort(const Launch& launch) const;
  void sum(const Launch& launch) const;

  const ops::FusedExperts* args_;
  Router router_;
  bool sorts_ = true;
  int64_t column_bytes_;
  int64_t choices_offset_;
  int64_t counts_offset_;
  int64_t activations_offset_;
  int64_t results_offset_;
};

}  // namespace tenon::cuda
