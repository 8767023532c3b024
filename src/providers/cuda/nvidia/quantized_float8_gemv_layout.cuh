#pragma once

#include "providers/cuda/nvidia/quantized_gemv_call.cuh"

namespace tenon::cuda::quantized::gemv::float8 {

constexpr int kTaskSteps = 8;
constexpr int kWarpSteps = kRoundBytes / kStepDepth;
constexpr int kTaskBytes = kWarpgroupWarps * kSlotBytes;
constexpr int kSlots = 2;  // Of a warp.
constexpr int kFloatBytes = sizeof(float);
static_assert(kWarpSteps * kWarpgroupWarps == kTaskSteps);

/// A strip's work, and a block's shared memory, which starts with the input as a swizzled tile with a row for each
/// step.
struct Layout {
  Layout(const ProductCall& call, int input_rows)
      : matrix_steps(call.steps()),
        steps(input_rows * matrix_steps),
        chain_steps(spans_for(call).steps),
        chains(input_rows * spans_for(call).count),
        tasks(ceil_div(steps, kTaskSteps)),
        is_scaled_by_row(call.matrix.groups() == 1),
        strip_scales(is_scaled_by_row ? input_rows * kStripRows : 2 * steps) {}

  /// Returns the bytes that a block needs for so many strips.
  int arrange(int strips, int warpgroups) {
    token_scales_offset = tasks * kTileAlignment + std::min(strips * tasks, warpgroups * kSlots) * kTaskBytes;
    sums_offset = token_scales_offset + 2 * steps * kFloatBytes;
    weight_scales_offset = sums_offset + strips * steps * kStripRows * kFloatBytes;
    return weight_scales_offset + strips * strip_scales * kFloatBytes;
  }

  __device__ static std::byte* input() { return &shared_storage<std::byte>(); }
  __device__ std::byte* rings() const { return input() + tasks * kTileAlignment; }
  __device__ float* token_scales() const { return reinterpret_cast<float*>(input() + token_scales_offset); }
  __device__ float* magnitudes() const { return token_scales() + steps; }
  /// Of the strip's rows.
  __device__ float* sums(int strip, int step) const {
    return reinterpret_cast<float*>(input() + sums_offset) + (strip * steps + step) * kStripRows;
  }
  /// For each step, those of the strip's two halves. If the rows have their own, those of each matrix.
  __device__ float* weight_scales(int strip) const {
    return reinterpret_cast<float*>(input() + weight_scales_offset) + strip * strip_scales;
  }

  int matrix_steps;
  int steps;
  int chain_steps;
  int chains;
  int tasks;
  bool is_scaled_by_row;
  int strip_scales;
  Divisor by_matrix{matrix_steps};
  Divisor by_chains{chains};
  Divisor by_tasks{tasks};
  Divisor by_strip_scales{strip_scales};
  int token_scales_offset = 0;
  int sums_offset = 0;
  int weight_scales_offset = 0;
};

}  // namespace tenon::cuda::quantized::gemv::float8
