// The microkernel for GGUF blocks: a few rows of int8 activations times one block of a panel.
#if defined(TENON_CPU_GGML_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TENON_CPU_GGML_TILE_INL_H
#undef TENON_CPU_GGML_TILE_INL_H
#else
#define TENON_CPU_GGML_TILE_INL_H
#endif

#include "providers/cpu/ggml_product.h"
#include "providers/cpu/int8_dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE::int8 {

/// Unrolling turns the table of formats into constants. It is not worth its compile time where speed is not the point.
#if defined(TENON_HAS_FAST_DOT) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
constexpr int kUnrolled = 16;
#else
constexpr int kUnrolled = 1;
#endif

constexpr int kInputRun = ops::Int8Scale::kRun;
constexpr int kPanelVectors = kGgmlPanelRows / kWidth;
/// One pass over a panel takes this many of its vectors, for up to kTileRows rows.
constexpr int kVectors = kPanelVectors < 2 ? 1 : 2;
constexpr int kTileRows = 8 / kVectors;

/// All that the microkernel needs to know of a format. With u for the codes and x for the activations, it computes
/// d * sum(a * u * x) + offset * sum(b * x). A zero point is thus an offset of -d * zero, with a for b.
struct Grouping {
  constexpr Grouping(const BlockFormat& format, bool is_signed)
      : groups(format.weights / format.group), words(format.group / 4), has_offset(!is_signed) {}

  constexpr int weights() const { return groups * words * 4; }
  constexpr bool is_long() const { return groups > 1; }

  int groups;
  int words;  ///< In a group, of four weights each.
  bool has_offset;
};

/// Where four neighbouring fields lie in a block of a panel, one in each byte of a word.
struct Place {
  /// The fields are to start at bit `to` of their bytes.
  constexpr Place(const BlockFormat& format, Bits first, int to)
      : offset(InterleavedUnit(format, first.byte).first * kGgmlPanelRows),
        unit_bytes(InterleavedUnit(format, first.byte).size),
        shift(8 * (first.byte - offset / kGgmlPanelRows) + first.shift - to),
        mask((first.mask() << to) * 0x01010101U) {}
  constexpr Place() = default;

  HWY_INLINE Words load(const uint8_t* block, int64_t v) const {
    const auto word = read<Words>(block + offset + v * sizeof(Words));
    return (shift >= 0 ? word >> shift : word << -shift) & mask;
  }

  /// Of the first field alone, which may lie among the halves.
  HWY_INLINE Words load_one(const uint8_t* block, int64_t v) const {
    if (unit_bytes == 4) return load(block, v) & 255;
    const Words word = __builtin_convertvector(read<Halves>(block + offset + v * sizeof(Halves)), Words);
    return (word << 8 >> (shift + 8)) & (mask & 255);
  }

  int offset = 0;
  int unit_bytes = 0;
  int shift = 0;
  uint32_t mask = 0;
};

/// The places of the low and the high bits of every `step`-th field.
template <size_t kCount>
constexpr auto places(const BlockFormat& format, SplitBits (BlockFormat::*bits_of)(int) const, int step) {
  std::array<std::array<Place, 2>, kCount> result{};
  for (int i = 0; i < static_cast<int>(kCount); ++i) {
    const auto [low, high] = (format.*bits_of)(i * step);
    result[i] = {Place(format, low, 0), Place(format, high, low.count)};
  }
  return result;
}

/// One block of a panel, decoded in registers as it is read. `v` counts the panel's vectors. Codes of eight bits come
/// with their sign if kIsSigned, and all others come without.
template <int kFormat, bool kIsSigned>
struct PackedBlock {
  static constexpr BlockFormat kLayout = as_packed(kBlockFormats[kFormat]);
  static constexpr Grouping kGrouping{kLayout, kIsSigned};
  static constexpr int kBytes = kLayout.bytes * kGgmlPanelRows;

  /// Of weights 4 * word to 4 * word + 3.
  HWY_INLINE Words codes(int64_t word, int64_t v) const {
    static constexpr auto kPlaces = places<kLayout.weights / 4>(kLayout, &BlockFormat::code_bits, 4);
    Words codes = kPlaces[word][0].load(data, v);
    if constexpr (kLayout.code_high.bits > 0) codes |= kPlaces[word][1].load(data, v);
    if constexpr (kLayout.has_table) return shuffle(table(), codes);
    return kLayout.code_low.bits == 8 && !kIsSigned ? codes ^ 0x80808080 : codes;
  }

  /// A group's a.
  HWY_INLINE Reals scales(int g, int64_t v) const {
    Words field;
    if constexpr (kLayout.scale_low.bits > 0 && kLayout.scale_low.width == 1) {
      static constexpr auto kPlaces = places<kGrouping.groups>(kLayout, &BlockFormat::scale_bits, 1);
      field = kPlaces[g][0].load_one(data, v) | kPlaces[g][1].load_one(data, v);
    } else {
      static constexpr auto kPlaces = places<kGrouping.groups / 4>(kLayout, &BlockFormat::scale_bits, 4);
      const Words fields = kPlaces[g / 4][0].load(data, v) | kPlaces[g / 4][1].load(data, v);
      field = byte_of(kLayout.scale_low.bits == 8 ? fields ^ 0x80808080 : fields, g);
    }
    return __builtin_convertvector(Ints(field) - kLayout.scale_zero, Reals);
  }

  /// A group's b.
  HWY_INLINE Reals mins(int g, int64_t v) const {
    if constexpr (kLayout.has_min()) {
      static constexpr auto kPlaces = places<kGrouping.groups / 4>(kLayout, &BlockFormat::min_bits, 4);
      const Words fields = kPlaces[g / 4][0].load(data, v) | kPlaces[g / 4][1].load(data, v);
      return __builtin_convertvector(Ints(byte_of(fields, g)), Reals);
    } else {
      return scales(g, v);
    }
  }

  HWY_INLINE Reals d(int64_t v) const { return halves(kLayout.d, v); }

  HWY_INLINE Reals offset(int64_t v) const {
    if constexpr (kLayout.has_min()) return kLayout.is_long() ? -halves(kLayout.m, v) : halves(kLayout.m, v);
    return d(v) * static_cast<float>(-kLayout.zero);
  }

  const uint8_t* data;

 private:
  HWY_INLINE Reals halves(int byte, int64_t v) const {
    return read_halves(data + byte * kGgmlPanelRows + v * sizeof(Halves));
  }

  static HWY_INLINE Words byte_of(Words fields, int g) { return fields >> 8 * (g % 4) & 255; }

  static HWY_INLINE Words table() {
    static constexpr auto kTable = [] {
      std::array<uint8_t, sizeof(Words)> values{};
      for (size_t i = 0; i < values.size(); ++i) values[i] = BlockFormat::looked_up(i % 16) ^ (kIsSigned ? 128 : 0);
      return values;
    }();
    return read<Words>(kTable.data());
  }
};

/// The same block decoded into memory, for many rows to share.
template <Grouping kShape>
class UnpackedBlock {
 public:
  static constexpr Grouping kGrouping = kShape;

  template <class Packed>
  HWY_INLINE void fill(const Packed& source, int64_t v) {
#pragma GCC unroll kUnrolled
    for (int g = 0; g < kGrouping.groups; ++g) {
#pragma GCC unroll kUnrolled
      for (int i = 0; i < kGrouping.words; ++i)
        codes_[g * kGrouping.words + i][v] = source.codes(g * kGrouping.words + i, v);
      if constexpr (kGrouping.is_long()) {
        scales_[g][v] = source.scales(g, v);
        if constexpr (kGrouping.has_offset) mins_[g][v] = source.mins(g, v);
      }
    }
    d_[v] = source.d(v);
    offset_[v] = source.offset(v);
  }

  HWY_INLINE Words codes(int64_t word, int64_t v) const { return codes_[word][v]; }
  HWY_INLINE const void* group_codes(uint64_t g) const { return codes_[g * kGrouping.words]; }
  HWY_INLINE Reals scales(int64_t g, int64_t v) const { return scales_[g][v]; }
  HWY_INLINE Reals mins(int g, int64_t v) const { return mins_[g][v]; }
  HWY_INLINE Reals d(int64_t v) const { return d_[v]; }
  HWY_INLINE Reals offset(int64_t v) const { return offset_[v]; }

 private:
  Words codes_[kGrouping.groups * kGrouping.words][kPanelVectors];
  Reals scales_[kGrouping.groups][kPanelVectors];
  Reals mins_[kGrouping.groups][kPanelVectors];
  Reals d_[kPanelVectors];
  Reals offset_[kPanelVectors];
};

/// The product of kRows rows with kVectors vectors of one block, which is a PackedBlock or an UnpackedBlock. One of the
/// Dot's sums can take kChain words.
template <class Dot, int kChain, int kRows, class Source>
class BlockProduct {
 public:
  static constexpr Grouping kGrouping = Source::kGrouping;

  /// `block` counts within the rows' slices.
  HWY_INLINE BlockProduct(const Source& weights, int64_t first_vector, const Int8Slice* rows, int64_t block)
      : weights_(weights), first_vector_(first_vector), rows_(rows), block_(block) {}

  HWY_INLINE void add_group(int64_t g) {
    Ints exact[kRows][kVectors] = {};
#pragma GCC unroll 8
    for (int word = 0; word < kGrouping.words; word += kChain) add_chain(exact, g * kGrouping.words + word);
    add_group(g, exact);
  }

  /// For a group whose integer sums are known.
  HWY_INLINE void add_group(int64_t g, const Ints (&exact)[kRows][kVectors]) {
    const int64_t run = (block_ * kGrouping.weights() + g * kGrouping.words * 4) / kInputRun;
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        const Reals scaled = __builtin_convertvector(exact[r][v], Reals) * Reals(broadcast(&rows_[r].scales[run]));
        if constexpr (kGrouping.is_long()) {
          totals_[r][v] = multiply_add(scaled, weights_.scales(g, first_vector_ + v), totals_[r][v]);
        } else {
          totals_[r][v] = scaled;
        }
        if constexpr (kRows == 1) pin(totals_[r][v]);
      }
    }
  }

  /// After the last group. `sums` has a row every `stride` floats.
  HWY_INLINE void add_to(float* sums, int64_t stride) const {
    Reals d[kVectors];
    Reals offset[kVectors];
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
      d[v] = weights_.d(first_vector_ + v);
      offset[v] = weights_.offset(first_vector_ + v);
    }
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        float* const place = sums + r * stride + (first_vector_ + v) * kWidth;
        Reals total = multiply_add(totals_[r][v], d[v], read<Reals>(place));
        if constexpr (kGrouping.has_offset) {
          total = multiply_add(offset_factor(rows_[r], first_vector_ + v), offset[v], total);
        }
        std::memcpy(place, &total, sizeof total);
      }
    }
  }

 private:
  HWY_INLINE void add_chain(Ints (&exact)[kRows][kVectors], int64_t first_word) const {
    const int8_t* const values = rows_->values + block_ * kGrouping.weights() + 4 * first_word;
    typename Dot::Sum sums[kRows][kVectors] = {};
#pragma GCC unroll kUnrolled
    for (int word = 0; word < kChain; ++word) {
      Words codes[kVectors];
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        codes[v] = weights_.codes(first_word + word, first_vector_ + v);
        if constexpr (kRows > 1) pin(codes[v]);
      }
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const Words x = broadcast(values + r * sizeof(Int8Slice) + 4 * word);
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) pin(sums[r][v] = Dot::add(sums[r][v], codes[v], x));
      }
    }
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        if constexpr (std::is_same_v<typename Dot::Sum, Ints>) {
          exact[r][v] += sums[r][v];
        } else {
          exact[r][v] += add_pairs(sums[r][v]);
        }
      }
    }
  }

  /// sum(b * x)
  HWY_INLINE Reals offset_factor(const Int8Slice& row, int64_t v) const {
    if constexpr (kGrouping.is_long()) {
      const float* const sums = kGrouping.groups == 16 ? row.sums_of_16 : row.sums_of_32;
      Reals total = {};
#pragma GCC unroll kUnrolled
      for (int g = 0; g < kGrouping.groups; ++g) {
        total = multiply_add(weights_.mins(g, v), Reals(broadcast(sums + g)), total);
      }
      return total;
    } else {
      return Reals(broadcast(&row.sums_of_32[block_]));
    }
  }

  const Source& weights_;
  int64_t first_vector_;
  const Int8Slice* rows_;
  int64_t block_;
  Reals totals_[kRows][kVectors] = {};
};

}  // namespace tenon::cpu::HWY_NAMESPACE::int8
HWY_AFTER_NAMESPACE();

#endif
