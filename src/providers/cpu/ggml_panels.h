#pragma once

#include "core/block_format.h"
#include "providers/cpu/panels.h"

// The packed layout of GGUF blocks. A panel is 16 rows, with the bytes of their blocks interleaved four at a time (two
// at a time for d and m). So a vector holds the same word of neighbouring rows, each lane computes one output, and no
// sum crosses lanes. A stack of matrices is packed as one.
namespace tenon::cpu {

constexpr int kGgmlPanelRows = 16;

/// The bytes of a block that are interleaved together with a given one.
struct InterleavedUnit {
  constexpr InterleavedUnit(const BlockFormat& format, int byte) {
    const int halves_end = format.d + (format.bytes % 4 == 0 ? 4 : 2);
    size = byte >= format.d && byte < halves_end ? 2 : 4;
    first = byte - ((byte < halves_end ? byte : byte - halves_end) & (size - 1));
  }

  int first = 0;
  int size = 0;
};

/// Q5_0 and Q5_1 keep the fifth bits of neighbouring weights in one byte. A panel has them in neighbouring bytes.
constexpr BlockFormat as_packed(BlockFormat format) {
  if (format.code_high.bits > 0 && format.code_high.width == 1) format.code_high = {format.code_high.offset, 1, 4};
  return format;
}

/// The addresses in a packed matrix. The panels' blocks are numbered panel after panel, and dealt out in turn to 16
/// separate arrays (planes), because a core gets more bandwidth from several sequential streams than from one.
struct GgmlPlanes {
  static constexpr int kCount = 16;

  static GgmlPlanes of(const Tensor& matrix);

  uint8_t* block(uint64_t index, int64_t bytes_in_row) const {
    return data + index % kCount * stride + index / kCount * kGgmlPanelRows * bytes_in_row;
  }

  uint8_t* data;
  int64_t stride;
};

/// Packs one block of each of `count` rows as a block of a panel. The last row stands in for any that are missing.
void pack_ggml_block(const BlockFormat& format, const uint8_t* rows, int64_t row_bytes, int64_t count, uint8_t* target);

/// Copies one block of row `row` out of a matrix, packed or not.
void copy_ggml_block(const Tensor& matrix, int64_t row, int64_t block, uint8_t* target);

/// The size of a block tells its layout. Floats are packed as panels.h has it.
const Packing& ggml_packing();

}  // namespace tenon::cpu
