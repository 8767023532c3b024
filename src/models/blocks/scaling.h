#pragma once

#include "ops/call.h"

// Multiplications by a number that the host knows. Each works in place, and rounds where Transformers does.
namespace tenon {

/// The factor is a float32.
void scale(CallSink& sink, const Tensor& values, double factor);

/// Multiplies by the square root of `width`, after rounding that to the dtype.
void scale_embeddings(CallSink& sink, const Tensor& embeddings, int64_t width);

}  // namespace tenon
