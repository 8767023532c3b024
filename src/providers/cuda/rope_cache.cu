#include "ops/attention.h"
#include "ops/fused/qk_norm_rope_cache.h"
#include "providers/cuda/head_pairs.cuh"

namespace tenon::cuda {
namespace {

// Fused QK-norm, RoPE and KV-cache write. A team of lanes takes two heads of one token, as HeadPairs, so each is read
// once and stays in registers. Vectors of two elements give the least latency for few tokens, and 16-byte ones the
// most bandwidth for many. A head must fit one warp, so large heads always take the wide vectors.
constexpr int kSmallHeadDim = 4 * kWarpSize;
constexpr int kThreads = 128;
constexpr int kLeastWideTokens = 64;

template <class T>
struct RopeCacheParams {
  ops::Heads query;
  ops::Heads key;
  ops::Heads value;
  ops::Heads key_cache;
  ops::Heads value_cache;
  ops::Descale key_scales;
  ops::Descale value_scales;
  const T* query_norm;
  const T* key_norm;
  const int64_t* positions;
  const int64_t* slots;
  const float* table;
  int64_t table_stride;
  int64_t num_positions;
  int64_t num_slots;
  int block_size;
  int num_heads;
  int num_kv_heads;
  int head_dim;
  int rotary_dim;
  unsigned num_warps;
  unsigned warps_in_token;
  float inverse_head_dim;
  float epsilon;
  bool adds_one;
  bool value_norm;
  bool has_float8_cache;
};

/// What a lane needs for any head of its token.
template <class P, int kLanes, class T = typename P::Element>
class HeadLane {
 public:
  using Pairs = HeadPairs<P>;

  // Every lane loads something, because a pack that may not be loaded takes twice the registers.
  __device__ HeadLane(const RopeCacheParams<T>& params, unsigned token)
      : p_(params), token_(token), at_(has_pairs() ? own_pair() : 0, p_.head_dim, p_.rotary_dim) {}

  __device__ void take_queries(int first) const {
    T* const rows[] = {row(p_.query, min(first, p_.num_heads - 1)), row(p_.query, min(first + 1, p_.num_heads - 1))};
    Pairs queries[] = {Pairs::load(rows[0], at_), Pairs::load(rows[1], at_)};
    normalize_and_turn(queries, p_.query_norm);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (has_pairs() && first + i < p_.num_heads) queries[i].store(rows[i], at_);
    }
  }

  /// The value may be the key itself, so it is read before that changes.
  __device__ void take_key_and_value(int head) const {
    T* const key_row = row(p_.key, min(head, p_.num_kv_heads - 1));
    Pairs key[] = {Pairs::load(key_row, at_)};
    Pairs value = Pairs::load(row(p_.value, min(head, p_.num_kv_heads - 1)), at_);
    const int64_t slot = p_.slots[token_];
    normalize_and_turn(key, p_.key_norm);
    if (p_.value_norm) value.scale(inverse_rms(value));
    if (!has_pairs() || head >= p_.num_kv_heads) return;
    key[0].store(key_row, at_);
    if (slot < 0 || slot >= p_.num_slots) return;
    store_in_cache(key[0], p_.key_cache, p_.key_scales, slot, head);
    store_in_cache(value, p_.value_cache, p_.value_scales, slot, head);
  }

 private:
  __device__ static int own_pair() { return static_cast<int>(threadIdx.x % kLanes) * P::kSize; }
  __device__ bool has_pairs() const { return own_pair() < p_.head_dim / 2; }
  __device__ T* row(const ops::Heads& heads, int head) const { return heads.at<T>(0, token_, head); }

  __device__ float inverse_rms(const Pairs& pairs) const {
    return pairs.template inverse_rms<kLanes>(p_.inverse_head_dim, p_.epsilon, has_pairs());
  }

  template <int kCount>
  __device__ void normalize_and_turn(Pairs (&heads)[kCount], const T* weight) const {
    using Angles = HeadPairs<Pack<float, P::kSize>>;
    const int64_t position = p_.positions[token_];
    const bool turns = at_.turns && position >= 0 && position < p_.num_positions;
    const Angles angles = turns ? Angles::load(p_.table + position * p_.table_stride, at_) : Angles{};
    if (weight != nullptr) {
      const Pairs weights = Pairs::load(weight, at_);
#pragma unroll
      for (Pairs& head : heads) head.scale(inverse_rms(head), weights, p_.adds_one);
    }
    if (!turns) return;
#pragma unroll
    for (Pairs& head : heads) head.turn(angles);
  }

  __device__ void store_in_cache(const Pairs& pairs, const ops::Heads& cache, const ops::Descale& scales, int64_t slot,
                                 int head) const {
    const int64_t block = slot / p_.block_size;
    const int64_t in_block = slot % p_.block_size;
    if (!p_.has_float8_cache) return pairs.store(cache.at<T>(block, in_block, head), at_);
    pairs.quantized(scales.at(0, head)).store(cache.at<uint8_t>(block, in_block, head), at_);
  }

  const RopeCacheParams<T>& p_;
  unsigned token_;
  PairPlaces at_;
};

/// A token's first warps take keys with their values, and the others take queries. The last tokens come first, since
/// they are the likeliest to be still in the L2 cache.
template <class P, int kLanes, class T = typename P::Element>
__global__ void __launch_bounds__(kThreads) qk_norm_rope_cache_kernel(const RopeCacheParams<T> p) {
  constexpr int kTeams = kWarpSize / kLanes;
  const unsigned warp = blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const HeadLane<P, kLanes> lane(p, (p.num_warps - 1 - warp) / p.warps_in_token);
  const auto team = static_cast<int>(warp % p.warps_in_token * kTeams + threadIdx.x % kWarpSize / kLanes);
  const int key_teams = round_up(p.num_kv_heads, kTeams);
  await_earlier_kernels();
  if (warp >= p.num_warps) return;
  team < key_teams ? lane.take_key_and_value(team) : lane.take_queries(2 * (team - key_teams));
}

struct QkNormRopeCache : Kernel<ops::QkNormRopeCache> {
  static constexpr std::string_view kName = "qk_norm_rope_cache_kernel";
  static constexpr bool kTakesFloat8Cache = true;

  static Refusal supports(const Op& args) {
    const int64_t head_dim = args.key.shape[2];
    if (args.query.rank() != 3 || args.query.shape[2] != head_dim) return "needs queries that are divided into heads";
    const int64_t most_head_dim = 2 * kWarpSize * kWideBytes / size_of(args.key.dtype);
    if (head_dim > most_head_dim) return text("needs heads of at most {}", most_head_dim);
    if (args.cos_sin_cache.dtype != DType::kFloat32) return "needs a float32 table";
    if (args.slot_mapping.numel() != args.key.shape[0]) return "needs a slot for every token";
    if (head_dim > kSmallHeadDim && !has_wide_pairs(args))
      return "needs the halves of a large head aligned to 16 bytes";
    const bool wide = have_wide_rows(args.query, args.key, args.value, args.key_cache, args.value_cache,
                                     args.query_norm_weight, args.key_norm_weight, args.cos_sin_cache);
    return wide ? Refusal() : "needs heads aligned to 16 bytes";
  }

  static bool has_wide_pairs(const Op& args) {
    const int64_t width = kWideBytes / size_of(args.key.dtype);
    return args.key.shape[2] % (2 * width) == 0 && args.cos_sin_cache.shape[1] % (2 * width) == 0 &&
           args.cos_sin_cache.has_aligned_rows(width * size_of(DType::kFloat32));
  }

  static void run(const Op& args, const Launch& launch) {
    visit_float_type(args.query.dtype, [&](auto element) {
      using Wide = WidePack<decltype(element)>;
      constexpr int kSmallLanes = kSmallHeadDim / 2 / Wide::kSize;
      if (args.key.shape[2] > 2 * kSmallHeadDim) return run_with<Wide, kWarpSize>(args, launch);
      if (args.key.shape[2] > kSmallHeadDim) return run_with<Wide, 2 * kSmallLanes>(args, launch);
      const bool wide = args.query.shape[0] >= kLeastWideTokens && has_wide_pairs(args);
      wide ? run_with<Wide, kSmallLanes>(args, launch) : run_with<Pack<decltype(element), 2>, kWarpSize>(args, launch);
    });
  }

  template <class P, int kLanes, class T = typename P::Element>
  static void run_with(const Op& args, const Launch& launch) {
    const ops::ReshapeAndCacheFlash write = args.cache_write(args.value);
    const auto num_heads = static_cast<int>(args.query.shape[1]);
    const auto num_kv_heads = static_cast<int>(args.key.shape[1]);
    constexpr int kTeams = kWarpSize / kLanes;
    const unsigned warps_in_token = ceil_div(num_kv_heads, kTeams) + ceil_div(num_heads, 2 * kTeams);
    const unsigned num_warps = static_cast<unsigned>(args.query.shape[0]) * warps_in_token;
    const RopeCacheParams<T> params{ops::Heads(args.query),
                                    ops::Heads(args.key),
                                    ops::Heads(args.value),
                                    ops::Heads(args.key_cache),
                                    ops::Heads(args.value_cache),
                                    write.is_float8() ? write.by_head(args.k_scale) : ops::Descale(),
                                    write.is_float8() ? write.by_head(args.v_scale) : ops::Descale(),
                                    args.query_norm_weight.data<T>(),
                                    args.key_norm_weight.data<T>(),
                                    args.positions.data<int64_t>(),
                                    args.slot_mapping.data<int64_t>(),
                                    args.cos_sin_cache.data<float>(),
                                    args.cos_sin_cache.strides[0],
                                    args.cos_sin_cache.shape[0],
                                    args.key_cache.shape[0] * args.key_cache.shape[1],
                                    static_cast<int>(args.key_cache.shape[1]),
                                    num_heads,
                                    num_kv_heads,
                                    static_cast<int>(args.key.shape[2]),
                                    static_cast<int>(args.cos_sin_cache.shape[1]),
                                    num_warps,
                                    warps_in_token,
                                    1 / static_cast<float>(args.key.shape[2]),
                                    static_cast<float>(args.epsilon),
                                    args.gemma_norm,
                                    args.value_norm,
                                    write.is_float8()};
    launch_kernel(qk_norm_rope_cache_kernel<P, kLanes>, Grid::covering(int64_t{num_warps} * kWarpSize, kThreads),
                  launch, params);
  }
};

}  // namespace

void add_rope_cache(Registry& registry) { registry.add_native<QkNormRopeCache>(kDevice); }

}  // namespace tenon::cuda
