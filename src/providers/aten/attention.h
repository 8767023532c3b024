#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "providers/aten/bridge.h"

// scaled_dot_product_attention takes one length for a batch, so each sequence is a call, and lengths are read on the
// host.
namespace tenon::aten {

inline const char* attention_supports(const Arguments& a) {
  if (a.real("softcap") > 0) return "has no softcap";
  return a.has("softmax_lse") ? "does not return the log-sum-exp" : nullptr;
}

inline const char* kvcache_supports(const Arguments& a) {
  return a.has("k") ? "does not append to the cache" : attention_supports(a);
}

inline std::vector<int64_t> on_host(const at::Tensor& integers) {
  const at::Tensor host = integers.to(at::kCPU, at::kLong).contiguous();
  return {host.data_ptr<int64_t>(), host.data_ptr<int64_t>() + host.numel()};
}

/// The first `length` rows of a sequence in a paged cache.
inline at::Tensor gather_pages(const at::Tensor& cache, const at::Tensor& pages, int64_t length) {
  const at::Tensor used = pages.narrow(0, 0, (length + cache.size(1) - 1) / cache.size(1));
  return cache.index_select(0, safe_index(used, cache.size(0))).flatten(0, 1).narrow(0, 0, length);
}

/// One sequence. Each tensor is [rows, heads, size].
inline void attend(const Arguments& a, int64_t sequence, const at::Tensor& out, const at::Tensor& q,
                   const at::Tensor& k, const at::Tensor& v) {
  const int64_t queries = q.size(0);
  const int64_t keys = k.size(0);
  if (queries == 0 || keys == 0) {
    out.zero_();
    return;
  }
  const int64_t left = a.integer("window_size", 0);
  const int64_t right = a.flag("causal") ? 0 : a.integer("window_size", 1);
  const bool is_plain = left < 0 && !a.has("alibi_slopes");
  const bool sees_all = is_plain && (right < 0 || queries == 1);
  const bool is_triangle = is_plain && right == 0 && queries == keys;
  std::optional<at::Tensor> mask;
  at::Tensor hidden;
  if (!sees_all && !is_triangle) {
    const at::TensorOptions integers = q.options().dtype(at::kLong);
    const at::Tensor ahead = at::arange(keys, integers).sub(at::arange(keys - queries, keys, integers).unsqueeze(1));
    hidden = ahead.lt(left < 0 ? -keys : -left).logical_or(ahead.gt(right < 0 ? keys + queries : right));
    mask = hidden.logical_not();
    if (a.has("alibi_slopes")) {
      const at::Tensor slopes = a["alibi_slopes"].dim() == 2 ? a["alibi_slopes"][sequence] : a["alibi_slopes"];
      mask = ahead.abs().mul(slopes.neg().view({1, -1, 1, 1})).masked_fill(hidden, -INFINITY);
    }
  }
  // A mask of scores must have the dtype of the queries, and half a float would blur it.
  const at::ScalarType dtype = a.has("alibi_slopes") ? at::kFloat : q.scalar_type();
  const auto by_head = [&](const at::Tensor& rows) { return aligned(rows.to(dtype)).transpose(0, 1).unsqueeze(0); };
  const auto scale = a.has("softmax_scale") ? std::optional(a.real("softmax_scale")) : std::nullopt;
  const at::Tensor result = at::scaled_dot_product_attention(by_head(q), by_head(k), by_head(v), mask, 0,
                                                             is_triangle && !sees_all, scale, /*enable_gqa=*/true);
  out.copy_(result[0].transpose(0, 1));
  if (hidden.defined()) out.masked_fill_(hidden.all(1).view({-1, 1, 1}), 0);
}

inline void flash_attn_varlen_func(const Arguments& a) {
  const std::vector<int64_t> query_starts = on_host(a["cu_seqlens_q"]);
  const std::vector<int64_t> key_starts = on_host(a["cu_seqlens_k"]);
  for (int64_t b = 0; b + 1 < std::ssize(query_starts); ++b) {
    const auto queries = [&](const char* name) {
      return a[name].narrow(0, query_starts[b], query_starts[b + 1] - query_starts[b]);
    };
    const auto keys = [&](const char* name) {
      const int64_t length = key_starts[b + 1] - key_starts[b];
      if (a.has("block_table")) return gather_pages(a[name], a["block_table"][b], length);
      return a[name].narrow(0, key_starts[b], length);
    };
    attend(a, b, queries("out"), queries("q"), keys("k"), keys("v"));
  }
}

inline void flash_attn_with_kvcache(const Arguments& a) {
  const auto numbers = [&](const char* name) { return a.has(name) ? on_host(a[name]) : std::vector<int64_t>(); };
  const std::vector<int64_t> ends = numbers("cache_seqlens");
  const std::vector<int64_t> starts = numbers("cache_leftpad");
  const std::vector<int64_t> caches = numbers("cache_batch_idx");
  const at::Tensor table = a["block_table"];
  const int64_t capacity = a["k_cache"].size(1) * (table.defined() ? table.size(1) : 1);
  for (int64_t b = 0; b < a["q"].size(0); ++b) {
    const auto keys = [&](const char* name) {
      const int64_t end = ends.empty() ? capacity : ends[b];
      if (table.defined()) return gather_pages(a[name], table[b], end);
      return a[name][caches.empty() ? b : caches[b]].slice(0, starts.empty() ? 0 : starts[b], end);
    };
    attend(a, b, a["out"][b], a["q"][b], keys("k_cache"), keys("v_cache"));
  }
}

}  // namespace tenon::aten
