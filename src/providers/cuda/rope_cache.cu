#include "ops/attention.h"
#include "ops/fused/qk_norm_rope_cache.h"
#include "providers/cuda/kernel.cuh"

namespace tenon::cuda {
namespace {

// A warp takes one head of one token. A lane holds two neighbouring elements from each half of it, which are two
// whole NeoX pairs, so the head is read once and never leaves registers.
constexpr int kMaxHeadDim = 4 * kWarpSize;
constexpr int kWarps = 4;

template <class T>
struct RopeCacheParams {
  ops::Heads query;
  ops::Heads key;
  ops::Heads value;
  ops::Heads key_cache;
  ops::Heads value_cache;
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
  float epsilon;
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize) qk_norm_rope_cache_kernel(RopeCacheParams<T> p) {
  using Pair = Pack<T, 2>;
  await_earlier_kernels();
  const unsigned token = blockIdx.x;
  auto head = static_cast<int>(blockIdx.y * kWarps + threadIdx.x / kWarpSize);
  if (head >= p.num_heads + 2 * p.num_kv_heads) return;
  const bool is_query = head < p.num_heads;
  const bool is_value = head >= p.num_heads + p.num_kv_heads;
  head -= is_query ? 0 : p.num_heads + (is_value ? p.num_kv_heads : 0);

  const int half = p.head_dim / 2;
  const auto i = static_cast<int>(threadIdx.x % kWarpSize * 2);
  const bool active = i < half;
  T* row = (is_query ? p.query : (is_value ? p.value : p.key)).template at<T>(0, token, head);
  const T* weight = is_value ? nullptr : (is_query ? p.query_norm : p.key_norm);
  const auto load = [&](const T* source, int at) {
    return active && source != nullptr ? Pair::load(source + at) : Pair{};
  };
  Pair x = load(row, i);
  Pair y = load(row, half + i);
  const Pair x_weight = load(weight, i);
  const Pair y_weight = load(weight, half + i);
  const int64_t position = p.positions[token];
  const int64_t slot = p.slots[token];

  if (weight != nullptr) {
    const float squares = warp_reduce(fmaf(x[0], x[0], x[1] * x[1]) + fmaf(y[0], y[0], y[1] * y[1]), Sum());
    const float scale = rsqrtf(squares / static_cast<float>(p.head_dim) + p.epsilon);
    for (int j = 0; j < 2; ++j) {
      x.set(j, x[j] * scale * x_weight[j]);
      y.set(j, y[j] * scale * y_weight[j]);
    }
  }
  if (!active) return;
  if (!is_value) {
    for (int j = 0; j < 2 && position >= 0 && position < p.num_positions; ++j) {
      const float* angles = p.table + position * p.table_stride + i + j;
      const float2 turned = rotate(x[j], y[j], angles[0], angles[half]);
      x.set(j, turned.x);
      y.set(j, turned.y);
    }
    x.store(row + i);
    y.store(row + half + i);
  }
  if (!is_query && slot >= 0 && slot < p.num_slots) {
    T* cached = (is_value ? p.value_cache : p.key_cache).template at<T>(slot / p.block_size, slot % p.block_size, head);
    x.store(cached + i);
    y.store(cached + half + i);
  }
}

struct QkNormRopeCache : Kernel<ops::QkNormRopeCache> {
  static constexpr std::string_view kName = "qk_norm_rope_cache_kernel";

  static Refusal supports(const Op& args) {
    const int64_t head_dim = args.key.shape[2];
    if (args.query.rank() != 3 || args.query.shape[2] != head_dim || head_dim > kMaxHeadDim) {
      return text("needs heads of at most {}", kMaxHeadDim);
    }
    if (args.cos_sin_cache.dtype != DType::kFloat32 || args.cos_sin_cache.shape[1] != head_dim) {
      return "needs a float32 table as wide as a head";
    }
    if (args.slot_mapping.numel() != args.key.shape[0]) return "needs a slot for every token";
    const bool wide = have_wide_rows(args.query, args.key, args.value, args.key_cache, args.value_cache,
                                     args.query_norm_weight, args.key_norm_weight);
    return wide ? Refusal() : "needs heads aligned to 16 bytes";
  }

  static void run(const Op& args, const Launch& launch) {
    const auto num_heads = static_cast<int>(args.query.shape[1]);
    const auto num_kv_heads = static_cast<int>(args.key.shape[1]);
    const dim3 blocks(args.query.shape[0], ceil_div(num_heads + 2 * num_kv_heads, kWarps));
    visit_float_type(args.query.dtype, [&](auto element) {
      using T = decltype(element);
      const RopeCacheParams<T> params{ops::Heads(args.query),
                                      ops::Heads(args.key),
                                      ops::Heads(args.value),
                                      ops::Heads(args.key_cache),
                                      ops::Heads(args.value_cache),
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
                                      static_cast<float>(args.epsilon)};
      launch_kernel(qk_norm_rope_cache_kernel<T>, {blocks, kWarps * kWarpSize}, launch, params);
    });
  }
};

}  // namespace

void add_rope_cache(Registry& registry) { registry.add_native<QkNormRopeCache>(kDevice); }

}  // namespace tenon::cuda
