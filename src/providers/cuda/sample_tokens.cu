#include "ops/adjust_logits.h"
#include "providers/cuda/tickets.h"
#include "providers/cuda/token_draw.cuh"

// A block takes one row, or a part of one if there are few. After the first pass it reads from the caches.
namespace tenon::cuda {
namespace {

using ops::Standing;
using ops::TokenRace;

constexpr int kThreads = Team::kThreads;

struct Adjustments {
  Elements<int32_t> starts;
  Elements<int32_t> lengths;
  Elements<int32_t> token_ids;
  Elements<int32_t> counts;
  Elements<float> biases;
  Elements<float> repetition;
  Elements<float> frequency;
  Elements<float> presence;
  int64_t num_entries;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    adjust_logits_kernel(Rows<T> logits, int size, Adjustments in, Rows<float> rows) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  const T* source = logits[row];
  float* out = rows[row];
#pragma unroll 8
  for (auto token = static_cast<int>(threadIdx.x); token < size; token += kThreads) {
    out[token] = static_cast<float>(source[token]);
  }
  __syncthreads();
  const ops::AdjustLogits::Penalties penalties{in.repetition[row], in.frequency[row], in.presence[row]};
  for (int64_t i = threadIdx.x; i < in.lengths[row]; i += kThreads) {
    const int64_t entry = in.starts[row] + i;
    const int token = entry >= 0 && entry < in.num_entries ? in.token_ids[entry] : -1;
    if (token >= 0 && token < size) out[token] = penalties.apply(out[token] + in.biases[entry], in.counts[entry]);
  }
}

struct AdjustLogits : Kernel<ops::AdjustLogits> {
  static constexpr std::string_view kName = "adjust_logits_kernel";

  static Refusal supports(const Op& args) {
    return args.logits.shape[1] <= 1 << 30 ? Refusal() : "takes at most 2^30 tokens";
  }

  static void run(const Op& args, const Launch& launch) {
    const Adjustments adjustments{Elements<int32_t>(args.starts),
                                  Elements<int32_t>(args.lengths),
                                  Elements<int32_t>(args.token_ids),
                                  Elements<int32_t>(args.counts),
                                  Elements<float>(args.biases),
                                  Elements<float>(args.repetition_penalties),
                                  Elements<float>(args.frequency_penalties),
                                  Elements<float>(args.presence_penalties),
                                  args.token_ids.numel()};
    visit_float_type(args.logits.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(adjust_logits_kernel<T>, {static_cast<unsigned>(args.logits.shape[0]), kThreads}, launch,
                    Rows<T>(args.logits), static_cast<int>(args.logits.shape[1]), adjustments, Rows<float>(args.out));
    });
  }
};

/// A thread's share of a whole row. The blocks of a team take turns by warps, so that each has work in a short row.
template <class P>
class RowShare {
 public:
  static constexpr int kLoadsAtOnce = 5;

  __device__ RowShare(const typename P::Element* logits, int size, const Team& team)
      : logits_(logits),
        size_(size),
        warp_start_((static_cast<int>(threadIdx.x) / kWarpSize * team.size() + team.member()) * kWarpSize * P::kSize),
        step_(team.size() * kThreads * P::kSize) {
    bool has_nan = false;
    const auto take_in = [&](int /*first*/, const P& values) {
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) {
        largest_ = fmaxf(largest_, values[j]);
        has_nan |= isnan(values[j]);
      }
    };
    size_ > step_ ? for_each_pack<kLoadsAtOnce>(take_in) : for_each_pack<1>(take_in);
    largest_ = TokenRace::cleaned(has_nan ? NAN : largest_);
  }

  __device__ float largest() const { return largest_; }
  __device__ float logit(int token) const { return TokenRace::cleaned(static_cast<float>(logits_[token])); }

  template <int kAtOnce = kLoadsAtOnce, class Visit>
  __device__ void for_each_from(float least, const Visit& visit) const {
    if (largest_ < least) return;
    for_each_pack<kAtOnce>([&](int first, const P& values) {
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) {
        const float logit = TokenRace::cleaned(values[j]);
        if (logit >= least && first < size_) visit(first + j, logit);
      }
    });
  }

  /// Every token gets a ceiling on its score, and only the few whose ceilings reach the warp's bar get the score.
  __device__ Standing enter_from(float least, const TokenRace& race) const {
    Standing own;
    // The ceilings below need scaled logits that are never NaN.
    if (!(fabsf(race.largest * race.inverse_temperature) < INFINITY) || race.inverse_temperature == 0) {
      for_each_from<1>(least, [&](int token, float logit) { race.enter(own, logit, token); });
      return own;
    }
    float bar = -TokenRace::kCeilingSlack;  // The largest logit scores more with any noise.
    P next = load(warp_start_ + lane_offset());
    for (int start = warp_start_; start < size_; start += step_) {
      const int first = start + lane_offset();
      const P values = next;
      next = load(first + step_);
      const float lowest = first < size_ ? least : INFINITY;
      float ceilings[P::kSize];
      float highest = -INFINITY;
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) {
        ceilings[j] = values[j] >= lowest ? (values[j] - race.largest) * race.inverse_temperature : -INFINITY;
      }
      if (race.has_top_p()) {
#pragma unroll
        for (const float scaled : ceilings) own.mass += ops::TokenSearch::mass_of(scaled, 0);
      }
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) {
        ceilings[j] += TokenRace::noise_ceiling(ops::token_uniform(race.stream, int64_t{first} + j));
        highest = fmaxf(highest, ceilings[j]);
      }
      highest = warp_reduce(highest, Max());
      if (highest < bar) continue;
      bar = fmaxf(bar, highest - TokenRace::kCeilingSlack);
      int contenders = 0;
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) contenders |= ceilings[j] >= bar ? 1 << j : 0;
      for (; contenders != 0; contenders &= contenders - 1) {
        const int token = first + __ffs(contenders) - 1;
        race.contend(own, logit(token), token);
      }
      bar = fmaxf(bar, warp_reduce(own.score, Max()));
    }
    return own;
  }

 private:
  __device__ static int lane_offset() { return static_cast<int>(threadIdx.x) % kWarpSize * P::kSize; }
  __device__ P load(int first) const { return P::load(logits_ + min(first, size_ - P::kSize)); }

  /// A pack whose `first` token is past the end repeats one of this thread's own, so no token counts for two maxima.
  template <int kAtOnce, class Visit>
  __device__ void for_each_pack(const Visit& visit) const {
    for (int first = warp_start_ + lane_offset(); first < size_; first += kAtOnce * step_) {
      P values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        values[i] = P::load(logits_ + (first + i * step_ < size_ ? first + i * step_ : first));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) visit(first + i * step_, values[i]);
    }
  }

  const typename P::Element* logits_;
  int size_;
  int warp_start_;
  int step_;
  float largest_ = -INFINITY;
};

template <class P, class T = typename P::Element>
__global__ void __launch_bounds__(kThreads)
    sample_tokens_kernel(Rows<T> logits, int size, DrawSettings settings, Elements<int64_t> out, Team::Places places) {
  await_earlier_kernels();
  const unsigned row = blockIdx.y + blockIdx.z * gridDim.y;
  if (row >= places.teams || !(settings.temperature[row] > 0)) return;
  const int k = settings.limiting_top_k(row, size);
  // Top-k reads most of a row only once, and one block does that alone.
  if (k > 0 && blockIdx.x > 0) return;
  Team team = k > 0 ? Team() : Team(places, row);
  const int token = draw(RowShare<P>(logits[row], size, team), team, settings, row, k);
  if (threadIdx.x == 0 && team.member() == 0) out[row] = token;
  team.leave();
}

class SampleTokens : public Kernel<ops::SampleTokens> {
 public:
  static constexpr std::string_view kName = "sample_tokens_kernel";

  static Refusal supports(const Op& args) { return TokenRace::supports(args); }

  explicit SampleTokens(const Op& args)
      : members_(members_for(args)), counters_(members_ > 1 ? args.logits.shape[0] * Team::kCounters : 0) {
    if (members_ > 1) workspace_bytes = args.logits.shape[0] * int64_t{sizeof(Team::Board)};
  }

  void run(const Op& args, const Launch& launch) const {
    const int64_t rows = args.logits.shape[0];
    const Team::Places places{rows, reinterpret_cast<Team::Board*>(launch.workspace), counters_.data()};
    const dim3 blocks(members_, std::min(rows, kMaxGridHeight), ceil_div(rows, kMaxGridHeight));
    visit_pack(args.logits.dtype, have_wide_rows(args.logits), [&](auto pack) {
      using P = decltype(pack);
      launch_kernel(sample_tokens_kernel<P>, {blocks, kThreads}, launch, Rows<typename P::Element>(args.logits),
                    static_cast<int>(args.logits.shape[1]), DrawSettings(args), Elements<int64_t>(args.out), places);
    });
  }

 private:
  static int members_for(const Op& args) {
    constexpr int64_t kLeastShare = 4096;
    const int64_t idle = traits().multiprocessors / std::max<int64_t>(args.logits.shape[0], 1);
    return static_cast<int>(std::clamp<int64_t>(std::min(idle, args.logits.shape[1] / kLeastShare), 1, Team::most()));
  }

  int members_;
  Tickets counters_;
};

}  // namespace

void add_sample_tokens(Registry& registry) { registry.add_native<AdjustLogits, SampleTokens>(kDevice); }

}  // namespace tenon::cuda
