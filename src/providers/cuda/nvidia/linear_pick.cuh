#pragma once

#include "ops/fused/linear_pick.h"
#include "providers/cuda/nvidia/linear_mma.cuh"

// What the kernels of linear_pick pass to each other. They compare bounds as "grades": the upper half of a float's
// order in a Key. A greater float never has a lesser grade, so comparing grades can only let more tokens through.
namespace tenon::cuda {

constexpr int kMostPickedRows = ops::LinearPick::kMostScreenedRows;
constexpr int kBoundedTokens = 16;  // By a block at once.
constexpr int kGradeBits = 16;
constexpr int kLanesInRow = 4;  // Of an mma fragment.
constexpr int kLaneDepth = 8;   // The elements in one load.
constexpr int kTurnDepth = kLanesInRow * kLaneDepth;

/// How one row picks, as far as the bounds must know.
struct PickRule {
  /// The pick is among the `top_k` greatest logits, or is the winner of a race at `temperature` if that is above 0.
  int top_k = 1;
  float temperature = 0;
  uint64_t stream = 0;
};

/// Tokens are dealt into buckets, which keep the grade of their greatest lower bound. The k-th greatest bucket is then
/// at most the k-th greatest logit.
struct Floors {
  static constexpr int kBuckets = 256;

  unsigned logits[kBuckets];
  unsigned scores[kBuckets];
};

/// The grades of one token's upper bounds.
struct alignas(4) Ceiling {
  uint16_t logit;
  uint16_t score;
};

/// The arithmetic of call_soft_cap, on a logit that has been rounded to T. Every step is monotonic but tanhf, whose
/// result `leeway` moves by that share of its magnitude.
struct SoftCap {
  explicit SoftCap(double value) : cap(static_cast<float>(value)), inverse(static_cast<float>(1 / value)) {}

  template <class T>
  __device__ float apply(float logit, float leeway = 0) const {
    if (cap == 0) return logit;
    const float bent = tanhf(round_to<T>(logit * inverse));
    return round_to<T>(round_to<T>(leeway == 0 ? bent : bent + leeway * fabsf(bent)) * cap);
  }

  float cap;
  float inverse;
};

/// The workspace.
struct Screen {
  Screen(const ops::LinearPick& args, std::byte* workspace)
      : rows(static_cast<int>(args.input.shape[0])),
        depth(static_cast<int>(args.input.shape[1])),
        tokens(static_cast<int>(args.num_tokens)),
        padded_tokens(round_up(tokens, kBoundedTokens)),
        cap(args.soft_cap) {
    const auto carve = [&](auto*& array, int64_t count) {
      array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(workspace + bytes);
      bytes += round_up(count * int64_t{sizeof(*array)}, kLineBytes);
    };
    carve(rules, rows);
    carve(inputs, rows);
    carve(input_codes, int64_t{2} * rows * depth);
    carve(floors, rows);
    carve(ceilings, int64_t{rows} * padded_tokens);
    carve(num_candidates, 1);
    carve(candidates, tokens);
    carve(logits, int64_t{rows} * tokens);
  }

  template <class T>
  __device__ T* logits_of(int64_t row) const {
    return reinterpret_cast<T*>(logits) + row * tokens;
  }

  int rows;
  int depth;
  int tokens;
  int padded_tokens;
  SoftCap cap;
  PickRule* rules = nullptr;
  ops::RoundedVector* inputs = nullptr;
  int8_t* input_codes = nullptr;  ///< [rows, 2, depth]: the high and the low bytes of 16-bit codes.
  Floors* floors = nullptr;
  Ceiling* ceilings = nullptr;  ///< [rows, padded_tokens]
  int* num_candidates = nullptr;
  int* candidates = nullptr;   ///< The tokens that any row could pick, in no order.
  uint16_t* logits = nullptr;  ///< [rows, tokens], of the candidates alone.
  int64_t bytes = 0;
};

/// Fills the rules, the floors and the ceilings, and empties the candidates.
void bound_logits(const ops::LinearPick& args, const Screen& screen, const Launch& launch);

}  // namespace tenon::cuda
