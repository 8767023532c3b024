#pragma once

#include "ops/attention.h"
#include "ops/provider.h"

// The kernels before and after cuDNN's, which close the gaps between its contract and the operators'.
//
// cuDNN reads whole pages, and weighs the rows past a sequence's end with zero, so a NaN there would spread. If a last
// page holds any, they are set aside for the length of the call.
namespace tenon::cudnn {

struct Scratch {
  // Lengths and pages as cuDNN reads them, kept inside the tensors.
  int32_t* query_counts;   ///< [batch]
  int32_t* key_counts;     ///< [batch]
  int32_t* query_offsets;  ///< [batch + 1], in elements.
  int32_t* out_offsets;    ///< Likewise.
  int32_t* blocks;         ///< [batch, pages]
  int32_t* has_set_aside;  ///< [batch, KV heads]
  uint16_t* set_aside;     ///< [batch, KV heads, page, head]
};

void before_attention(const Scratch& scratch, const ops::AttentionProblem& problem, const Launch& launch);
/// Also writes the zeros of queries that see no key.
void after_attention(const Scratch& scratch, const ops::AttentionProblem& problem, const Launch& launch);

}  // namespace tenon::cudnn
