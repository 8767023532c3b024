#include "providers/cuda/linear_attention.cuh"
#include "providers/cuda/nvidia/hopper.cuh"

// The gated delta rule for prefill, in chunks of 16 tokens on tensor cores. With S the state before a chunk, k and q
// as they are stored, and D[t][i] the decay from token i to token t:
//
//   residual[t] = v[t] - decay[t] / |k[t]| * S k[t]
//   update[t]   = sum over i <= t of Solve[t][i] * residual[i]
//   out[t]      = decay[t] * scale / |q[t]| * S q[t] + sum over i <= t of Attend[t][i] * update[i]
//   S after t   = decay[t] * S + sum over i <= t of D[t][i] * outer(update[i], k[i])
//
// Solve (the inverse of a triangular matrix) and Attend do not depend on S. So producer warps compute them, each for
// one chunk of the next round, while four consumer warps carry 16 rows of S each through this round, in mma
// accumulators.
//
// The results are as exact as float32's. q and k are bfloat16 already, since their norms are applied apart. Every other
// operand is split into two or three bfloat16 terms, which are multiplied in turn.
namespace tenon::cuda {
namespace {

using namespace linear_attention;
using T = __nv_bfloat16;

constexpr int kTokens = 16;
constexpr int kConsumers = 4;
constexpr int kMostProducers = 4;
constexpr int kRows = 16 * kConsumers;
constexpr int kTerms = 3;    // Of 8 bits each.
constexpr int kPadding = 8;  // Puts neighbouring rows in different banks.

/// This lane's part of a 16 x 16 tile. Pair 2 * c + r is at row group + 8 * r, from column 8 * c + 2 * quad_lane.
using Accumulator = float[2][4];
using Operand = uint32_t[4];

struct alignas(kWideBytes) Chunk {
  T queries[kTokens][kKeyDim + kPadding];
  T keys[kTokens][kKeyDim + kPadding];
  T values[kTokens][kRows + kPadding];
  T mixes[kTokens][2 * kTerms * kTokens + kPadding];  ///< The terms of Solve, then of Attend, both transposed.
  float decays_between[kTokens][kTokens];
  float decays[kTokens];
  float key_scales[kTokens];  ///< What multiplies S k.
  float query_scales[kTokens];
  int slots[kTokens];
};

/// A producer's own.
struct alignas(kWideBytes) Scratch {
  using Products = float[kTokens][kTokens + 4];
  struct Token {
    Gates gates;
    float key_scale;
    float query_scale;
  };

  Products key_key;
  Products query_key;
  Products query_query;
  Token tokens[kTokens];
};

/// Which rows of which state a block carries.
struct Place {
  int sequence;
  int head;
  int first_row;
};

__device__ int group() { return lane_index() / 4; }
__device__ int first_column() { return lane_index() % 4 * 2; }

/// 16 columns of `rows`, as the left operand of `multiply`.
template <int kStride>
__device__ void load_left(Operand& left, const T (&rows)[kTokens][kStride], int column) {
  load_matrices<false>(left, &rows[lane_index() % 16][column + lane_index() / 16 * 8]);
}

/// The same as its right operand, or else their transpose.
template <bool kTransposed, int kStride>
__device__ void load_right(Operand& right, const T (&rows)[kTokens][kStride], int column) {
  const int lane = lane_index();
  const int inner = lane / 8 % 2 * 8;
  const int outer = lane / 16 * 8;
  load_matrices<!kTransposed>(right,
                              &rows[lane % 8 + (kTransposed ? outer : inner)][column + (kTransposed ? inner : outer)]);
}

/// Rounds two floats to bfloat16, and leaves in them what that lost.
__device__ uint32_t take_term(float& low, float& high) {
  uint32_t term = 0;  // With pack_pair, the compiler would take the halves apart and join them again.
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(term) : "f"(high), "f"(low));
#endif
  low -= __uint_as_float(term << 16);
  high -= __uint_as_float(term & 0xffff0000U);
  return term;
}

template <int kCount>
__device__ void split(Operand (&terms)[kCount], const Accumulator& tile) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    float low = tile[pair / 2][pair % 2 * 2];
    float high = tile[pair / 2][pair % 2 * 2 + 1];
#pragma unroll
    for (int term = 0; term < kCount; ++term) terms[term][pair] = take_term(low, high);
  }
}

__device__ void multiply(Accumulator& sums, const Operand& left, const Operand& right) {
  mma<T>(sums[0], left, right[0], right[1]);
  mma<T>(sums[1], left, right[2], right[3]);
}

/// Calls `visit(element, row, column)`.
template <class Visit>
__device__ void for_each_element(Accumulator& tile, const Visit& visit) {
#pragma unroll
  for (int i = 0; i < 8; ++i) visit(tile[i / 4][i % 4], group() + i / 2 % 2 * 8, i / 4 * 8 + first_column() + i % 2);
}

/// Tokens from `count` on, and channels from `size` on, are zeros.
template <int kStride>
__device__ void copy_tokens(T (&rows)[kTokens][kStride], const T* source, int64_t stride, int count, int size) {
  constexpr int kRun = WidePack<T>::kSize;
  constexpr int kLanes = (kStride - kPadding) / kRun;
  const int column = lane_index() % kLanes * kRun;
#pragma unroll
  for (int pass = 0; pass < kTokens * kLanes / kWarpSize; ++pass) {
    const int token = (pass * kWarpSize + lane_index()) / kLanes;
    const bool exists = token < count && column < size;
    copy_async(&rows[token][column], source + (exists ? token * stride + column : 0), exists);
  }
}

__device__ void multiply_heads(Scratch& scratch, const Chunk& chunk) {
  Accumulator key_key = {};
  Accumulator query_key = {};
  Accumulator query_query = {};
#pragma unroll
  for (int column = 0; column < kKeyDim; column += 16) {
    Operand keys[2];
    Operand queries[2];
    load_left(keys[0], chunk.keys, column);
    load_left(queries[0], chunk.queries, column);
    load_right<true>(keys[1], chunk.keys, column);
    load_right<true>(queries[1], chunk.queries, column);
    multiply(key_key, keys[0], keys[1]);
    multiply(query_key, queries[0], keys[1]);
    multiply(query_query, queries[0], queries[1]);
  }
  for_each_element(key_key, [&](float sum, int t, int i) { scratch.key_key[t][i] = sum; });
  for_each_element(query_key, [&](float sum, int t, int i) { scratch.query_key[t][i] = sum; });
  for_each_element(query_query, [&](float sum, int t, int i) { scratch.query_query[t][i] = sum; });
}

/// Lane i computes column i of Solve by forward substitution, and lane 16 + i that of Attend. Decays are multiplied up,
/// since the difference of two sums of their logarithms would lose precision.
__device__ void solve(Chunk& chunk, const Scratch& scratch) {
  const int i = lane_index() % kTokens;
  const int half = lane_index() / kTokens;
  float undecayed[kTokens];
  float column[kTokens];
  float between = 0;
  float decay = 1;
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    const Scratch::Token token = scratch.tokens[t];
    float overlap = 0;
#pragma unroll
    for (int j = 0; j < t; ++j) overlap = fmaf(scratch.key_key[t][j], undecayed[j], overlap);
    undecayed[t] = token.gates.rate * token.key_scale * fmaf(-token.key_scale, overlap, t == i ? 1.0F : 0.0F);
    between = t == i ? 1 : between * token.gates.decay;
    decay *= t <= i ? token.gates.decay : 1;
    column[t] = between * (half == 0 ? undecayed[t] : token.query_scale * scratch.query_key[t][i]);
    if (half == 0) chunk.decays_between[t][i] = between;
  }
#pragma unroll
  for (int first = 0; first < kTerms * kTokens; first += 8) {
    const auto pair = [&](int j) { return take_term(column[first % kTokens + j], column[first % kTokens + j + 1]); };
    *reinterpret_cast<uint4*>(&chunk.mixes[i][half * kTerms * kTokens + first]) = {pair(0), pair(2), pair(4), pair(6)};
  }
  if (half != 0) return;
  chunk.decays[i] = decay;
  chunk.key_scales[i] = decay * scratch.tokens[i].key_scale;
  chunk.query_scales[i] = decay * scratch.tokens[i].query_scale;
}

/// Asks L2 for a chunk's inputs, so that its producer will not wait for memory.
__device__ void prefetch(const DeltaRule<T>& args, const Place& place, int first, int count) {
  constexpr int kLineChannels = kLineBytes / sizeof(T);
  const int token = first + min(lane_index() % kTokens, count - 1);
  const int half = lane_index() / kTokens;
  const int channel = min(half * kLineChannels, args.key_dim - 1);
  prefetch_to_l2(args.q.at(token, place.head / args.heads_per_key) + channel);
  prefetch_to_l2(args.k.at(token, place.head / args.heads_per_key) + channel);
  prefetch_to_l2(args.v.at(token, place.head) + place.first_row);
  prefetch_to_l2((half == 0 ? args.a : args.b)[token] + place.head);
}

/// A chunk is filled up with tokens that change nothing.
__device__ void produce(Chunk& chunk, Scratch& scratch, const DeltaRule<T>& args, const Place& place, int first,
                        int count) {
  const int key_head = place.head / args.heads_per_key;
  copy_tokens(chunk.queries, args.q.at(first, key_head), args.q.token_stride, count, args.key_dim);
  copy_tokens(chunk.keys, args.k.at(first, key_head), args.k.token_stride, count, args.key_dim);
  copy_tokens(chunk.values, args.v.at(first, place.head) + place.first_row, args.v.token_stride, count,
              args.value_dim - place.first_row);
  const int t = lane_index();
  const int token = first + min(t % kTokens, count - 1);
  const T a = args.a[token][place.head];
  const T b = args.b[token][place.head];
  const int slot = args.slots.after(place.sequence, token);
  const Gates gates = args.gates(args.gating(place.head), a, b);
  await_copies();
  __syncwarp();
  multiply_heads(scratch, chunk);
  __syncwarp();
  if (t < kTokens) {
    chunk.slots[t] = t < count ? slot : ops::StateSlots::kNone;
    scratch.tokens[t] = {t < count ? gates : Gates{.decay = 1, .rate = 0}, inverse_length(scratch.key_key[t][t]),
                         args.scale * inverse_length(scratch.query_query[t][t])};
  }
  __syncwarp();
  solve(chunk, scratch);
}

/// One warp's 16 rows of the state. In its other tiles too, a row is a value channel, and a column is then a token.
class Consumer {
 public:
  __device__ Consumer(const DeltaRule<T>& args, const Place& place, int own_row)
      : args_(args), head_(place.head), own_row_(own_row), first_row_(place.first_row + own_row) {
    const int slot = args.slots.initial(place.sequence);
    if (slot < 0) return;
    float* const source = stored_in(slot);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      for_each_stored(source, tile, [&](const float2& stored, int c, int r) {
        const float2 pair = stored;
        state_[tile][c][2 * r] = pair.x, state_[tile][c][2 * r + 1] = pair.y;
      });
    }
  }

  /// kMayStore says whether a token may have a slot.
  template <bool kMayStore>
  __device__ void take_in(const Chunk& chunk, int first, int count) {
    Accumulator residuals = {};
    Accumulator outputs = {};
    recall(chunk, residuals, outputs);
    subtract_from_values(chunk, residuals);
    Accumulator updates = {};
    mix<kTerms>(updates, residuals, chunk, 0);
    for_each_element(outputs, [&](float& sum, int /*row*/, int t) { sum *= chunk.query_scales[t]; });
    mix<2>(outputs, updates, chunk, kTerms * kTokens);
    write(outputs, first, count);

    const bool is_stored = kMayStore && lane_index() < kTokens && chunk.slots[lane_index() % kTokens] >= 0;
    for (unsigned left = kMayStore ? __ballot_sync(kAllLanes, is_stored ? 1 : 0) : 0; left != 0; left &= left - 1) {
      const int t = __ffs(static_cast<int>(left)) - 1;
      float* const target = stored_in(chunk.slots[t]);
      state_after(t, chunk, updates, [&](int tile, const Accumulator& sums) {
        for_each_stored(target, tile,
                        [&](float2& stored, int c, int r) { stored = {sums[c][2 * r], sums[c][2 * r + 1]}; });
      });
    }
    state_after(kTokens - 1, chunk, updates, [&](int tile, const Accumulator& sums) {
#pragma unroll
      for (int i = 0; i < 8; ++i) state_[tile][i / 4][i % 4] = sums[i / 4][i % 4];
    });
  }

 private:
  static constexpr int kTiles = kKeyDim / 16;

  /// This lane's first element of the state in `slot`.
  __device__ float* stored_in(int slot) const {
    return args_.state_row(slot, head_, first_row_ + group()) + first_column();
  }

  template <class Visit>
  __device__ void for_each_stored(float* first, int tile, const Visit& visit) const {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int row = pair % 2 * 8;
      const int column = 16 * tile + pair / 2 * 8;
      auto* const stored = reinterpret_cast<float2*>(first + row * args_.state_strides[2] + column);
      if (first_row_ + row < args_.value_dim && column < args_.key_dim) visit(*stored, pair / 2, pair % 2);
    }
  }

  /// S k and S q.
  __device__ void recall(const Chunk& chunk, Accumulator& by_keys, Accumulator& by_queries) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Operand keys;
      Operand queries;
      Operand terms[2];
      load_right<true>(keys, chunk.keys, 16 * tile);
      load_right<true>(queries, chunk.queries, 16 * tile);
      split(terms, state_[tile]);
#pragma unroll
      for (const Operand& term : terms) {
        multiply(by_keys, term, keys);
        multiply(by_queries, term, queries);
      }
    }
  }

  __device__ void subtract_from_values(const Chunk& chunk, Accumulator& recalled) const {
    Operand values;
    load_right<false>(values, chunk.values, own_row_);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t pair = values[i / 4 + (i & 2)];
      const float value = __uint_as_float(i % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
      float& element = recalled[i / 4][i % 4];
      element = fmaf(-chunk.key_scales[i / 4 * 8 + first_column() + i % 2], element, value);
    }
  }

  /// sums += tile * Solve or Attend, to kCount terms. Tensor cores truncate their sums, so the small products go first.
  template <int kCount>
  __device__ static void mix(Accumulator& sums, const Accumulator& tile, const Chunk& chunk, int column) {
    Operand left[kCount];
    Operand right[kCount];
#pragma unroll
    for (int term = 0; term < kCount; ++term) load_right<false>(right[term], chunk.mixes, column + term * kTokens);
    split(left, tile);
#pragma unroll
    for (int order = kCount - 1; order >= 0; --order) {
#pragma unroll
      for (int term = 0; term <= order; ++term) multiply(sums, left[term], right[order - term]);
    }
  }

  __device__ void write(const Accumulator& outputs, int first, int count) const {
    T* const target = args_.out.at(first + group(), head_) + first_row_ + first_column();
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float* sums = &outputs[pair / 2][pair % 2 * 2];
      const uint32_t channels = transposed(pack_pair<T>(sums[0], sums[1]));
      const int t = pair / 2 * 8;
      const int row = pair % 2 * 8;
      if (t + group() < count && first_row_ + row < args_.value_dim)
        *reinterpret_cast<uint32_t*>(target + t * args_.out.token_stride + row) = channels;
    }
  }

  /// Calls `visit(tile, sums)` with each tile of the state after token t.
  template <class Visit>
  __device__ void state_after(int t, const Chunk& chunk, const Accumulator& updates, const Visit& visit) const {
    Accumulator decayed;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      decayed[i / 4][i % 4] = updates[i / 4][i % 4] * chunk.decays_between[t][i / 4 * 8 + first_column() + i % 2];
    }
    Operand terms[kTerms];
    split(terms, decayed);
    const float decay = chunk.decays[t];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Operand keys;
      load_right<false>(keys, chunk.keys, 16 * tile);
      Accumulator sums = {};
#pragma unroll
      for (int term = kTerms - 1; term >= 0; --term) multiply(sums, terms[term], keys);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] = fmaf(decay, state_[tile][i / 4][i % 4], sums[i / 4][i % 4]);
      visit(tile, sums);
    }
  }

  const DeltaRule<T>& args_;
  int head_;
  int own_row_;    ///< In the block.
  int first_row_;  ///< In the state.
  Accumulator state_[kTiles] = {};
};

/// Two rounds of chunks, then the producers' scratch.
constexpr size_t shared_bytes(int producers) { return producers * (2 * sizeof(Chunk) + sizeof(Scratch)); }

__global__ void __launch_bounds__((kConsumers + kMostProducers) * kWarpSize, 1)
    gated_delta_rule_mma_kernel(const __grid_constant__ DeltaRule<T> args) {
  extern __shared__ uint4 shared_memory[];
  const auto threads = static_cast<int>(blockDim.x);
  const int producers = threads / kWarpSize - kConsumers;
  auto* const chunks = reinterpret_cast<Chunk*>(shared_memory);
  // A step's prompts come last, and take longest.
  const Place place{args.slots.num_sequences() - 1 - static_cast<int>(blockIdx.z), static_cast<int>(blockIdx.y),
                    static_cast<int>(blockIdx.x) * kRows};
  const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);
  await_earlier_kernels();
  const int begin = args.slots.start(place.sequence);
  const int end = args.slots.start(place.sequence + 1);
  const auto for_each_round = [&](const auto& visit) {
    for (int first = begin, round = 0; first < end; first += producers * kTokens, ++round) {
      visit(chunks + round % 2 * producers, first);
    }
  };
  // At each barrier, the producers have filled one round and the consumers are done with the one before it.
  if (const int producer = warp - kConsumers; producer >= 0) {
    Scratch& scratch = reinterpret_cast<Scratch*>(chunks + 2 * producers)[producer];
    for_each_round([&](Chunk* round, int first) {
      first += producer * kTokens;
      if (const int next = first + producers * kTokens; next < end) prefetch(args, place, next, end - next);
      if (first < end) produce(round[producer], scratch, args, place, first, end - first);
      sync_threads(1, threads);
    });
    return;
  }
  Consumer consumer(args, place, 16 * warp);
  for_each_round([&](const Chunk* round, int first) {
    sync_threads(1, threads);
    int i = 0;
    // With no branch between two chunks, the second's products fill the waits of the first.
#pragma unroll 1
    for (; i + 1 < producers && first + 2 * kTokens <= end; i += 2, first += 2 * kTokens) {
      if (__any_sync(kAllLanes, round[i + lane_index() / kTokens].slots[lane_index() % kTokens] >= 0 ? 1 : 0) != 0)
        break;
      consumer.take_in<false>(round[i], first, kTokens);
      consumer.take_in<false>(round[i + 1], first + kTokens, kTokens);
    }
#pragma unroll 1
    for (; i < producers && first < end; ++i, first += kTokens) consumer.take_in<true>(round[i], first, end - first);
  });
}

class MmaDeltaRule : public Kernel<ops::GatedDeltaRule> {
 public:
  static constexpr std::string_view kName = "gated_delta_rule_mma_kernel";
  /// A token's rounding depends on its place in a chunk.
  static constexpr bool kBatchInvariant = false;

  static Refusal supports(const Op& args) {
    const int64_t sequences = args.ssm_state_indices.numel();
    if (args.q.dtype != DType::kBFloat16 || !args.use_qk_l2norm_in_kernel) return "is for normalised bfloat16 keys";
    // Narrow keys are nearly parallel, and inverting a chunk's matrix then loses bits.
    if (args.k.shape[3] < 64) return "is for keys of 64 or more";
    // A sequence of one token costs a whole chunk.
    if (args.q.shape[1] < 2 * (kTokens + sequences)) return "is for longer sequences";
    if (std::max(sequences, args.v.shape[2]) > kMaxGridHeight) return "has too many sequences or heads";
    if (!args.initial_state.is_unit_last() || !have_wide_rows(args.q, args.k, args.v, args.out, args.initial_state)) {
      return "needs rows aligned to 16 bytes";
    }
    return refusal_for_shared_memory(gated_delta_rule_mma_kernel, shared_bytes(1));
  }

  explicit MmaDeltaRule(const Op& /*args*/)
      : producers_(std::min(kMostProducers,
                            static_cast<int>(available_shared_memory(gated_delta_rule_mma_kernel) / shared_bytes(1)))) {
    reserve_shared_memory(gated_delta_rule_mma_kernel, shared_bytes(producers_));
  }

  void run(const Op& args, const Launch& launch) const {
    const dim3 blocks(ceil_div(args.v.shape[3], kRows), args.v.shape[2], args.ssm_state_indices.numel());
    launch_kernel(gated_delta_rule_mma_kernel,
                  {blocks, (kConsumers + producers_) * kWarpSize, shared_bytes(producers_)}, launch,
                  DeltaRule<T>(args));
  }

 private:
  int producers_;
};

}  // namespace

void add_gated_delta_rule_mma(Registry& registry) { registry.add_native<MmaDeltaRule>(kDevice); }

}  // namespace tenon::cuda
