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
namespace tenon::cuda::linear_attention {

constexpr int kValueDim = 128;
constexpr int kThreads = 2 * kKeyDim;  // One for each channel of the query and key. Then half take a value, and half z.
constexpr int kChannels = 2 * kKeyDim + kValueDim;
constexpr int kGroups = kThreads / kRowLanes;
constexpr int kMostTokens = 16;  // Of a sequence. Each costs two barriers and a trip to memory.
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
  bool loads_early;
};

struct alignas(Quad) Shared {
  // The convolution's weights and last tokens are here because the state fills the registers.
  Quad taps[kChannels];
  Quad windows[kChannels];
  float mixed[kChannels];  ///< The query, the key and the value.
  float outputs[kValueDim];
  Gates gates;
  bool writes_keys;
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

  __device__ void take_in(Shared& shared, float input) const {
    const Quad taps = shared.taps[place];
    Quad window = shared.windows[place];
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap) {
      window.set(tap, tap + 1 < kWidth ? window[tap + 1] : input);
      sum = fmaf(taps[tap], window[tap], sum);
    }
    shared.windows[place] = window;
    shared.mixed[place] = round_to<T>(silu(sum));
  }

  __device__ void write(const Convolution<T>& convolution, const Shared& shared, int token, int slot) const {
    if (!exists) return;
    const Quad window = shared.windows[place];
    convolution.out[token][index] = static_cast<T>(shared.mixed[place]);
#pragma unroll
    for (int tap = 0; tap + 1 < kWidth; ++tap) {
      if (slot >= 0 && tap >= convolution.first_tap)
        convolution.kept(slot, tap)[index] = static_cast<T>(window[tap + 1]);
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

  /// From shared.mixed and shared.gates to shared.outputs.
  __device__ void take_in(Shared& shared, int slot) {
    KeyVector vector;
    vector.load(shared.mixed + kKeyDim);
    vector.rescale(1, /*normalizes=*/true);
#pragma unroll
    for (int n = 0; n < kGroupRows; ++n) rows_[n].take_in(vector, shared.mixed[2 * kKeyDim + row(n)], shared.gates);
    vector.load(shared.mixed);
    vector.rescale(rule_.scale, /*normalizes=*/true);
    float outputs[kGroupRows];
#pragma unroll
    for (int n = 0; n < kGroupRows; ++n) outputs[n] = round_to<T>(rows_[n].dot(vector));
#pragma unroll
    for (int n = 0; n < kGroupRows; ++n) {
      if (threadIdx.x % kRowLanes == 0) shared.outputs[row(n)] = outputs[n];
    }
    for_each_stored(slot, [&](const KeyVector& row, float* stored) { row.store(stored, rule_.key_dim); });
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
__device__ float normed_output(const Shared& shared, int channel, int value_dim, float epsilon) {
  const auto output_at = [&](int row) {
    return Team::in_block(row / (kValueDim / Team::kBlocks), shared.outputs) + row;
  };
  const float* const run = output_at(static_cast<int>(threadIdx.x % kNormLanes) * kNormRun);
  const float output = *output_at(channel);
  float squares = 0;
#pragma unroll
  for (int j = 0; j < kNormRun; ++j) squares = fmaf(run[j], run[j], squares);
  return output * inverse_rms(squares, value_dim, epsilon);
}

template <class T, class Team>
__global__ void __launch_bounds__(kThreads, Team::kBlocks == 1 ? 2 : 3) conv_delta_rule_norm_kernel(const Params<T> p) {
  __shared__ Shared shared;
  const DeltaRule<T>& rule = p.rule;
  const Convolution<T>& convolution = p.convolution;
  const int head = static_cast<int>(blockIdx.x / Team::kBlocks);
  const bool leads = blockIdx.x % Team::kBlocks == 0;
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

  for (int token = begin; token < end; ++token) {
    const int slot = rule.slots.after(sequence, token);
    const T* const second_input =
        half == 0 ? convolution.x[token] + value.index : p.z[token] + head * rule.value_dim + i;
    await_earlier_kernels();  // Inside the loop, so that all that the compiler hoists comes before it.
    const float input = query_or_key.exists ? static_cast<float>(convolution.x[token][query_or_key.index]) : 0;
    const float value_or_z = i < rule.value_dim ? static_cast<float>(*second_input) : 0;
    if (thread == kThreads - 1) shared.gates = rule.gates(gating, rule.a[token][head], rule.b[token][head]);
    query_or_key.take_in(shared, input);
    if (half == 0) value.take_in(shared, value_or_z);
    __syncthreads();

    // Every thread has used what it read of the convolution's state, so the ticket needs no fence.
    const bool takes_ticket = thread == 0 && token == begin;
    const auto last_ticket = static_cast<unsigned>(rule.heads_per_key * Team::kBlocks - 1);
    unsigned ticket = leads ? last_ticket : 0;
    if (takes_ticket && rule.heads_per_key > 1)
      ticket = atomicInc(p.tickets + sequence * p.key_heads + key_head, last_ticket);
    state.take_in(shared, slot);
    if (takes_ticket) shared.writes_keys = ticket == last_ticket;
    Team::meet();

    if (leads && half == 1) {
      const float result = normed_output<Team>(shared, i, rule.value_dim, p.epsilon) * norm_weight * silu(value_or_z);
      if (i < rule.value_dim) rule.out.at(token, head)[i] = static_cast<T>(result);
    }
    if (leads) value.write(convolution, shared, token, slot);
    if (shared.writes_keys) query_or_key.write(convolution, shared, token, slot);
    if constexpr (Team::kBlocks > 1) Team::meet();  // The leader has read the others' outputs.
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
  template <class Team>
  static Grid grid(const Op& args) {
    const auto blocks = static_cast<unsigned>(args.state.shape[1] * Team::kBlocks);
    return {dim3(blocks, static_cast<unsigned>(args.state_indices.numel())), kThreads};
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
            args.state_indices.immutable};
  }

 private:
  int key_heads_;
  Tickets tickets_;
};

}  // namespace tenon::cuda::linear_attention
