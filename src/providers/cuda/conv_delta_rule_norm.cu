#include "ops/fused/conv_delta_rule_norm.h"
#include "providers/cuda/linear_attention.cuh"
#include "providers/cuda/tickets.h"

// A decode step of Gated DeltaNet in one kernel. A block takes one value head of one sequence, and holds its whole
// state in registers. Under PDL, it loads the state while the projection before it still runs.
//
// Value heads that share a key head each convolve its query and key. The convolution's state may be updated in place,
// so they take a ticket once they have read it, and only the last of them writes it.
namespace tenon::cuda {
namespace {

using namespace linear_attention;

constexpr int kValueDim = 128;
constexpr int kThreads = 2 * kKeyDim;  // One for each channel of the query and key. Then half take a value, and half z.
constexpr int kChannels = 2 * kKeyDim + kValueDim;
constexpr int kGroups = kThreads / kRowLanes;
constexpr int kGroupRows = kValueDim / kGroups;
constexpr int kMostTokens = 16;  // Of a sequence. Each costs two barriers and a trip to memory.
static_assert(kThreads == 2 * kValueDim && kValueDim == kNormLanes * kNormRun);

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
  float mixed[kChannels];  ///< The query, the key and the value.
  float outputs[kValueDim];
  float taps[kWidth][kChannels];
  float recent[kWidth - 1][kChannels];
  Gates gates;
};

/// One channel of the convolution. Its window is in shared memory, since the state fills the registers.
template <class T>
struct Channel {
  __device__ void start(const Convolution<T>& convolution, Shared& shared, int slot) const {
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap) {
      if (place >= kChannels) break;
      shared.taps[tap][place] = exists ? convolution.weight_of(index, tap) : 0;
      const bool is_kept = exists && slot >= 0 && tap >= convolution.first_tap;
      if (tap + 1 < kWidth)
        shared.recent[tap][place] = is_kept ? static_cast<float>(convolution.kept(slot, tap)[index]) : 0;
    }
  }

  __device__ float input(const Convolution<T>& convolution, int token) const {
    return exists ? static_cast<float>(convolution.x[token][index]) : 0;
  }

  __device__ void take_in(const Convolution<T>& convolution, Shared& shared, float input, int token, int slot,
                          bool writes) const {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap) {
      const float value = tap + 1 < kWidth ? shared.recent[tap][place] : input;
      sum = tap < convolution.first_tap ? sum : fmaf(shared.taps[tap][place], value, sum);
      if (tap == 0) continue;
      shared.recent[tap - 1][place] = value;
      if (writes && exists && slot >= 0 && tap > convolution.first_tap) {
        convolution.kept(slot, tap - 1)[index] = static_cast<T>(value);
      }
    }
    const auto result = static_cast<T>(silu(sum));
    shared.mixed[place] = static_cast<float>(result);
    if (writes && exists) convolution.out[token][index] = result;
  }

  int place;  ///< In the block.
  int index;  ///< In x.
  bool exists;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) conv_delta_rule_norm_kernel(const Params<T> p) {
  __shared__ Shared shared;
  const DeltaRule<T>& rule = p.rule;
  const int head = static_cast<int>(blockIdx.x);
  const int key_head = head / rule.heads_per_key;
  const int sequence = static_cast<int>(blockIdx.y);
  const int thread = static_cast<int>(threadIdx.x);
  const int half = thread / kKeyDim;
  const int i = thread % kKeyDim;
  const int group = thread / kRowLanes;
  const Channel<T> query_or_key{thread, (half * p.key_heads + key_head) * rule.key_dim + i, i < rule.key_dim};
  const Channel<T> value{kThreads + thread, 2 * p.key_heads * rule.key_dim + head * rule.value_dim + i,
                         half == 0 && i < rule.value_dim};
  const bool has_output = half == 1 && i < rule.value_dim;

  if (!p.loads_early) await_earlier_kernels();
  const int begin = rule.slots.start(sequence);
  const int end = rule.slots.start(sequence + 1);
  const int initial = rule.slots.initial(sequence);
  KeyVector rows[kGroupRows];
  const auto for_each_row = [&](int slot, const auto& visit) {
#pragma unroll
    for (int n = 0; n < kGroupRows; ++n) {
      const int row = n * kGroups + group;
      if (slot >= 0 && row < rule.value_dim) visit(rows[n], rule.state_row(slot, head, row));
    }
  };
  for_each_row(initial, [&](KeyVector& row, const float* stored) { row.load(stored, rule.key_dim); });
  const float norm_weight = has_output ? p.norm_weight[i] : 0;
  query_or_key.start(p.convolution, shared, initial);
  value.start(p.convolution, shared, initial);
  const bool writes_keys =
      rule.heads_per_key == 1 || arrives_last(p.tickets + sequence * p.key_heads + key_head, rule.heads_per_key);
  if (p.loads_early) await_earlier_kernels();

  for (int token = begin; token < end; ++token) {
    const int slot = rule.slots.after(sequence, token);
    const float inputs[] = {query_or_key.input(p.convolution, token), value.input(p.convolution, token)};
    const float z = has_output ? static_cast<float>(p.z[token][head * rule.value_dim + i]) : 0;
    if (thread == kThreads - 1) shared.gates = rule.gates(token, head);
    query_or_key.take_in(p.convolution, shared, inputs[0], token, slot, writes_keys);
    if (half == 0) value.take_in(p.convolution, shared, inputs[1], token, slot, /*writes=*/true);
    __syncthreads();

    KeyVector vector;
    vector.load(shared.mixed + kKeyDim);
    vector.rescale(1, /*normalizes=*/true);
#pragma unroll
    for (int n = 0; n < kGroupRows; ++n) {
      rows[n].take_in(vector, shared.mixed[2 * kKeyDim + n * kGroups + group], shared.gates);
    }
    vector.load(shared.mixed);
    vector.rescale(rule.scale, /*normalizes=*/true);
    float outputs[kGroupRows];
#pragma unroll
    for (int n = 0; n < kGroupRows; ++n) outputs[n] = round_to<T>(rows[n].dot(vector));
#pragma unroll
    for (int n = 0; n < kGroupRows; ++n) {
      if (thread % kRowLanes == 0) shared.outputs[n * kGroups + group] = outputs[n];
    }
    __syncthreads();

    if (half == 1) {
      float squares = 0;
#pragma unroll
      for (int j = 0; j < kNormRun; ++j) {
        const float output = shared.outputs[thread % kNormLanes * kNormRun + j];
        squares = fmaf(output, output, squares);
      }
      const float result = shared.outputs[i] * inverse_rms(squares, rule.value_dim, p.epsilon) * norm_weight * silu(z);
      if (has_output) rule.out.at(token, head)[i] = static_cast<T>(result);
    }
    for_each_row(slot, [&](const KeyVector& row, float* stored) { row.store(stored, rule.key_dim); });
  }
}

class ConvDeltaRuleNorm : public Kernel<ops::ConvDeltaRuleNorm> {
 public:
  static constexpr std::string_view kName = "conv_delta_rule_norm_kernel";

  static Refusal supports(const Op& args) {
    if (args.max_seqlen > kMostTokens) return text("is for at most {} tokens of a sequence", kMostTokens);
    if (args.state.shape[2] > kValueDim) return text("is for values of at most {} channels", kValueDim);
    if (args.state_indices.numel() > kMaxGridHeight) return text("takes at most {} sequences", kMaxGridHeight);
    return args.state.is_unit_last() && have_wide_rows(args.state) ? Refusal() : "needs states aligned to 16 bytes";
  }

  explicit ConvDeltaRuleNorm(const Op& args)
      : key_heads_(static_cast<int>(args.delta_rule().k.shape[2])), tickets_(args.state_indices.numel() * key_heads_) {}

  void run(const Op& args, const Launch& launch) const {
    const dim3 blocks(static_cast<unsigned>(args.state.shape[1]), static_cast<unsigned>(args.state_indices.numel()));
    visit_float_type(args.x.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(conv_delta_rule_norm_kernel<T>, {blocks, kThreads}, launch,
                    Params<T>{Convolution<T>(args.convolution()), DeltaRule<T>(args.delta_rule()), Tokens<T>(args.z),
                              args.norm_weight.data<float>(), static_cast<float>(args.epsilon), tickets_.data(),
                              key_heads_, args.state_indices.immutable});
    });
  }

 private:
  int key_heads_;
  Tickets tickets_;
};

}  // namespace

void add_conv_delta_rule_norm(Registry& registry) { registry.add_native<ConvDeltaRuleNorm>(kDevice); }

}  // namespace tenon::cuda
