#include "providers/cpu/coded_lines.h"

#include <algorithm>
#include <cstring>

namespace tenon::cpu {

// The loops are written for the compiler to vectorise.
void CodedLine::encode(const std::array<const BFloat16*, kPanelRows>& rows, int64_t column, int64_t count) const {
  uint16_t weights[2][kLinePlaces];
  if (count >= kLineColumns) {
#pragma GCC unroll 64
    for (int i = 0; i < 2 * kPanelRows; ++i) {
      std::memcpy(&weights[i % 2][place_in_line(i / 2)], rows[i / 2] + column + i % 2 * 2, 2 * sizeof(BFloat16));
    }
  } else {
    for (int i = 0; i < kLineColumns * kPanelRows; ++i) {
      const int k = i % kLineColumns;
      const int row = i / kLineColumns;
      weights[k / 2][place_in_line(row) + k % 2] = k < count ? rows[row][column + k].bits : 0;
    }
  }

  uint8_t high[2][kLinePlaces];
  uint8_t greatest = 7;
  for (int pair = 0; pair < 2; ++pair) {
    uint8_t* const low = low_bytes[pair];
    for (int i = 0; i < kLinePlaces; ++i) {
      low[i] = static_cast<uint8_t>(weights[pair][i]);
      high[pair][i] = weights[pair][i] >> 8;
      greatest = std::max<uint8_t>(greatest, high[pair][i] & 0x7F);
    }
  }

  const uint8_t window = greatest - 7;
  const auto code = [](uint8_t byte) -> uint8_t { return (byte >> 4 & 8) | (byte & 7); };
  const auto error = [&](uint8_t byte) -> uint8_t { return (byte ^ high_byte(window, byte & 7)) & 0x78; };
  uint8_t halves[2][kLinePlaces];
  uint8_t errors = 0;
  for (int i = 0; i < kLinePlaces; ++i) {
    halves[0][i] = code(high[0][i]) | code(high[1][i]) << 4;
    halves[1][i] = error(high[0][i]) >> 3 | error(high[1][i]) << 1;
    errors |= halves[1][i];
  }
  std::copy_n(halves[0], kLinePlaces, codes);
  std::copy_n(halves[1], kLinePlaces, corrections);
  *tag = errors != 0 ? window | kCorrected : window;
}

}  // namespace tenon::cpu
