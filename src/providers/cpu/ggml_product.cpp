#include "providers/cpu/ggml_product.h"

#include <bit>
#include <optional>

#include "core/host_features.h"
#include "core/kernel_tier.h"
#include "providers/cpu/ggml_amx.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "providers/cpu/ggml_product.cpp"
#include <hwy/foreach_target.h>

#include "providers/cpu/ggml_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE {
namespace int8 {
namespace {

/// Up to this many rows are each multiplied by the packed weights. More rows share an unpacked copy.
constexpr int64_t kStreamedRows = kUnrolled > 1 ? 2 : 0;
/// Up to this many rows fit in L2 whole, so the weights can be read sequentially, panel by panel.
constexpr int64_t kFewRows = 64;
/// The depth of a panel that is unpacked into L1 at a time.
constexpr int64_t kPieceDepth = 2 * Int8Slice::kSize;
/// Where in Scratch::slice a piece of a matrix that was not packed at load is packed.
constexpr int64_t kStagingOffset = 16 << 10;

/// Some rows times some blocks of a panel.
struct Tile {
  const Int8Slice* rows;
  int64_t slice_stride;
  uint64_t blocks;
  float* sums;
};

/// Prefetches to L2 one of `turns` shares of what follows a block. Short blocks lead on in their own plane. Long ones
/// take a part of the next block of every plane, which keeps all the streams going at once.
template <int kBytes, int kTurns>
HWY_INLINE void prefetch(const GgmlPlanes& planes, uint64_t block, int turn) {
  constexpr int kStreams = kTurns > 1 ? GgmlPlanes::kCount : 1;
  constexpr int kLines = kStreams * ceil_div(kBytes / kStreams, kCacheLineBytes);
  const uint64_t plane = block % GgmlPlanes::kCount;
  const uint8_t* const next = planes.data + (block / GgmlPlanes::kCount + 1) * kBytes +
                              plane * (kTurns > 1 ? kBytes / kStreams : planes.stride);
  constexpr int kEach = ceil_div(kLines, kTurns);
#pragma GCC unroll kUnrolled
  for (int i = 0; i < kEach; ++i) {
    const int line = turn * kLines / kTurns + i;
    if (line < (turn + 1) * kLines / kTurns) {
      __builtin_prefetch(next + line % kStreams * planes.stride + line / kStreams * kCacheLineBytes, 0, 2);
    }
  }
}

template <class Dot, int kChain, class Packed>
HWY_NOINLINE void stream(Tile tile, GgmlPlanes planes, uint64_t first_block) {
  constexpr uint64_t kPerSlice = Int8Slice::kSize / Packed::kLayout.weights;
  alignas(Reals) float sums[kGgmlPanelRows] = {};
  for (uint64_t block = 0; block < tile.blocks; ++block) {
    const Packed weights{planes.block(first_block + block, Packed::kLayout.bytes)};
#pragma GCC unroll 1
    for (int v = 0; v < kPanelVectors; v += kVectors) {
      BlockProduct<Dot, kChain, 1, Packed> product(weights, v, tile.rows + block / kPerSlice * tile.slice_stride,
                                                   block % kPerSlice);
#pragma GCC unroll kUnrolled
      for (int g = 0; g < Packed::kGrouping.groups; ++g) {
        prefetch<Packed::kBytes, Packed::kGrouping.groups>(planes, first_block + block, g);
        product.add_group(g);
      }
      product.add_to(sums, 0);
    }
  }
  std::memcpy(tile.sums, sums, sizeof sums);
}

template <class Packed>
HWY_NOINLINE void unpack(GgmlPlanes planes, uint64_t first_block, int64_t blocks, std::byte* target) {
  using Unpacked = UnpackedBlock<Packed::kGrouping>;
  constexpr int64_t kMostBlocks = kPieceDepth / Packed::kLayout.weights;
  static_assert(kMostBlocks * sizeof(Unpacked) <= kStagingOffset);
  static_assert(kStagingOffset + kMostBlocks * Packed::kBytes <= sizeof(Scratch::slice));
  for (int64_t block = 0; block < blocks; ++block) {
    const Packed weights{planes.block(first_block + block, Packed::kLayout.bytes)};
#pragma GCC unroll 1
    for (int v = 0; v < kPanelVectors; ++v) reinterpret_cast<Unpacked*>(target)[block].fill(weights, v);
  }
}

template <class Dot, int kChain, class Unpacked, int kRows>
HWY_NOINLINE void multiply_unpacked(Tile tile, const std::byte* unpacked) {
  constexpr uint64_t kPerSlice = Int8Slice::kSize / Unpacked::kGrouping.weights();
  for (uint64_t block = 0; block < tile.blocks; ++block) {
#pragma GCC unroll 1
    for (int v = 0; v < kPanelVectors; v += kVectors) {
      BlockProduct<Dot, kChain, kRows, Unpacked> product(reinterpret_cast<const Unpacked*>(unpacked)[block], v,
                                                         tile.rows + block / kPerSlice * tile.slice_stride,
                                                         block % kPerSlice);
#pragma GCC unroll 1
      for (int64_t g = 0; g < Unpacked::kGrouping.groups; ++g) product.add_group(g);
      product.add_to(tile.sums, Sums::kStride);
    }
  }
}

/// Prefetches the next piece of weights to L2, a share for each row that is multiplied by the present one.
struct NextPiece {
  void prefetch_for(int64_t more_rows) {
    for (rows_done += more_rows; line * rows < lines * rows_done; ++line) {
      for (int i = 0; i < streams; ++i) __builtin_prefetch(starts[i] + line * kCacheLineBytes, 0, 2);
    }
  }

  int64_t streams;  ///< The planes that it lies in.
  int64_t lines;    ///< In each of them.
  int64_t rows;
  const uint8_t* starts[GgmlPlanes::kCount] = {};
  int64_t rows_done = 0;
  int64_t line = 0;
};

#if HWY_TARGET <= HWY_AVX3
/// The integer sums of one group after another, for tile after tile of 16 rows. AMX runs ahead of their reader, which
/// hides the latency of its products and its stores.
template <class Unpacked>
class AmxSums {
 public:
  using Exact = Ints[AmxInt8::kRows][1];

  HWY_INLINE AmxSums(const Tile& tile, int64_t rows, const Unpacked* weights)
      : tile_(tile),
        weights_(weights),
        rows_(tile.rows),
        count_(rows / AmxInt8::kRows * tile.blocks * kGrouping.groups) {
    for (int i = 0; i < AmxInt8::kTurns; ++i) step();
  }

  HWY_INLINE const Exact& next() {
    step();
    return saved_[(turn_ - 1) % AmxInt8::kTurns];
  }

 private:
  static constexpr Grouping kGrouping = Unpacked::kGrouping;
  static constexpr uint64_t kLag = 2;  ///< Turns from a product to its store.

  HWY_INLINE void step() {
    if (turn_ - kLag < count_) AmxInt8::save(turn_ - kLag, saved_[(turn_ - kLag) % AmxInt8::kTurns]);
    if (turn_ < count_) {
      const uint64_t k = group_ * kGrouping.words * 4;
      AmxInt8::multiply(turn_, rows_[k / Int8Slice::kSize * tile_.slice_stride].values + k % Int8Slice::kSize,
                        sizeof(Int8Slice), weights_[group_ / kGrouping.groups].group_codes(group_ % kGrouping.groups));
      if (++group_ == tile_.blocks * kGrouping.groups) {
        group_ = 0;
        rows_ += AmxInt8::kRows;
      }
    }
    ++turn_;
  }

  Tile tile_;
  const Unpacked* weights_;
  const Int8Slice* rows_;
  uint64_t count_;
  uint64_t turn_ = 0;
  uint64_t group_ = 0;
  Exact saved_[AmxInt8::kTurns];
};

template <class Unpacked>
HWY_NOINLINE void multiply_on_amx(Tile tile, int64_t rows, const std::byte* unpacked, NextPiece& next_piece) {
  constexpr uint64_t kPerSlice = Int8Slice::kSize / Unpacked::kGrouping.weights();
  const auto* const weights = reinterpret_cast<const Unpacked*>(unpacked);
  AmxSums<Unpacked> exact(tile, rows, weights);
  for (int64_t row = 0; row < rows; row += AmxInt8::kRows) {
    next_piece.prefetch_for(AmxInt8::kRows);
    for (uint64_t block = 0; block < tile.blocks; ++block) {
      BlockProduct<FastDot, 1, AmxInt8::kRows, Unpacked> product(
          weights[block], 0, tile.rows + row + block / kPerSlice * tile.slice_stride, block % kPerSlice);
#pragma GCC unroll 1
      for (int64_t g = 0; g < Unpacked::kGrouping.groups; ++g) product.add_group(g, exact.next());
      product.add_to(tile.sums + row * Sums::kStride, Sums::kStride);
    }
  }
}
#endif

/// The microkernels of one format. All give a row the same bits.
struct Microkernels {
  /// Sets one row's sums. Those that take unpacked weights add to the sums.
  void (*stream)(Tile, GgmlPlanes, uint64_t first_block);
  void (*unpack)(GgmlPlanes, uint64_t first_block, int64_t blocks, std::byte* target);
  void (*whole_tile)(Tile, const std::byte* unpacked);
  void (*one_row)(Tile, const std::byte* unpacked);
  /// For a multiple of 16 rows. Null if AMX does not suit the format.
  void (*amx_tiles)(Tile, int64_t rows, const std::byte* unpacked, NextPiece&) = nullptr;
};

template <class AnyDot, int kFormat>
constexpr Microkernels microkernels() {
  constexpr int kBits = kBlockFormats[kFormat].value_bits();
  using Dot = std::conditional_t<kBits == 8, typename AnyDot::ForBytes, AnyDot>;
  using Packed = PackedBlock<kFormat, kBits == 8 && Dot::kTakesSigned>;
  using Unpacked = UnpackedBlock<Packed::kGrouping>;
  constexpr int kWords = Packed::kGrouping.words;
  constexpr int kLargestPair = 2 * 127 * ((1 << kBits) - 1);
  constexpr int kChain = std::is_same_v<typename Dot::Sum, Ints> ? kWords : std::min(kWords, INT16_MAX / kLargestPair);
  Microkernels kernels{nullptr, unpack<Packed>, multiply_unpacked<Dot, kChain, Unpacked, kTileRows>,
                       multiply_unpacked<Dot, kChain, Unpacked, 1>};
  if constexpr (kStreamedRows > 0) kernels.stream = stream<Dot, kChain, Packed>;
#if HWY_TARGET <= HWY_AVX3
  if constexpr (4 * kWords == AmxInt8::kDepth) kernels.amx_tiles = multiply_on_amx<Unpacked>;
#endif
  return kernels;
}

using MicrokernelTable = std::array<Microkernels, kBlockFormats.size()>;

template <class Dot, int... kFormats>
constexpr MicrokernelTable table_of(std::integer_sequence<int, kFormats...> /*formats*/) {
  return {microkernels<Dot, kFormats>()...};
}

template <class Dot>
constexpr MicrokernelTable kMicrokernels = table_of<Dot>(std::make_integer_sequence<int, kBlockFormats.size()>());

/// Computes one block of the output.
class PanelProduct {
 public:
  PanelProduct(const Microkernels& kernels, const Left& left, const ops::GgmlMatrix& weight, const Block& block,
               Scratch& scratch)
      : kernels_(kernels),
        format_(*weight.format),
        scratch_(scratch),
        is_packed_(weight.values.packing != nullptr),
        left_(reinterpret_cast<const Int8Slice*>(left.data) + block.rows.first),
        slice_stride_(left.rows),
        rows_(block.rows.count),
        blocks_(weight.values.shape[-2]),
        piece_blocks_(kPieceDepth / format_.weights),
        skipped_(is_packed_ ? block.columns.first % kGgmlPanelRows : 0),
        columns_(skipped_ + block.columns.count),
        first_column_(block.columns.first - skipped_),
        planes_(GgmlPlanes::of(weight.values)) {}

  Sums run(bool uses_amx) const {
    if (is_packed_ && rows_ <= kStreamedRows) {
      for (int64_t column = 0; column < columns_; column += kGgmlPanelRows) {
        for (int64_t row = 0; row < rows_; ++row) {
          kernels_.stream({left_ + row, slice_stride_, static_cast<uint64_t>(blocks_), sums(row, column)}, planes_,
                          index_of({column, 0}));
        }
      }
    } else {
      for (int64_t row = 0; row < rows_; ++row) std::fill_n(sums(row, 0), round_up(columns_, kGgmlPanelRows), 0.0F);
      const int64_t amx_rows = uses_amx && kernels_.amx_tiles != nullptr ? rows_ - rows_ % AmxInt8::kRows : 0;
#if HWY_TARGET <= HWY_AVX3
      std::optional<AmxInt8> registers;
      if (amx_rows > 0) registers.emplace();
#endif
      for (Piece piece{0, 0}; exists(piece); piece = after(piece)) multiply(piece, amx_rows);
    }
    return {scratch_.sums + skipped_};
  }

 private:
  struct Piece {
    int64_t column;
    int64_t block;
  };

  float* sums(int64_t row, int64_t column) const { return scratch_.sums + row * Sums::kStride + column; }
  bool exists(Piece piece) const { return piece.column < columns_ && piece.block < blocks_; }

  int64_t index_of(Piece piece) const {
    return (first_column_ + piece.column) / kGgmlPanelRows * blocks_ + piece.block;
  }

  Piece after(Piece piece) const {
    const Piece deeper{piece.column, piece.block + piece_blocks_};
    const Piece beside{piece.column + kGgmlPanelRows, piece.block};
    if (rows_ <= kFewRows) return exists(deeper) ? deeper : Piece{beside.column, 0};
    return exists(beside) ? beside : Piece{0, deeper.block};
  }

  void unpack(Piece piece, int64_t blocks) const {
    if (is_packed_) return kernels_.unpack(planes_, index_of(piece), blocks, scratch_.slice);
    const GgmlPlanes staging{reinterpret_cast<uint8_t*>(scratch_.slice) + kStagingOffset,
                             ceil_div(piece_blocks_, GgmlPlanes::kCount) * kGgmlPanelRows * format_.bytes};
    const uint8_t* const rows = planes_.data + ((first_column_ + piece.column) * blocks_ + piece.block) * format_.bytes;
    for (int64_t block = 0; block < blocks; ++block) {
      pack_ggml_block(format_, rows + block * format_.bytes, blocks_ * format_.bytes, columns_ - piece.column,
                      staging.block(block, format_.bytes));
    }
    kernels_.unpack(staging, 0, blocks, scratch_.slice);
  }

  void multiply(Piece piece, int64_t amx_rows) const {
    const int64_t blocks = std::min(piece_blocks_, blocks_ - piece.block);
    unpack(piece, blocks);

    const int64_t streams = std::min<int64_t>(piece_blocks_, GgmlPlanes::kCount);
    const int64_t lines =
        is_packed_ ? ceil_div(piece_blocks_ / streams * format_.bytes * kGgmlPanelRows, kCacheLineBytes) : 0;
    const int64_t next = exists(after(piece)) ? index_of(after(piece)) : index_of(piece) + blocks;
    NextPiece ahead{streams, lines, rows_};
    for (int i = 0; i < streams; ++i) ahead.starts[i] = planes_.block(next + i, format_.bytes);

    const Int8Slice* const slices = left_ + piece.block * format_.weights / Int8Slice::kSize * slice_stride_;
    const auto tile_at = [&](int64_t row) {
      return Tile{slices + row, slice_stride_, static_cast<uint64_t>(blocks), sums(row, piece.column)};
    };
    if (amx_rows > 0) kernels_.amx_tiles(tile_at(0), amx_rows, scratch_.slice, ahead);
    for (int64_t row = amx_rows; row < rows_;) {
      const bool is_whole = row + kTileRows <= rows_;
      ahead.prefetch_for(is_whole ? kTileRows : 1);
      (is_whole ? kernels_.whole_tile : kernels_.one_row)(tile_at(row), scratch_.slice);
      row += is_whole ? kTileRows : 1;
    }
  }

  const Microkernels& kernels_;
  const BlockFormat& format_;
  Scratch& scratch_;
  bool is_packed_;
  const Int8Slice* left_;
  int64_t slice_stride_;
  int64_t rows_;
  int64_t blocks_;
  int64_t piece_blocks_;
  int64_t skipped_;  ///< The columns of the first panel that come before the block.
  int64_t columns_;
  int64_t first_column_;
  GgmlPlanes planes_;
};

/// Rounds run number `run` of a slice's activations to int8.
void quantize_run(const float* x, int run, Int8Slice& slice) {
  const hn::RebindToSigned<Floats> ints;
  const int first = run * kInputRun;
  // As integers, magnitudes keep their order, and NaN is the greatest.
  auto magnitudes = hn::Zero(ints);
  for (int i = first; i < first + kInputRun; i += kLanes) {
    magnitudes = hn::Max(magnitudes, hn::BitCast(ints, hn::Abs(load(x + i))));
  }
  const ops::Int8Scale rounding(std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(ints, magnitudes))));
  int total = 0;
  for (int half = first; half < first + kInputRun; half += 16) {
    auto sums = hn::Zero(ints);
    for (int i = half; i < half + 16; i += kLanes) {
      const auto q = hn::NearestInt(rounding.inverse == 0 ? splat(0) : hn::Mul(load(x + i), splat(rounding.inverse)));
      hn::StoreU(hn::DemoteTo(kSignedBytes, q), kSignedBytes, slice.values + i);
      sums = hn::Add(sums, q);
    }
    const int sum = hn::GetLane(hn::SumOfLanes(ints, sums));
    slice.sums_of_16[half / 16] = static_cast<float>(sum) * rounding.scale;
    total += sum;
  }
  slice.scales[run] = rounding.scale;
  slice.sums_of_32[run] = static_cast<float>(total) * rounding.scale;
}

class Multiplier final : public GgmlMultiplier {
 public:
  Multiplier(std::string name, const MicrokernelTable& kernels, bool uses_amx = false)
      : name_(std::move(name)), kernels_(&kernels), uses_amx_(uses_amx) {}

  std::string_view name() const override { return name_; }
  int64_t tile_rows() const override { return uses_amx_ ? AmxInt8::kRows : kTileRows; }

  void set_row(const Left& left, int64_t row, const void* values, DType dtype) const override {
    Int8Slice* const slice = reinterpret_cast<Int8Slice*>(left.data) + row;
    for (int64_t start = 0; start < left.depth; start += Int8Slice::kSize) {
      const auto count = static_cast<int>(std::min<int64_t>(Int8Slice::kSize, left.depth - start));
      float x[Int8Slice::kSize];
      visit_float(dtype, [&]<class T>(T) HWY_ATTR { convert(x, static_cast<const T*>(values) + start, count); });
      for (int run = 0; run < count / kInputRun; ++run)
        quantize_run(x, run, slice[start / Int8Slice::kSize * left.rows]);
    }
  }

  Sums multiply(const Left& left, const ops::GgmlMatrix& weight, const Block& block, Scratch& scratch) const override {
    const auto index = std::ranges::find(kBlockFormats, weight.format->id, &BlockFormat::id) - kBlockFormats.begin();
    return PanelProduct((*kernels_)[index], left, weight, block, scratch).run(uses_amx_);
  }

 private:
  std::string name_;
  const MicrokernelTable* kernels_;
  bool uses_amx_;
};

}  // namespace
}  // namespace int8

std::vector<const GgmlMultiplier*> usable_multipliers() {
  std::vector<const GgmlMultiplier*> usable;
#ifdef TENON_HAS_FAST_DOT
  static const int8::Multiplier fast(text("{}{}", kTarget, HWY_TARGET == HWY_NEON ? "dot" : "vnni"),
                                     int8::kMicrokernels<int8::FastDot>);
  constexpr KernelTier kPlainTier = kLanes == 16 ? KernelTier::kAvx512 : KernelTier::kAvx2;
  if (kernel_tier() > kPlainTier && has_int8_dot_product(/*vector_bits=*/32 * kLanes)) {
    static const int8::Multiplier amx("amx", int8::kMicrokernels<int8::FastDot>, /*uses_amx=*/true);
    if (kLanes == 16 && is_usable(Unit::kAmx)) usable.push_back(&amx);
    usable.push_back(&fast);
  }
#endif
#if HWY_TARGET > HWY_AVX3
  static const int8::Multiplier plain(std::string(kTarget), int8::kMicrokernels<int8::PlainDot>);
  usable.push_back(&plain);
#endif
  return usable;
}

/// In place of hwy::SupportedTargets(), a call to which makes dispatch forget the cap of TENON_KERNELS.
int64_t dispatched_target() { return HWY_TARGET; }

}  // namespace tenon::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::cpu {
HWY_EXPORT(usable_multipliers);
#if (HWY_TARGETS & HWY_AVX3) && (HWY_TARGETS & HWY_AVX2)
HWY_EXPORT(dispatched_target);
#endif
std::vector<const GgmlMultiplier*> ggml_multipliers() {
  std::vector<const GgmlMultiplier*> usable = HWY_DYNAMIC_DISPATCH(usable_multipliers)();
#if (HWY_TARGETS & HWY_AVX3) && (HWY_TARGETS & HWY_AVX2)
  if (HWY_DYNAMIC_DISPATCH(dispatched_target)() == HWY_AVX3) usable.push_back(N_AVX2::usable_multipliers().back());
#endif
  return usable;
}
}  // namespace tenon::cpu
#endif
