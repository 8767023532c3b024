#pragma once

#include <array>

#include "providers/cpu/panels.h"

// Lines of bfloat16 of which a product reads 12 bits a weight, with nothing lost.
//
// A weight's high byte is its sign and the top seven bits of its exponent. Among neighbouring weights those seven
// nearly always lie in a window of eight values, so a code of four bits and a table give the byte back. The four bits
// by which the table is wrong are kept apart, and are read only for the few lines in which they are not all zero.
namespace tenon::cpu {

constexpr int kLinePlaces = 2 * kPanelRows;

/// A line is two pairs of columns. Each pair has a plane for its low bytes. The pairs share the bytes of the other two
/// planes, where the first has the low four bits.
struct CodedLine {
  CodedLine(const Planes& planes, int64_t line)
      : CodedLine(planes.quarter<BFloat16>(line, 0), planes.stride_bytes() / 2, planes.tags() + line) {}
  /// From its quarters, which lie `stride` elements apart.
  CodedLine(BFloat16* first, int64_t stride, uint8_t* its_tag)
      : low_bytes{bytes(first), bytes(first + stride)},
        codes(bytes(first + 2 * stride)),
        corrections(bytes(first + 3 * stride)),
        tag(its_tag) {}

  /// From `count` columns at `column` of each row, and zeros for the rest.
  void encode(const std::array<const BFloat16*, kPanelRows>& rows, int64_t column, int64_t count) const;
  BFloat16 decode(int64_t row, int64_t column) const;

  uint8_t* low_bytes[2];
  uint8_t* codes;
  uint8_t* corrections;
  uint8_t* tag;

 private:
  static uint8_t* bytes(BFloat16* quarter) { return reinterpret_cast<uint8_t*>(quarter); }
};

/// Where a row's pair starts. Vectors interleave bytes within blocks of 16, and this order brings the rows out in turn.
constexpr int64_t place_in_line(int64_t row) { return 2 * (row % 16 / 4 * 8 + row / 16 * 4 + row % 4); }

/// A line's tag is the least value in its window, plus this if it needs its corrections.
constexpr uint8_t kCorrected = 0x80;

/// The sign, and the value in the window that ends in the code's three other bits.
constexpr uint8_t high_byte(uint8_t tag, uint8_t code) { return (code & 8) << 4 | ((tag + ((code - tag) & 7)) & 0x7F); }

inline BFloat16 CodedLine::decode(int64_t row, int64_t column) const {
  const int64_t pair = column / 2;
  const int64_t place = place_in_line(row) + column % 2;
  const auto half = [&](const uint8_t* both) { return static_cast<uint8_t>(both[place] >> 4 * pair & 15); };
  BFloat16 weight;
  weight.bits = (high_byte(*tag, half(codes)) ^ half(corrections) << 3) << 8 | low_bytes[pair][place];
  return weight;
}

}  // namespace tenon::cpu
