#pragma once

#include "ops/token_race.h"
#include "providers/cuda/team.cuh"

// One row's draw of sample_tokens, by a team of blocks. Each thread has a `Share` of the row's tokens, with:
//   largest(), the greatest of its logits;
//   logit(token), for any token of the team's;
//   for_each_from(least, visit), which calls `visit(token, logit)` for its logits that are at least `least`;
//   enter_from(least, race), the Standing of those. Whole warps call it.
// The logits have been through TokenRace::cleaned.
namespace tenon::cuda {

/// The inverse of the order in a Key's upper half.
__device__ inline float float_of_order(uint32_t order) {
  constexpr uint32_t kSign = 0x80000000;
  return __uint_as_float(order >= kSign ? order - kSign : ~order);
}

__device__ inline float greatest_in_team(float value, Team& team) {
  return float_of_order(static_cast<uint32_t>(team.reduce({key_of(value, 0), 0}).greatest >> 32));
}

/// The greatest logit for which `is_reached(logit)` holds, found a bit at a time. It must hold for all below that.
template <class IsReached>
__device__ float greatest_logit(const IsReached& is_reached) {
  constexpr uint32_t kSign = 0x80000000;
  uint32_t order = 0;
  for (uint32_t bit = kSign; bit != 0; bit >>= 1) {
    const float logit = float_of_order(order | bit);
    // The orders below that of -inf are NaNs, and count as reached.
    if (isnan(logit) ? order < kSign : is_reached(logit)) order |= bit;
  }
  return float_of_order(order);
}

/// Of the values that the threads give.
__device__ inline float kth_largest_in_block(float value, int k) {
  return greatest_logit([&](float bar) { return __syncthreads_count(value >= bar) >= k; });
}

/// A team's tokens, as TokenRace asks about them. Every thread asks, and gets the same answer.
template <class Share>
struct Entrants {
  __device__ float logit(int token) const { return share.logit(token); }

  __device__ ops::Standing race(const ops::TokenRace& race, float least) const {
    const ops::Standing own = share.enter_from(least, race);
    const Team::Tally all = team.reduce({key_of(own.score, own.winner), own.mass});
    return {all.sum, /*score=*/0, static_cast<int>(index_of(all.greatest))};
  }

  const Share& share;
  Team& team;
};

/// A thread's one token of a shortlist. The logit of none is NaN.
template <class Share>
struct Shortlisted {
  __device__ float logit(int any) const { return whole.logit(any); }

  __device__ ops::Standing enter_from(float least, const ops::TokenRace& race) const {
    ops::Standing own;
    if (own_logit >= least) race.enter(own, own_logit, token);
    return own;
  }

  const Share& whole;
  int token;
  float own_logit;
};

/// For a team of one block. The k-th largest of the threads' maxima is a lower bound that few logits reach. If they fit
/// one to a thread, the draw needs no further pass over the row. Else this only finds the logit that top-k leaves last.
template <class Share>
__device__ bool draw_from_shortlist(const ops::TokenRace& race, const Share& share, int k, float& least, int& drawn) {
  __shared__ int tokens[Team::kThreads];
  __shared__ float logits[Team::kThreads];
  __shared__ int length;
  Team alone;
  if (k <= Team::kThreads) {
    if (threadIdx.x == 0) length = 0;
    least = kth_largest_in_block(share.largest(), k);
    int place = 0;
    share.for_each_from(least, [&](int token, float logit) {
      if (place < Team::kThreads) place = atomicAdd(&length, 1);
      if (place >= Team::kThreads) return;
      tokens[place] = token;
      logits[place] = logit;
    });
    __syncthreads();
    if (length <= Team::kThreads) {
      const bool has_one = static_cast<int>(threadIdx.x) < length;
      const Shortlisted<Share> own{share, has_one ? tokens[threadIdx.x] : 0, has_one ? logits[threadIdx.x] : NAN};
      drawn = race.draw(Entrants<Shortlisted<Share>>{own, alone}, kth_largest_in_block(own.own_logit, k));
      return true;
    }
  }
  const auto is_reached = [&](float bar) {
    Key count = 0;
    share.for_each_from(bar, [&](int /*token*/, float /*logit*/) { ++count; });
    return alone.reduce({0, count}).sum >= static_cast<Key>(k);
  };
  // Many logits may equal the bound, as masked ones do.
  if (is_reached(nextafterf(least, INFINITY))) least = greatest_logit(is_reached);
  return false;
}

/// The settings of sample_tokens' rows.
struct DrawSettings {
  explicit DrawSettings(const ops::SampleTokens& args)
      : temperature(args.temperature),
        min_p(args.min_p),
        top_k(args.top_k),
        top_p(args.top_p),
        seeds(args.seeds),
        positions(args.positions) {}

  /// 0 if top-k keeps all `size` tokens.
  __device__ int limiting_top_k(int64_t row, int size) const {
    const int64_t k = top_k[row];
    return k >= 1 && k < size ? static_cast<int>(k) : 0;
  }

  __device__ uint64_t stream(int64_t row) const { return ops::random_stream(seeds[row], positions[row]); }

  Elements<float> temperature;
  Elements<float> min_p;
  Elements<int64_t> top_k;
  Elements<float> top_p;
  Elements<int64_t> seeds;
  Elements<int64_t> positions;
};

/// Every thread gets the token. `k` is the row's limiting_top_k, and unless that is 0 the team must be one block.
template <class Share>
__device__ int draw(const Share& share, Team& team, const DrawSettings& settings, int64_t row, int k) {
  ops::TokenRace race{0, 1 / settings.temperature[row], settings.min_p[row], settings.top_p[row], settings.stream(row)};
  race.largest = greatest_in_team(share.largest(), team);
  float least = -INFINITY;
  int drawn = 0;
  if (k > 0 && draw_from_shortlist(race, share, k, least, drawn)) return drawn;
  return race.draw(Entrants<Share>{share, team}, least);
}

}  // namespace tenon::cuda
