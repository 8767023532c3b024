#pragma once

#include <algorithm>
#include <cstdint>

// AMX's integer products, for GGUF blocks. Each group of weights and each run of activations has a scale of its own, so
// an accumulator takes one product, and is then stored for vector code to scale. Tile registers are not renamed, so
// products take turns on four sets of them.
namespace tenon::cpu {

/// Configures the calling thread's tile registers until it is destroyed. Only for when is_usable(Unit::kAmx).
class AmxInt8 {
 public:
  static constexpr int kRows = 16;
  /// The weights in a group. Groups of 16 need twice as many stores, and VNNI is then faster.
  static constexpr int kDepth = 32;
  static constexpr int kTurns = 4;
  static constexpr int64_t kRowBytes = 64;

#ifdef __x86_64__
  AmxInt8() {
    struct alignas(kRowBytes) {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    // Tiles 0 to 3 are accumulators, 4 and 5 activations, and 6 and 7 weights.
    std::fill_n(shapes.row_bytes, 8, kRowBytes);
    std::fill_n(shapes.row_bytes + 4, 2, kDepth);
    std::fill_n(shapes.rows, 6, kRows);
    std::fill_n(shapes.rows + 6, 2, kDepth / 4);
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  AmxInt8(const AmxInt8&) = delete;
  AmxInt8& operator=(const AmxInt8&) = delete;
  ~AmxInt8() { asm volatile("tilerelease"); }

  // An instruction names its registers, so these two look for the turn's at compile time.

  /// Starts to multiply 16 rows of signed activations by one group of a panel's unsigned codes.
  template <int kTurn = 0>
  [[gnu::always_inline]] static void multiply(uint64_t turn, const int8_t* rows, int64_t stride, const void* codes) {
    if constexpr (kTurn + 1 < kTurns) {
      if (turn % kTurns != kTurn) return multiply<kTurn + 1>(turn, rows, stride, codes);
    }
    asm volatile(
        "tilezero %%tmm%c0; tileloadd (%3,%4), %%tmm%c1; tileloadd (%5,%6), %%tmm%c2;"
        "tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kTurn),
        "i"(4 + kTurn % 2), "i"(6 + kTurn % 2), "r"(rows), "r"(stride), "r"(codes), "r"(kRowBytes));
  }

  /// Stores the 16 x 16 int32 of that turn's product.
  template <int kTurn = 0, class Sums>
  [[gnu::always_inline]] static void save(uint64_t turn, Sums& sums) {
    static_assert(sizeof sums == kRows * kRowBytes);
    if constexpr (kTurn + 1 < kTurns) {
      if (turn % kTurns != kTurn) return save<kTurn + 1>(turn, sums);
    }
    asm volatile("tilestored %%tmm%c1, (%2,%3)" : "=m"(sums) : "i"(kTurn), "r"(&sums), "r"(kRowBytes));
  }
#endif
};

}  // namespace tenon::cpu
