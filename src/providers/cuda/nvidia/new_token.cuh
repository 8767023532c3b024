#pragma once

#include "ops/fused/rope_cache_attention.h"
#include "providers/cuda/head_pairs.cuh"
#include "providers/cuda/nvidia/attention_order.cuh"

// The prologue that rope_cache_attention fuses into decode attention: the norms and RoPE of the new tokens, and their
// write to the KV cache.
namespace tenon::cuda {

/// Of one sequence.
constexpr int kMostNewTokens = 16;
/// A lane holds up to 8 pairs of a head.
constexpr int kHeadDimMultiple = 16;

inline Refusal refusal_for_decoding(const ops::FlashAttnWithKvcache& args) {
  const Problem p = args.problem();
  if (p.dtype == DType::kFloat32) return "is for float16 and bfloat16";
  if (p.num_heads == 0 || p.max_queries == 0) return "needs a query";
  if (p.max_queries > kMostNewTokens) return text("takes at most {} queries of a sequence", kMostNewTokens);
  if (p.head_dim % kHeadDimMultiple != 0) return text("needs heads that are a multiple of {}", kHeadDimMultiple);
  if (p.slopes != nullptr || args.num_splits != 0) return "takes no ALiBi or num_splits";
  if (args.block_table && p.page_size % kPieceKeys != 0) return "needs pages that are a multiple of 16";
  return has_wide_heads(args) ? fits_grid(p) : "needs heads aligned to 16 bytes";
}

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
        normalizes(query_norm != nullptr || key_norm != nullptr || value_norm),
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
  bool normalizes = false;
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

/// Qwen3.5's gate of the output. It has the bits that it gets in prefill, where it is a kernel of its own.
template <class T>
__device__ Pack<T, 2> sigmoid_of(Pack<T, 2> gates) {
#pragma unroll
  for (int j = 0; j < 2; ++j) gates.set(j, 1 / (1 + expf(-gates[j])));
  return gates;
}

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

    __device__ static Words ones() {
      const uint32_t two = pack_pair<T>(1, 1);
      Words words;
#pragma unroll
      for (int i = 0; i < Half::kSize; ++i) words.x.values[i] = words.y.values[i] = two;
      return words;
    }

    __device__ void store(T* head, const PairPlaces& at) const {
      *reinterpret_cast<Half*>(head + at.x) = x;
      *reinterpret_cast<Half*>(head + at.y) = y;
    }

    __device__ void replace_if(bool condition, const Pairs& pairs) {
      Words other;
      memcpy(&other, &pairs, sizeof other);
#pragma unroll
      for (int i = 0; i < Half::kSize; ++i) {
        x.values[i] = condition ? other.x.values[i] : x.values[i];
        y.values[i] = condition ? other.y.values[i] : y.values[i];
      }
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
    /// Where it goes as a query or a key, and as the cache holds it: bytes from the first query, or negative if not.
    int rotated;
    int cached;
    bool is_in_use;  ///< By any lane of the warp.
    bool is_value;
    bool is_normed;
    bool adds_one;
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
    Head head = head_at(first_head());
    head.rotated = pinned(head.rotated), head.cached = pinned(head.cached);
    if (const int token = kThreads - 1 - static_cast<int>(threadIdx.x); token < count()) {
      const int64_t slot = r_.slots[row_of(token)];
      const bool exists = slot >= 0 && slot < int64_t{p_.num_blocks} * p_.page_size;
      tokens_[token].slot = {exists ? static_cast<int>(slot / p_.page_size) : -1,
                             static_cast<int>(slot % p_.page_size)};
    }
    return head;
  }

  __device__ Words load(const Head& head) const {
    return head.source != nullptr ? Words::load(head.source, at_) : Words{};
  }

  /// Normalises and rotates one pass. It selects where it could branch, since every decode waits for it.
  __device__ void make(const Head& head, Words elements) const {
    if (!head.is_in_use) return;
    if (r_.normalizes) {
      Pairs pairs = elements.opened();
      const float scale = pairs.template inverse_rms<kLanes>(r_.inverse_head_dim, r_.epsilon);
      pairs.scale(scale, head.weights.opened(), head.adds_one);
      elements.replace_if(head.is_normed, pairs);
    }
    Pairs turned = elements.opened();
    turned.turn(head.angles);
    elements.replace_if(head.turns, turned);
    if (head.rotated >= 0) elements.store(reinterpret_cast<T*>(base() + head.rotated), at_);
    if (head.cached >= 0) store_as_cached(elements, reinterpret_cast<Cached*>(base() + head.cached), head.is_value);
  }

  __device__ bool has_later_passes() const { return warp_has(first_head() + kHeadsInPass); }

  __device__ void make_later_passes() const {
#pragma unroll 1
    for (int number = first_head() + kHeadsInPass; warp_has(number); number += kHeadsInPass) {
      const Head head = head_at(number);
      make(head, load(head));
    }
  }

  // The operator works in place, so one block calls each of these when all have read. They start at different warps, to
  // run beside each other.

  __device__ void write_queries() const {
    if (r_.positions == nullptr || !is_in_head()) return;
    for (int row = (first_head() + kHeadsInPass * 3 / 4) % kHeadsInPass; row < queries_.count; row += kHeadsInPass) {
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
  __device__ bool warp_has(int number) const { return number - lane_index() / kLanes < queries_.count + 2 * count(); }
  __device__ std::byte* base() const { return reinterpret_cast<std::byte*>(rotated_); }
  __device__ int offset_of(const void* shared) const {
    return static_cast<int>(shared_address(shared) - shared_address(rotated_));
  }
  __device__ int row_of(int token) const { return queries_.index * p_.max_queries + token; }

  __device__ T* query_at(int row) const {
    const QueryRows::Query query = queries_[row];
    return p_.q.at<T>(queries_.index, query.token, query.head);
  }

  __device__ Head head_at(int number) const {
    Head head{};
    const int key = number - queries_.count;
    head.is_in_use = warp_has(number);
    head.is_value = key >= count();
    const Token& token = tokens_[head.is_value ? key - count() : key];
    head.rotated = head.is_value ? -1 : offset_of(key < 0 ? rotated_[number] : token.key);
    head.cached = key >= 0 && key < 2 * count() ? offset_of(token.cached[head.is_value ? 1 : 0]) : -1;
    if (!is_in_head() || key >= 2 * count()) return head;
    if (key >= count()) {
      head.source = r_.value.at<T>(0, row_of(key - count()), queries_.kv_head);
      head.is_normed = r_.value_norm;
      head.weights = Words::ones();
      return head;
    }
    head.source = key < 0 ? query_at(number) : r_.key.at<T>(0, row_of(key), queries_.kv_head);
    if (r_.positions == nullptr) return head;
    const auto* weights = static_cast<const T*>(key < 0 ? r_.query_norm : r_.key_norm);
    head.is_normed = weights != nullptr;
    head.adds_one = r_.adds_one;
    if (head.is_normed) head.weights = Words::load(weights, at_);
    const int64_t position = r_.positions[row_of(key < 0 ? queries_[number].token : key)];
    head.turns = at_.turns && position >= 0 && position < r_.num_positions;
    if (head.turns) head.angles = decltype(head.angles)::load(r_.table + position * r_.table_stride, at_);
    return head;
  }

  __device__ void store_as_cached(const Words& elements, Cached* target, bool is_value) const {
    if constexpr (std::is_same_v<Cached, T>) {
      elements.store(target, at_);
    } else {
      const float descale = (is_value ? p_.v_descale : p_.k_descale).at(queries_.index, queries_.kv_head);
      elements.opened().quantized(descale).store(target, at_);
    }
  }

  const Problem& p_;
  const Rotation& r_;
  QueryRows queries_;
  Rotated* rotated_;
  Token* tokens_;
  /// The lanes past the head hold the padding, as if it were the part that does not turn of a head of kDim.
  PairPlaces at_ =
      is_in_head() ? PairPlaces(first_pair(), p_.head_dim, r_.rotary_dim) : PairPlaces(first_pair(), kDim, p_.head_dim);
};

}  // namespace tenon::cuda
