#include "providers/cpu/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "providers/cpu/product.cpp"
#include <hwy/foreach_target.h>

#include "providers/cpu/readers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE {
namespace {

/// Up to this many rows stay in the second cache whole, so the weights can be read in the order in which they lie.
constexpr int64_t kFewRows = 64;

/// The work on one block. A very few rows are multiplied as the weights stream past. For more, the weights are
/// unpacked a slice at a time, and every tile of rows passes by the slice.
template <class Math, class T>
class BlockProduct {
 public:
  using Element = Math::Element;

  BlockProduct(const Left& left, const Right& right, const Block& block, Scratch& scratch)
      : left_(Runs<Element>{reinterpret_cast<Element*>(left.data), Runs<Element>::stride_for(left.rows)}.from(
            block.rows.first, 0)),
        right_(right),
        scratch_(scratch),
        columns_(block.columns),
        rows_(block.rows.count),
        depth_(left.depth),
        skipped_(right.is_packed ? (right.first + columns_.first) % kPanelRows : 0),
        panels_(ceil_div(skipped_ + columns_.count, kPanelRows)) {}

  Sums run() const {
    right_.is_packed&& rows_ <= Math::kStreamedRows ? stream<Math::kStreamedRows>() : multiply_slices();
    return {scratch_.sums + skipped_};
  }

 private:
  static_assert(Math::kSliceDepth * kPanelRows * sizeof(Element) <= sizeof(Scratch::slice));

  struct Slice {
    int64_t panel;
    int64_t first;
  };

  int64_t first_line(Slice slice) const {
    return right_.planes.line_of((right_.first + columns_.first) / kPanelRows + slice.panel, slice.first);
  }

  template <int kRows>
  HWY_NOINLINE void stream() const {
    if constexpr (kRows > 0) {
      if (rows_ < kRows) return stream<kRows - 1>();
      const Runs<Element> left = left_;
      const Planes planes = right_.planes;
      for (int64_t panel = 0; panel < panels_; ++panel) {
        Vec sums[kRows][kPanelVectors];
#pragma GCC unroll 32
        for (int i = 0; i < kRows * kPanelVectors; ++i) sums[i / kPanelVectors][i % kPanelVectors] = splat(0);
        int64_t line = first_line({panel, 0});
        for (const Element *run = left.data, *end = left.at(0, padded_depth(depth_)); run < end; run += left.stride) {
#pragma GCC unroll 1
          for (int64_t first = 0; first < kRun; first += kLineColumns, ++line) {
            read_line<T>(planes, line, first, [&](int64_t k, int vector, auto values) HWY_ATTR {
#pragma GCC unroll 4
              for (int row = 0; row < kRows; ++row) {
                sums[row][vector] = Math::add(sums[row][vector], run + row * kRun + k, values);
              }
            });
          }
        }
#pragma GCC unroll 32
        for (int i = 0; i < kRows * kPanelVectors; ++i) {
          store(scratch_.sums + i / kPanelVectors * Sums::kStride + panel * kPanelRows + i % kPanelVectors * kLanes,
                sums[i / kPanelVectors][i % kPanelVectors]);
        }
      }
    }
  }

  HWY_NOINLINE void unpack(Slice slice, int64_t depth, Element* target) const {
    if (right_.is_packed) {
      const Planes planes = right_.planes;
      for (int64_t first = 0, line = first_line(slice); first < depth; first += kLineColumns, ++line) {
        read_line<T>(planes, line, first,
                     [target](int64_t k, int vector, auto values) HWY_ATTR { Math::put(target, k, vector, values); });
      }
      return;
    }
    const T* rows[2 * kPanelRows];  // This panel's, and the next one's. The last row stands in for those past it.
    for (int64_t i = 0; i < 2 * kPanelRows; ++i) {
      const int64_t row = columns_.first + std::min(slice.panel * kPanelRows + i, columns_.count - 1);
      rows[i] =
          reinterpret_cast<const T*>(right_.data) + right_.first + row * right_.row_stride + slice.first * right_.step;
    }
    const int64_t columns = std::min(depth, depth_ - slice.first);
    RowPrefetcher ahead(rows + kPanelRows, right_.step == 1 ? kPanelRows : 0, columns);
    transpose_rows<Math>(target, rows, columns, right_.step, ahead);
  }

  void multiply_slices() const {
    const Math math(rows_);
    // One tile is bound by memory, which short slices keep busy.
    const int64_t slice_depth = rows_ <= Math::kTileRows ? 128 : Math::kSliceDepth;
    const int64_t slices = ceil_div(padded_depth(depth_), slice_depth);
    const bool by_panel = right_.is_packed && rows_ <= kFewRows;
    const auto slice_at = [&](int64_t step) {
      return by_panel ? Slice{step / slices, step % slices * slice_depth}
                      : Slice{step % panels_, step / panels_ * slice_depth};
    };
    auto* const unpacked = reinterpret_cast<Element*>(scratch_.slice);
    for (int64_t step = 0; step < panels_ * slices; ++step) {
      const Slice slice = slice_at(step);
      const int64_t depth = std::min(slice_depth, padded_depth(depth_) - slice.first);
      unpack(slice, depth, unpacked);
      Tile<Element> tile{
          .panel = unpacked, .depth = depth, .sums_stride = Sums::kStride, .accumulate = slice.first > 0};
      if (right_.is_packed) {
        tile.ahead = {
            reinterpret_cast<const std::byte*>(right_.planes.quarter<T>(first_line(slice_at(step + 1)), 0)),
            right_.planes.stride_bytes(),
            static_cast<int>(depth / kLineColumns * kPanelRows * sizeof(T) / ceil_div(rows_, Math::kTileRows))};
      }
      for (int64_t row = 0; row < rows_; row += Math::kTileRows, tile.ahead.next += tile.ahead.bytes) {
        tile.left = left_.from(row, slice.first);
        tile.rows = std::min(Math::kTileRows, rows_ - row);
        tile.sums = scratch_.sums + row * Sums::kStride + slice.panel * kPanelRows;
        math.multiply(tile);
      }
    }
  }

  Runs<Element> left_;
  const Right& right_;
  Scratch& scratch_;
  Span columns_;
  int64_t rows_;
  int64_t depth_;
  int64_t skipped_;  ///< Columns of the first panel that come before the block.
  int64_t panels_;
};

template <class Math, class T>
class PanelMultiplier final : public Multiplier {
 public:
  using Element = Math::Element;

  int64_t tile_rows() const override { return Math::kTileRows; }

  int64_t left_bytes(int64_t rows, int64_t depth) const override {
    return round_up(Runs<Element>::elements(rows, depth) * static_cast<int64_t>(sizeof(Element)), kCacheLineBytes);
  }

  void set_row(const Left& left, int64_t row, const void* values, int64_t step) const override {
    const Runs<Element> runs{reinterpret_cast<Element*>(left.data), Runs<Element>::stride_for(left.rows)};
    set_runs(runs, row, static_cast<const T*>(values), left.depth, step);
  }

  Sums multiply(const Left& left, const Right& right, const Block& block, Scratch& scratch) const override {
    return BlockProduct<Math, T>(left, right, block, scratch).run();
  }
};

template <Unit kUnit>
const Multiplier* multiplier_on(DType dtype) {
  return visit_dtype_of<kUnit>(dtype, []<class T>(T) -> const Multiplier* {
    static const PanelMultiplier<Arithmetic<kUnit>, T> multiplier;
    return &multiplier;
  });
}

const Multiplier* find_multiplier([[maybe_unused]] Unit unit, DType dtype) {
#if HWY_TARGET <= HWY_AVX3
  if (unit == Unit::kAmx) return multiplier_on<Unit::kAmx>(dtype);
  if (unit == Unit::kDotProduct) return multiplier_on<Unit::kDotProduct>(dtype);
#endif
  return multiplier_on<Unit::kVector>(dtype);
}

}  // namespace
}  // namespace tenon::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::cpu {

HWY_EXPORT(find_multiplier);
const Multiplier& multiplier_for(Unit unit, DType dtype) { return *HWY_DYNAMIC_DISPATCH(find_multiplier)(unit, dtype); }

int64_t block_width(int64_t row_blocks, int64_t columns) {
  constexpr int64_t kTasksPerThread = 4;
  int64_t width = kBlockColumns;
  while (width > kPanelRows && row_blocks * ceil_div(columns, width) < kTasksPerThread * thread_count()) width /= 2;
  return width;
}

int64_t block_height(const Multiplier& multiplier, int64_t rows) {
  return rows > 0 ? round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), multiplier.tile_rows()) : 1;
}

}  // namespace tenon::cpu
#endif
