#pragma once

#include "providers/cuda/nvidia/quantized_call.cuh"
#include "providers/cuda/nvidia/widen_float8.cuh"

// A block's tile of a quantised product: 128 rows of weights by a tile of tokens, with 16 rows for each of 8 warps.
//
// The order of summation makes every tiling batch-invariant. K is cut into spans, whose number depends only on the
// weights' shape. A span adds up its groups in order, and the spans' totals are added in order, whether one block
// computes them all or each has a block of its own (split-K).
namespace tenon::cuda::quantized {

constexpr int kTileRows = 128;  ///< If the product is gated: 64 gate rows, and then their up rows.
constexpr int kHalfRows = kTileRows / 2;
constexpr int kMultipliers = kTileRows / 16 * kWarpSize;
constexpr int kMostSpans = 3;                ///< Larger clusters of one block per SM are not all resident.
constexpr int kFragments = kStepDepth / 16;  ///< In a step.
constexpr int kFineGroup = ops::QuantizedMatrix::kGroupMultiple;

enum class Format : uint8_t { kInt4, kUInt8, kFloat8 };

inline Format format_of(const ops::QuantizedMatrix& matrix) {
  const DType dtype = matrix.values.dtype;
  return dtype == DType::kInt32 ? Format::kInt4 : dtype == DType::kUInt8 ? Format::kUInt8 : Format::kFloat8;
}

/// Of one step.
__host__ __device__ constexpr int row_bytes(Format format) { return kStepDepth / (format == Format::kInt4 ? 2 : 1); }
__host__ __device__ constexpr int weight_tile_bytes(Format format) { return kTileRows * row_bytes(format); }

/// A stage of the pipeline is a tile of weights, and then a record of the input.
__host__ __device__ constexpr int stage_bytes(Format format, const StagedLayout& layout) {
  return round_up(weight_tile_bytes(format) + layout.record_bytes(), kTileAlignment);
}

/// The place of a 16-byte chunk in a tile of weights, under TMA's swizzle for rows of that length.
template <Format kFormat>
__device__ int weight_chunk(int row, int chunk) {
  return kFormat == Format::kInt4 ? row * row_bytes(kFormat) + (chunk ^ row / 2 % 4) * kWideBytes
                                  : swizzled(row, chunk);
}

/// The scales or the zero points, with strides in bytes.
struct GroupGrid {
  explicit GroupGrid(const Tensor& grid) : data(grid.data()) {
    if (!grid) return;
    const auto bytes = [&](int axis) { return static_cast<int>(grid.strides[axis] * size_of(grid.dtype)); };
    expert_stride = grid.rank() == 3 ? bytes(0) : 0;
    row_stride = bytes(-2);
    group_stride = bytes(-1);
  }

  __device__ int offset(int expert, int row) const { return expert * expert_stride + row * row_stride; }
  __device__ const std::byte* at(int row_offset, int group) const { return data + (row_offset + group * group_stride); }

  const std::byte* data;
  int expert_stride = 0;
  int row_stride = 0;
  int group_stride = 0;
};

/// A scale of any dtype, as two loads of 16 bits. A choice between loads would make the warp wait for them.
struct StoredScale {
  uint32_t low;
  uint32_t high;
};

/// One block's work: a tile of the output, and some of its steps.
struct Task {
  Tile tile;
  int token_tile;
  int weight_tile;
  int first_step;
  int end_step;
};

struct Spans {
  int count;
  int steps;  ///< The last may have fewer.
};

inline int weight_tiles_for(const ProductCall& call) {
  return static_cast<int>(ceil_div(call.matrix.rows(), kTileRows));
}

/// Enough to give every SM a tile, even if there is one token. Experts have tiles enough.
inline Spans spans_for(const ProductCall& call) {
  constexpr int kLeastSpanSteps = 8;
  const int wanted =
      std::min({traits().multiprocessors / weight_tiles_for(call), call.steps() / kLeastSpanSteps, kMostSpans});
  const int steps = ceil_div(call.steps(), call.matrix.values.rank() == 3 ? 1 : std::max(wanted, 1));
  return {ceil_div(call.steps(), steps), steps};
}

struct TilePlace {
  int down;
  int across;
};

/// Neighbouring tiles go down a band of tokens before they go across, so that what they share stays in L2.
__device__ inline TilePlace place_in_bands(int tile, int down, int across) {
  constexpr int kBandHeight = 8;
  const int band_start = tile / (kBandHeight * across) * kBandHeight;
  const int height = min(kBandHeight, down - band_start);
  const int in_band = tile - band_start * across;
  return {band_start + in_band % height, in_band / height};
}

/// The kernels' view of a ProductCall.
struct Product {
  Product(const ProductCall& call, const TokenTiles& token_tiles, const std::byte* staged_input, bool splits)
      : tiles(token_tiles),
        staged(staged_input),
        scales(call.matrix.scales),
        zeros(call.matrix.zeros),
        row_scales(call.row_scales),
        out(call.out.data()),
        bias(call.bias.data()),
        out_stride(call.out.strides[0]),
        columns(static_cast<int>(call.out.shape[1])),
        weight_tiles(weight_tiles_for(call)),
        steps(call.steps()),
        spans(spans_for(call)),
        splits_k(splits && spans.count > 1),
        block_rows(static_cast<int>(call.matrix.block_rows())),
        groups(static_cast<int>(call.matrix.groups())),
        group_reciprocal(static_cast<unsigned>(ceil_div(int64_t{1} << 32, call.matrix.depth() / groups))),
        has_fine_groups(call.has_fine_groups()),
        scale_dtype(call.matrix.scales.dtype),
        gated(call.gating.has_value()),
        activation(call.gating.value_or(Activation::kSilu)),
        has_immutable_weights(call.matrix.values.immutable && call.matrix.scales.immutable &&
                              (!call.matrix.zeros || call.matrix.zeros.immutable)) {}

  __host__ __device__ int blocks_per_tile() const { return splits_k ? spans.count : 1; }
  __host__ __device__ int num_tasks() const { return tiles.count * weight_tiles * blocks_per_tile(); }
  __device__ int tile_columns() const { return gated ? kHalfRows : kTileRows; }

  __device__ Task task(int index) const {
    const TilePlace place = place_in_bands(index / blocks_per_tile(), tiles.count, weight_tiles);
    const int first_step = index % blocks_per_tile() * spans.steps;
    return {tiles[place.down], place.down, place.across, first_step,
            splits_k ? min(first_step + spans.steps, steps) : steps};
  }

  /// A row of the task's tile, as a row of the matrix. Those past the end repeat the last, and are not written.
  __device__ int weight_row(const Task& task, int row) const {
    const int column = task.weight_tile * tile_columns() + (gated ? row % kHalfRows : row);
    return min(column, columns - 1) + (gated && row >= kHalfRows ? columns : 0);
  }

  __device__ int group_at(int k) const { return min(static_cast<int>(__umulhi(k, group_reciprocal)), groups - 1); }

  /// Only starts the loads. `block_row` is a row of the scales.
  __device__ StoredScale stored_scale(int expert, int block_row, int group) const {
    const auto* halves = reinterpret_cast<const uint16_t*>(scales.at(scales.offset(expert, block_row), group));
    return {halves[0], halves[scale_dtype == DType::kFloat32 ? 1 : 0]};
  }

  /// From a scale's first 16 bits and, if it is a float32, its other 16.
  __device__ float decoded_scale(uint32_t low, uint32_t high) const {
    if (scale_dtype == DType::kFloat16) return __half2float(__ushort_as_half(static_cast<uint16_t>(low)));
    return __uint_as_float(scale_dtype == DType::kBFloat16 ? low << 16 : high << 16 | low);
  }

  /// For the epilogue, if it `scales_totals`. `row` is of the matrix.
  __device__ float scale_of_row(int expert, int row) const {
    const StoredScale stored = stored_scale(expert, row / block_rows, 0);
    return decoded_scale(stored.low, stored.high);
  }

  template <class T>
  __device__ float bias_of(int row) const {
    return reinterpret_cast<const T*>(bias)[row];
  }

  __device__ const std::byte* record(const Task& task, int step, int record_bytes) const {
    return staged + (int64_t{task.token_tile} * steps + step) * record_bytes;
  }

  TokenTiles tiles;
  const std::byte* staged;
  GroupGrid scales;
  GroupGrid zeros;
  ByChoice<float> row_scales;
  std::byte* out;
  const std::byte* bias;
  int64_t out_stride;
  int columns;
  int weight_tiles;
  int steps;
  Spans spans;
  bool splits_k;
  int block_rows;
  int groups;
  unsigned group_reciprocal;  ///< 2^32 over the size of a group, to divide by it.
  bool has_fine_groups;
  bool scales_totals = false;  ///< Each row has one scale, which is left to the epilogue.
  DType scale_dtype;
  bool gated;
  Activation activation;
  bool has_immutable_weights;
};

inline Refusal refusal_for_tiles(const ProductCall& call) {
  constexpr int64_t kMostTasks = 1 << 26;
  constexpr int64_t kMostSize = 1 << 24;
  if (call.out.dtype == DType::kFloat32) return "is for float16 and bfloat16";
  if (call.out.numel() == 0 || call.matrix.values.numel() == 0) return "needs tokens and weights";
  if (!is_mappable(call.matrix.values)) return "needs weights whose rows are aligned to 16 bytes";
  if (!call.out.has_aligned_rows(sizeof(uint32_t))) return "needs output rows aligned to 4 bytes";
  const ops::QuantizedMatrix& matrix = call.matrix;
  const bool divides_exactly = matrix.groups() == 1 || matrix.depth() / matrix.groups() <= UINT32_MAX / matrix.depth();
  const bool has_short_grids = std::max(matrix.scales.span_bytes(), matrix.zeros.span_bytes()) <= INT32_MAX;
  if (std::max(matrix.depth(), matrix.rows()) > kMostSize || call.out.shape[0] * weight_tiles_for(call) > kMostTasks ||
      !divides_exactly || !has_short_grids) {
    return "is too large";
  }
  return refusal_to_stage(call);
}

/// Arithmetic on two T in a word. A nibble in the low bits of kMagic's mantissa adds its value to kMagic.
///
/// 4-bit weights take fewer instructions another way. Either nibble of a word's low byte is a multiple of T's least
/// subnormal number. No T is large enough to make that 1, so those weights are widened to multiples of kNibbleUnit.
template <class T>
struct Pairs {
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  static constexpr float kMagic = kIsHalf ? 1024 : 128;
  static constexpr float kNibbleUnit = kIsHalf ? 0x1p-9F : 0x1p-6F;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

  __device__ static Pair of(uint32_t word) { return reinterpret_cast<const Pair&>(word); }
  __device__ static Pair both(float value) { return of(pack_pair<T>(value, value)); }
  __device__ static uint32_t word(const Pair& pair) { return reinterpret_cast<const uint32_t&>(pair); }

  /// kMagic plus the lowest nibble of each half of `bits`.
  __device__ static Pair with_nibbles(uint32_t bits) {
    uint32_t result = 0;
    asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;" : "=r"(result) : "r"(bits), "n"(kIsHalf ? 0x64006400 : 0x43004300));
    return of(result);
  }

  /// What `widened` needs of a stored zero point.
  template <Format kFormat>
  __device__ static float offset(int zero) {
    return kFormat == Format::kInt4 ? static_cast<float>(-8 - zero) * kNibbleUnit : kMagic + static_cast<float>(zero);
  }

  /// The scale of what `widened` gives.
  template <Format kFormat>
  __device__ static float of_widened(float scale) {
    return kFormat == Format::kInt4 ? scale * (1 / kNibbleUnit) : scale;
  }

  /// Weights `j` and `j` + 4 of a word of nibbles, or `j` and `j` + 2 of a word of bytes. `zero` is from RowScales.
  template <Format kFormat>
  __device__ static uint32_t widened(uint32_t weights, int j, const Pair& zero) {
    if constexpr (kFormat == Format::kInt4) {
      const uint32_t nibbles = weights >> j / 2 * 8 & (j % 2 == 0 ? 0x000F000F : 0x00F000F0);
      constexpr uint32_t kPower = kIsHalf ? 0x78007800 : 0x7F007F00;  // T's greatest power of two.
      constexpr uint32_t kFourBinades = kIsHalf ? 0x10001000 : 0x02000200;
      return fma_pairs<T>(nibbles, j % 2 == 0 ? kPower : kPower - kFourBinades, word(zero));
    } else if constexpr (kFormat == Format::kUInt8) {
      const Pair high = __hsub2(with_nibbles(weights >> (8 * j + 4)), both(kMagic + 8));
      return fma_pairs<T>(word(high), word(both(16)), word(__hsub2(with_nibbles(weights >> 8 * j), zero)));
    } else {
      return j == 0 ? widen_finite_float8<T, 0, 2>(weights) : widen_finite_float8<T, 1, 3>(weights);
    }
  }
};

/// For a thread's two rows, in one group.
struct RowScales {
  float scales[2];
  uint32_t zeros;  ///< A T for each row: the offset of its zero point.
};

/// The scales and zero points of a thread's two rows, for one step after another, or for each 32 of K if the groups
/// are fine. A quad's lanes share the rows, so each loads every fourth, a round ahead of its use.
template <class T, Format kFormat>
class GroupScales {
 public:
  static constexpr int kRound = 4;

  /// `rows` are of the task's tile.
  __device__ GroupScales(const Product& product, const Task& task, const int (&rows)[2], int interval)
      : GroupScales(product, task.tile.expert, {product.weight_row(task, rows[0]), product.weight_row(task, rows[1])},
                    task.first_step, interval) {}

  /// `rows` are of the matrix.
  __device__ GroupScales(const Product& product, int expert, const int (&rows)[2], int first_step, int interval)
      : p_(product), interval_(interval), k_(first_step * kStepDepth + lane_index() % kRound * interval) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int block_row = p_.block_rows == 1 ? rows[i] : rows[i] / p_.block_rows;
      scale_rows_[i] = p_.scales.offset(expert, block_row);
      zero_rows_[i] = p_.zeros.offset(expert, block_row);
    }
    fetch();
  }

  /// Moves to the next four intervals, and must be called before the first.
  __device__ void start_round() {
    const auto offset = [&](int i) { return Pairs<T>::template offset<kFormat>(fetched_zeros_[i]); };
    held_ = {{decoded(fetched_scales_[0]), decoded(fetched_scales_[1])}, pack_pair<T>(offset(0), offset(1))};
    fetch();
  }

  /// Of the interval `lane % 4` of the round.
  __device__ const RowScales& own() const { return held_; }

  /// The whole warp must call it.
  __device__ RowScales in_round(int turn) const {
    const auto from_turn = [&](auto value) { return __shfl_sync(kAllLanes, value, turn, kRound); };
    return {{from_turn(held_.scales[0]), from_turn(held_.scales[1])},
            kFormat == Format::kFloat8 ? 0 : from_turn(held_.zeros)};
  }

  /// For a caller that does not count the rounds.
  __device__ RowScales next() {
    const auto turn = static_cast<int>(turns_++ % kRound);
    if (turn == 0) start_round();
    return in_round(turn);
  }

 private:
  __device__ bool has_zeros() const { return kFormat != Format::kFloat8 && p_.zeros.data != nullptr; }

  __device__ float decoded(const uint32_t (&halves)[2]) const {
    if (kFormat == Format::kFloat8 && p_.scales_totals) return 1;
    return Pairs<T>::template of_widened<kFormat>(p_.decoded_scale(halves[0], halves[1]));
  }

  // Nothing may touch a register before the next round, or the warp would wait for its load. So a float32 comes in
  // halves, rather than by another instruction into the same register.
  __device__ void fetch() {
#if __CUDA_ARCH__ >= 800
    const int group = p_.group_at(k_);
    k_ += kRound * interval_;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %3, 0;"
          "ld.global.L2::256B.u16 %0, [%2]; @p ld.global.L2::256B.u16 %1, [%2+2]; }"
          : "=&r"(fetched_scales_[i][0]), "+r"(fetched_scales_[i][1])
          : "l"(p_.scales.at(scale_rows_[i], group)), "r"(static_cast<int>(p_.scale_dtype == DType::kFloat32)));
    }
#pragma unroll
    for (int i = 0; i < 2 && has_zeros(); ++i) {
      asm volatile("ld.global.L2::256B.s8 %0, [%1];"
                   : "=r"(fetched_zeros_[i])
                   : "l"(p_.zeros.at(zero_rows_[i], group)));
    }
#endif
  }

  const Product& p_;
  int interval_;
  int k_;
  unsigned turns_ = 0;
  int scale_rows_[2];
  int zero_rows_[2];
  uint32_t fetched_scales_[2][2] = {};
  int fetched_zeros_[2] = {};
  RowScales held_ = {};
};

/// A warp's 16 rows of one step, as they are stored.
template <class T, Format kFormat>
class NarrowFragments {
 public:
  __device__ NarrowFragments(const std::byte* tile, int warp)
      : NarrowFragments(8 * row_bytes(kFormat),
                        [=](int row, int chunk) { return tile + weight_chunk<kFormat>(16 * warp + row, chunk); }) {}

  /// `chunk_at(row, chunk)` is the address of 16 bytes in shared memory, in the first 8 rows. The other 8 are
  /// `half_bytes` further on.
  template <class ChunkAt>
  __device__ NarrowFragments(int half_bytes, const ChunkAt& chunk_at) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      load_matrices<false>(words_[i], chunk_at(lane_index() % 8, i / 2 * 4 + lane_index() / 8) + i % 2 * half_bytes);
  }

  /// The MMA operand for the 16 elements of K from 16 * `index`.
  __device__ void widen(uint32_t (&fragment)[4], int index, const RowScales& of_rows) const {
    const auto zeros = Pairs<T>::of(of_rows.zeros);
    constexpr int kInWord = kFormat == Format::kInt4 ? 2 : 1;
    const int chunk = index / kInWord;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words_[chunk / 4 * 2 + i % 2][chunk % 4];
      const auto zero = i % 2 == 0 ? zeros.x : zeros.y;
      fragment[i] = Pairs<T>::template widened<kFormat>(word, index % kInWord * 2 + i / 2, {zero, zero});
    }
  }

 private:
  static constexpr int kLoads = row_bytes(kFormat) / (2 * kWideBytes);
  uint32_t words_[kLoads][4];
};

/// A tile's float32 totals in memory are [token][row], with padding against bank conflicts.
constexpr int kTotalsPitch = kTileRows + 4;
__host__ __device__ constexpr int totals_bytes(int tokens) { return tokens * kTotalsPitch * sizeof(float); }

/// A thread's totals, laid out as accumulators: two rows by two of each 8 tokens.
template <int kTokens>
class Totals {
 public:
  static constexpr int kCount = kTokens / 2;

  __device__ void add_scaled(const float* sums, const RowScales& of_rows) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values_[i] = fmaf(sums[i], of_rows.scales[i / 2 % 2], values_[i]);
  }

  __device__ void add_scaled(const float* sums, const RowScales& of_rows, const float* of_tokens) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float2 pair = *reinterpret_cast<const float2*>(of_tokens + token_of(i - i % 2));
      values_[i] = fmaf(sums[i], of_rows.scales[i / 2 % 2] * (i % 2 == 0 ? pair.x : pair.y), values_[i]);
    }
  }

  __device__ void add(const Totals& later) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values_[i] += later.values_[i];
  }

  /// `row` is the first of the thread's two.
  template <bool kAdds = false>
  __device__ void store(float* totals, int row) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float& total = totals[token_of(i) * kTotalsPitch + row + i / 2 % 2 * 8];
      total = kAdds ? total + values_[i] : values_[i];
    }
  }

 private:
  __device__ static int token_of(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

  float values_[kCount] = {};
};

/// Adds 32 elements of K to `sums` with mma.sync: the stage's fragment `index`, and the next.
template <class T, Format kFormat, int kTokenTiles>
__device__ void multiply_fragments(float (&sums)[kTokenTiles][4], const NarrowFragments<T, kFormat>& weights, int index,
                                   const RowScales& of_rows, const std::byte* stage) {
  uint32_t fragments[2][4];
  weights.widen(fragments[0], index, of_rows);
  weights.widen(fragments[1], index + 1, of_rows);
  const std::byte* panel = stage + weight_tile_bytes(kFormat) + index / 4 * kTokenTiles * 8 * kSwizzleBytes;
  const int place = swizzled(lane_index() % 8, index % 4 * 2 + lane_index() / 8);
#pragma unroll
  for (int n = 0; n < kTokenTiles; ++n) {
    uint32_t tokens[4];
    load_matrices<false>(tokens, panel + n * 8 * kSwizzleBytes + place);
    mma<T>(sums[n], fragments[0], tokens[0], tokens[1]);
    mma<T>(sums[n], fragments[1], tokens[2], tokens[3]);
  }
}

/// The epilogue, for one of the `warps` that share a tile. It takes a token at a time, and a lane has two columns in
/// each half of the tile. The constructor reads all but the totals, so it can run while they are still being computed.
template <class T, int kMostTokensOfWarp = kWarpSize>
class TileWriter {
 public:
  __device__ TileWriter(const Product& product, const Task& task, int warp, int warps)
      : p_(product),
        warp_(warp),
        warps_(warps),
        tokens_(task.tile.rows),
        column_(task.weight_tile * p_.tile_columns() + 2 * lane_index()) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      rows_[i] = p_.tiles.row_of(task.tile, min((i * kWarpSize + lane_index()) * warps + warp, tokens_ - 1));
      scales_[i] = p_.row_scales.data != nullptr ? p_.row_scales[rows_[i]] : 1;
    }
    const auto row = [&](int i) { return p_.weight_row(task, i / 2 * kHalfRows + 2 * lane_index() + i % 2); };
#pragma unroll
    for (int i = 0; i < 4 && p_.bias != nullptr; ++i) biases_[i] = p_.bias_of<T>(row(i));
#pragma unroll
    for (int i = 0; i < 4 && p_.scales_totals; ++i) weight_scales_[i] = p_.scale_of_row(task.tile.expert, row(i));
  }

  /// `totals_at(part, offset)` is the address of two totals in one of the tile's `parts`. The loads for kAtOnce tokens
  /// are in flight together.
  template <int kAtOnce, int kMostParts, class TotalsAt>
  __device__ void write(int parts, const TotalsAt& totals_at) const {
#pragma unroll 1
    for (int first = 0; first * warps_ + warp_ < tokens_; first += kAtOnce) {
      float2 terms[kAtOnce][kMostParts][2];
#pragma unroll
      for (int i = 0; i < kAtOnce * kMostParts; ++i) {
        const int token = min((first + i / kMostParts) * warps_ + warp_, tokens_ - 1);
        const float* totals = totals_at(min(i % kMostParts, parts - 1), token * kTotalsPitch + 2 * lane_index());
        terms[i / kMostParts][i % kMostParts][0] = *reinterpret_cast<const float2*>(totals);
        terms[i / kMostParts][i % kMostParts][1] = *reinterpret_cast<const float2*>(totals + kHalfRows);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float2(&sums)[2] = terms[i][0];
#pragma unroll
        for (int j = 2; j < 2 * kMostParts; ++j) {
          if (j / 2 < parts)
            sums[j % 2] = {sums[j % 2].x + terms[i][j / 2][j % 2].x, sums[j % 2].y + terms[i][j / 2][j % 2].y};
        }
        write_token(first + i, sums);
      }
    }
  }

 private:
  static constexpr int kHeld = ceil_div(kMostTokensOfWarp, kWarpSize);
  static_assert(kHeld <= 2);

  /// With adapters in the step, the activation is a kernel of its own, so this must give that kernel's bits.
  __device__ float gate(float gate_sum, float up_sum) const {
    return gated<T>(p_.activation, round_to<T>(gate_sum), round_to<T>(up_sum));
  }

  /// `index` counts the warp's tokens.
  __device__ void write_token(int index, const float2 (&sums)[2]) const {
    const int row = __shfl_sync(kAllLanes, index < kWarpSize ? rows_[0] : rows_[kHeld - 1], index);
    const float scale = __shfl_sync(kAllLanes, index < kWarpSize ? scales_[0] : scales_[kHeld - 1], index);
    float results[4] = {sums[0].x, sums[0].y, sums[1].x, sums[1].y};
#pragma unroll
    for (int i = 0; i < 4; ++i) results[i] = fmaf(results[i], scale * weight_scales_[i], biases_[i]);
    if (p_.gated) results[0] = gate(results[0], results[2]), results[1] = gate(results[1], results[3]);
    const bool exists = index * warps_ + warp_ < tokens_;
    auto* out = reinterpret_cast<uint32_t*>(reinterpret_cast<T*>(p_.out) + row * p_.out_stride + column_);
    if (exists && column_ < p_.columns) out[0] = pack_pair<T>(results[0], results[1]);
    if (exists && !p_.gated && column_ + kHalfRows < p_.columns)
      out[kHalfRows / 2] = pack_pair<T>(results[2], results[3]);
  }

  const Product& p_;
  int warp_;
  int warps_;
  int tokens_;
  int column_;
  int rows_[kHeld];
  float scales_[kHeld];
  float biases_[4] = {};
  float weight_scales_[4] = {1, 1, 1, 1};
};

}  // namespace tenon::cuda::quantized
