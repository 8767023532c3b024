#include <numeric>

#include "providers/cuda/nvidia/attention_wgmma_producers.cuh"
#include "providers/cuda/nvidia/wgmma.cuh"

// Prefill attention on Hopper, in the style of FlashAttention-3: persistent and warp-specialised, with TMA and wgmma.
// The query heads of a GQA group are packed into the M dimension, so a row is one head of one query token. A task is up
// to 128 rows, and visits their keys in tiles. A first kernel lists the tasks, and each SM's one block takes them from
// an atomic queue.
//
// Producer warps load Q, K and V by TMA, or widen K and V from float8. Two consumer warpgroups take 64 rows each, in
// ping-pong: while one runs Q K^T of a tile and P V of the tile before, the other runs its softmax. The pipeline does
// not drain between tasks, or between the spans of attention_order.cuh.
//
// Registers limit the head. Up to 128 they hold the queries, and above that wgmma reads those from shared memory. Above
// 256 a task is 64 rows: both warpgroups compute its scores, and each takes half of the values' dimensions.
namespace tenon::cuda {
namespace {

using namespace wgmma_attention;

constexpr int kPlanThreads = 128;

/// A block lists the tasks of one sequence. Late tokens see the most keys, so they go first.
__global__ void __launch_bounds__(kPlanThreads)
    attention_plan_kernel(const Problem p, Queue* queue, int task_tokens, int tile_keys, int capacity) {
  await_earlier_kernels();
  const auto index = static_cast<int>(blockIdx.x);
  const Problem::Sequence s = p.sequence(index);
  int64_t first = 0;
  for (auto i = static_cast<int>(threadIdx.x); i < index; i += kPlanThreads) {
    first += ceil_div(p.sequence(i).num_queries, task_tokens);
  }
  first = block_reduce(first, Sum());
  const int count = ceil_div(s.num_queries, task_tokens);
  for (auto i = static_cast<int>(threadIdx.x); i < count && first + i < capacity; i += kPlanThreads) {
    const int token = (count - 1 - i) * task_tokens;
    const Problem::Keys earliest = p.visible_keys(s, token);
    const Problem::Keys latest = p.visible_keys(s, min(token + task_tokens, s.num_queries) - 1);
    const int first_tile = earliest.first / tile_keys;
    const int end_tile = max(ceil_div(latest.end, tile_keys), first_tile + 1);
    queue->entries()[first + i] = {
        s, index, token, first_tile, end_tile, ceil_div(latest.first, tile_keys), earliest.end / tile_keys, 0, 0, 0};
  }
  if (index == p.batch - 1 && threadIdx.x == 0) {
    *queue = {static_cast<int>(min(first + count, int64_t{capacity})) * p.num_kv_heads, 0};
  }
}

/// One consumer warpgroup. A thread holds parts of two rows, 8 apart, which `half` selects. `score` is Q K^T, and
/// `weigh` is P V.
template <class T, int kDim>
class Consumer {
 public:
  __device__ Consumer(const Params& params, Shared<kDim>& shared, int warpgroup)
      : params_(params), p_(params.problem), shared_(shared), warpgroup_(warpgroup) {}

  __device__ void run() {
    if (warpgroup_ == 1) pass_turn();
    start_task();
    shared_.key_ring.await_full(0);
    score(0);
    await_products<0>();
    release_held_queries();
    exponentiate(0);
    round_weights();
    bool has_sums = false;
    int step = 0;
    for (;; ++step) {
      const bool task_ends = ++tile_ == end_tile_;
      if (task_ends && !start_task()) break;
      shared_.key_ring.await_full(step + 1);
      await_turn();
      score(step + 1);
      weigh(step, has_sums);
      pass_turn();
      await_products<1>();
      const bool span_ends = task_ends || tile_ % kSpanTiles == 0;
      const RowSoftmax ended[2] = {softmax_[0], softmax_[1]};
      if (span_ends) softmax_[0] = softmax_[1] = {};
      const float2 factors = exponentiate(step + 1);
      // Never true. But the branch keeps ptxas from moving any of the softmax below the wait for the sums.
      if (fminf(softmax_[0].total, softmax_[1].total) < 0) __trap();
      finish_weighing(step);
      span_ends ? end_span(ended, task_ends) : rescale(factors);
      round_weights();
      has_sums = !span_ends;
    }
    weigh(step, has_sums);
    finish_weighing(step);
    end_span(softmax_, /*task_ends=*/true);
  }

 private:
  static constexpr int kKeys = Shared<kDim>::kKeys;
  static constexpr int kPanelBytes = kKeys * kSwizzleBytes;
  static constexpr int kOwnDim = std::min(kDim, kMostOwnDim);
  static constexpr int kResultDim = std::min(kDim, 2 * kPanelDim);
  static constexpr unsigned kSpanTiles = kSpanKeysWithClusters / kKeys;
  static constexpr bool kSharesRows = kOwnDim < kDim;
  static constexpr bool kHoldsQueries = kDim <= 128;
  static constexpr int kFirstTurnBarrier = 1;

  __device__ void await_turn() const { sync_threads(kFirstTurnBarrier + warpgroup_, kConsumerThreads); }
  __device__ void pass_turn() const { signal_threads(kFirstTurnBarrier + 1 - warpgroup_, kConsumerThreads); }

  /// A thread's index among the consumers. It passes through a shuffle, so that the addresses which depend on it are
  /// computed where they are used, instead of holding registers through the main loop.
  __device__ static int consumer_thread() {
    return __shfl_xor_sync(kAllLanes, static_cast<int>(threadIdx.x) - kWarpgroupSize, 0) & (kConsumerThreads - 1);
  }

  __device__ static int row_of(int thread, int half) {
    return thread / kWarpSize * 16 + thread % kWarpSize / 4 + 8 * half;
  }
  __device__ static int task_row(int thread, int half) { return row_of(thread, half) % Shared<kDim>::kRows; }
  /// Counted from the task's first.
  __device__ int token_of(int row) const { return row * params_.group_reciprocal >> 16; }
  __device__ int first_dim() const { return kSharesRows ? warpgroup_ * kOwnDim : 0; }

  /// 16 bytes of a row in the tile of queries or of results.
  template <class Tile>
  __device__ static std::byte* chunk_in(Tile& tile, int at_row, int chunk) {
    return &tile[chunk / 8][swizzled(at_row, chunk % 8)];
  }

  /// A thread's address for the fragment of its warp's rows at column 16 * d.
  template <class Tile>
  __device__ static std::byte* matrices_in(Tile& tile, int thread, int d) {
    return chunk_in(tile, thread / kWarpSize * 16 + thread % 16, 2 * d + thread % kWarpSize / 16);
  }

  __device__ bool start_task() {
    shared_.task_ring.await_full(++round_);
    const Task& task = shared_.tasks[round_ % kStages];
    tile_ = warp_uniform(task.first_tile);
    end_tile_ = warp_uniform(task.end_tile);
    first_clear_ = warp_uniform(task.first_clear);
    // Scores that are not plain are adjusted under the same branch as the mask, since the main loop pays for each
    // branch.
    const ScoreScale scale{task.scale, p_.softcap};
    end_clear_ = warp_uniform(scale.is_plain() ? task.end_clear : 0);
    to_base2_ = __shfl_sync(kAllLanes, scale.to_base2(), 0);
    if (end_tile_ != 0) shared_.query_ring.await_full(round_);
    if constexpr (kHoldsQueries) {
      const int thread = consumer_thread();
#pragma unroll
      for (int d = 0; d < kDim / 16; ++d) load_matrices<false>(queries_[d], matrices_in(shared_.queries, thread, d));
    }
    return end_tile_ != 0;
  }

  /// After a task's first scores, which show that its queries have reached the registers.
  __device__ void release_held_queries() {
    if constexpr (kHoldsQueries) shared_.query_ring.release(round_);
  }

  __device__ void score(int step) {
    const SharedTile keys(shared_.keys[step % kStages]);
    // The shuffle keeps the compiler from holding every descriptor in a register across the main loop.
    const int first_row = kHoldsQueries ? 0 : warp_uniform(kSharesRows ? 0 : warpgroup_ * kWarpgroupRows);
    const SharedTile queries(shared_.queries[0] + first_row * kSwizzleBytes);
    begin_products();
#pragma unroll
    for (int d = 0; d < kDim; d += 16) {
      const int offset = d / kPanelDim * kPanelBytes + d % kPanelDim * 2;
      if constexpr (kHoldsQueries) {
        wgmma<T, kKeys>(scores_, queries_[d / 16], keys + offset, d > 0);
      } else {
        const int query_offset = d / kPanelDim * static_cast<int>(sizeof shared_.queries[0]) + d % kPanelDim * 2;
        wgmma<T, kKeys>(scores_, queries + query_offset, keys + offset, d > 0);
      }
    }
    commit_products();
  }

  __device__ void weigh(int step, bool accumulate) {
    const SharedTile values(shared_.values[step % kStages][first_dim() / kPanelDim], kPanelBytes);
    shared_.value_ring.await_full(step);
    begin_products();
#pragma unroll
    for (int j = 0; j < kKeys / 16; ++j) {
      wgmma<T, kOwnDim, true>(sums_, weights_[j], values + j * 16 * kSwizzleBytes, accumulate || j > 0);
    }
    commit_products();
  }

  __device__ void finish_weighing(int step) {
    await_products<0>();
    settle(sums_);
    shared_.value_ring.release(step);
  }

  /// Calls `visit(column - the thread's first column, element)` for this thread's part of one row.
  template <int kCount, class Visit>
  __device__ static void for_each_in_row(float (&fragments)[kCount], int half, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) visit(i / 2 * 8 + i % 2, fragments[i / 2 * 4 + 2 * half + i % 2]);
  }

  __device__ void mask(int thread, int half) {
    const Task& task = shared_.tasks[round_ % kStages];
    const Problem::Keys keys = p_.visible_keys(task.sequence, task.first_token + token_of(task_row(thread, half)));
    const int first = keys.first - tile_ * kKeys - thread % 4 * 2;
    const int end = keys.end - tile_ * kKeys - thread % 4 * 2;
    if (tile_ < first_clear_) for_each_in_row(scores_, half, [&](int j, float& s) { s = j >= first ? s : -INFINITY; });
    for_each_in_row(scores_, half, [&](int j, float& s) { s = j < end ? s : -INFINITY; });
  }

  __device__ void adjust_scores() {
    const Task& task = shared_.tasks[round_ % kStages];
    if (const ScoreScale scale{task.scale, p_.softcap}; !scale.is_plain()) scale.adjust(scores_);
    const int thread = consumer_thread();
    if (tile_ >= first_clear_ && tile_ < task.end_clear) return;
    mask(thread, 0);
    mask(thread, 1);
  }

  /// The online softmax's step. Returns the factors by which the two rows' accumulators must be rescaled.
  __device__ float2 exponentiate(int step) {
    settle(scores_);
    shared_.key_ring.release(step);
    if (!kHoldsQueries && tile_ + 1 == end_tile_) shared_.query_ring.release(round_);
    if (tile_ < first_clear_ || tile_ >= end_clear_) adjust_scores();
    float most[2][2] = {{-INFINITY, -INFINITY}, {-INFINITY, -INFINITY}};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) most[i / 2 % 2][i % 2] = fmaxf(most[i / 2 % 2][i % 2], scores_[i]);
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors[half] = softmax_[half].raise(warp_reduce<4>(fmaxf(most[half][0], most[half][1]), Max()), to_base2_);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax_[half].add(factors[half], pairwise_sum<kKeys / 4>([&](int i) {
                           float& score = scores_[i / 2 * 4 + 2 * half + i % 2];
                           return score = softmax_[half].weight_of(score, to_base2_);
                         }));
    }
    settle(scores_);
    return {factors[0], factors[1]};
  }

  __device__ void round_weights() {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights_[i / 4][i % 4] = pack_pair<T>(scores_[2 * i], scores_[2 * i + 1]);
  }

  __device__ void rescale(float2 factors) {
    if (__all_sync(kAllLanes, static_cast<int>(factors.x == 1 && factors.y == 1)) != 0) return;
    for_each_in_row(sums_, 0, [&](int, float& sum) { sum *= factors.x; });
    for_each_in_row(sums_, 1, [&](int, float& sum) { sum *= factors.y; });
  }

  /// Calls `visit(half, row of q, head)` for those of a thread's two rows that the task has.
  template <class Visit>
  __device__ void for_each_output(const Task& task, int thread, const Visit& visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = task_row(thread, half);
      const int token = token_of(row);
      if (token >= params_.task_tokens || task.first_token + token >= task.sequence.num_queries) continue;
      visit(half, task.sequence.first_query + task.first_token + token,
            (task.kv_head - token) * params_.group_size + row);
    }
  }

  /// Each warp keeps to its own rows of the results' panels.
  __device__ float4& set_aside(int thread, int quad) const {
    using S = Shared<kDim>;
    if (quad >= S::kQuadsInShared) {
      return params_
          .set_aside[(blockIdx.x * S::kQuadsInWorkspace + quad - S::kQuadsInShared) * kConsumerThreads + thread];
    }
    auto* panel = reinterpret_cast<float4*>(shared_.results[quad / S::kQuadsInPanel]);
    return panel[(thread / kWarpSize * S::kQuadsInPanel + quad % S::kQuadsInPanel) * kWarpSize + thread % kWarpSize];
  }

  __device__ void merge_earlier_spans(int thread, RowStatistics (&rows)[2]) {
    SpanMerge merges[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowStatistics span = rows[half];
      rows[half] = shared_.earlier_spans[row_of(thread, half)];
      merges[half] = rows[half].append(span);
    }
    rescale({merges[0].later, merges[1].later});
#pragma unroll
    for (int quad = 0; quad < kOwnDim / 8; ++quad) {
      const float4 earlier = set_aside(thread, quad);
      float* sums = sums_ + 4 * quad;
      sums[0] = merges[0].add(earlier.x, sums[0]), sums[1] = merges[0].add(earlier.y, sums[1]);
      sums[2] = merges[1].add(earlier.z, sums[2]), sums[3] = merges[1].add(earlier.w, sums[3]);
    }
  }

  /// Of the span whose last P V has just finished. If its task ends too, the next one has already started.
  __device__ void end_span(const RowSoftmax (&span)[2], bool task_ends) {
    const Task& task = shared_.tasks[(task_ends ? round_ - 1 : round_) % kStages];
    const int last_tile = task_ends ? task.end_tile - 1 : tile_ - 1;
    const int thread = consumer_thread();
    RowStatistics rows[2] = {RowStatistics::of(span[0]), RowStatistics::of(span[1])};
    if (warp_uniform(last_tile / kSpanTiles != task.first_tile / kSpanTiles ? 1 : 0) != 0)
      merge_earlier_spans(thread, rows);
    if (task_ends) return write_results(thread, rows);
    __syncwarp();
    if (thread % 4 == 0)
      shared_.earlier_spans[row_of(thread, 0)] = rows[0], shared_.earlier_spans[row_of(thread, 1)] = rows[1];
#pragma unroll
    for (int quad = 0; quad < kOwnDim / 8; ++quad) {
      set_aside(thread, quad) = {sums_[4 * quad], sums_[4 * quad + 1], sums_[4 * quad + 2], sums_[4 * quad + 3]};
    }
    __syncwarp();
  }

  /// The epilogue of the previous task. The fragments pass through shared memory, so that each lane stores 16
  /// contiguous bytes.
  __device__ void write_results(int thread, const RowStatistics (&rows)[2]) {
    const Task task = shared_.tasks[(round_ - 1) % kStages];
    release_held_queries();
    shared_.task_ring.release_alone(round_ - 1);
    const float scales[2] = {rows[0].normalizer(task.value_scale), rows[1].normalizer(task.value_scale)};
    uint4* outs[2] = {};
    for_each_output(task, thread, [&](int half, int query_row, int head) {
      outs[half] = reinterpret_cast<uint4*>(p_.out.at<T>(0, query_row, head));
      if (p_.lse != nullptr && first_dim() == 0 && thread % 4 == 0) *p_.lse_at(0, query_row, head) = rows[half].lse();
    });
    write_dims<0>(thread, scales, outs);
    if constexpr (kOwnDim > kResultDim) write_dims<kResultDim>(thread, scales, outs);
  }

  template <int kFirst>
  __device__ void write_dims(int thread, const float (&scales)[2], uint4* const (&outs)[2]) {
    __syncwarp();
#pragma unroll
    for (int d = 0; d < kResultDim / 16; ++d) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = kFirst / 2 + 8 * d + 2 * i;
        pairs[i] = pack_pair<T>(sums_[at] * scales[i % 2], sums_[at + 1] * scales[i % 2]);
      }
      store_matrices<false>(matrices_in(shared_.results, thread, d), pairs);
    }
    __syncwarp();
    uint4 chunks[kResultDim / 16];
#pragma unroll
    for (int i = 0; i < kResultDim / 16; ++i) {
      chunks[i] =
          *reinterpret_cast<const uint4*>(chunk_in(shared_.results, row_of(thread, i % 2), i / 2 * 4 + thread % 4));
    }
#pragma unroll
    for (int i = 0; i < kResultDim / 16; ++i) {
      const int chunk = (first_dim() + kFirst) / 8 + i / 2 * 4 + thread % 4;
      if (outs[i % 2] != nullptr && 8 * chunk < p_.head_dim) outs[i % 2][chunk] = chunks[i];
    }
  }

  const Params& params_;
  const Problem& p_;
  Shared<kDim>& shared_;
  int warpgroup_;
  int round_ = -1;
  int tile_ = 0;
  int end_tile_ = 0;
  int first_clear_ = 0;
  int end_clear_ = 0;
  float to_base2_ = 0;
  RowSoftmax softmax_[2];
  float scores_[kKeys / 2];
  uint32_t weights_[kKeys / 16][4];
  float sums_[kOwnDim / 2];
  uint32_t queries_[kHoldsQueries ? kDim / 16 : 1][4];
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, 1) attention_wgmma_kernel(const __grid_constant__ Params params) {
  if constexpr (kHasWgmma) {
    auto& shared = shared_storage<Shared<kDim>>();
    if (threadIdx.x == 0) {
      const int filling_warps = params.problem.has_float8_cache ? 2 : 1;
      shared.task_ring.init(1, kConsumerThreads + (producer_warps<kDim>(params.problem) - 1) * kWarpSize);
      shared.query_ring.init(1, kConsumerWarps);
      shared.key_ring.init(filling_warps, kConsumerWarps);
      shared.value_ring.init(filling_warps, kConsumerWarps);
      prefetch_map(params.queries);
      if (!params.problem.has_float8_cache) prefetch_map(params.keys), prefetch_map(params.values);
    }
    __syncthreads();
    await_earlier_kernels();
    if (static_cast<int>(blockIdx.x) >= params.queue->size) return;
    const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);
    if (warp < kWarpgroupWarps) {
      release_registers<kProducerRegisters>();
      if (warp < producer_warps<kDim>(params.problem)) produce<T>(params, shared, warp);
    } else {
      claim_registers<kConsumerRegisters>();
      Consumer<T, kDim>(params, shared, warp / kWarpgroupWarps - 1).run();
    }
  }
}

/// Calls `visitor(kernel, shared bytes)` with the instance that suits the problem.
template <class Visitor>
void visit_kernel(const Problem& problem, const Visitor& visitor) {
  visit_half_type(problem.dtype, [&](auto element) {
    visit_head_dim(problem.head_dim, [&](auto size) {
      constexpr int kDim = decltype(size)::value;
      visitor(attention_wgmma_kernel<decltype(element), kDim>, sizeof(Shared<kDim>));
    });
  });
}

TensorMap cache_map(const Problem& p, const ops::Heads& cache, int piece_keys) {
  if (p.has_float8_cache) return {};
  return swizzled_map(cache.data, p.dtype,
                      {{p.head_dim, 1, kPanelDim},
                       {p.page_size, cache.row_stride, piece_keys},
                       {p.num_kv_heads, cache.head_stride, 1},
                       {p.num_blocks, cache.batch_stride, 1}});
}

class WgmmaAttention : public Kernel<ops::FlashAttnVarlenFunc> {
 public:
  static constexpr std::string_view kName = "attention_plan_kernel+attention_wgmma_kernel";
  static constexpr bool kTakesFloat8Cache = true;

  static Refusal supports(const Op& args) {
    const Problem p = args.problem();
    if (p.dtype == DType::kFloat32) return "is for float16 and bfloat16";
    if (args.alibi_slopes) return "has no ALiBi";
    if (args.block_table && p.page_size % kPieceKeys != 0) return "needs pages that are a multiple of 16";
    if (!is_mappable(args.q) || !is_mappable(args.k) || !is_mappable(args.v) || !have_wide_rows(args.out)) {
      return "needs queries and keys, in heads aligned to 16 bytes";
    }
    if (task_tokens(p) == 0) return text("takes at most {} heads for a KV head", Tiling(p.head_dim).rows);
    return fits_grid(p);
  }

  explicit WgmmaAttention(const Op& args) {
    const Problem p = args.problem();
    visit_kernel(p, [](auto kernel, size_t bytes) { reserve_shared_memory(kernel, bytes); });
    workspace_bytes = set_aside_bytes(p) + static_cast<int64_t>(sizeof(Queue) + most_entries(p) * sizeof(Task));
  }

  static void run(const Op& args, const Launch& launch) {
    const Problem p = args.problem();
    const int keys = tile_keys(p.head_dim);
    const int piece_keys = args.block_table ? std::gcd(p.page_size, keys) : keys;
    const Params params{swizzled_map(p.q.data, p.dtype,
                                     {{p.head_dim, 1, kPanelDim},
                                      {p.num_heads, p.q.head_stride, p.group_size()},
                                      {p.query_rows, p.q.row_stride, task_tokens(p)},
                                      {1, 0, 1}}),
                        cache_map(p, p.k, piece_keys),
                        cache_map(p, p.v, piece_keys),
                        p,
                        reinterpret_cast<Queue*>(launch.workspace + set_aside_bytes(p)),
                        reinterpret_cast<float4*>(launch.workspace),
                        task_tokens(p),
                        p.group_size(),
                        ceil_div(1 << 16, p.group_size()),
                        piece_keys};
    launch_kernel(attention_plan_kernel, {static_cast<unsigned>(p.batch), kPlanThreads}, launch, p, params.queue,
                  params.task_tokens, keys, most_entries(p));
    const auto blocks = std::min<int64_t>(int64_t{most_entries(p)} * p.num_kv_heads, traits().multiprocessors);
    visit_kernel(p, [&](auto kernel, size_t bytes) {
      launch_kernel(kernel, {static_cast<unsigned>(blocks), kThreads, bytes}, launch, params);
    });
  }

 private:
  static int task_tokens(const Problem& p) { return Tiling(p.head_dim).rows / p.group_size(); }
  static int most_entries(const Problem& p) { return p.batch == 0 ? 0 : p.query_rows / task_tokens(p) + p.batch; }

  static int64_t set_aside_bytes(const Problem& p) {
    int64_t quads = 0;
    visit_head_dim(p.head_dim, [&](auto size) { quads = Shared<decltype(size)::value>::kQuadsInWorkspace; });
    return quads * traits().multiprocessors * kConsumerThreads * int64_t{sizeof(float4)};
  }
};

}  // namespace

void add_attention_wgmma(Registry& registry) { registry.add_native<WgmmaAttention>(kDevice); }

}  // namespace tenon::cuda
