#pragma once

#include "ops/fused/conv_delta_rule_norm.h"
#include "providers/cuda/linear_attention.cuh"
#include "providers/cuda/tickets.h"

// A decode step of Gated DeltaNet in one kernel. A team of blocks takes one value head of one sequence, and holds its
// whole state in registers. Under PDL, it loads the state while the projection before it still runs.
//
// Value heads that share a key head each convolve its query and key. The convolution's state may be updated in place,
// so their blocks take a ticket once they have read it, and only the last of them writes it.
//
// A Team has kBlocks, meet(), which is its barrier, and in_block(rank, address), which finds another's shared memory.
// Its shared_tokens() are dynamic shared memory if kIsDynamic, which the portable tier lacks.
namespace tenon::cuda::linear_attention {

constexpr int kValueDim = 128;
constexpr int kThreads = 2 * kKeyDim;  // One for each channel of the query and key. Then half take a value, and half z.
constexpr int kChannels = 2 * kKeyDim + kValueDim;
constexpr int kGroups = kThreads / kRowLanes;
constexpr int kMostTokens = 16;   // Of a sequence.
constexpr int kTokensAtOnce = 8;  // They share the barriers and the trip to memory.
static_assert(kThreads == 2 * kValueDim && kValueDim == kNormLanes * kNormRun && kWidth == Quad::kSize);

template <class T>
struct Params {
  Convolution<T> convolution;
  DeltaRule<T> rule;
  Tokens<T> z;
  const float* norm_weight;
  float epsilon;
  unsigned* tickets;  ///< [sequences, key heads]
  int key_heads;
  int tokens_at_once;
  bool loads_early;
};

struct alignas(Quad) Shared {
  // The convolution's weights and last tokens are here because the state fills the registers.
  Quad taps[kChannels];
  Quad windows[kChannels];
  bool writes_keys;
};

/// Shared memory has one for each token that is taken at once.
template <class T>
struct alignas(Quad) SharedToken {
  float mixed[kChannels];  ///< The query, the key and the value.
  float outputs[kValueDim];
  T inputs[kChannels + kValueDim];  ///< Of the convolution, and then z.
  Gates gates;
  int slot;
};

/// One channel of the convolution. One that does not exist is all zeros.
template <class T>
struct Channel {
  __device__ Quad taps(const Convolution<T>& convolution) const {
    Quad taps;
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap) taps.set(tap, exists ? convolution.weight_of(index, tap) : 0);
    return taps;
  }

  __device__ Quad window(const Convolution<T>& convolution, int slot) const {
    Quad window = {};
#pragma unroll
    for (int tap = 0; tap + 1 < kWidth; ++tap) {
      const bool is_kept = exists && slot >= 0 && tap >= convolution.first_tap;
      window.set(tap + 1, is_kept ? static_cast<float>(convolution.kept(slot, tap)[index]) : 0);
    }
    return window;
  }

  __device__ void convolve(const Shared& shared, SharedToken<T>* tokens, int count) const {
    const Quad taps = shared.taps[place];
    Quad window = shared.windows[place];
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      slide(window, tokens[t]);
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < kWidth; ++tap) sum = fmaf(taps[tap], window[tap], sum);
      tokens[t].mixed[place] = round_to<T>(silu<T>(sum));
    }
  }

  /// Moves the window in shared memory past a token. If this block `writes`, it stores that and the token's result.
  __device__ void finish(const Convolution<T>& convolution, Shared& shared, const SharedToken<T>& token, int row,
                         bool writes) const {
    Quad window = shared.windows[place];
    slide(window, token);
    shared.windows[place] = window;
    if (!exists || !writes) return;
    convolution.out[row][index] = static_cast<T>(token.mixed[place]);
    const int slot = token.slot;
#pragma unroll
    for (int tap = 0; tap + 1 < kWidth; ++tap) {
      if (slot >= 0 && tap >= convolution.first_tap)
        convolution.kept(slot, tap)[index] = static_cast<T>(window[tap + 1]);
    }
  }

  __device__ void slide(Quad& window, const SharedToken<T>& token) const {
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap) {
      window.set(tap, tap + 1 < kWidth ? window[tap + 1] : static_cast<float>(token.inputs[place]));
    }
  }

  int place;  ///< In the block.
  int index;  ///< In x.
  bool exists;
};

/// This thread's part of a head's state.
template <class T, class Team>
class State {
 public:
  __device__ State(const DeltaRule<T>& rule, int head, int slot) : rule_(rule), head_(head) {
    for_each_stored(slot, [&](KeyVector& row, const float* stored) { row.load(stored, rule.key_dim); });
  }

  /// From the token's mixed channels and gates to its outputs.
  __device__ void take_in(SharedToken<T>& shared) {
    KeyVector vector;
    vector.load(shared.mixed + kKeyDim);
    vector.rescale(1, /*normalizes=*/true);
    const RowProducts recalled = recall(rows_, vector).reduced();
#pragma unroll
    for (int n = 0; n < kGroupRows; ++n) {
      linear_attention::take_in(rows_[n], vector, recalled.of_row[n], shared.mixed[2 * kKeyDim + row(n)], shared.gates);
    }
    for_each_stored(shared.slot, [&](const KeyVector& row, float* stored) { row.store(stored, rule_.key_dim); });
    vector.load(shared.mixed);
    vector.rescale(rule_.scale, /*normalizes=*/true);
    const RowProducts outputs = read_out(rows_, vector).reduced();
#pragma unroll
    for (int n = 0; n < kGroupRows; ++n) {
      if (threadIdx.x % kRowLanes == 0) shared.outputs[row(n)] = round_to<T>(outputs.of_row[n]);
    }
  }

 private:
  static constexpr int kBlockRows = kValueDim / Team::kBlocks;
  static constexpr int kGroupRows = kBlockRows / kGroups;

  __device__ static int row(int n) {
    return static_cast<int>(blockIdx.x % Team::kBlocks * kBlockRows + threadIdx.x / kRowLanes) + n * kGroups;
  }

  template <class Visit>
  __device__ void for_each_stored(int slot, const Visit& visit) {
    if (slot < 0) return;
    float* const first = rule_.state_row(slot, head_, row(0));
#pragma unroll
    for (int n = 0; n < kGroupRows; ++n) {
      if (row(n) < rule_.value_dim) visit(rows_[n], first + n * kGroups * rule_.state_strides[2]);
    }
  }

  const DeltaRule<T>& rule_;  // NOLINT(*-avoid-const-or-ref-data-members)
  int head_;
  KeyVector rows_[kGroupRows];
};

/// The whole warp must call it.
template <class Team>
__device__ float normed_output(const float* outputs, int channel, int value_dim, float epsilon) {
  const auto output_at = [&](int row) { return Team::in_block(row / (kValueDim / Team::kBlocks), outputs) + row; };
  const float* const run = output_at(static_cast<int>(threadIdx.x % kNormLanes) * kNormRun);
  const float output = *output_at(channel);
  float squares = 0;
#pragma unroll
  for (int j = 0; j < kNormRun; ++j) squares = fmaf(run[j], run[j], squares);
  return output * inverse_rms(squares, value_dim, epsilon);
}

/// Writes the outputs of `count` tokens from `first`, and moves the convolution past them.
template <class T, class Team>
__device__ void finish_tokens(const Params<T>& p, Shared& shared, const SharedToken<T>* tokens, int first, int count,
                              const Channel<T>& query_or_key, const Channel<T>& value, float norm_weight) {
  const DeltaRule<T>& rule = p.rule;
  const Convolution<T>& convolution = p.convolution;
  const int head = static_cast<int>(blockIdx.x / Team::kBlocks);
  const auto rank = static_cast<int>(blockIdx.x % Team::kBlocks);
  const int thread = static_cast<int>(threadIdx.x);
  const int half = thread / kKeyDim;
  const int i = thread % kKeyDim;
#pragma unroll 1
  for (int t = 0; t < count; ++t) {
    const bool leads = t % Team::kBlocks == rank;
    if (leads && half == 1) {
      const float result = normed_output<Team>(tokens[t].outputs, i, rule.value_dim, p.epsilon) * norm_weight *
                           silu<T>(static_cast<float>(tokens[t].inputs[kThreads + thread]));
      if (i < rule.value_dim) rule.out.at(first + t, head)[i] = static_cast<T>(result);
    }
    if (half == 0) value.finish(convolution, shared, tokens[t], first + t, leads);
    query_or_key.finish(convolution, shared, tokens[t], first + t, shared.writes_keys);
  }
}

template <class T, class Team>
__global__ void __launch_bounds__(kThreads, Team::kBlocks == 1 ? 2 : 3) conv_delta_rule_norm_kernel(const Params<T> p) {
  __shared__ Shared shared;
  SharedToken<T>* const tokens = Team::template shared_tokens<T>();
  const DeltaRule<T>& rule = p.rule;
  const Convolution<T>& convolution = p.convolution;
  const int head = static_cast<int>(blockIdx.x / Team::kBlocks);
  const auto rank = static_cast<int>(blockIdx.x % Team::kBlocks);
  const int key_head = head / rule.heads_per_key;
  const int sequence = static_cast<int>(blockIdx.y);
  const int thread = static_cast<int>(threadIdx.x);
  const int half = thread / kKeyDim;
  const int i = thread % kKeyDim;
  const Channel<T> query_or_key{thread, (half * p.key_heads + key_head) * rule.key_dim + i, i < rule.key_dim};
  const Channel<T> value{kThreads + i, 2 * p.key_heads * rule.key_dim + head * rule.value_dim + i,
                         half == 0 && i < rule.value_dim};

  if (!p.loads_early) await_earlier_kernels();
  const int begin = rule.slots.start(sequence);
  const int end = rule.slots.start(sequence + 1);
  const int initial = rule.slots.initial(sequence);
  State<T, Team> state(rule, head, initial);
  const Quad taps[] = {query_or_key.taps(convolution), value.taps(convolution)};
  const HeadGating gating = rule.gating(head);
  const float norm_weight = i < rule.value_dim ? p.norm_weight[i] : 0;
  const Quad windows[] = {query_or_key.window(convolution, initial), value.window(convolution, initial)};
  shared.taps[query_or_key.place] = taps[0], shared.windows[query_or_key.place] = windows[0];
  if (half == 0) shared.taps[value.place] = taps[1], shared.windows[value.place] = windows[1];

  for (int first = begin; first < end; first += p.tokens_at_once) {
    const int count = min(p.tokens_at_once, end - first);
    const int own_token = kThreads - 1 - thread;  // The last threads each take a token's gates.
    const int own_row = first + min(own_token, count - 1);
    const int slot = rule.slots.after(sequence, own_row);
    const T* const inputs = convolution.x[first] + query_or_key.index;
    const T* const second_inputs =
        half == 0 ? convolution.x[first] + value.index : p.z[first] + head * rule.value_dim + i;
    const int64_t second_stride = half == 0 ? convolution.x.stride : p.z.stride;
    await_earlier_kernels();  // Inside the loop, so that all that the compiler hoists comes before it.
    const T a = rule.a[own_row][head];
    const T b = rule.b[own_row][head];
    const auto load = [&](int t) {
      const T zero = static_cast<T>(0.0F);
      return Pack<T, 2>{query_or_key.exists ? inputs[t * convolution.x.stride] : zero,
                        i < rule.value_dim ? second_inputs[t * second_stride] : zero};
    };
    const auto keep = [&](int t, const Pack<T, 2>& both) {
      tokens[t].inputs[thread] = both.values[0], tokens[t].inputs[kThreads + thread] = both.values[1];
    };
    const Pack<T, 2> of_first = load(0);
#pragma unroll 4
    for (int t = 1; t < count; ++t) keep(t, load(t));
    keep(0, of_first);
    if (own_token < count) tokens[own_token].gates = rule.gates(gating, a, b), tokens[own_token].slot = slot;
    query_or_key.convolve(shared, tokens, count);
    if (half == 0) value.convolve(shared, tokens, count);
    __syncthreads();

    // Every thread has used what it read of the convolution's state, so the ticket needs no fence.
    const bool takes_ticket = thread == 0 && first == begin;
    const auto last_ticket = static_cast<unsigned>(rule.heads_per_key * Team::kBlocks - 1);
    unsigned ticket = rank == 0 ? last_ticket : 0;
    if (takes_ticket && rule.heads_per_key > 1)
      ticket = atomicInc(p.tickets + sequence * p.key_heads + key_head, last_ticket);
#pragma unroll 1
    for (int t = 0; t < count; ++t) state.take_in(tokens[t]);
    if (takes_ticket) shared.writes_keys = ticket == last_ticket;
    Team::meet();

    finish_tokens<T, Team>(p, shared, tokens, first, count, query_or_key, value, norm_weight);
    // Nothing may be overwritten, and no block may end, until all have read.
    if (Team::kBlocks > 1 || first + count < end) Team::meet();
  }
  await_earlier_kernels();  // An empty sequence has not waited yet.
}

/// What the providers of the kernel have in common.
class DecodeKernel : public Kernel<ops::ConvDeltaRuleNorm> {
 public:
  static constexpr std::string_view kName = "conv_delta_rule_norm_kernel";

  static Refusal supports(const Op& args) {
    if (args.max_seqlen > kMostTokens) return text("is for at most {} tokens of a sequence", kMostTokens);
    if (args.state.shape[2] > kValueDim) return text("is for values of at most {} channels", kValueDim);
    if (args.state_indices.numel() > kMaxGridHeight) return text("takes at most {} sequences", kMaxGridHeight);
    return args.state.is_unit_last() && have_wide_rows(args.state) ? Refusal() : "needs states aligned to 16 bytes";
  }

  explicit DecodeKernel(const Op& args)
      : key_heads_(static_cast<int>(args.delta_rule().k.shape[2])), tickets_(args.state_indices.numel() * key_heads_) {}

 protected:
  template <class T, class Team>
  static Grid grid(const Op& args) {
    const auto blocks = static_cast<unsigned>(args.state.shape[1] * Team::kBlocks);
    return {dim3(blocks, static_cast<unsigned>(args.state_indices.numel())), kThreads,
            Team::kIsDynamic ? tokens_at_once(args) * sizeof(SharedToken<T>) : 0};
  }

  template <class T>
  Params<T> params(const Op& args) const {
    return {Convolution<T>(args.convolution()),
            DeltaRule<T>(args.delta_rule()),
            Tokens<T>(args.z),
            args.norm_weight.data<float>(),
            static_cast<float>(args.epsilon),
            tickets_.data(),
            key_heads_,
            tokens_at_once(args),
            args.state_indices.immutable};
  }

 private:
  static int tokens_at_once(const Op& args) {
    return static_cast<int>(std::clamp<int64_t>(args.max_seqlen, 1, kTokensAtOnce));
  }

  int key_heads_;
  Tickets tickets_;
};

}  // namespace tenon::cuda::linear_attention
