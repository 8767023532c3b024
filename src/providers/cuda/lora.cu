#include "ops/lora_expand.h"
#include "ops/lora_shrink.h"
#include "providers/cuda/norm.cuh"

// LoRA's two products. A block takes a group of tokens with one adapter, which share each load of its weights. With
// many tokens, a group is a run of neighbours. With few, it is gathered from the whole batch, and latency is the limit,
// so under PDL a block loads its first weights before it waits. A sum's order depends on neither the group nor the
// tensors' alignment.
namespace tenon::cuda {
namespace {

constexpr int kShrinkThreads = 256;
constexpr int kExpandThreads = 128;
constexpr int kMostGatheredTokens = 128;  // A thread looks at each.
/// The ranks that a grid covers at once. Its blocks loop over any more, so a large R starts no idle blocks.
constexpr int kRanksInGrid = 16;

/// Each token's adapter, and that adapter's ranks. An index or a rank that is out of range counts as none.
struct Adapters {
  Adapters(const Tensor& token_lora_mapping, const Tensor& lora_ranks, int64_t most, bool has_immutable_weights)
      : of_tokens(token_lora_mapping.data<int32_t>()),
        ranks(lora_ranks.data<int32_t>()),
        rank_stride(lora_ranks.strides[0]),
        tokens(token_lora_mapping.shape[0]),
        count(lora_ranks.shape[0]),
        max_rank(static_cast<int>(most)),
        are_immutable(has_immutable_weights && token_lora_mapping.immutable && lora_ranks.immutable) {}

  __device__ int of(int64_t token) const {
    const int adapter = token < tokens ? of_tokens[token] : -1;
    return adapter >= 0 && adapter < count ? adapter : -1;
  }

  __device__ int rank(int adapter, int slice) const {
    const int found = adapter >= 0 ? ranks[adapter * rank_stride + slice] : 0;
    return found >= 0 && found <= max_rank ? found : 0;
  }

  const int32_t* of_tokens;
  const int32_t* ranks;
  int64_t rank_stride;
  int64_t tokens;
  int64_t count;
  int max_rank;
  bool are_immutable;
};

template <int kTokens>
struct Group {
  /// tokens[index], without the array leaving the registers. Tokens ascend.
  __device__ int64_t token(int index) const {
    int64_t found = 0;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) found = max(found, t <= index ? tokens[t] : 0);
    return found;
  }

  int adapter;
  int count = 1;
  int64_t tokens[kTokens];  ///< The last is repeated to the end.
};

/// The block of an adapter's first token takes its next ones too, and so on. Other blocks get nothing.
template <int kTokens, class Visit>
__device__ void visit_gathered_group(const Adapters& adapters, const Visit& visit) {
  if (!adapters.are_immutable) await_earlier_kernels();
  const auto own = static_cast<int>(threadIdx.x);
  const auto first = static_cast<int>(blockIdx.x);
  Group<kTokens> group{adapters.of(first), 1, {first}};
  const bool matches = own < adapters.tokens && adapters.of(own) == group.adapter;
  if (__syncthreads_count(matches && own < first ? 1 : 0) % kTokens != 0) return;
#pragma unroll
  for (int t = 1; t < kTokens; ++t) {
    const int next = -block_reduce(matches && own > group.tokens[t - 1] ? -own : -kMostGatheredTokens, Max());
    group.count += next < kMostGatheredTokens ? 1 : 0;
    group.tokens[t] = next < kMostGatheredTokens ? next : group.tokens[t - 1];
  }
  visit(group);
  await_earlier_kernels();  // The group may have had nothing to do.
}

/// A block takes the runs among kTokens neighbours.
template <int kTokens, class Visit>
__device__ void visit_runs(const Adapters& adapters, const Visit& visit) {
  await_earlier_kernels();
  const int64_t end = min((int64_t{blockIdx.x} + 1) * kTokens, adapters.tokens);
  for (int64_t first = int64_t{blockIdx.x} * kTokens; first < end;) {
    Group<kTokens> group{adapters.of(first)};
    while (first + group.count < end && adapters.of(first + group.count) == group.adapter) ++group.count;
#pragma unroll
    for (int t = 0; t < kTokens; ++t) group.tokens[t] = first + min(t, group.count - 1);
    visit(group);
    first += group.count;
  }
}

/// How a kernel groups tokens, and how many loads of weights a thread keeps in flight.
template <bool kGathersTokens, int kGroupTokens, int kLoadsInFlight>
struct Grouping {
  static constexpr bool kGathers = kGathersTokens;
  static constexpr int kTokens = kGroupTokens;
  static constexpr int kLoads = kLoadsInFlight;

  static int64_t blocks(int64_t tokens) { return kGathers ? tokens : ceil_div(tokens, kTokens); }

  template <class Visit>
  __device__ static void for_each_group(const Adapters& adapters, const Visit& visit) {
    if constexpr (kGathers) {
      visit_gathered_group<kTokens>(adapters, visit);
    } else {
      visit_runs<kTokens>(adapters, visit);
    }
  }
};

/// A tensor of up to four axes whose last stride is 1.
template <class T>
struct Strided {
  explicit Strided(const Tensor& tensor) : data(tensor.data<T>()) {
    for (int axis = 0; axis + 1 < tensor.rank(); ++axis) strides[axis] = tensor.strides[axis];
  }
  __device__ T* row(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2];
  }

  T* data;
  int64_t strides[3] = {};
};

/// The same values whether or not one instruction can load them. Zeros follow the first `count`.
template <bool kIsWide, class T>
__device__ Held<WidePack<T>> load_pack(const T* source, int64_t count) {
  Held<WidePack<T>> result;
  if constexpr (kIsWide) {
    if (count > 0) result.load(source);
  } else {
    WidePack<T> pack;
#pragma unroll
    for (int i = 0; i < WidePack<T>::kSize; ++i) pack.values[i] = i < count ? source[i] : static_cast<T>(0.0F);
    result.set(pack);
  }
  return result;
}

template <class T>
struct Shrinking {
  Strided<T> inputs;
  Strided<T> weights;
  Strided<float> out;
  Strided<float> scaling;
  Adapters adapters;
  int64_t depth;
};

/// The whole block computes up to kRanks ranks for a group. Its threads split K.
template <class T, bool kIsWide, class G, int kRanks>
__device__ void shrink_tile(const Shrinking<T>& p, const Group<G::kTokens>& group, int slice, int first_rank,
                            int ranks) {
  constexpr int kPack = WidePack<T>::kSize;
  constexpr int kStride = kShrinkThreads * kPack;
  __shared__ float of_warp[kShrinkThreads / kWarpSize][G::kTokens * kRanks];
  const float scaling = p.scaling.row(group.adapter)[slice];  // Early, since a load at the end is waited for.
  float sums[G::kTokens][kRanks] = {};
  for (int64_t round = 0; round < p.depth; round += G::kLoads * kStride) {
    const auto k_of = [&](int load) { return round + load * kStride + threadIdx.x * kPack; };
    const auto pack_of = [&](const T* row, int load) {
      return load_pack<kIsWide>(row + k_of(load), p.depth - k_of(load));
    };
    Held<WidePack<T>> weights[G::kLoads][kRanks];
#pragma unroll
    for (int i = 0; i < G::kLoads * kRanks; ++i) {
      const T* row = p.weights.row(group.adapter, slice, first_rank + min(i % kRanks, ranks - 1));
      weights[i / kRanks][i % kRanks] = pack_of(row, i / kRanks);
    }
    if (G::kGathers && round == 0) await_earlier_kernels();
    Held<WidePack<T>> inputs[G::kLoads][G::kTokens];
#pragma unroll
    for (int i = 0; i < G::kLoads * G::kTokens; ++i) {
      inputs[i / G::kTokens][i % G::kTokens] = pack_of(p.inputs.row(group.tokens[i % G::kTokens]), i / G::kTokens);
    }
#pragma unroll
    for (int i = 0; i < G::kLoads * G::kTokens; ++i) {
      const int load = i / G::kTokens;
      const int t = i % G::kTokens;
      if (k_of(load) >= p.depth || t >= group.count) continue;
#pragma unroll
      for (int j = 0; j < kRanks * kPack; ++j) {
        sums[t][j / kPack] =
            fmaf(inputs[load][t].get()[j % kPack], weights[load][j / kPack].get()[j % kPack], sums[t][j / kPack]);
      }
    }
  }
  if (G::kGathers && p.depth == 0) await_earlier_kernels();
  __syncthreads();  // The tile before may still be reading.
  const int t = static_cast<int>(threadIdx.x) / kRanks;
#pragma unroll
  for (int i = 0; i < G::kTokens * kRanks; ++i) {
    const float sum = warp_reduce(sums[i / kRanks][i % kRanks], Sum());
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize][i] = sum;
  }
  __syncthreads();
  const int r = static_cast<int>(threadIdx.x) % kRanks;
  if (t >= group.count || r >= ranks) return;
  float sum = of_warp[0][threadIdx.x];
  for (int warp = 1; warp < kShrinkThreads / kWarpSize; ++warp) sum += of_warp[warp][threadIdx.x];
  p.out.row(slice, group.token(t))[first_rank + r] = scaling * sum;
}

/// The grid is groups of tokens, by groups of ranks, by slices.
template <class T, bool kIsWide, class G, int kRanks>
__global__ void __launch_bounds__(kShrinkThreads) lora_shrink_kernel(Shrinking<T> p) {
  const int slice = static_cast<int>(blockIdx.z);
  G::for_each_group(p.adapters, [&](const Group<G::kTokens>& group) {
    const int rank = p.adapters.rank(group.adapter, slice);
    for (int r = static_cast<int>(blockIdx.y) * kRanks; r < rank; r += static_cast<int>(gridDim.y) * kRanks) {
      shrink_tile<T, kIsWide, G, kRanks>(p, group, slice, r, min(kRanks, rank - r));
    }
    if (blockIdx.y > 0 || rank == p.adapters.max_rank) return;
    await_earlier_kernels();
    for (int r = rank + static_cast<int>(threadIdx.x); r < p.adapters.max_rank; r += kShrinkThreads) {
#pragma unroll
      for (const int64_t token : group.tokens) p.out.row(slice, token)[r] = 0;
    }
  });
}

struct LoraShrink : Kernel<ops::LoraShrink> {
  static constexpr std::string_view kName = "lora_shrink_kernel";

  static Refusal supports(const Op& args) {
    return args.slices() <= kMaxGridHeight ? Refusal() : "takes at most 65535 slices";
  }

  template <class T, class G, int kRanks>
  static void start(const Op& args, const Launch& launch) {
    const dim3 blocks(G::blocks(args.tokens()), ceil_div(std::min<int64_t>(args.max_rank(), kRanksInGrid), kRanks),
                      args.slices());
    const Adapters adapters(args.token_lora_mapping, args.lora_ranks, args.max_rank(),
                            args.lora_a_weights.immutable && args.scaling.immutable);
    launch_kernel(
        have_wide_rows(args.inputs, args.lora_a_weights) ? lora_shrink_kernel<T, true, G, kRanks>
                                                         : lora_shrink_kernel<T, false, G, kRanks>,
        {blocks, kShrinkThreads}, launch,
        Shrinking<T>{Strided<T>(args.inputs), Strided<T>(args.lora_a_weights), Strided<float>(args.output_tensor),
                     Strided<float>(args.scaling), adapters, args.inputs.shape[1]});
  }

  static void run(const Op& args, const Launch& launch) {
    visit_float_type(args.inputs.dtype, [&](auto element) {
      using T = decltype(element);
      if (args.tokens() > kMostGatheredTokens) return start<T, Grouping<false, 8, 1>, 4>(args, launch);
      // Loads in flight take registers, which leave room for fewer blocks.
      const bool is_shallow = args.inputs.shape[1] <= 2 * kShrinkThreads * WidePack<T>::kSize;
      is_shallow ? start<T, Grouping<true, 2, 2>, 2>(args, launch) : start<T, Grouping<true, 2, 4>, 2>(args, launch);
    });
  }
};

template <class T>
struct Expanding {
  Strided<float> inputs;
  Strided<T> weights;
  Strided<T> out;
  Adapters adapters;
  const int32_t* slice_starts;
  int slices;
  int64_t columns;
};

/// Adds to the elements in [first, end) alone.
template <class Columns>
__device__ Columns add_within(Columns values, const float (&sums)[Columns::kSize], int first, int end) {
#pragma unroll
  for (int i = 0; i < Columns::kSize; ++i) {
    if (i >= first && i < end) values.set(i, values[i] + sums[i]);
  }
  return values;
}

/// The whole block adds one slice's delta for a group. A thread has the pack at `column`, of which it changes those
/// in [first, end).
template <class Columns, class G, class T>
__device__ void expand_tile(const Expanding<T>& p, const Group<G::kTokens>& group, int slice, int rank, int64_t column,
                            int64_t first, int64_t end) {
  constexpr int kRanks = G::kLoads;
  static_assert(G::kTokens * kRanks <= kExpandThreads);
  __shared__ Pack<float, 4> factors[G::kTokens][kRanks / 4];
  const bool is_active = column < end && column + Columns::kSize > first;
  const auto own = static_cast<int>(threadIdx.x);
  const bool has_factor = own < G::kTokens * kRanks;
  const float* const own_factors = p.inputs.row(slice, group.token(own / kRanks));
  Held<Columns> values[G::kTokens];
  float sums[G::kTokens][Columns::kSize] = {};
  for (int first_rank = 0; first_rank < rank; first_rank += kRanks) {
    Held<Columns> weights[kRanks];
#pragma unroll
    for (int r = 0; r < kRanks; ++r) {
      if (is_active && first_rank + r < rank) weights[r].load(p.weights.row(group.adapter, first_rank + r) + column);
    }
    if (first_rank == 0) {
      await_earlier_kernels();
#pragma unroll
      for (int t = 0; t < G::kTokens; ++t) {
        if (is_active) values[t].load(p.out.row(group.tokens[t]) + column);
      }
    }
    const int own_rank = first_rank + own % kRanks;
    const float factor = has_factor && own_rank < rank ? own_factors[own_rank] : 0;
    __syncthreads();  // The last factors may still be read.
    if (has_factor) factors[own / kRanks][own % kRanks / 4].values[own % 4] = factor;
    __syncthreads();
#pragma unroll
    for (int r = 0; r < kRanks; r += 4) {
#pragma unroll
      for (int t = 0; t < G::kTokens; ++t) {
        const Pack<float, 4> four = factors[t][r / 4];
#pragma unroll
        for (int i = 0; i < 4 * Columns::kSize; ++i) {
          sums[t][i / 4] = fmaf(four[i % 4], weights[r + i % 4].get()[i / 4], sums[t][i / 4]);
        }
      }
    }
  }
  if (!is_active) return;
#pragma unroll
  for (int t = 0; t < G::kTokens; ++t) {
    const Columns results =
        add_within(values[t].get(), sums[t], static_cast<int>(first - column), static_cast<int>(end - column));
    if (t < group.count) results.store(p.out.row(group.tokens[t]) + column);
  }
}

/// The grid is groups of tokens by packs of columns.
template <class Columns, class G>
__global__ void __launch_bounds__(kExpandThreads, G::kGathers && sizeof(Columns) <= 8 ? 5 : 3)
    lora_expand_kernel(Expanding<typename Columns::Element> p) {
  constexpr int kBlockColumns = kExpandThreads * Columns::kSize;
  const int64_t block_column = int64_t{blockIdx.y} * kBlockColumns;
  G::for_each_group(p.adapters, [&](const Group<G::kTokens>& group) {
    for (int slice = 0; slice < p.slices; ++slice) {
      const int rank = p.adapters.rank(group.adapter, slice);
      const int64_t first = max(block_column, int64_t{p.slice_starts[slice]});
      const int64_t end = min(min(block_column + kBlockColumns, p.columns), int64_t{p.slice_starts[slice + 1]});
      if (rank == 0 || first >= end) continue;
      expand_tile<Columns, G>(p, group, slice, rank, block_column + threadIdx.x * Columns::kSize, first, end);
    }
  });
}

struct LoraExpand : Kernel<ops::LoraExpand> {
  static constexpr std::string_view kName = "lora_expand_kernel";

  static Refusal supports(const Op& args) {
    return args.columns() <= kMaxGridHeight * kExpandThreads ? Refusal() : "takes at most 8388480 columns";
  }

  template <class Columns, class G>
  static void start(const Op& args, const Launch& launch) {
    using T = typename Columns::Element;
    const dim3 blocks(G::blocks(args.tokens()), ceil_div(args.columns(), kExpandThreads * Columns::kSize));
    const Adapters adapters(args.token_lora_mapping, args.lora_ranks, args.max_rank(),
                            args.lora_b_weights.immutable && args.slice_starts.immutable);
    launch_kernel(
        lora_expand_kernel<Columns, G>, {blocks, kExpandThreads}, launch,
        Expanding<T>{Strided<float>(args.inputs), Strided<T>(args.lora_b_weights), Strided<T>(args.output_tensor),
                     adapters, args.slice_starts.data<int32_t>(), static_cast<int>(args.slices()), args.columns()});
  }

  static void run(const Op& args, const Launch& launch) {
    visit_pack(args.output_tensor.dtype, have_wide_rows(args.lora_b_weights, args.output_tensor), [&](auto pack) {
      // With wider packs, a thread's arithmetic would take longer than the kernel's loads.
      using Columns = Pack<typename decltype(pack)::Element, std::min(decltype(pack)::kSize, 4)>;
      args.tokens() <= kMostGatheredTokens ? start<Columns, Grouping<true, 4, 16>>(args, launch)
                                           : start<Columns, Grouping<false, 8, 16>>(args, launch);
    });
  }
};

}  // namespace

void add_lora(Registry& registry) { registry.add_native<LoraShrink, LoraExpand>(kDevice); }

}  // namespace tenon::cuda
