#pragma once

#include "ops/flash_attn_with_kvcache.h"
#include "ops/provider.h"

// The pass that comes before attention when flash_attn_with_kvcache is given k and v, for every device.
namespace tenon::ops {

/// Moves heads: new keys and values into the caches and, with rotary, the queries into `rotated_q`.
struct CacheAppend {
  CacheAppend(const FlashAttnWithKvcache& args, const Tensor& rotated)
      : problem(args.problem()),
        k(args.k),
        v(args.v),
        rotated_q(rotated),
        cos(args.rotary_cos.data()),
        sin(args.rotary_sin.data()),
        cos_stride(args.rotary_cos.strides[0]),
        sin_stride(args.rotary_sin.strides[0]),
        positions(args.rotary_cos.shape[0]),
        query_heads(args.rotary_cos ? args.q.num_rows() : 0),
        key_heads(args.k.num_rows()),
        pairs(static_cast<int>(args.rotary_cos.shape[1])),
        interleaved(args.rotary_interleaved),
        queries_advance(args.queries_advance()) {}

  TENON_HOST_DEVICE int64_t num_heads() const { return query_heads + key_heads; }

  /// Does every `step`th element from `first` on, of one query head or of one key head and its value.
  template <class T>
  TENON_HOST_DEVICE void move_head(int64_t item, int first, int step) const {
    const bool is_query = item >= key_heads;
    if (is_query) item -= key_heads;
    const int heads = is_query ? problem.num_heads : problem.num_kv_heads;
    const int tokens = is_query ? problem.max_queries : problem.appended_keys;
    const int64_t head = item % heads;
    const int64_t token = item / heads % tokens;
    const auto index = static_cast<int>(item / heads / tokens);
    const int64_t position = problem.cache_seqlens[index] + (is_query && !queries_advance ? 0 : token);
    if (is_query) {
      return rotate(rotated_q.at<T>(index, token, head), problem.q.at<T>(index, token, head), position, first, step);
    }
    if (position < 0 || position >= problem.key_rows) return;
    // Reading keeps a bad block inside the cache. Writing there would spoil another sequence.
    int block = problem.cache_batch_idx != nullptr ? problem.cache_batch_idx[index] : index;
    if (problem.block_table != nullptr) {
      block = problem.block_table[index * problem.table_stride + position / problem.page_size];
    }
    if (block < 0 || block >= problem.num_blocks) return;
    const int64_t row = position % problem.page_size;
    rotate(problem.k.at<T>(block, row, head), k.at<T>(index, token, head), position, first, step);
    for (int d = first; d < problem.head_dim; d += step) {
      problem.v.at<T>(block, row, head)[d] = v.at<T>(index, token, head)[d];
    }
  }

  /// Copies what lies beyond the rotated span, or everything if the position is outside the tables.
  template <class T>
  TENON_HOST_DEVICE void rotate(T* target, const T* source, int64_t position, int first, int step) const {
    const int count = position >= 0 && position < positions ? pairs : 0;
    for (int i = first; i < count; i += step) {
      const int x_at = interleaved ? 2 * i : i;
      const int y_at = x_at + (interleaved ? 1 : pairs);
      const auto x = static_cast<float>(source[x_at]);
      const auto y = static_cast<float>(source[y_at]);
      const auto c = static_cast<float>(static_cast<const T*>(cos)[position * cos_stride + i]);
      const auto s = static_cast<float>(static_cast<const T*>(sin)[position * sin_stride + i]);
      target[x_at] = static_cast<T>(x * c - y * s);
      target[y_at] = static_cast<T>(y * c + x * s);
    }
    for (int d = 2 * count + first; d < problem.head_dim; d += step) target[d] = source[d];
  }

  AttentionProblem problem;
  Heads k;
  Heads v;
  Heads rotated_q;
  const void* cos;
  const void* sin;
  int64_t cos_stride;
  int64_t sin_stride;
  int64_t positions;
  int64_t query_heads;
  int64_t key_heads;
  int pairs;
  bool interleaved;
  bool queries_advance;
};

/// An attention kernel, with the device's `kAppend` before it where a call needs that.
template <class Attention, void (*kAppend)(const CacheAppend&, const Launch&)>
class AfterAppend : public Attention {
 public:
  explicit AfterAppend(const FlashAttnWithKvcache& args)
      : Attention(prepare(args)), rotated_offset_(round_up(this->workspace_bytes, Buffer::kAlignment)) {
    if (args.rotary_cos) this->workspace_bytes = rotated_offset_ + args.q.bytes();
  }

  void run(const FlashAttnWithKvcache& args, const Launch& launch) const {
    if (!args.k) return Attention::run(args, launch);
    FlashAttnWithKvcache attention = args;
    if (args.rotary_cos) {
      attention.q = Tensor::contiguous(*args.q.device, launch.workspace + rotated_offset_, args.q.dtype, args.q.shape);
    }
    kAppend(CacheAppend(args, attention.q), launch);
    Attention::run(attention, launch);
  }

 private:
  static Attention prepare([[maybe_unused]] const FlashAttnWithKvcache& args) {
    if constexpr (std::is_default_constructible_v<Attention>) {
      return Attention();
    } else {
      return Attention(args);
    }
  }

  int64_t rotated_offset_;
};

}  // namespace tenon::ops
