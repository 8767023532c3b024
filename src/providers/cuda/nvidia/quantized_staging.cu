#include "providers/cuda/nvidia/quad_transpose.cuh"
#include "providers/cuda/nvidia/quantized_input.cuh"

// A block stages one token, or a stretch of it if no norm needs the whole row.
namespace tenon::cuda::quantized {
namespace {

constexpr int kFewPacks = kNormedPacks;
constexpr int kManyPacks = 4;  ///< With many tokens, more work for each thread saves instructions.
constexpr int kManyTokens = 256;
constexpr int kUsualThreads = 256;

template <class T>
struct Params {
  TokenTiles tiles;
  StagedLayout layout;
  std::byte* staged;
  std::byte* input;
  int64_t input_stride;  ///< In bytes.
  NormParams<T> norm;
  bool writes_input;
  bool quantizes;
  ops::Fp8Scaling scaling;
  const float* input_scales;
  int64_t scale_strides[2];
  int steps_per_group;
  const int32_t* perm;
  int64_t perm_stride;
  int rows_per_input;
  int depth;
  int steps;
  bool waits_first;
};

struct BlockPlace {
  int slot;
  int stretch;
};

/// The last tokens come first, since the L2 cache still holds them. It then holds the first, which the product wants.
template <int kPacksPerThread>
__device__ BlockPlace place_of_block() {
  if (kPacksPerThread == kFewPacks) return {static_cast<int>(gridDim.x - 1 - blockIdx.x), static_cast<int>(blockIdx.y)};
  const unsigned index = blockIdx.y * gridDim.x + blockIdx.x;
  return {static_cast<int>(gridDim.x - 1 - index / gridDim.y), static_cast<int>(index % gridDim.y)};
}

template <class T, Staging kStaging, int kPacksPerThread>
class TokenStager {
 public:
  using Values = WidePack<T>;

  __device__ TokenStager(const Params<T>& params, int tile_index, const Tile& tile, int token, int stretch)
      : p_(params),
        token_(token),
        stretch_(stretch),
        row_(p_.tiles.is_routed ? p_.tiles.row_of(tile, token) / p_.rows_per_input : tile.first + token),
        input_(p_.input + row_ * p_.input_stride),
        residual_(p_.norm.residual + row_ * p_.norm.residual_stride),
        perm_(p_.perm + tile.expert * p_.perm_stride),
        records_(p_.staged + int64_t{tile_index} * p_.steps * p_.layout.record_bytes()) {}

  __device__ void run() const {
    uint4 norm_weights[kPacksPerThread];
    if (kMayNormalize && p_.norm.weight != nullptr && !p_.norm.is_immutable) await_earlier_kernels();
    if (kMayNormalize && p_.norm.weight != nullptr) load(norm_weights, p_.norm.weight);
    await_earlier_kernels();
    Values packs[kPacksPerThread];
    if (kMayNormalize && p_.norm.residual != nullptr) {
      if constexpr (kMayNormalize) load_normalized(packs, norm_weights);
    } else if (kMayBeFloat8 && p_.input_scales != nullptr) {
      load_float8(packs);
    } else if (kStaging != Staging::kFloat8 && p_.perm != nullptr) {
      load_permuted(packs);
    } else {
      uint4 words[kPacksPerThread];
      load(words, input_);
      for_each_pack([&](int n) { packs[n] = values_of(n, words[n]); });
    }
    const bool is_scaled_by_row = quantizes() && p_.scaling.groups == 1 && p_.scaling.fixed == nullptr;
    const float of_row = is_scaled_by_row ? row_magnitude(packs) : 0;
    for_each_pack([&](int n) {
      const int k = first_k(n);
      float scale = 1;
      if (quantizes()) {
        scale = p_.scaling.scale_for(is_scaled_by_row ? of_row : warp_reduce<kStepLanes>(magnitude(packs[n]), Max()));
      } else if (kMayBeFloat8 && p_.input_scales != nullptr && k < p_.depth) {
        scale = p_.input_scales[row_ * p_.scale_strides[0] + k / kStepDepth / p_.steps_per_group * p_.scale_strides[1]];
      }
      store(k, packs[n], scale);
    });
  }

 private:
  static constexpr bool kMayNormalize = kPacksPerThread == kFewPacks;
  static constexpr bool kMayBeFloat8 = kStaging != Staging::kForNibbles;

  template <class Visit>
  __device__ static void for_each_pack(const Visit& visit) {
#pragma unroll
    for (int n = 0; n < kPacksPerThread; ++n) visit(n);
  }

  __device__ int first_k(int n) const {
    return static_cast<int>((stretch_ * kPacksPerThread + n) * blockDim.x + threadIdx.x) * kPackSize;
  }

  __device__ bool quantizes() const { return kMayBeFloat8 && p_.quantizes; }

  __device__ static Values widened(uint2 float8s) {
    Values values;
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) values.set(j, from_float8((j < 4 ? float8s.x : float8s.y) >> j % 4 * 8 & 0xFF));
    return values;
  }

  /// Only starts the loads, so that all of a thread's are in flight together.
  __device__ void load(uint4 (&words)[kPacksPerThread], const void* row) const {
    for_each_pack([&](int n) {
      if (first_k(n) < p_.depth) words[n] = static_cast<const uint4*>(row)[first_k(n) / kPackSize];
    });
  }

  /// Zeros past the end of the row.
  __device__ Values values_of(int n, const uint4& loaded) const {
    const uint4 words = first_k(n) < p_.depth ? loaded : uint4{};
    Values values;
    memcpy(&values, &words, sizeof values);
    return values;
  }

  __device__ void load_float8(Values (&packs)[kPacksPerThread]) const {
    for_each_pack([&](int n) {
      packs[n] = widened(first_k(n) < p_.depth ? *reinterpret_cast<const uint2*>(input_ + first_k(n)) : uint2{});
    });
  }

  __device__ void load_permuted(Values (&packs)[kPacksPerThread]) const {
    const T* row = reinterpret_cast<const T*>(input_);
#pragma unroll
    for (int i = 0; i < kPacksPerThread * kPackSize; ++i) {
      const int k = first_k(i / kPackSize) + i % kPackSize;
      const auto column = static_cast<unsigned>(k < p_.depth ? perm_[k] : -1);
      packs[i / kPackSize].values[i % kPackSize] = column < static_cast<unsigned>(p_.depth) ? row[column] : T(0.0F);
    }
  }

  /// Also writes the residual and, if it is wanted, the input, as fused_add_rms_norm does.
  __device__ void load_normalized(Values (&packs)[kPacksPerThread], const uint4 (&weights)[kPacksPerThread]) const {
    uint4 inputs[kPacksPerThread];
    uint4 addends[kPacksPerThread];
    load(inputs, input_);
    load(addends, residual_);
    for_each_pack([&](int n) {
      packs[n] = add_packs(values_of(n, inputs[n]), values_of(n, addends[n]));
      if (first_k(n) < p_.depth) packs[n].store(residual_ + first_k(n));
    });
    const float scale = p_.norm.scale_for(packs, p_.depth);
    for_each_pack([&](int n) {
      if (first_k(n) >= p_.depth) return;
      packs[n] = p_.norm.normalized(packs[n], scale, values_of(n, weights[n]));
      if (p_.writes_input) packs[n].store(reinterpret_cast<T*>(input_) + first_k(n));
    });
  }

  __device__ float row_magnitude(const Values (&packs)[kPacksPerThread]) const {
    float greatest = 0;
    if (gridDim.y == 1) {
#pragma unroll
      for (const Values& values : packs) greatest = fmaxf(greatest, magnitude(values));
    } else {
      const T* row = reinterpret_cast<const T*>(input_);
#pragma unroll 2
      for (unsigned k = threadIdx.x * kPackSize; k < p_.depth; k += blockDim.x * kPackSize) {
        greatest = fmaxf(greatest, magnitude(Values::load(row + k)));
      }
    }
    return block_reduce(greatest, Max());
  }

  /// The whole warp must call it.
  __device__ uint4 permuted(const Values& values) const {
    uint4 in;
    memcpy(&in, &values, sizeof in);
    if (kStaging == Staging::kForNibbles) return transposed_in_quad(paired_for_nibbles(in));
    // One mask takes weights j and j + 2 from a word of bytes.
    uint32_t words[4] = {lows(in.x, in.y), lows(in.z, in.w), highs(in.x, in.y), highs(in.z, in.w)};
    trade_in_quad<2, 1>(words);
    return {words[0], words[1], words[2], words[3]};
  }

  __device__ void store(int k, const Values& values, float scale) const {
    const int step = k / kStepDepth;
    const int lane = k % kStepDepth / kPackSize;
    std::byte* record = records_ + int64_t{step} * p_.layout.record_bytes();
    if (kStaging == Staging::kFloat8) {
      const uint2 float8s = narrowed(values, quantizes() ? scale : 1);
      if (step < p_.steps) reinterpret_cast<uint2*>(record + swizzled(token_, lane / 2))[lane % 2] = float8s;
    } else {
      const uint4 chunk = permuted(quantizes() ? widened(narrowed(values, scale)) : values);
      std::byte* panel = record + lane / 8 * p_.layout.panel_bytes();
      if (step < p_.steps) *reinterpret_cast<uint4*>(panel + swizzled(token_, lane % 8)) = chunk;
    }
    if (kMayBeFloat8 && p_.layout.has_scales && step < p_.steps && lane == 0) {
      reinterpret_cast<float*>(record + p_.layout.values_bytes())[token_] = scale;
    }
  }

  const Params<T>& p_;
  int token_;
  int stretch_;
  int row_;
  std::byte* input_;
  T* residual_;
  const int32_t* perm_;
  std::byte* records_;
};

template <class T, Staging kStaging, int kPacksPerThread>
__global__ void __launch_bounds__(kMaxBlockThreads) stage_input_kernel(const __grid_constant__ Params<T> p) {
  if (p.waits_first) await_earlier_kernels_alone();
  const bool is_by_choice = p.tiles.is_routed && p.tiles.sorted == nullptr;
  const int slot_bits = is_by_choice ? 0 : __popc(p.tiles.tile_tokens - 1);
  const BlockPlace place = place_of_block<kPacksPerThread>();
  const int tile_index = place.slot >> slot_bits;
  const int token = place.slot - (tile_index << slot_bits);
  // It is quicker to stage a choice that has no expert than to look.
  const Tile tile = is_by_choice && p.perm == nullptr ? Tile{0, tile_index, 1} : p.tiles[tile_index];
  if (token < tile.rows) {
    TokenStager<T, kStaging, kPacksPerThread>(p, tile_index, tile, token, place.stretch).run();
  } else if (blockIdx.x == 0) {
    await_earlier_kernels();
  }
}

template <class T, int kPacksPerThread>
auto kernel_for(Staging staging) {
  if (staging == Staging::kForNibbles) return stage_input_kernel<T, Staging::kForNibbles, kPacksPerThread>;
  if (staging == Staging::kForBytes) return stage_input_kernel<T, Staging::kForBytes, kPacksPerThread>;
  return stage_input_kernel<T, Staging::kFloat8, kPacksPerThread>;
}

}  // namespace

Refusal refusal_to_stage(const ProductCall& call) {
  const int64_t depth = call.matrix.depth();
  if (!have_wide_rows(call.input, call.norm.residual, call.norm.weight)) return "needs rows aligned to 16 bytes";
  if (call.norm.residual && (!call.norm.weight || call.matrix.perm || depth > kMostNormedDepth)) {
    return text("fuses only a norm with a weight, of at most {} columns that are not permuted", kMostNormedDepth);
  }
  const bool is_quantized_by_group = call.scaling && call.scaling->groups > 1;
  if (is_quantized_by_group && depth / call.scaling->groups != kStepDepth) {
    return text("quantises only groups of {}", kStepDepth);
  }
  if (call.input_scales && call.has_fine_groups() && call.input_scales.strides[1] != 0) {
    return text("needs the input's groups to be multiples of {}", kStepDepth);
  }
  return {};
}

void stage_input(const ProductCall& call, const TokenTiles& tiles, const StagedLayout& layout, std::byte* staged,
                 const Launch& launch) {
  const int packs = call.norm.residual || tiles.tokens < kManyTokens ? kFewPacks : kManyPacks;
  const int needed_threads = ceil_div(call.steps() * kStepLanes, packs);
  const int stretches = call.norm.residual ? 1 : ceil_div(needed_threads, kUsualThreads);
  const int threads = round_up(ceil_div(needed_threads, stretches), kWarpSize);
  const int slots = tiles.sorted != nullptr ? tiles.count * tiles.tile_tokens : tiles.tokens;
  const Tensor& scales = call.input_scales;
  const Tensor& perm = call.matrix.perm;
  visit_half_type(call.out.dtype, [&](auto element) {
    using T = decltype(element);
    const Params<T> params{tiles,
                           layout,
                           staged,
                           call.input.data(),
                           call.input.strides[0] * size_of(call.input.dtype),
                           NormParams<T>(call.norm),
                           call.norm.writes_input,
                           call.scaling.has_value(),
                           call.scaling.value_or(ops::Fp8Scaling{}),
                           scales.data<float>(),
                           {scales.strides[0], scales.strides[1]},
                           static_cast<int>(ceil_div(call.matrix.depth() / call.matrix.groups(), kStepDepth)),
                           perm.data<int32_t>(),
                           perm.rank() == 2 ? perm.strides[0] : 0,
                           call.rows_per_input,
                           static_cast<int>(call.matrix.depth()),
                           call.steps(),
                           /*waits_first=*/tiles.is_routed && call.gating};
    const auto kernel =
        packs == kFewPacks ? kernel_for<T, kFewPacks>(layout.staging) : kernel_for<T, kManyPacks>(layout.staging);
    prefer(kernel, Carveout::kAll);
    launch_kernel(kernel, {dim3(slots, stretches), threads}, launch, params);
  });
}

}  // namespace tenon::cuda::quantized
