#pragma once

#include "providers/cuda/float8.cuh"
#include "providers/cuda/norm.cuh"

// The arithmetic of QK-norm, RoPE and the float8 cache on a head that is spread over lanes. Every kernel that fuses
// them shares it, so that all agree to the bit.
namespace tenon::cuda {

/// Where the two elements of a head's pair lie. NeoX RoPE pairs the halves of the first `rotary_dim` elements. The
/// halves of the rest are paired too, but do not turn.
struct PairPlaces {
  __device__ PairPlaces(int pair, int head_dim, int rotary_dim)
      : turns(pair < rotary_dim / 2),
        x(turns ? pair : pair + rotary_dim / 2),
        y(pair + (turns ? rotary_dim : head_dim) / 2) {}

  bool turns;
  int x;
  int y;
};

/// One lane's consecutive pairs of a head, of its norm's weights, or of its cosines and sines.
template <class P>
struct HeadPairs {
  using Element = typename P::Element;

  __device__ static HeadPairs load(const Element* head, const PairPlaces& at) {
    return {P::load(head + at.x), P::load(head + at.y)};
  }

  __device__ void store(Element* head, const PairPlaces& at) const {
    x.store(head + at.x);
    y.store(head + at.y);
  }

  /// Of the head that `kLanes` lanes hold. The whole warp must call it.
  template <int kLanes>
  __device__ float inverse_rms(float inverse_head_dim, float epsilon, bool active = true) const {
    return rsqrtf(sum_squares<kLanes>(x, y, active) * inverse_head_dim + epsilon);
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) set(j, {x[j] * factor, y[j] * factor});
  }

  __device__ void scale(float factor, const HeadPairs& weights, bool adds_one) {
    // Adding -0 changes no bit, whereas adding 0 would lose the sign of a zero.
    const float offset = adds_one ? 1 : -0.0F;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      set(j, {x[j] * factor * (offset + weights.x[j]), y[j] * factor * (offset + weights.y[j])});
    }
  }

  template <class Angles>
  __device__ void turn(const HeadPairs<Angles>& angles) {
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) set(j, rotate(x[j], y[j], angles.x[j], angles.y[j]));
  }

  __device__ HeadPairs<Pack<uint8_t, P::kSize>> quantized(float descale) const {
    HeadPairs<Pack<uint8_t, P::kSize>> bytes;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      bytes.x.values[j] = to_float8(x[j] / descale);
      bytes.y.values[j] = to_float8(y[j] / descale);
    }
    return bytes;
  }

  __device__ void set(int j, float2 pair) {
    x.set(j, pair.x);
    y.set(j, pair.y);
  }

  P x;
  P y;
};

}  // namespace tenon::cuda
