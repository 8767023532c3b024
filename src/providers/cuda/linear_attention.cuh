#pragma once

#include "ops/causal_conv1d_update.h"
#include "ops/gated_delta_rule.h"
#include "providers/cuda/kernel.cuh"

// The arithmetic of Gated DeltaNet, shared so that the fused kernel and the separate ones agree to the bit.
namespace tenon::cuda::linear_attention {

using Quad = Pack<float, 4>;

constexpr int kWidth = ops::CausalConv1dUpdate::kMaxWidth;  // A narrower convolution has zeros for its oldest taps.
constexpr int kKeyDim = ops::GatedDeltaRule::kMaxKeyDim;    // Narrower keys are padded with zeros.
constexpr int kRowLanes = 8;                                // They share a query, a key or a row of the state.
constexpr int kQuads = kKeyDim / (kRowLanes * Quad::kSize);
// The gated norm sums a head's squares in this many lanes, each of which takes runs of kNormRun elements.
constexpr int kNormLanes = 16;
constexpr int kNormRun = 8;

/// [tokens, channels]
template <class T>
struct Tokens {
  explicit Tokens(const Tensor& tensor) : data(tensor.data<T>()), stride(tensor.strides[0]) {}
  __device__ T* operator[](int token) const { return data + token * stride; }

  T* data;
  int64_t stride;
};

/// [1, tokens, heads, size]
template <class T>
struct Heads {
  explicit Heads(const Tensor& tensor)
      : data(tensor.data<T>()), token_stride(tensor.strides[1]), head_stride(tensor.strides[2]) {}
  __device__ T* at(int token, int head) const { return data + token * token_stride + head * head_stride; }

  T* data;
  int64_t token_stride;
  int64_t head_stride;
};

// An exact division has a branch, which keeps neighbouring ones from overlapping. The approximate exponential is far
// more precise than a result of 16 bits.
template <class Result>
__device__ float silu(float x) {
  return __fdividef(x, 1 + (std::is_same_v<Result, float> ? expf(-x) : __expf(-x)));
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

template <class T>
struct Convolution {
  explicit Convolution(const ops::CausalConv1dUpdate& args)
      : x(args.x),
        out(args.out),
        weight(args.weight),
        states(args.conv_state.data<T>()),
        slot_stride(args.conv_state.strides[0]),
        tap_stride(args.conv_state.strides[2]),
        first_tap(kWidth - static_cast<int>(args.weight.shape[1])) {}

  __device__ float weight_of(int channel, int tap) const {
    return tap < first_tap ? 0 : static_cast<float>(weight[channel][tap - first_tap]);
  }
  /// The token that the next one will find at `tap`, from first_tap to kWidth - 2.
  __device__ T* kept(int slot, int tap) const { return states + slot * slot_stride + (tap - first_tap) * tap_stride; }

  Tokens<T> x;
  Tokens<T> out;
  Tokens<T> weight;
  T* states;
  int64_t slot_stride;
  int64_t tap_stride;
  int first_tap;
};

/// What one token does to a head's state: it decays it, and then corrects it at this rate.
struct Gates {
  float decay;
  float rate;
};

struct HeadGating {
  float speed;
  float bias;
};

template <class T>
struct DeltaRule {
  explicit DeltaRule(const ops::GatedDeltaRule& args)
      : slots(args.slots()),
        q(args.q),
        k(args.k),
        v(args.v),
        out(args.out),
        a(args.a),
        b(args.b),
        a_log(args.a_log.data<float>()),
        dt_bias(args.dt_bias.data<float>()),
        states(args.initial_state.data<float>()),
        state_strides{args.initial_state.strides[0], args.initial_state.strides[1], args.initial_state.strides[2],
                      args.initial_state.strides[3]},
        heads_per_key(static_cast<int>(args.heads_per_key())),
        key_dim(static_cast<int>(args.k.shape[3])),
        value_dim(static_cast<int>(args.v.shape[3])),
        beta(static_cast<float>(args.beta)),
        inverse_beta(1 / beta),
        threshold(static_cast<float>(args.threshold)),
        scale(static_cast<float>(args.output_scale())),
        normalizes(args.use_qk_l2norm_in_kernel),
        has_wide_states(args.initial_state.is_unit_last() && have_wide_rows(args.initial_state)) {}

  __device__ HeadGating gating(int head) const { return {expf(a_log[head]), dt_bias[head]}; }

  __device__ Gates gates(const HeadGating& gating, T of_a, T of_b) const {
    const float time_step = static_cast<float>(of_a) + gating.bias;
    const float softplus = beta * time_step > threshold ? time_step : log1pf(expf(beta * time_step)) * inverse_beta;
    return {expf(-gating.speed * softplus), sigmoid(static_cast<float>(of_b))};
  }

  __device__ Gates gates(int token, int head) const { return gates(gating(head), a[token][head], b[token][head]); }

  __device__ float* state_row(int slot, int head, int row) const {
    return states + slot * state_strides[0] + head * state_strides[1] + row * state_strides[2];
  }

  ops::StateSlots slots;
  Heads<T> q, k, v, out;
  Tokens<T> a, b;
  const float* a_log;
  const float* dt_bias;
  float* states;
  int64_t state_strides[4];
  int heads_per_key, key_dim, value_dim;
  float beta, inverse_beta, threshold, scale;
  bool normalizes;
  bool has_wide_states;
};

__device__ inline float inverse_length(float squares) {
  return rsqrtf(squares + static_cast<float>(ops::GatedDeltaRule::kNormEpsilon));
}

/// A lane's part of a query, a key or a row of the state. The whole warp must call what sums over the lanes.
class KeyVector {
 public:
  KeyVector() = default;

  template <class T>
  __device__ explicit KeyVector(const Pack<T, Quad::kSize> (&stored)[kQuads]) {
#pragma unroll
    for (int i = 0; i < kQuads * Quad::kSize; ++i) {
      quads_[i / Quad::kSize].set(i % Quad::kSize, stored[i / Quad::kSize][i % Quad::kSize]);
    }
  }

  /// The first channel of one of this lane's quads. The lanes take neighbouring quads, so that their loads coalesce.
  __device__ static int first_of(int quad) {
    return (quad * kRowLanes + static_cast<int>(threadIdx.x % kRowLanes)) * Quad::kSize;
  }

  /// From floats that are aligned to 16 bytes.
  __device__ void load(const float* source, int size = kKeyDim) {
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      if (size == kKeyDim || first_of(n) < size) quads_[n] = Quad::load(source + first_of(n));
    }
  }

  __device__ void store(float* target, int size = kKeyDim) const {
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      if (size == kKeyDim || first_of(n) < size) reinterpret_cast<Quad*>(target)[first_of(n) / Quad::kSize] = quads_[n];
    }
  }

  /// Calls `visit(channel, element)` for the first `size` channels.
  template <class Visit>
  __device__ void for_each(int size, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kQuads * Quad::kSize; ++i) {
      const int channel = first_of(i / Quad::kSize) + i % Quad::kSize;
      if (size == kKeyDim || channel < size) visit(channel, quads_[i / Quad::kSize].values[i % Quad::kSize]);
    }
  }

  /// This lane's part of a dot product, as kChains chains of multiply-adds. More chains are quicker, and cost
  /// additions.
  template <int kChains>
  __device__ float partial_dot(const KeyVector& other) const {
    float sums[kChains];
#pragma unroll
    for (int i = 0; i < kQuads * Quad::kSize; ++i) {
      const float a = quads_[i / Quad::kSize][i % Quad::kSize];
      const float b = other.quads_[i / Quad::kSize][i % Quad::kSize];
      sums[i % kChains] = i < kChains ? a * b : fmaf(a, b, sums[i % kChains]);
    }
#pragma unroll
    for (int chain = 1; chain < kChains; ++chain) sums[0] += sums[chain];
    return sums[0];
  }

  __device__ void rescale(float scale, bool normalizes) {
    const float squares = warp_reduce<kRowLanes>(partial_dot<2>(*this), Sum());
    if (normalizes) scale *= inverse_length(squares);
    for_each(kKeyDim, [&](int /*channel*/, float& element) { element *= scale; });
  }

  /// Becomes `decay * this + delta * key`.
  __device__ void update(float decay, float delta, const KeyVector& key) {
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
#pragma unroll
      for (int j = 0; j < Quad::kSize; ++j) quads_[n].set(j, fmaf(key.quads_[n][j], delta, quads_[n][j] * decay));
    }
  }

 private:
  Quad quads_[kQuads] = {};
};

/// Dot products of kRows rows of the state with one vector, of which each lane first has only its own part.
template <int kRows>
struct RowProducts {
  /// Adds up the lanes' parts. The rows' shuffles alternate, and so overlap.
  __device__ RowProducts reduced() const {
    RowProducts sums = *this;
#pragma unroll
    for (int distance = kRowLanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float& sum : sums.of_row) sum += __shfl_xor_sync(kAllLanes, sum, distance, kWarpSize);
    }
    return sums;
  }

  float of_row[kRows];
};

template <int kChains, int kRows>
__device__ RowProducts<kRows> multiply_rows(const KeyVector (&rows)[kRows], const KeyVector& vector) {
  RowProducts<kRows> products;
#pragma unroll
  for (int n = 0; n < kRows; ++n) products.of_row[n] = rows[n].template partial_dot<kChains>(vector);
  return products;
}

/// S k. The next token waits for it, so it has the shorter chains.
template <int kRows>
__device__ RowProducts<kRows> recall(const KeyVector (&rows)[kRows], const KeyVector& key) {
  return multiply_rows<2>(rows, key);
}

/// S q.
template <int kRows>
__device__ RowProducts<kRows> read_out(const KeyVector (&rows)[kRows], const KeyVector& query) {
  return multiply_rows<1>(rows, query);
}

/// The delta rule, for a row of the state.
__device__ inline void take_in(KeyVector& row, const KeyVector& key, float recalled, float value, const Gates& gates) {
  row.update(gates.decay, gates.rate * fmaf(-gates.decay, recalled, value), key);
}

/// The gated norm's scale, from each lane's sum of squares. The whole warp must call it.
__device__ inline float inverse_rms(float squares, int size, float epsilon) {
  return rsqrtf(__fdividef(warp_reduce<kNormLanes>(squares, Sum()), static_cast<float>(size)) + epsilon);
}

}  // namespace tenon::cuda::linear_attention
