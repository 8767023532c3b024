#include "providers/cuda/linear_attention.cuh"

// The gated delta rule, one token after another, with the state in registers.
//
// The rows of a head's state, one for each value channel, do not depend on each other. A block takes kRows of them
// through one sequence. It first stages a tile of tokens in shared memory, so that the recurrence itself waits for no
// global load and no barrier.
namespace tenon::cuda {
namespace {

using namespace linear_attention;

constexpr int kGroups = 16;    // Of kRowLanes lanes. Each stages one token of a tile.
constexpr int kGroupRows = 2;  // They share each key and query that is read from shared memory.
constexpr int kRows = kGroups * kGroupRows;
constexpr int kThreads = kGroups * kRowLanes;

struct alignas(Quad) StagedToken {
  float query[kKeyDim];
  float key[kKeyDim];
  float values[kRows];
  float outputs[kRows];
  Gates gates;
  int slot;
};

/// The whole warp must call it.
template <class T>
__device__ void stage(StagedToken& staged, const DeltaRule<T>& args, int sequence, int token, bool exists, int head,
                      int first_row) {
  const auto stage_head = [&](float* target, const T* source, float scale) {
    KeyVector vector;
    vector.for_each(exists ? args.key_dim : 0, [&](int i, float& element) { element = static_cast<float>(source[i]); });
    vector.rescale(scale, args.normalizes);
    vector.store(target);
  };
  stage_head(staged.query, args.q.at(token, head / args.heads_per_key), args.scale);
  stage_head(staged.key, args.k.at(token, head / args.heads_per_key), 1);
  if (!exists) return;
  for (int row = static_cast<int>(threadIdx.x % kRowLanes); row < kRows; row += kRowLanes) {
    const int channel = first_row + row;
    staged.values[row] = channel < args.value_dim ? static_cast<float>(args.v.at(token, head)[channel]) : 0;
  }
  if (threadIdx.x % kRowLanes != 0) return;
  staged.gates = args.gates(token, head);
  staged.slot = args.slots.after(sequence, token);
}

/// Copies a group's rows to a slot if kStores, and else from one.
template <bool kStores, class T>
__device__ void transfer(KeyVector (&rows)[kGroupRows], const DeltaRule<T>& args, int slot, int head, int first_row) {
  if (slot < 0) return;
#pragma unroll
  for (int i = 0; i < kGroupRows; ++i) {
    if (first_row + i >= args.value_dim) break;
    float* const stored = args.state_row(slot, head, first_row + i);
    if (args.has_wide_states) {
      kStores ? rows[i].store(stored, args.key_dim) : rows[i].load(stored, args.key_dim);
      continue;
    }
    rows[i].for_each(args.key_dim, [&](int channel, float& element) {
      float& in_slot = stored[channel * args.state_strides[3]];
      kStores ? in_slot = element : element = in_slot;
    });
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) gated_delta_rule_kernel(const DeltaRule<T> args) {
  __shared__ StagedToken tile[kGroups];
  // A step's prompts come last, and take longest.
  const int sequence = args.slots.num_sequences() - 1 - static_cast<int>(blockIdx.z);
  const int head = static_cast<int>(blockIdx.y);
  const int first_row = static_cast<int>(blockIdx.x) * kRows;
  const int group = static_cast<int>(threadIdx.x / kRowLanes);
  const int lane = static_cast<int>(threadIdx.x % kRowLanes);
  const int own_row = group * kGroupRows;
  await_earlier_kernels();
  const int begin = args.slots.start(sequence);
  const int end = args.slots.start(sequence + 1);
  KeyVector rows[kGroupRows];
  transfer<false>(rows, args, args.slots.initial(sequence), head, first_row + own_row);
  for (int first = begin; first < end; first += kGroups) {
    const int count = min(kGroups, end - first);
    stage(tile[group], args, sequence, first + group, group < count, head, first_row);
    __syncthreads();
    for (int place = 0; place < count; ++place) {
      StagedToken& token = tile[place];
      KeyVector key;
      KeyVector query;
      key.load(token.key);
      query.load(token.query);
      float outputs[kGroupRows];
#pragma unroll
      for (int i = 0; i < kGroupRows; ++i) {
        rows[i].take_in(key, token.values[own_row + i], token.gates);
        outputs[i] = rows[i].dot(query);
      }
#pragma unroll
      for (int i = 0; i < kGroupRows; ++i) {
        if (lane == 0) token.outputs[own_row + i] = outputs[i];
      }
      transfer<true>(rows, args, token.slot, head, first_row + own_row);
    }
    __syncthreads();
    for (int i = lane; group < count && i < kRows && first_row + i < args.value_dim; i += kRowLanes) {
      args.out.at(first + group, head)[first_row + i] = static_cast<T>(tile[group].outputs[i]);
    }
  }
}

struct GatedDeltaRule : Kernel<ops::GatedDeltaRule> {
  static constexpr std::string_view kName = "gated_delta_rule_kernel";

  static Refusal supports(const Op& args) {
    if (std::max(args.ssm_state_indices.numel(), args.v.shape[2]) <= kMaxGridHeight) return {};
    return text("takes at most {} sequences or heads", kMaxGridHeight);
  }

  static void run(const Op& args, const Launch& launch) {
    const dim3 blocks(static_cast<unsigned>(ceil_div(args.v.shape[3], kRows)), static_cast<unsigned>(args.v.shape[2]),
                      static_cast<unsigned>(args.ssm_state_indices.numel()));
    visit_float_type(args.v.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(gated_delta_rule_kernel<T>, {blocks, kThreads}, launch, DeltaRule<T>(args));
    });
  }
};

}  // namespace

void add_gated_delta_rule(Registry& registry) { registry.add_native<GatedDeltaRule>(kDevice); }

}  // namespace tenon::cuda
