#include "providers/cuda/linear_attention.cuh"

// The gated delta rule, one token after another, with the state in registers.
//
// The rows of a state, one for each value channel, do not depend on each other. A group of kRowLanes lanes takes one
// channel of up to three value heads that share a key head, and so reads each key and query once for all of them. A
// block stages a tile of tokens in shared memory, while the next tile is on its way to its registers. The kernel is
// bound by instruction issue: each element of the state costs four instructions for each token.
namespace tenon::cuda {
namespace {

using namespace linear_attention;

constexpr int kGroups = 16;  // Each has a value channel, and stages one token of a tile.
constexpr int kThreads = kGroups * kRowLanes;
constexpr int kMostHeads = 3;

struct alignas(Quad) StagedToken {
  float query[kKeyDim];
  float key[kKeyDim];
  Quad values[kGroups];  ///< Of each head.
  Gates gates[kMostHeads];
  int slot;
};

/// A block's part of the call.
struct Place {
  int sequence;
  int first_head;
  int key_head;
  int first_channel;
};

__device__ int group_index() { return static_cast<int>(threadIdx.x / kRowLanes); }
__device__ int group_lane() { return static_cast<int>(threadIdx.x % kRowLanes); }

/// One lane's part of a token, as it is stored.
template <class T, int kHeads>
class RawToken {
 public:
  __device__ void load(const DeltaRule<T>& args, const Place& place, int token, bool has_wide_keys) {
    load_head(query_, args.q.at(token, place.key_head), args.key_dim, has_wide_keys);
    load_head(key_, args.k.at(token, place.key_head), args.key_dim, has_wide_keys);
#pragma unroll
    for (int n = 0; n < kHeads; ++n) {
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) {
        const int channel = min(place.first_channel + group_lane() + i * kRowLanes, args.value_dim - 1);
        values_[i][n] = args.v.at(token, place.first_head + n)[channel];
      }
    }
    a_ = args.a[token][place.first_head + gated_head()];
    b_ = args.b[token][place.first_head + gated_head()];
  }

  /// The whole warp must call it.
  __device__ void stage(StagedToken& staged, const DeltaRule<T>& args, const HeadGating& gating) const {
    stage_head(staged.query, query_, args.scale, args.normalizes);
    stage_head(staged.key, key_, 1, args.normalizes);
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      Quad values = {};
#pragma unroll
      for (int n = 0; n < kHeads; ++n) values.set(n, static_cast<float>(values_[i][n]));
      staged.values[group_lane() + i * kRowLanes] = values;
    }
    const Gates gates = args.gates(gating, a_, b_);
    if (group_lane() < kHeads) staged.gates[group_lane()] = gates;
  }

  /// The one whose gates this lane computes.
  __device__ static int gated_head() { return min(group_lane(), kHeads - 1); }

 private:
  static constexpr int kLaneValues = kGroups / kRowLanes;
  using Four = Pack<T, Quad::kSize>;

  /// A Four, unopened. Otherwise the compiler would open it at once, and so wait for its load.
  using Words = Pack<uint32_t, sizeof(Four) / sizeof(uint32_t)>;

  __device__ static void load_head(Words (&head)[kQuads], const T* source, int size, bool is_wide) {
    if (is_wide) {
#pragma unroll
      for (int n = 0; n < kQuads; ++n) head[n] = *reinterpret_cast<const Words*>(source + KeyVector::first_of(n));
      return;
    }
    Four fours[kQuads];
#pragma unroll
    for (int i = 0; i < kQuads * Quad::kSize; ++i) {
      const int channel = KeyVector::first_of(i / Quad::kSize) + i % Quad::kSize;
      fours[i / Quad::kSize].values[i % Quad::kSize] = channel < size ? source[channel] : static_cast<T>(0.0F);
    }
    memcpy(head, fours, sizeof fours);
  }

  __device__ static void stage_head(float* target, const Words (&head)[kQuads], float scale, bool normalizes) {
    Four fours[kQuads];
    memcpy(fours, head, sizeof fours);
    KeyVector vector(fours);
    vector.rescale(scale, normalizes);
    vector.store(target);
  }

  Words query_[kQuads];
  Words key_[kQuads];
  T values_[kLaneValues][kHeads];
  T a_;
  T b_;
};

/// A group's rows of the state.
template <class T, int kHeads>
class Recurrence {
 public:
  __device__ Recurrence(const DeltaRule<T>& args, const Place& place) : args_(args), place_(place) {
    transfer</*kStores=*/false>(args.slots.initial(place.sequence));
  }

  /// For a whole tile with no slot. An SM may have only one warp for each scheduler, so the loop is rotated: it starts
  /// with the shuffles of a token's S k, and the output of the token before fills the time that they take.
  __device__ void run_whole(const StagedToken (&tile)[kGroups], int first_token) {
    T* out = output_of(first_token);
    KeyVector key;
    KeyVector query;
    key.load(tile[0].key);
    update(tile[0], key, recall(rows_, key));
    key.load(tile[1].key);
    RowProducts recalled = recall(rows_, key);
    query.load(tile[0].query);
#pragma unroll 2
    for (int i = 1; i + 1 < kGroups; ++i, out += args_.out.token_stride) {
      const RowProducts outputs = read_out(rows_, query);
      update(tile[i], key, recalled);
      write(outputs, out);
      key.load(tile[i + 1].key);
      recalled = recall(rows_, key);
      query.load(tile[i].query);
    }
    write(read_out(rows_, query), out);
    update(tile[kGroups - 1], key, recalled);
    query.load(tile[kGroups - 1].query);
    write(read_out(rows_, query), out + args_.out.token_stride);
  }

  __device__ void run(const StagedToken (&tile)[kGroups], int first_token, int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      KeyVector vector;
      vector.load(tile[i].key);
      update(tile[i], vector, recall(rows_, vector));
      vector.load(tile[i].query);
      write(read_out(rows_, vector), output_of(first_token + i));
      transfer</*kStores=*/true>(tile[i].slot);
    }
  }

 private:
  __device__ int channel() const { return place_.first_channel + group_index(); }

  /// Lane n writes that of head n.
  __device__ T* output_of(int token) const { return args_.out.at(token, place_.first_head + group_lane()) + channel(); }

  __device__ void update(const StagedToken& token, const KeyVector& key, const RowProducts<kHeads>& parts) {
    const Quad values = token.values[group_index()];
    const RowProducts recalled = parts.reduced();
#pragma unroll
    for (int n = 0; n < kHeads; ++n) take_in(rows_[n], key, recalled.of_row[n], values[n], token.gates[n]);
  }

  __device__ void write(const RowProducts<kHeads>& parts, T* out) const {
    const RowProducts outputs = parts.reduced();
    float own = outputs.of_row[0];
#pragma unroll
    for (int n = 1; n < kHeads; ++n) own = group_lane() == n ? outputs.of_row[n] : own;
    if (group_lane() < kHeads && channel() < args_.value_dim) *out = static_cast<T>(own);
  }

  /// Copies the rows to a slot if kStores, and else from one.
  template <bool kStores>
  __device__ void transfer(int slot) {
    if (slot < 0 || channel() >= args_.value_dim) return;
#pragma unroll
    for (int n = 0; n < kHeads; ++n) {
      float* const stored = args_.state_row(slot, place_.first_head + n, channel());
      if (args_.has_wide_states) {
        kStores ? rows_[n].store(stored, args_.key_dim) : rows_[n].load(stored, args_.key_dim);
        continue;
      }
      rows_[n].for_each(args_.key_dim, [&](int i, float& element) {
        float& in_slot = stored[i * args_.state_strides[3]];
        kStores ? in_slot = element : element = in_slot;
      });
    }
  }

  const DeltaRule<T>& args_;  // NOLINT(*-avoid-const-or-ref-data-members)
  Place place_;
  KeyVector rows_[kHeads];
};

template <class T, int kHeads>
__global__ void __launch_bounds__(kThreads, 2) gated_delta_rule_kernel(const DeltaRule<T> args, bool has_wide_keys) {
  __shared__ StagedToken tile[kGroups];
  const int first_head = static_cast<int>(blockIdx.y) * kHeads;
  // A step's prompts come last, and take longest.
  const Place place{args.slots.num_sequences() - 1 - static_cast<int>(blockIdx.z), first_head,
                    first_head / args.heads_per_key, static_cast<int>(blockIdx.x) * kGroups};
  await_earlier_kernels();
  // The compiler would otherwise test at every token whether the warp is still together.
  const int begin = warp_uniform(args.slots.start(place.sequence));
  const int end = warp_uniform(args.slots.start(place.sequence + 1));
  if (begin >= end) return;
  Recurrence<T, kHeads> recurrence(args, place);
  RawToken<T, kHeads> raw;
  const HeadGating gating = args.gating(first_head + raw.gated_head());
  // Past the end, groups stage the last token again.
  raw.load(args, place, min(begin + group_index(), end - 1), has_wide_keys);
  for (int first = begin; first < end; first += kGroups) {
    const int slot = args.slots.after(place.sequence, min(first + group_index(), end - 1));
    raw.stage(tile[group_index()], args, gating);
    if (group_lane() == 0) tile[group_index()].slot = slot;
    const bool has_slots = warp_uniform(__syncthreads_count(slot >= 0 ? 1 : 0)) != 0;
    if (first + kGroups < end) raw.load(args, place, min(first + kGroups + group_index(), end - 1), has_wide_keys);
    const int count = min(kGroups, end - first);
    has_slots || count < kGroups ? recurrence.run(tile, first, count) : recurrence.run_whole(tile, first);
    __syncthreads();
  }
}

struct GatedDeltaRule : Kernel<ops::GatedDeltaRule> {
  static constexpr std::string_view kName = "gated_delta_rule_kernel";

  static Refusal supports(const Op& args) {
    if (std::max(args.ssm_state_indices.numel(), args.v.shape[2]) <= kMaxGridHeight) return {};
    return text("takes at most {} sequences or heads", kMaxGridHeight);
  }

  static void run(const Op& args, const Launch& launch) {
    const int heads = heads_of_block(args);
    const dim3 blocks(static_cast<unsigned>(ceil_div(args.v.shape[3], kGroups)),
                      static_cast<unsigned>(args.v.shape[2] / heads),
                      static_cast<unsigned>(args.ssm_state_indices.numel()));
    const bool has_wide_keys = args.k.shape[3] == kKeyDim && have_wide_rows(args.q, args.k);
    visit_float_type(args.v.dtype, [&](auto element) {
      using T = decltype(element);
      const std::array kernels = {gated_delta_rule_kernel<T, 1>, gated_delta_rule_kernel<T, 2>,
                                  gated_delta_rule_kernel<T, kMostHeads>};
      launch_kernel(kernels[heads - 1], {blocks, kThreads}, launch, DeltaRule<T>(args), has_wide_keys);
    });
  }

  /// The most that divide those of a key head, unless one sequence would then leave half of the SMs idle.
  static int heads_of_block(const Op& args) {
    const int64_t single_heads = args.v.shape[2] * ceil_div(args.v.shape[3], kGroups);
    for (int heads = kMostHeads; heads > 1; --heads) {
      if (args.heads_per_key() % heads == 0 && 2 * single_heads / heads > traits().multiprocessors) return heads;
    }
    return 1;
  }
};

}  // namespace

void add_gated_delta_rule(Registry& registry) { registry.add_native<GatedDeltaRule>(kDevice); }

}  // namespace tenon::cuda
