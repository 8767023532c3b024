#pragma once

#include "providers/cuda/nvidia/mma.cuh"

namespace tenon::cuda {

__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// 1 - 2 / (e^2x + 1), whose absolute error is a few times 2^-24. tanh.approx errs by 2^-11, which a softcap would
/// multiply.
__device__ inline float fast_tanh(float x) {
  constexpr float kTwiceLog2E = 2.8853900817779268F;
  return fmaf(-2, fast_reciprocal(fast_exp2(x * kTwiceLog2E) + 1), 1);
}

}  // namespace tenon::cuda
