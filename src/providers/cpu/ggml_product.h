#pragma once

#include <vector>

#include "ops/ggml_matrix.h"
#include "providers/cpu/ggml_panels.h"
#include "providers/cpu/product.h"

// The GEMM of product.h for GGUF blocks. Activations are rounded to int8, so the sum within a run is exact. Runs
// are then scaled and added up in order of K, and a row's bits do not depend on the other rows.
namespace tenon::cpu {

/// 256 activations of one row: one long block, or up to eight short ones. A Left is [K / 256, rows] of these.
struct alignas(16) Int8Slice {
  static constexpr int kSize = BlockFormat::kLongBlock;

  static int64_t left_bytes(int64_t rows, int64_t depth) {
    return round_up(rows * ceil_div(depth, kSize) * static_cast<int64_t>(sizeof(Int8Slice)), kCacheLineBytes);
  }

  int8_t values[kSize];
  float scales[kSize / ops::Int8Scale::kRun];
  // What the values add up to once scaled, which the weights' minimums and zero points multiply.
  float sums_of_16[kSize / 16];
  float sums_of_32[kSize / 32];
};

/// The product on one kind of integer instruction.
class GgmlMultiplier {
 public:
  virtual ~GgmlMultiplier() = default;
  virtual std::string_view name() const = 0;
  virtual int64_t tile_rows() const = 0;
  virtual void set_row(const Left& left, int64_t row, const void* values, DType dtype) const = 0;
  /// The block's columns are rows of `weight`, counted through the stack if it is one.
  virtual Sums multiply(const Left& left, const ops::GgmlMatrix& weight, const Block& block,
                        Scratch& scratch) const = 0;
};

/// Those that the processor and TENON_KERNELS allow, the fastest first. There are one to three.
std::vector<const GgmlMultiplier*> ggml_multipliers();

}  // namespace tenon::cpu
