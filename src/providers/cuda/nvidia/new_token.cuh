#pragma once

#include "ops/fused/rope_cache_attention.h"
#include "providers/cuda/attention.cuh"
#include "providers/cuda/head_pairs.cuh"
#include "providers/cuda/nvidia/mma.cuh"

// The prologue that rope_cache_attention fuses into decode attention: the norms and RoPE of the new tokens, and their
// write to the KV cache.
namespace tenon::cuda {

/// Of one sequence.
constexpr int kMostNewTokens = 16;
/// A lane holds up to 8 pairs of a head.
constexpr int kHeadDimMultiple = 16;

inline Refusal refusal_for_rotation(const ops::RopeCacheAttention& args) {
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
  bool starts_early = false;  ///< All but the new tokens may be read while earlier kernels run.
};

/// A block's queries, which have one sequence and one KV head. Those are numbered by token and then by head, and the
/// block has `count` of them from `first` on.
class QueryRows {
 public:
  struct Query {
    int token;
    int head;
  };

  __device__ QueryRows(int sequence, int own_kv_head, int group_size, int first, int rows)
      : index(sequence), kv_head(own_kv_head), count(rows), heads_(group_size), first_(first) {}

  __device__ Query operator[](int row) const {
    const int i = first_ + row;
    const int token = i < heads_ ? 0 : i / heads_;  // A plain step does not divide.
    return {token, (kv_head - token) * heads_ + i};
  }

  int index;  ///< Of the sequence.
  int kv_head;
  int count;

 private:
  int heads_;
  int first_;
};

/// Cosines or sines, which are aligned only to 16 bytes.
template <int kCount>
struct Angles {
  using Element = float;
  using Four = WidePack<float>;
  static constexpr int kSize = kCount;

  __device__ static Angles load(const float* source) {
    Angles angles;
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) angles.fours[i] = Four::load(source + 4 * i);
    return angles;
  }

  __device__ float operator[](int i) const { return fours[i / 4][i % 4]; }

  Four fours[kSize / 4];
};

/// Makes a block's heads in shared memory: its queries, then the new tokens' keys, then their values. Latency matters
/// here, so a head is spread over many lanes, and the block's kThreads may need several passes. A head that is smaller
/// than kDim is padded with zeros.
template <class T, class Cached, int kDim, int kThreads>
class NewTokens {
 public:
  using P = Pack<T, std::max(kDim / 2 / kWarpSize, 4)>;
  using Pairs = HeadPairs<P>;
  /// A query or a key. The padding puts neighbours in different banks.
  using Rotated = T[kDim + WidePack<T>::kSize];

  struct alignas(kWideBytes) Token {
    Rotated key;
    Cached cached[2][kDim];  ///< The key and the value as the cache holds them.
    Problem::Place slot;     ///< Its block is negative if the token has none.
  };

  /// A lane's pairs, unopened. As HeadPairs, those that may not be loaded would take a register for each element.
  struct Words {
    using Half = Pack<uint32_t, P::kSize / 2>;

    __device__ static Words load(const T* head, const PairPlaces& at) {
      return {*reinterpret_cast<const Half*>(head + at.x), *reinterpret_cast<const Half*>(head + at.y)};
    }

    __device__ Pairs opened() const {
      Pairs pairs;
      memcpy(&pairs, this, sizeof pairs);
      return pairs;
    }

    Half x;
    Half y;
  };

  /// All that a lane needs for a head but its elements, so that under PDL it can be loaded before the wait.
  struct Head {
    const T* source;  ///< Null for a lane that holds only zeros.
    bool has_weights;
    bool turns;
    Words weights;
    HeadPairs<Angles<P::kSize>> angles;
  };

  __device__ NewTokens(const Problem& problem, const Rotation& rotation, const QueryRows& queries, Rotated* rotated,
                       Token* tokens)
      : p_(problem), r_(rotation), queries_(queries), rotated_(rotated), tokens_(tokens) {}

  __device__ int count() const { return r_.positions != nullptr ? p_.max_queries : 0; }
  __device__ const Token& operator[](int token) const { return tokens_[token]; }

  /// Finds the slots, and returns the first pass for `make`.
  __device__ Head prepare() const {
    const Head head = head_at(first_head());
    if (const int token = kThreads - 1 - static_cast<int>(threadIdx.x); token < count()) {
      const int64_t slot = r_.slots[row_of(token)];
      const bool exists = slot >= 0 && slot < int64_t{p_.num_blocks} * p_.page_size;
      tokens_[token].slot = {exists ? static_cast<int>(slot / p_.page_size) : -1,
                             static_cast<int>(slot % p_.page_size)};
    }
    return head;
  }

  /// Loads, normalises and rotates.
  __device__ void make(Head head) const {
    const int heads = queries_.count + 2 * count();
    const int in_warp = lane_index() / kLanes;
    const bool normalizes = r_.query_norm != nullptr || r_.key_norm != nullptr || r_.value_norm;
    Words elements = elements_of(head);
    for (int number = first_head(); number - in_warp < heads;) {
      Pairs pairs = elements.opened();
      const int token = number - queries_.count;
      const bool is_value = token >= count();
      if (normalizes) {
        const float scale = pairs.template inverse_rms<kLanes>(r_.inverse_head_dim, r_.epsilon);
        if (head.has_weights) pairs.scale(scale, head.weights.opened(), r_.adds_one);
        if (is_value && r_.value_norm) pairs.scale(scale);
      }
      if (head.turns) pairs.turn(head.angles);
      if (!is_value) pairs.store(token < 0 ? rotated_[number] : tokens_[token].key, at_);
      if (token >= 0 && number < heads) store_as_cached(pairs, is_value ? token - count() : token, is_value);
      number += kHeadsInPass;
      if (number - in_warp >= heads) break;
      head = head_at(number);
      elements = elements_of(head);
    }
  }

  // The operator works in place, so one block calls each of these when all have read. They start at different warps, to
  // run beside each other.

  __device__ void write_queries() const {
    if (r_.positions == nullptr || !is_in_head()) return;
    for (int row = kHeadsInPass - 1 - first_head(); row < queries_.count; row += kHeadsInPass) {
      Pairs::load(rotated_[row], at_).store(query_at(row), at_);
    }
  }

  __device__ void write_keys_and_values() const {
    if (!is_in_head()) return;
    for (int i = first_head(); i < 2 * count(); i += kHeadsInPass) {
      const int token = i / 2;
      if (i % 2 == 0) Pairs::load(tokens_[token].key, at_).store(r_.key.at<T>(0, row_of(token), queries_.kv_head), at_);
      const Problem::Place slot = tokens_[token].slot;
      if (slot.block < 0) continue;
      HeadPairs<Pack<Cached, P::kSize>>::load(tokens_[token].cached[i % 2], at_)
          .store((i % 2 == 0 ? p_.k : p_.v).template at<Cached>(slot.block, slot.row, queries_.kv_head), at_);
    }
  }

 private:
  static constexpr int kLanes = kDim / 2 / P::kSize;
  static constexpr int kHeadsInPass = kThreads / kLanes;

  __device__ static int first_head() { return static_cast<int>(threadIdx.x / kLanes); }
  __device__ static int first_pair() { return static_cast<int>(threadIdx.x % kLanes) * P::kSize; }
  __device__ bool is_in_head() const { return 2 * first_pair() < p_.head_dim; }
  __device__ int row_of(int token) const { return queries_.index * p_.max_queries + token; }

  __device__ T* query_at(int row) const {
    const QueryRows::Query query = queries_[row];
    return p_.q.at<T>(queries_.index, query.token, query.head);
  }

  __device__ Head head_at(int number) const {
    Head head{};
    const int key = number - queries_.count;
    if (!is_in_head() || key >= 2 * count()) return head;
    if (key >= count()) {
      head.source = r_.value.at<T>(0, row_of(key - count()), queries_.kv_head);
      return head;
    }
    head.source = key < 0 ? query_at(number) : r_.key.at<T>(0, row_of(key), queries_.kv_head);
    if (r_.positions == nullptr) return head;
    const auto* weights = static_cast<const T*>(key < 0 ? r_.query_norm : r_.key_norm);
    head.has_weights = weights != nullptr;
    if (head.has_weights) head.weights = Words::load(weights, at_);
    const int64_t position = r_.positions[row_of(key < 0 ? queries_[number].token : key)];
    head.turns = at_.turns && position >= 0 && position < r_.num_positions;
    if (head.turns) head.angles = decltype(head.angles)::load(r_.table + position * r_.table_stride, at_);
    return head;
  }

  __device__ Words elements_of(const Head& head) const {
    return head.source != nullptr ? Words::load(head.source, at_) : Words{};
  }

  __device__ void store_as_cached(const Pairs& pairs, int token, bool is_value) const {
    Cached* target = tokens_[token].cached[is_value ? 1 : 0];
    if constexpr (std::is_same_v<Cached, T>) {
      pairs.store(target, at_);
    } else {
      const float descale = (is_value ? p_.v_descale : p_.k_descale).at(queries_.index, queries_.kv_head);
      pairs.quantized(descale).store(target, at_);
    }
  }

  const Problem& p_;
  const Rotation& r_;
  const QueryRows& queries_;
  Rotated* rotated_;
  Token* tokens_;
  /// The lanes past the head hold the padding, as if it were the part that does not turn of a head of kDim.
  PairPlaces at_ =
      is_in_head() ? PairPlaces(first_pair(), p_.head_dim, r_.rotary_dim) : PairPlaces(first_pair(), kDim, p_.head_dim);
};

}  // namespace tenon::cuda
