#pragma once

#include "ops/fused/rope_cache_attention.h"
#include "providers/cuda/attention.cuh"
#include "providers/cuda/head_pairs.cuh"

// The prologue that rope_cache_attention fuses into decode attention: the norms and RoPE of the new token, and its
// write to the KV cache.
namespace tenon::cuda {

/// The most queries of one KV head that a block takes.
constexpr int kGroup = 8;
/// A lane holds 8 pairs of a head.
constexpr int kHeadDimMultiple = 16;

inline Refusal refusal_for_rotation(const ops::RopeCacheAttention& args) {
  if (args.query.shape[1] > kGroup * args.key.shape[1]) return text("takes at most {} heads for each KV head", kGroup);
  if (args.cos_sin_cache.dtype != DType::kFloat32) return "needs a float32 table";
  if (args.key.shape[2] % kHeadDimMultiple != 0 || args.cos_sin_cache.shape[1] % kHeadDimMultiple != 0) {
    return text("needs heads and a table whose widths are multiples of {}", kHeadDimMultiple);
  }
  if (args.slot_mapping.numel() != args.key.shape[0]) return "needs a slot for every token";
  if (args.gate && args.gate.numel() != args.out.numel()) return "needs a gate for every element";
  return have_wide_rows(args.key, args.value, args.query_norm_weight, args.key_norm_weight, args.cos_sin_cache,
                        args.gate)
             ? Refusal()
             : "needs heads aligned to 16 bytes";
}

/// What rope_cache_attention adds to attention. `positions` is null for attention alone.
struct Rotation {
  Rotation() = default;
  explicit Rotation(const ops::RopeCacheAttention& args)
      : key(args.key),
        value(args.value),
        query_norm(args.query_norm_weight.data()),
        key_norm(args.key_norm_weight.data()),
        positions(args.positions.data<int64_t>()),
        slots(args.slot_mapping.data<int64_t>()),
        table(args.cos_sin_cache.data<float>()),
        table_stride(args.cos_sin_cache.strides[0]),
        num_positions(args.cos_sin_cache.shape[0]),
        rotary_dim(static_cast<int>(args.cos_sin_cache.shape[1])),
        inverse_head_dim(1 / static_cast<float>(args.key.shape[2])),
        epsilon(static_cast<float>(args.epsilon)),
        adds_one(args.gemma_norm),
        value_norm(args.value_norm),
        starts_early(are_immutable(args.query_norm_weight, args.key_norm_weight, args.positions, args.cos_sin_cache,
                                   args.slot_mapping, args.cache_seqlens, args.block_table)) {
    if (args.gate) gate = ops::Heads(args.gate);
  }

  template <class... Tensors>
  static bool are_immutable(const Tensors&... tensors) {
    return ((!tensors || tensors.immutable) && ...);
  }

  ops::Heads key{Tensor::contiguous(gpu_device(), nullptr, DType::kFloat16, {0, 0, 0})};
  ops::Heads value = key;
  ops::Heads gate{Tensor::contiguous(gpu_device(), nullptr, DType::kFloat16, {0, 0, 0})};
  const void* query_norm = nullptr;
  const void* key_norm = nullptr;
  const int64_t* positions = nullptr;
  const int64_t* slots = nullptr;
  const float* table = nullptr;
  int64_t table_stride = 0;
  int64_t num_positions = 0;
  int rotary_dim = 0;
  float inverse_head_dim = 0;
  float epsilon = 0;
  bool adds_one = false;
  bool value_norm = false;
  bool starts_early = false;  ///< All but the new token may be read while earlier kernels run.
};

/// The queries of one sequence and KV head, numbered by token and then by head. There are at most kGroup.
class QueryGroup {
 public:
  struct Query {
    int token;
    int head;
  };

  __device__ QueryGroup(const Problem& p, int sequence, int own_kv_head)
      : index(sequence), kv_head(own_kv_head), count(p.max_queries * p.group_size()), heads_(p.group_size()) {}

  __device__ Query operator[](int i) const {
    const int token = i < heads_ ? 0 : i / heads_;  // A plain step does not divide.
    return {token, (kv_head - token) * heads_ + i};
  }

  int index;  ///< Of the sequence.
  int kv_head;
  int count;

 private:
  int heads_;
};

/// Makes the new token's heads for one KV head: kGroup queries, then the key, then the value. The block's first
/// kThreads threads take them in a few rounds. A head that is smaller than kDim is padded with zeros.
template <class T, class Cached, int kDim>
class NewToken {
 public:
  using P = WidePack<T>;
  static constexpr int kThreads = kDim <= 128 ? 96 : 128;

  struct alignas(kWideBytes) Shared {
    T heads[kGroup + 1][kDim + P::kSize];  ///< The queries and the key. The padding puts them in different banks.
    Cached cached[2][kDim];                ///< The key and the value as the cache holds them.
  };

  /// Loads the norm weights, angles and slot, which under PDL need no wait for the previous kernel.
  __device__ NewToken(const Problem& problem, const Rotation& rotation, const QueryGroup& queries)
      : p_(problem), r_(rotation), queries_(queries) {
    for_each_head([&](int round, int head) { rows_[round] = row_of(head); });
    if (r_.positions == nullptr) return;
    const int64_t slot = r_.slots[queries_.index];
    if (slot >= 0 && slot < int64_t{p_.num_blocks} * p_.page_size) {
      slot_ = {static_cast<int>(slot / p_.page_size), static_cast<int>(slot % p_.page_size)};
    }
    if (!is_in_head()) return;
    for_each_head([&](int round, int head) {
      if (const T* weight = weight_of(head)) weights_[round] = Pairs::load(weight, places());
    });
    const int64_t position = r_.positions[queries_.index];
    turns_ = places().turns && position >= 0 && position < r_.num_positions;
    if (turns_) angles_ = HeadPairs<Angles>::load(r_.table + position * r_.table_stride, places());
  }

  __device__ bool has_slot() const { return slot_.block >= 0; }

  /// Loads, normalises and rotates. The group's missing queries become zeros.
  __device__ void make(Shared& shared) const {
    const PairPlaces at = places();
    Pairs all[kRounds]{};
    for_each_head([&](int round, int) {
      if (rows_[round] != nullptr && is_in_head()) all[round] = Pairs::load(rows_[round], at);
    });
    for_each_head([&](int round, int head) {
      Pairs& pairs = all[round];
      const float scale = pairs.template inverse_rms<kLanes>(r_.inverse_head_dim, r_.epsilon);
      if (rows_[round] != nullptr && is_in_head()) {
        if (weight_of(head) != nullptr) pairs.scale(scale, weights_[round], r_.adds_one);
        if (head == kValue && r_.value_norm) pairs.scale(scale);
        if (head != kValue && turns_) pairs.turn(angles_);
      }
      if (head <= kKey) pairs.store(shared.heads[head], at);
      if (head != kKey && head != kValue) return;
      if constexpr (std::is_same_v<Cached, T>) {
        pairs.store(shared.cached[head - kKey], at);
      } else if (has_slot()) {
        const float descale = (head == kKey ? p_.k_descale : p_.v_descale).at(queries_.index, queries_.kv_head);
        pairs.quantized(descale).store(shared.cached[head - kKey], at);
      }
    });
  }

  /// The operator works in place, so one block calls this when all have read.
  __device__ void write_back(const Shared& shared) const {
    if (r_.positions == nullptr || !is_in_head()) return;
    const PairPlaces at = places();
    for_each_head([&](int, int head) {
      if (T* row = row_of(head); row != nullptr && head <= kKey) Pairs::load(shared.heads[head], at).store(row, at);
      if (!has_slot() || (head != kKey && head != kValue)) return;
      Cached* cached = (head == kKey ? p_.k : p_.v).template at<Cached>(slot_.block, slot_.row, queries_.kv_head);
      HeadPairs<Pack<Cached, P::kSize>>::load(shared.cached[head - kKey], at).store(cached, at);
    });
  }

 private:
  using Pairs = HeadPairs<P>;
  static constexpr int kKey = kGroup;
  static constexpr int kValue = kGroup + 1;
  static constexpr int kLanes = kDim / 2 / P::kSize;
  static constexpr int kHeadsInRound = kThreads / kLanes;
  static constexpr int kRounds = kValue / kHeadsInRound + 1;

  /// Eight floats that are aligned only to 16 bytes.
  struct Angles {
    using Element = float;
    using Four = WidePack<float>;
    static constexpr int kSize = 2 * Four::kSize;

    __device__ static Angles load(const float* source) { return {{Four::load(source), Four::load(source + 4)}}; }
    __device__ float operator[](int i) const { return fours[i / 4][i % 4]; }

    Four fours[2];
  };

  /// Calls `visit(round, head)` in whole warps. The last round may go past the value.
  template <class Visit>
  __device__ static void for_each_head(const Visit& visit) {
    if (threadIdx.x >= kThreads) return;
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      visit(round, round * kHeadsInRound + static_cast<int>(threadIdx.x) / kLanes);
  }

  __device__ static int first_pair() { return static_cast<int>(threadIdx.x) % kLanes * P::kSize; }
  __device__ bool is_in_head() const { return first_pair() < p_.head_dim / 2; }

  /// The lanes past the head hold the padding, as if it were the part that does not turn of a head of kDim.
  __device__ PairPlaces places() const {
    return is_in_head() ? PairPlaces(first_pair(), p_.head_dim, r_.rotary_dim)
                        : PairPlaces(first_pair(), kDim, p_.head_dim);
  }

  __device__ T* row_of(int head) const {
    if (head < queries_.count) return p_.q.at<T>(queries_.index, queries_[head].token, queries_[head].head);
    if (r_.positions == nullptr || (head != kKey && head != kValue)) return nullptr;
    return (head == kKey ? r_.key : r_.value).template at<T>(0, queries_.index, queries_.kv_head);
  }

  __device__ const T* weight_of(int head) const {
    return static_cast<const T*>(head < kKey ? r_.query_norm : head == kKey ? r_.key_norm : nullptr);
  }

  const Problem& p_;
  const Rotation& r_;
  const QueryGroup& queries_;
  Problem::Place slot_ = {-1, 0};
  bool turns_ = false;
  const T* rows_[kRounds]{};
  Pairs weights_[kRounds]{};
  HeadPairs<Angles> angles_{};
};

}  // namespace tenon::cuda
