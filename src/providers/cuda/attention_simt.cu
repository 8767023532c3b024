#include "providers/cuda/attention.cuh"
#include "providers/cuda/float8.cuh"

// Attention without tensor cores, for any GPU and dtype. A block computes one head of one query token. Its threads form
// 16 teams of 16 lanes, and a team's lanes divide the head dimension. Team t runs its own online softmax over keys t, t
// + 16, ..., loading four at a time, and the block merges the teams at the end. The order of summation depends only on
// the keys, so the kernel is batch-invariant unless split-KV is used.
namespace tenon::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTeamLanes = 16;
constexpr int kTeams = kThreads / kTeamLanes;
constexpr int kKeyTile = 64;
constexpr int kKeysInFlight = kKeyTile / kTeams;

/// One team's online softmax, for heads of at most kDim. `Cached` is the type of the keys and values.
template <class P, class Cached, int kDim>
class Team {
 public:
  using T = typename P::Element;

  __device__ Team(const Problem& problem, const Problem::Sequence& sequence, int token)
      : p_(problem),
        s_(sequence),
        position_(sequence.position(token)),
        kv_head_(static_cast<int>(blockIdx.y) / problem.group_size()) {
    load(query_, p_.q.at<T>(blockIdx.z, s_.first_query + token, blockIdx.y), true);
  }

  __device__ void attend(int tile, int end) {
    const int first = tile + static_cast<int>(threadIdx.x) / kTeamLanes;
    const float scale = p_.scale * descale(p_.k_descale);
    Share<Cached> keys[kKeysInFlight];
    Share<Cached> values[kKeysInFlight];
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const int key = first + i * kTeams;
      const Problem::Place place = p_.locate(blockIdx.z, s_.first_key + min(key, end - 1));
      load(keys[i], p_.k.at<Cached>(place.block, place.row, kv_head_), key < end);
      load(values[i], p_.v.at<Cached>(place.block, place.row, kv_head_), key < end);
    }
    const float previous = largest_;
    float scores[kKeysInFlight];
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const int key = first + i * kTeams;
      float dot = 0;
#pragma unroll
      for (int e = 0; e < kElements; ++e) dot = fmaf(element(query_, e), element(keys[i], e), dot);
      const float score = warp_reduce<kTeamLanes>(dot, Sum()) * scale;
      scores[i] = key < end ? adjust_score(p_, score, p_.slope(blockIdx.z, blockIdx.y), position_ - key) : -INFINITY;
      largest_ = fmaxf(largest_, scores[i]);
    }
    const float factor = expf(previous - shift_for(largest_));
    total_ *= factor;
#pragma unroll
    for (float& sum : sums_) sum *= factor;
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const float weight = expf(scores[i] - shift_for(largest_));
      total_ += weight;
#pragma unroll
      for (int e = 0; e < kElements; ++e) sums_[e] = fmaf(round_to<T>(weight), element(values[i], e), sums_[e]);
    }
  }

  /// Calls `use(d, softmax over all teams)` for this thread's elements of the head.
  template <class Use>
  __device__ void merge(const Use& use) const {
    __shared__ float sums[kTeams][kDim];
    __shared__ float largest[kTeams];
    __shared__ float totals[kTeams];
    const unsigned team = threadIdx.x / kTeamLanes;
#pragma unroll
    for (int e = 0; e < kElements; ++e)
      sums[team][start_of(e / P::kSize) + e % P::kSize] = sums_[e] * descale(p_.v_descale);
    if (threadIdx.x % kTeamLanes == 0) {
      largest[team] = largest_;
      totals[team] = total_;
    }
    __syncthreads();
    for (auto d = static_cast<int>(threadIdx.x); d < p_.head_dim; d += kThreads) {
      Softmax all;
      for (int i = 0; i < kTeams; ++i) all.merge({largest[i], totals[i], sums[i][d]}, kLog2E);
      use(d, all);
    }
  }

 private:
  static constexpr int kElements = kDim / kTeamLanes;
  template <class E>
  using Share = Pack<E, P::kSize>[kElements / P::kSize];

  __device__ float descale(const ops::Descale& scales) const {
    return std::is_same_v<Cached, T> ? 1.0F : scales.at(blockIdx.z, kv_head_);
  }

  __device__ static int start_of(int pack) {
    return (pack * kTeamLanes + static_cast<int>(threadIdx.x) % kTeamLanes) * P::kSize;
  }

  template <class E>
  __device__ static float element(const Share<E>& share, int e) {
    return share[e / P::kSize][e % P::kSize];
  }

  /// What is absent becomes zeros, because 0 * NaN would be NaN.
  template <class E>
  __device__ void load(Share<E>& share, const E* head, bool present) const {
    using Elements = Pack<E, P::kSize>;
#pragma unroll
    for (int pack = 0; pack < kElements / P::kSize; ++pack) {
      share[pack] = present && start_of(pack) < p_.head_dim ? Elements::load(head + start_of(pack)) : Elements{};
    }
  }

  const Problem& p_;
  Problem::Sequence s_;
  int position_;
  int kv_head_;
  Share<T> query_;
  float largest_ = -INFINITY;
  float total_ = 0;
  float sums_[kElements] = {};
};

template <class P, class Cached, int kDim, class T = typename P::Element>
__global__ void __launch_bounds__(kThreads) attention_simt_kernel(const Problem p, const Partials partials) {
  await_earlier_kernels();
  const auto token = static_cast<int>(blockIdx.x) / partials.splits;
  const auto split = static_cast<int>(blockIdx.x) % partials.splits;
  const Problem::Sequence sequence = p.sequence(blockIdx.z);
  if (token >= sequence.num_queries) return;
  const Problem::Keys keys = p.visible_keys(sequence, token);
  const int keys_per_split = round_up(ceil_div(max(keys.end - keys.first, 0), partials.splits), kKeyTile);
  const int first = keys.first + split * keys_per_split;
  const int end = min(keys.end, first + keys_per_split);

  Team<P, Cached, kDim> team(p, sequence, token);
  for (int tile = first; tile < end; tile += kKeyTile) team.attend(tile, end);
  team.merge([&](int d, const Softmax& result) {
    if (partials.splits == 1) return result.write<T>(p, sequence.first_query + token, d, kLog2E);
    float* partial = partials.at(p, blockIdx.z, token, blockIdx.y, split);
    partial[d] = result.sum;
    if (d != 0) return;
    partial[p.head_dim] = result.largest;
    partial[p.head_dim + 1] = result.total;
  });
}

template <class T, class Cached>
auto simt_kernel_for(int head_dim, bool wide) {
  using Wide = WidePack<T>;
  using Narrow = Pack<T, 1>;
  if (head_dim <= 128 && wide) return attention_simt_kernel<Wide, Cached, 128>;
  if (head_dim <= 256 && wide) return attention_simt_kernel<Wide, Cached, 256>;
  if (wide) return attention_simt_kernel<Wide, Cached, ops::kMaxHeadDim>;
  // Narrow kernels take the longest to compile, and an engine's float8 cache seldom needs one.
  if constexpr (std::is_same_v<Cached, T>) {
    if (head_dim <= 256) return attention_simt_kernel<Narrow, Cached, 256>;
  }
  return attention_simt_kernel<Narrow, Cached, ops::kMaxHeadDim>;
}

template <class Op>
class SimtAttention : public Kernel<Op> {
 public:
  static constexpr std::string_view kName = "attention_simt_kernel";
  static constexpr bool kTakesFloat8Cache = true;

  static Refusal supports(const Op& args) { return fits_grid(args.problem()); }

  explicit SimtAttention(const Op& args, int splits = 1) : splits_(splits) {
    if (splits > 1) this->workspace_bytes = Partials::bytes(args.q, splits);
  }

  void run(const Op& args, const Launch& launch) const {
    const Problem problem = args.problem();
    const Partials partials{reinterpret_cast<float*>(launch.workspace), splits_, kLog2E};
    const dim3 blocks(problem.max_queries * splits_, problem.num_heads, problem.batch);
    visit_float_type(problem.dtype, [&](auto element) {
      using T = decltype(element);
      const bool wide = has_wide_heads(args);
      const auto kernel = problem.has_float8_cache ? simt_kernel_for<T, Float8>(problem.head_dim, wide)
                                                   : simt_kernel_for<T, T>(problem.head_dim, wide);
      launch_kernel(kernel, {blocks, kThreads}, launch, problem, partials);
    });
    merge_splits(problem, partials, launch);
  }

 private:
  int splits_;
};

struct SimtSplitting {
  static constexpr std::string_view kName = "attention_simt_kernel+attention_merge_kernel";
  // A short context is over before a second kernel would start.
  static constexpr int kLeastKeys = 4 * kKeyTile;
  static int64_t blocks_for(const Problem& p) { return int64_t{p.max_queries} * p.num_heads * p.batch; }
};

}  // namespace

void add_attention_simt(Registry& registry) { add_attention<SimtAttention, SimtSplitting>(registry); }

}  // namespace tenon::cuda
