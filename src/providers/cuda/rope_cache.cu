#include "ops/attention.h"
#include "ops/fused/qk_norm_rope_cache.h"
#include "providers/cuda/head_pairs.cuh"

namespace tenon::cuda {
namespace {

// Fused QK-norm, RoPE and KV-cache write. A group of lanes takes one head of one token, as HeadPairs, so the head is
// read once and stays in registers. Vectors of two elements give the least latency for few tokens, and 16-byte ones the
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
  unsigned blocks_in_token;
  float inverse_head_dim;
  float epsilon;
  bool adds_one;
  bool value_norm;
  bool has_float8_cache;
};

/// A token's heads are taken in this order: each KV head's key and value, which so share a block, and then the queries.
template <class P, int kLanes, class T = typename P::Element>
__global__ void __launch_bounds__(kThreads) qk_norm_rope_cache_kernel(RopeCacheParams<T> p) {
  static_assert(kThreads % (2 * kLanes) == 0);
  using Angles = Pack<float, P::kSize>;
  const unsigned token = blockIdx.x / p.blocks_in_token;
  const unsigned thread = blockIdx.x % p.blocks_in_token * kThreads + threadIdx.x;
  const int num_heads = p.num_heads + 2 * p.num_kv_heads;
  const auto own_head = static_cast<int>(thread / kLanes);
  const auto own_pair = static_cast<int>(thread % kLanes * P::kSize);
  const bool active = own_pair < p.head_dim / 2 && own_head < num_heads;
  // Every lane loads something, because a pack that may not be loaded takes twice the registers.
  const PairPlaces at(active ? own_pair : 0, p.head_dim, p.rotary_dim);
  int head = min(own_head, num_heads - 1);
  const bool is_query = head >= 2 * p.num_kv_heads;
  const bool is_value = !is_query && head % 2 == 1;
  head = is_query ? head - 2 * p.num_kv_heads : head / 2;
  T* row = (is_query ? p.query : (is_value ? p.value : p.key)).template at<T>(0, token, head);
  const T* weight = is_value ? nullptr : (is_query ? p.query_norm : p.key_norm);

  await_earlier_kernels();
  const int64_t position = p.positions[token];
  const int64_t slot = p.slots[token];
  auto pairs = HeadPairs<P>::load(row, at);
  const auto weights = HeadPairs<P>::load(weight != nullptr ? weight : row, at);
  const bool turns = at.turns && !is_value && position >= 0 && position < p.num_positions;
  const auto angles = turns ? HeadPairs<Angles>::load(p.table + position * p.table_stride, at) : HeadPairs<Angles>{};

  const bool normalizes = p.query_norm != nullptr || p.key_norm != nullptr || p.value_norm;
  const float scale = normalizes ? pairs.template inverse_rms<kLanes>(p.inverse_head_dim, p.epsilon, active) : 0;
  if (p.value_norm) __syncthreads();  // The value may be the key, which is about to change.
  if (!active) return;
  if (weight != nullptr) pairs.scale(scale, weights, p.adds_one);
  if (is_value && p.value_norm) pairs.scale(scale);
  if (turns) pairs.turn(angles);
  if (!is_value) pairs.store(row, at);
  if (is_query || slot < 0 || slot >= p.num_slots) return;
  const ops::Heads cache = is_value ? p.value_cache : p.key_cache;
  const int64_t block = slot / p.block_size;
  const int64_t cache_row = slot % p.block_size;
  if (!p.has_float8_cache) return pairs.store(cache.at<T>(block, cache_row, head), at);
  const float descale = (is_value ? p.value_scales : p.key_scales).at(0, head);
  pairs.quantized(descale).store(cache.at<uint8_t>(block, cache_row, head), at);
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
    const unsigned blocks_in_token = ceil_div((num_heads + 2 * num_kv_heads) * kLanes, kThreads);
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
                                    blocks_in_token,
                                    1 / static_cast<float>(args.key.shape[2]),
                                    static_cast<float>(args.epsilon),
                                    args.gemma_norm,
                                    args.value_norm,
                                    write.is_float8()};
    launch_kernel(qk_norm_rope_cache_kernel<P, kLanes>,
                  {static_cast<unsigned>(args.query.shape[0]) * blocks_in_token, kThreads}, launch, params);
  }
};

}  // namespace

void add_rope_cache(Registry& registry) { registry.add_native<QkNormRopeCache>(kDevice); }

}  // namespace tenon::cuda
