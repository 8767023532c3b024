#pragma once

#include "providers/cuda/nvidia/ggml_packing.cuh"
#include "providers/cuda/nvidia/mma.cuh"

// The inner product of the GGUF kernels, on int8 mma. A *tile* is 16 rows of weights, which are mma's M dimension, so a
// slice of it is two bricks in shared memory. The table of formats becomes shifts and masks at compile time. The
// integer sum of each run of 32 is exact, and is scaled and added in float32, in order of K.
namespace tenon::cuda {

constexpr int kRunDepth = ops::Int8Scale::kRun;
constexpr int kSliceRuns = kSliceDepth / kRunDepth;
constexpr int kTileWeights = 2 * kBrickRows;
constexpr int kMmaRows = 8;  ///< Rows of activations, which are mma's N dimension.

/// A slice of one row of activations.
struct alignas(kWideBytes) Int8Slice {
  int8_t values[kSliceDepth];
  float scales[kSliceRuns];
  float sums[kSliceRuns];      ///< Of each run once scaled, which the weights' minimums multiply.
  int8_t padding[kWideBytes];  ///< An odd number of 16-byte chunks puts eight rows in different banks.
};

/// An integer of up to 22 bits that is added to the bits of this float is added to its value.
constexpr float kIntegerBias = 0x1.8p23F;
constexpr int kIntegerBiasBits = 0x4B400000;

constexpr int kInputPitch = sizeof(Int8Slice);
constexpr int kRowTileBytes = kMmaRows * kInputPitch;

template <int kFormat>
constexpr BlockFormat kFormatAt = kBlockFormats[kFormat];
template <int kFormat>
constexpr BrickLayout kLayoutAt{kBlockFormats[kFormat]};
template <int kFormat>
constexpr int kBrickBytes = kLayoutAt<kFormat>.bytes();

/// sums = kIntegerBiasBits + a (16 x 32) * b (32 x 8)
template <bool kIsSigned>
__device__ void mma_int8(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define TENON_MMA_INT8(type)                                              \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type                       \
      ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};" \
      : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(kIntegerBiasBits))
  if constexpr (kIsSigned) {
    TENON_MMA_INT8("s8");
  } else {
    TENON_MMA_INT8("u8");
  }
#undef TENON_MMA_INT8
#endif
}

/// The same for a depth of 16, with signed weights.
__device__ inline void mma_int8(int (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
      : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
      : "r"(a0), "r"(a1), "r"(b), "r"(kIntegerBiasBits));
#endif
}

/// sums += a (16 x 8) * b (8 x 8), on the leading 11 bits of each.
__device__ inline void mma_tf32(float (&sums)[4], const float (&a)[4], float b0, float b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
#endif
}

/// Converts and scales a sum of mma_int8 with one multiply-add. A scale has at most 19 significant bits, so its product
/// with the bias is exact.
class SumScale {
 public:
  SumScale() = default;
  __device__ explicit SumScale(float scale) : scale_(scale), bias_(scale * -kIntegerBias) {}
  __device__ float operator()(int sum) const { return fmaf(__int_as_float(sum), scale_, bias_); }

 private:
  float scale_;
  float bias_;
};

/// The row of a brick in shared memory that this lane's quad reads.
template <int kFormat>
class WeightSlice {
 public:
  WeightSlice() = default;

  __device__ explicit WeightSlice(const uint8_t* brick) : brick_(brick) {
    constexpr BlockFormat kF = kFormatAt<kFormat>;
    if constexpr (kF.is_long()) {
      d_ = half(0, kF.d);
      if constexpr (kF.has_min()) m_ = half(0, kF.m);
#pragma unroll
      for (int g = 0; g < kSliceDepth / kF.group; g += 4) {
        scales_[g / 4] = four_scales(g);
        if constexpr (kF.has_min()) mins_[g / 4] = fields(0, kF.min_bits(g), 0, 0);
      }
    }
  }

  /// This lane's four of the 16 codes from `k` on, each times 2^shift_of(k).
  __device__ uint32_t codes(int k) const {
    constexpr BlockFormat kF = kFormatAt<kFormat>;
    const int block = k / kF.weights;
    const int quad_lane = lane_index() % 4;
    const SplitBits bits = kF.code_bits(k % kF.weights);
    uint32_t codes = 0;
    if constexpr (kF.code_high.bits > 0 && kF.code_high.width == 1) {
      // The fifth bits of neighbours are neighbours, and a product spreads four of them over the bytes.
      const uint32_t fifths = (read<uint16_t>(block, bits.high.byte) >> 4 * quad_lane & 15) * 0x00204081 & kEachByte;
      codes = fields(block, {bits.low}, 4 * quad_lane, shift_of(k)) | fifths << (4 + shift_of(k));
    } else {
      codes = fields(block, bits, 4 * quad_lane, shift_of(k));
    }
    if constexpr (kF.has_table) return looked_up(codes);
    return kF.has_min() || kF.code_low.bits == 8 ? codes : codes ^ kSigns;
  }

  /// What multiplies the codes of the group that starts at `k`.
  __device__ float step(int k) const {
    constexpr BlockFormat kF = kFormatAt<kFormat>;
    const float unshift = 1.0F / static_cast<float>(1 << shift_of(k));
    if constexpr (!kF.is_long()) return half(k / kF.weights, kF.d) * unshift;
    const int g = k / kF.group;
    const float d = d_ * unshift;
    if constexpr (kF.scale_zero == 0) return fmaf(biased_byte(scales_[g / 4], g % 4), d, d * -kByteBias);
    return (biased_byte(scales_[g / 4], g % 4) - (kByteBias + kF.scale_zero)) * d;
  }

  // The term of the minimums is min_scale() times the sum over the groups of their `min` times their activations.
  __device__ float min_scale() const { return kFormatAt<kFormat>.is_long() ? -m_ : 1; }

  /// Of group 4 * word + this lane's place in its quad.
  __device__ float min(int word) const {
    constexpr BlockFormat kF = kFormatAt<kFormat>;
    const int quad_lane = lane_index() % 4;
    if constexpr (kF.is_long()) return biased_byte(mins_[word], quad_lane) - kByteBias;
    return half(4 * word + quad_lane, kF.m);
  }

  __device__ uint32_t min_in_each_byte(int g) const { return __byte_perm(mins_[g / 4], 0, g % 4 * 0x1111); }

 private:
  static constexpr uint32_t kEachByte = 0x01010101;
  static constexpr uint32_t kSigns = 0x80808080;
  static constexpr float kByteBias = 0x1p23F;

  /// A code with a zero point goes to the top of its byte, where flipping the sign bit subtracts that. Unsigned ones
  /// stay where they are if they can.
  __device__ static int shift_of(int k) {
    constexpr BlockFormat kF = kFormatAt<kFormat>;
    if constexpr (!kF.has_min()) return 8 - kF.value_bits();
    return kF.group == kRunDepth && kF.is_long() && kF.code_high.bits == 0 ? kF.code_low[k].shift : 0;
  }

  /// kByteBias + a byte of the word.
  __device__ static float biased_byte(uint32_t word, int byte) {
    return __uint_as_float(__byte_perm(word, __float_as_uint(kByteBias), 0x7440 + byte));
  }

  __device__ static uint32_t looked_up(uint32_t codes) {
    uint32_t table[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) table[i / 4] |= static_cast<uint32_t>(BlockFormat::looked_up(i) ^ 128) << i % 4 * 8;
    const uint32_t nibbles = __byte_perm(codes | codes >> 4, 0, 0x20);
    const uint32_t within = nibbles & 0x7777;
    return __byte_perm(__byte_perm(table[0], table[1], within), __byte_perm(table[2], table[3], within),
                       0x3210 | (nibbles >> 1 & 0x4444));
  }

  template <class Word>
  __device__ Word read(int block, int byte, int offset = 0) const {
    constexpr BrickLayout kLayout = kLayoutAt<kFormat>;
    return *reinterpret_cast<const Word*>(brick_ + kLayout.place(lane_index() / 4, block, byte) + offset);
  }

  __device__ float half(int block, int byte) const { return __half2float(read<__half>(block, byte)); }

  /// The fields of four neighbouring bytes, `offset` bytes beyond `first`, moved to bit `to` of each.
  __device__ uint32_t fields(int block, SplitBits first, int offset, int to) const {
    const auto part = [&](Bits bits, int place) {
      const uint32_t all = read<uint32_t>(block, bits.byte, offset);
      return (bits.shift >= place ? all >> (bits.shift - place) : all << (place - bits.shift)) &
             (bits.mask() << place) * kEachByte;
    };
    return part(first.low, to) | (first.high.count > 0 ? part(first.high, to + first.low.count) : 0);
  }

  /// Unsigned, in a byte each.
  __device__ uint32_t four_scales(int first) const {
    constexpr BlockFormat kF = kFormatAt<kFormat>;
    if constexpr (kF.scale_low.bits > 0 && kF.scale_low.width == 1) {
      uint32_t scales = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const SplitBits bits = kF.scale_bits(first + i);
        const auto part = [&](Bits field) { return read<uint8_t>(0, field.byte) >> field.shift & field.mask(); };
        scales |= (part(bits.low) | part(bits.high) << bits.low.count) << 8 * i;
      }
      return scales;
    }
    return fields(0, kF.scale_bits(first), 0, 0) ^ (kF.scale_low.bits == 8 ? kSigns : 0);
  }

  const uint8_t* brick_;
  float d_;
  float m_;
  uint32_t scales_[4];
  uint32_t mins_[4];
};

/// Where a lane reads a slice of kMmaRows rows of activations in shared memory. The last of `rows` stands in for any
/// that are missing.
struct InputFragments {
  __device__ explicit InputFragments(int rows) {
    const int lane = lane_index();
    const auto row = [&](int index) { return min(index, rows - 1) * kInputPitch; };
    values = row(lane % 8) + lane / 8 * kWideBytes;
    scales[0] = row(lane % 4 * 2) + static_cast<int>(offsetof(Int8Slice, scales));
    scales[1] = row(lane % 4 * 2 + 1) + static_cast<int>(offsetof(Int8Slice, scales));
    sums = row(lane / 4) + static_cast<int>(offsetof(Int8Slice, sums) + lane % 4 * sizeof(float));
  }

  int values;
  int scales[2];
  int sums;
};

/// It is volatile because ptxas would otherwise merge two such loads, and hold half the result in scarce registers.
__device__ inline float2 load_scale_pair(const uint8_t* shared) {
  float2 pair;
  asm volatile("ld.volatile.shared.v2.f32 {%0,%1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(shared_address(shared)));
  return pair;
}

/// One run of a tile, ready to multiply. `rows` are this lane's two rows of weights.
template <int kFormat>
class RunProduct {
 public:
  __device__ void load_codes(const WeightSlice<kFormat> (&rows)[2], int run) {
#pragma unroll
    for (int i = 0; i < 4; ++i) codes_[i] = rows[i % 2].codes(run * kRunDepth + i / 2 * 16);
  }

  __device__ void load_scales(const WeightSlice<kFormat> (&rows)[2], int run) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i)
      steps_[i / 2][i % 2] = SumScale(rows[i % 2].step(run * kRunDepth + i / 2 * 16));
    if constexpr (kMultipliesMins) {
#pragma unroll
      for (int i = 0; i < 4; ++i) mins_[i] = rows[i % 2].min_in_each_byte(2 * run + i / 2);
#pragma unroll
      for (int i = 0; i < 2; ++i) min_scales_[i] = SumScale(rows[i].min_scale());
    }
  }

  __device__ void add_to(float (&sums)[4], uint32_t x0, uint32_t x1, float even_scale, float odd_scale) const {
    int exact[4];
    const auto add = [&](const SumScale(&scales)[2]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(scales[i / 2](exact[i]), i % 2 == 0 ? even_scale : odd_scale, sums[i]);
    };
    if constexpr (kGroups == 1) {
      mma_int8<!kHasMin>(exact, codes_, x0, x1);
      add(steps_[0]);
    } else {
      mma_int8(exact, codes_[0], codes_[1], x0);
      add(steps_[0]);
      mma_int8(exact, codes_[2], codes_[3], x1);
      add(steps_[1]);
    }
    if constexpr (kMultipliesMins) {
      mma_int8<true>(exact, mins_, x0, x1);
      add(min_scales_);
    }
  }

 private:
  static constexpr int kGroups = kRunDepth / kFormatAt<kFormat>.group;
  static constexpr bool kHasMin = kFormatAt<kFormat>.has_min();
  /// An Int8Slice has no sums for groups of 16, so their minimums are multiplied as weights.
  static constexpr bool kMultipliesMins = kHasMin && kGroups > 1;

  uint32_t codes_[4];
  SumScale steps_[kGroups][2];
  uint32_t mins_[4];
  SumScale min_scales_[2];
};

/// The minimums' term is a product of depth 8, for TF32. They fit it exactly, and the sums do in two parts.
template <int kFormat, int kTiles, int kRowTiles>
__device__ void add_minimums(float (&sums)[kTiles][kRowTiles][4], const WeightSlice<kFormat> (&weights)[kTiles][2],
                             const uint8_t* input_sums) {
  const auto leading = [](float x) { return __uint_as_float(__float_as_uint(x) & 0xFFFFE000); };
  float mins[kTiles][4];
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) mins[i / 4][i % 4] = weights[i / 4][i % 2].min(i % 4 / 2);
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
    const float* const x = reinterpret_cast<const float*>(input_sums + r * kRowTileBytes);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float term[4] = {};
      mma_tf32(term, mins[tile], x[0] - leading(x[0]), x[4] - leading(x[4]));
      mma_tf32(term, mins[tile], leading(x[0]), leading(x[4]));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[tile][r][i] = fmaf(term[i], weights[tile][i / 2].min_scale(), sums[tile][r][i]);
    }
  }
}

/// Adds one slice to a warp's accumulators. `bricks` are those of its tiles, and `inputs`
/// is the slice of the first row of activations.
template <int kFormat, int kTiles, int kRowTiles>
__device__ __forceinline__ void multiply_slice(float (&sums)[kTiles][kRowTiles][4], const uint8_t* bricks,
                                               const uint8_t* inputs, const InputFragments& places) {
  constexpr int kDecodedRuns = kTiles == 1 ? 4 : 2;  // Runs share bytes, and are decoded together if registers allow.
  WeightSlice<kFormat> weights[kTiles][2];
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) weights[i / 2][i % 2] = WeightSlice<kFormat>(bricks + i * kBrickBytes<kFormat>);

  RunProduct<kFormat> runs[kDecodedRuns][kTiles];
#pragma unroll
  for (int run = 0; run < kSliceRuns; run += 2) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < kDecodedRuns; ++i) {
        if (run % kDecodedRuns == 0) runs[i][tile].load_codes(weights[tile], run + i);
      }
#pragma unroll
      for (int i = run; i < run + 2; ++i) runs[i % kDecodedRuns][tile].load_scales(weights[tile], i);
    }
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const uint8_t* const input = inputs + r * kRowTileBytes;
      uint32_t x[4];
      load_matrices<false>(x, input + places.values + run * kRunDepth);
      const float2 even = load_scale_pair(input + places.scales[0] + run * sizeof(float));
      const float2 odd = load_scale_pair(input + places.scales[1] + run * sizeof(float));
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        runs[run % kDecodedRuns][tile].add_to(sums[tile][r], x[0], x[1], even.x, odd.x);
        runs[run % kDecodedRuns + 1][tile].add_to(sums[tile][r], x[2], x[3], even.y, odd.y);
      }
    }
  }
  constexpr BlockFormat kF = kFormatAt<kFormat>;
  if constexpr (kF.has_min() && kF.group == kRunDepth) add_minimums(sums, weights, inputs + places.sums);
}

}  // namespace tenon::cuda
