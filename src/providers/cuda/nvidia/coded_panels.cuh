#pragma once

#include "core/packing.h"
#include "providers/cuda/nvidia/linear_spans.h"
#include "providers/cuda/nvidia/mma.cuh"

// Lossless compression of bfloat16 weights, so that a GEMM reads 12.25 bits a weight instead of 16.
//
// A weight's low byte is stored as it is. Its high byte is the sign and the top seven bits of the exponent, and among
// 64 neighbours in a row those seven nearly always lie within 7 of their greatest. So the row has a *base*, and each
// weight a 4-bit code: its sign, and its distance from the base. About one weight in 14,000 is too small for that, and
// a *patch* corrects it in the registers, before it is multiplied.
//
// A *panel* is 64 rows. It keeps the place that it has in the row-major matrix, and holds either those rows as they
// are, or a CodedStep for each 64 of K. It stays row-major if any step needs more patches than it has room for. A byte
// for each panel follows the matrix, and says which it is.
namespace tenon::cuda {

constexpr int kPanelRows = 64;
constexpr int kBrickRowsOfPanel = 8;
constexpr int kPanelBricks = kPanelRows / kBrickRowsOfPanel;
constexpr int kStepSlices = kSpanStepDepth / 16;  ///< A slice is the 16 of K that one instruction takes.

/// An XOR of four exponent bits of one weight. The patch of all zeros changes nothing.
struct Patch {
  Patch() = default;
  __host__ __device__ explicit Patch(uint32_t its_bits) : bits(static_cast<uint16_t>(its_bits)) {}
  __host__ __device__ Patch(int brick, int lane, int slice, int byte, uint32_t difference)
      : bits(static_cast<uint16_t>(brick << 13 | lane << 8 | slice << 6 | byte << 4 | difference >> 3)) {}

  __host__ __device__ bool changes(int own_brick) const { return bits != 0 && brick() == own_brick; }
  __host__ __device__ int brick() const { return bits >> 13; }
  __host__ __device__ int lane() const { return bits >> 8 & 31; }
  __host__ __device__ int slice() const { return bits >> 6 & 3; }
  /// For the word of the slice's four high bytes.
  __host__ __device__ uint32_t mask() const { return (bits & 15U) << (3 + 8 * (bits >> 4 & 3)); }

  uint16_t bits;
};

/// 64 rows by 64 of K, in the order of mma fragments. A *brick* is 8 rows, and belongs to a warp. Lane 4 * row + i has
/// one word for each slice, with the bytes of the slice's elements 2 * i, 2 * i + 1, 2 * i + 8 and 2 * i + 9.
struct CodedStep {
  static constexpr uint32_t kCodeBits = 0x87878787;  ///< An odd slice's codes are rotated into the other bits.
  static constexpr uint32_t kEachByte = 0x01010101;
  static constexpr int kFurtherPatches = 24;

  struct Brick {
    uint4 low_bytes[kWarpSize];
    uint2 codes[kWarpSize];
  };

  __host__ __device__ static int depth_of(int lane, int slice, int byte) {
    return 16 * slice + 2 * (lane % 4) + byte % 2 + byte / 2 * 8;
  }

  /// Before any patch.
  __host__ __device__ static uint32_t high_bytes(uint2 codes, uint32_t base, int slice) {
    const uint32_t both = slice < 2 ? codes.x : codes.y;
    return ((slice % 2 == 0 ? both : both >> 4 | both << 28) & kCodeBits) + base * kEachByte;
  }

  Brick bricks[kPanelBricks];
  uint8_t bases[kPanelRows];
  /// A brick seldom has two patches, so its first has a place of its own, where no search is needed. That one's `brick`
  /// is 1 if there are further ones, and otherwise 0.
  Patch first_patches[kPanelBricks];
  Patch further_patches[kFurtherPatches];
};

/// A lane's share of a brick, as it is stored.
struct CodedBrick {
  uint32_t first_patch;  ///< Its bits.
  uint32_t base;
  uint2 codes;
  uint4 low_bytes;
};

/// The same, on its way from codes to weights.
class DecodedBrick {
 public:
  DecodedBrick() = default;
  __device__ explicit DecodedBrick(const CodedBrick& coded) : low_bytes_(coded.low_bytes) {
#pragma unroll
    for (int slice = 0; slice < kStepSlices; ++slice) {
      high_bytes_[slice] = CodedStep::high_bytes(coded.codes, coded.base, slice);
    }
  }

  __device__ void apply(Patch patch) {
    const uint32_t mask = patch.lane() == lane_index() ? patch.mask() : 0;
#pragma unroll
    for (int slice = 0; slice < kStepSlices; ++slice) high_bytes_[slice] ^= patch.slice() == slice ? mask : 0;
  }

  /// The whole warp calls it. Each lane looks at one of them.
  __device__ void apply_further_patches(const CodedStep& step, int brick) {
    Patch seen = {};
    if (lane_index() < CodedStep::kFurtherPatches) seen = step.further_patches[lane_index()];
    for (unsigned seers = __ballot_sync(kAllLanes, static_cast<int>(seen.changes(brick))); seers != 0;) {
      const int seer = 31 - __clz(static_cast<int>(seers));
      seers ^= 1U << seer;
      apply(Patch(__shfl_sync(kAllLanes, uint32_t{seen.bits}, seer)));
    }
  }

  /// The fragment's register for the first or the second 8 elements of a slice.
  __device__ uint32_t pair(int slice, int half) const {
    const uint32_t low[] = {low_bytes_.x, low_bytes_.y, low_bytes_.z, low_bytes_.w};
    return __byte_perm(low[slice], high_bytes_[slice], half == 0 ? 0x5140 : 0x7362);
  }

 private:
  uint4 low_bytes_;
  uint32_t high_bytes_[kStepSlices];
};

/// The number of panels that may be coded. Any rows after them are row-major.
inline int64_t codable_panels(const Tensor& matrix) {
  const bool suits = matrix.dtype == DType::kBFloat16 && matrix.shape[1] > 0 && matrix.shape[1] % kSpanStepDepth == 0;
  return suits ? matrix.shape[0] / kPanelRows : 0;
}

/// Where the panels of a matrix are, whether it is packed or not.
class Panels {
 public:
  explicit Panels(const Tensor& matrix)
      : data_(matrix.data()),
        flags_(matrix.data<uint8_t>() + matrix.bytes()),
        panel_bytes_(kPanelRows * matrix.shape[1] * size_of(matrix.dtype)),
        codable_(matrix.packing != nullptr ? static_cast<int>(codable_panels(matrix)) : 0) {}

  __host__ __device__ bool is_coded(int panel) const { return panel < codable_ && flags_[panel] != 0; }
  __host__ __device__ uint8_t& flag(int panel) const { return flags_[panel]; }
  __host__ __device__ std::byte* start(int panel) const { return data_ + panel * panel_bytes_; }
  __host__ __device__ CodedStep* steps(int panel) const { return reinterpret_cast<CodedStep*>(start(panel)); }

 private:
  std::byte* data_;
  uint8_t* flags_;
  int64_t panel_bytes_;
  int codable_;
};

const Packing& coded_panel_packing();

}  // namespace tenon::cuda
