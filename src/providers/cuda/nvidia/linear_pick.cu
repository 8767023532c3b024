#include "ops/logit_bounds.h"
#include "providers/cuda/nvidia/linear_pick.cuh"
#include "providers/cuda/nvidia/linear_spans.h"
#include "providers/cuda/token_draw.cuh"

// The LM head and the pick for a few rows, reading little more than the head's int8 copy. bound_logits leaves a floor
// under the logits that a pick depends on, and a ceiling over each token's. The few tokens whose ceilings reach the
// floor are the candidates. They get their exact logits, summed in linear's order, and the ordinary pick runs on them.
namespace tenon::cuda {
namespace {

constexpr int kThreads = kMostPickedRows * kWarpSize;  // A warp finds each row's bars.
constexpr int kTokensOfThread = kWideBytes / sizeof(Ceiling);
constexpr int kTileTokens = 8;
constexpr int kTiles = 2;
constexpr int kBatchTokens = kTiles * kTileTokens;
constexpr int kPieceDepth = 512;

/// The least grades that a candidate's ceilings reach, one or the other.
struct Bars {
  unsigned logit;
  unsigned score;
};

/// Every lane of the warp gets them.
__device__ Bars bars_of(const PickRule rule, const Floors& floors) {
  using Share = Pack<unsigned, Floors::kBuckets / kWarpSize>;
  const Share logits = Share::load(floors.logits + lane_index() * Share::kSize);
  const Share scores = Share::load(floors.scores + lane_index() * Share::kSize);
  const auto kth_largest = []([[maybe_unused]] const Share& grades, [[maybe_unused]] int k) {
    unsigned grade = 0;
#if __CUDA_ARCH__ >= 800
    if (k == 1) {
#pragma unroll
      for (const unsigned own : grades.values) grade = max(grade, own);
      return __reduce_max_sync(kAllLanes, grade);
    }
#pragma unroll 1
    for (unsigned bit = 1U << (kGradeBits - 1); bit != 0; bit >>= 1) {
      int count = 0;
#pragma unroll
      for (const unsigned own : grades.values) count += own >= (grade | bit) ? 1 : 0;
      if (__reduce_add_sync(kAllLanes, count) >= k) grade |= bit;
    }
#endif
    return grade;
  };
  return {kth_largest(logits, rule.top_k), rule.temperature > 0 ? kth_largest(scores, 1) : UINT32_MAX};
}

/// Lists the candidates among the block's tokens, and returns their number. Neighbouring tokens go to different blocks,
/// since a vocabulary keeps its common ones together.
__device__ int list_candidates(const Screen& screen, int* list) {
  __shared__ Bars bars[kMostPickedRows];
  __shared__ int length;
  // Each Ceiling is read as one word, or it would be unpacked, and so awaited, before the next load began.
  using Ceilings = Pack<uint32_t, kTokensOfThread>;
  const auto first = static_cast<int>(threadIdx.x * gridDim.x + blockIdx.x) * kTokensOfThread;
  Ceilings ceilings[kMostPickedRows] = {};
#pragma unroll
  for (int row = 0; row < kMostPickedRows; ++row) {
    if (row < screen.rows && first < screen.tokens) {
      const Ceiling* const own = screen.ceilings + int64_t{row} * screen.padded_tokens + first;
      ceilings[row] = Ceilings::load(reinterpret_cast<const uint32_t*>(own));
    }
  }
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize);
  if (warp < screen.rows) {
    const Bars own = bars_of(screen.rules[warp], screen.floors[warp]);
    if (lane_index() == 0) bars[warp] = own;
  }
  if (threadIdx.x == 0) length = 0;
  __syncthreads();
  unsigned candidates = 0;  // A bit for each of the thread's tokens.
#pragma unroll
  for (int row = 0; row < kMostPickedRows; ++row) {
    if (row >= screen.rows) break;
    const Bars bar = bars[row];
#pragma unroll
    for (int i = 0; i < kTokensOfThread; ++i) {
      const uint32_t grades = ceilings[row].values[i];
      candidates |= (grades & UINT16_MAX) >= bar.logit || grades >> kGradeBits >= bar.score ? 1U << i : 0;
    }
  }
  for (int token = first; candidates != 0 && token < screen.tokens; candidates >>= 1, ++token) {
    if (candidates % 2 != 0) list[atomicAdd(&length, 1)] = token;
  }
  __syncthreads();
  return length;
}

/// The product of the input with up to 16 tokens' weights. The block stages a piece of K in shared memory at a time.
template <class T>
class ExactProduct {
 public:
  struct Shared {
    /// The tokens' rows, and then the input's. The padding puts neighbouring rows in different banks.
    alignas(kWideBytes) T piece[kBatchTokens + kMostPickedRows][kPieceDepth + kLaneDepth];
    float sums[kMostPickedRows][kBatchTokens];
  };

  __device__ ExactProduct(const ProductParams<T>& params, const int* tokens, int count, Shared& shared)
      : p_(params), shared_(shared) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int row = staged_row(i);
      const bool is_token = row < kBatchTokens;
      if (is_token ? row >= count : row - kBatchTokens >= p_.rows) continue;
      sources_[i] = is_token ? p_.weight[tokens[row]] : p_.input[row - kBatchTokens];
    }
    if (static_cast<int>(threadIdx.x) < count) {
      prefetch_to_l2(p_.weight[tokens[threadIdx.x]], p_.depth * static_cast<int>(sizeof(T)));
    }
  }

  /// Thread 16 * row + i gets the sum of token i. The first warp multiplies, since K is one span (linear_spans.h).
  __device__ float run() {
    load(0);
    for (int start = 0; start < p_.depth; start += kPieceDepth) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kLoads; ++i) *reinterpret_cast<uint4*>(&shared_.piece[staged_row(i)][staged_k()]) = next_[i];
      __syncthreads();
      load(start + kPieceDepth);
      if (threadIdx.x < kWarpSize) multiply_piece();
    }
#pragma unroll
    for (int tile = 0; tile < kTiles && threadIdx.x < kWarpSize; ++tile) {
      float* const pair = &shared_.sums[threadIdx.x / kLanesInRow][tile * kTileTokens + threadIdx.x % kLanesInRow * 2];
      pair[0] = sums_[tile][0];
      pair[1] = sums_[tile][1];
    }
    __syncthreads();
    // A span's sum is added to zero, which makes -0 into +0.
    return 0.0F + shared_.sums[threadIdx.x / kBatchTokens % kMostPickedRows][threadIdx.x % kBatchTokens];
  }

 private:
  static constexpr int kThreadsInRow = kPieceDepth / kLaneDepth;
  static constexpr int kLoads = (kBatchTokens + kMostPickedRows) * kThreadsInRow / kThreads;

  __device__ static int staged_row(int load) {
    return (load * kThreads + static_cast<int>(threadIdx.x)) / kThreadsInRow;
  }
  __device__ static int staged_k() { return static_cast<int>(threadIdx.x) % kThreadsInRow * kLaneDepth; }

  __device__ void load(int start) {
    const int k = start + staged_k();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      next_[i] = sources_[i] != nullptr && k < p_.depth ? *reinterpret_cast<const uint4*>(sources_[i] + k) : uint4{};
    }
  }

  __device__ void multiply_piece() {
#pragma unroll
    for (int k = 0; k < kPieceDepth; k += kTurnDepth) {
      const auto load_turn = [&](uint32_t (&fragments)[4], int first_row) {
        load_matrices<false>(fragments, &shared_.piece[first_row + lane_index() % 8][k + lane_index() / 8 * 8]);
      };
      uint32_t input[4];
      load_turn(input, kBatchTokens);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        uint32_t weights[4];
        load_turn(weights, tile * kTileTokens);
        mma<T>(sums_[tile], {input[0], 0, input[1], 0}, weights[0], weights[1]);
        mma<T>(sums_[tile], {input[2], 0, input[3], 0}, weights[2], weights[3]);
      }
    }
  }

  const ProductParams<T>& p_;
  Shared& shared_;
  const T* sources_[kLoads] = {};
  uint4 next_[kLoads];
  float sums_[kTiles][4] = {};
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    candidate_logits_kernel(const __grid_constant__ ProductParams<T> product, const __grid_constant__ Screen screen) {
  __shared__ int list[kThreads * kTokensOfThread];
  __shared__ typename ExactProduct<T>::Shared shared;
  __shared__ int place_in_all;
  await_earlier_kernels();
  const int length = list_candidates(screen, list);
  if (length == 0) return;
  const int reserved = threadIdx.x == kThreads - 1 ? atomicAdd(screen.num_candidates, length) : 0;
  for (int first = 0; first < length; first += kBatchTokens) {
    const int count = min(kBatchTokens, length - first);
    const float sum = ExactProduct<T>(product, list + first, count, shared).run();
    const auto row = static_cast<int>(threadIdx.x / kBatchTokens);
    const auto i = static_cast<int>(threadIdx.x % kBatchTokens);
    if (row >= screen.rows || i >= count) continue;
    screen.logits_of<T>(row)[list[first + i]] = static_cast<T>(screen.cap.apply<T>(round_to<T>(sum)));
  }
  if (threadIdx.x == kThreads - 1) place_in_all = reserved;
  __syncthreads();
#pragma unroll 1
  for (auto i = static_cast<int>(threadIdx.x); i < length; i += kThreads) screen.candidates[place_in_all + i] = list[i];
}

/// A thread's share of the candidates, as token_draw.cuh asks for it.
template <class T>
struct CandidateShare {
  template <class Visit>
  __device__ void for_each_token(const Visit& visit) const {
    for (auto i = static_cast<int>(threadIdx.x); i < count; i += Team::kThreads) visit(candidates[i]);
  }

  __device__ float logit(int token) const { return ops::TokenRace::cleaned(static_cast<float>(logits[token])); }

  template <class Visit>
  __device__ void for_each_from(float least, const Visit& visit) const {
    for_each_token([&](int token) {
      if (logit(token) >= least) visit(token, logit(token));
    });
  }

  __device__ float largest() const {
    float largest = -INFINITY;
    for_each_token([&](int token) { largest = fmaxf(largest, logit(token)); });
    return largest;
  }

  __device__ ops::Standing enter_from(float least, const ops::TokenRace& race) const {
    ops::Standing own;
    for_each_from(least, [&](int token, float value) { race.enter(own, value, token); });
    return own;
  }

  const int* candidates;
  int count;
  const T* logits;
};

template <class T>
__global__ void __launch_bounds__(Team::kThreads)
    pick_candidate_kernel(const __grid_constant__ Screen screen, DrawSettings settings, Elements<int64_t> tokens,
                          Elements<T> picked_logits) {
  await_earlier_kernels();
  const unsigned row = blockIdx.x;
  const CandidateShare<T> share{screen.candidates, *screen.num_candidates, screen.logits_of<T>(row)};
  Team alone;
  int picked = 0;
  if (settings.temperature.data != nullptr && settings.temperature[row] > 0) {
    picked = draw(share, alone, settings, row, settings.limiting_top_k(row, screen.tokens));
  } else {
    Key best = 0;
    share.for_each_token([&](int token) { best = max(best, key_of(static_cast<float>(share.logits[token]), token)); });
    picked = static_cast<int>(index_of(alone.reduce({best, 0}).greatest));
  }
  if (threadIdx.x != 0) return;
  tokens[row] = picked;
  picked_logits[row] = share.logits[picked];
}

class LinearPick : public Kernel<ops::LinearPick> {
 public:
  static constexpr std::string_view kName = "bound_logits_kernel+candidate_logits_kernel+pick_candidate_kernel";

  static Refusal supports(const Op& args) {
    constexpr int64_t kLeastTokens = 8192;  // A smaller head is read in the time that the extra launches take.
    if (!args.codes || !args.measures) return "needs the int8 copy of the weight";
    if (args.input.shape[0] > kMostPickedRows) return text("is for at most {} rows", kMostPickedRows);
    if (args.weight.shape[0] < kLeastTokens || spans_for(args.weight).count > 1) return "is for more tokens";
    if (args.input.shape[1] > ops::kMostBoundedDepth || args.num_tokens > ops::TokenSearch::kMostTokens) {
      return "is too large";
    }
    if (args.input.shape[1] == 0 || !have_wide_rows(args.codes)) return "needs rows of codes aligned to 16 bytes";
    const SoftCap cap(args.soft_cap);
    if (args.soft_cap != 0 && (cap.cap < 0 || !std::isnormal(cap.cap) || !std::isnormal(cap.inverse))) {
      return "needs a positive soft cap of ordinary size";
    }
    return refusal_for_tensor_cores(product_of(args));
  }

  explicit LinearPick(const Op& args) { workspace_bytes = Screen(args, nullptr).bytes; }

  static void run(const Op& args, const Launch& launch) {
    if (args.input.shape[0] == 0) return;
    const Screen screen(args, launch.workspace);
    bound_logits(args, screen, launch);
    const int blocks = std::max(ceil_div(screen.tokens, kThreads * kTokensOfThread), 2 * traits().multiprocessors);
    visit_half_type(args.input.dtype, [&](auto element) {
      using T = decltype(element);
      prefer(candidate_logits_kernel<T>, Carveout::kRoomForL1);
      launch_kernel(candidate_logits_kernel<T>, {static_cast<unsigned>(blocks), kThreads}, launch,
                    ProductParams<T>(product_of(args), /*is_gated=*/false), screen);
      prefer(pick_candidate_kernel<T>, Carveout::kRoomForL1);
      launch_kernel(pick_candidate_kernel<T>, {static_cast<unsigned>(screen.rows), Team::kThreads}, launch, screen,
                    DrawSettings(args.draw({})), Elements<int64_t>(args.tokens), Elements<T>(args.picked_logits));
    });
  }

 private:
  /// It has no output of its own, so the input stands in.
  static ops::Linear product_of(const Op& args) { return {args.input, args.weight, {}, args.input}; }
};

}  // namespace

void add_linear_pick(Registry& registry) { registry.add_native<LinearPick>(kDevice); }

}  // namespace tenon::cuda
