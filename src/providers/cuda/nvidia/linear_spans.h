#pragma once

#include <algorithm>

#include "core/integer.h"
#include "core/tensor.h"

// The order of summation that all the dense 16-bit GEMMs share, and that makes them batch-invariant.
//
// K is cut into up to 8 contiguous *spans*, by the weights' shape alone. A span is summed from zero by tensor-core
// instructions that each take the next 16 elements of K. mma.sync and wgmma give the same bits for that, whichever
// operand the weights are, and in whatever order an instruction holds its 16. The spans' sums are then added to zero in
// order, and the bias comes last. With few rows each span has its own warp or block (split-K). With many, one block
// computes them in turn.
namespace tenon::cuda {

constexpr int kSpanStepDepth = 64;  ///< A span is a whole number of these steps.
constexpr int kMostSpans = 8;

struct Spans {
  int count;
  int steps;        ///< Of each span, though the last may have fewer.
  int total_steps;  ///< The last step may reach past K.
};

/// About as many spans as give each SM of an H100 one span of 128 rows of `weight`, which is [N, K].
inline Spans spans_for(const Tensor& weight) {
  constexpr int64_t kWantedBlocks = 132;
  constexpr int64_t kBlockRows = 128;
  const int64_t tiles = std::max<int64_t>(ceil_div(weight.shape[0], kBlockRows), 1);
  const int64_t total_steps = std::max<int64_t>(ceil_div(weight.shape[1], kSpanStepDepth), 1);
  // With many rows, adding up short spans costs more than they gain, unless the weights are very few.
  const int64_t least_steps = tiles < 4 ? 4 : 8;
  const int64_t count = std::clamp<int64_t>(std::min(kWantedBlocks / tiles, total_steps / least_steps), 1, kMostSpans);
  const int64_t steps = ceil_div(total_steps, count);
  return {static_cast<int>(ceil_div(total_steps, steps)), static_cast<int>(steps), static_cast<int>(total_steps)};
}

}  // namespace tenon::cuda
