#include <numeric>

#include "conformance/operands.h"
#include "ops/flash_attn_varlen_func.h"
#include "ops/fused/rope_cache_attention.h"

namespace tenon::conformance {
namespace {

using enum DType;
using Lengths = std::vector<double>;

// A tiled softmax rounds its exponentials against a running maximum, the reference against the final one.
constexpr double kAllowance = 2;

struct AttentionSetup {
  std::string name;
  Lengths keys;
  Lengths queries;  ///< With a cache, every sequence takes the first.
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t head_dim = 64;
  int64_t page = 0;  ///< 0 is unpaged.
  bool causal = true;
  ops::Window window = {-1, -1};
  double softcap = 0;
  bool alibi = false;
  bool lse = false;
  std::optional<double> scale;
  int64_t splits = 0;
  bool float8 = false;
  // Of rope_cache_attention.
  int64_t rotary_dim = 0;  ///< 0 is the whole head.
  bool gemma_norm = false;
  bool value_norm = false;
  bool keys_are_values = false;
  bool gated = false;
};

std::vector<AttentionSetup> setups() {
  return {
      {.name = "page edges", .keys = {15, 16, 17, 64, 65}, .queries = {1, 16, 17, 2, 65}, .page = 16},
      {.name = "pages of 48", .keys = {200, 97}, .queries = {1, 70}, .head_dim = 128, .page = 48, .lse = true},
      {.name = "pages of 256", .keys = {300}, .queries = {3}, .heads = 9, .kv_heads = 3, .page = 256},
      {.name = "pages of 5", .keys = {23}, .queries = {4}, .page = 5},
      {.name = "long", .keys = {1100, 40}, .queries = {1, 1}, .heads = 2, .kv_heads = 1, .head_dim = 32, .page = 16},
      {.name = "three splits", .keys = {450, 3}, .queries = {2, 1}, .page = 32, .lse = true, .splits = 3},
      {.name = "no keys", .keys = {0, 70, 0}, .queries = {1, 0, 3}, .page = 16, .lse = true},
      {.name = "no keys, not causal", .keys = {0}, .queries = {1}, .causal = false, .lse = true},
      {.name = "more queries than keys", .keys = {3, 70}, .queries = {7, 75}, .head_dim = 16, .lse = true},
      {.name = "not causal", .keys = {130, 9}, .queries = {5, 20}, .head_dim = 96, .causal = false, .scale = 0.05},
      {.name = "wide group", .keys = {70}, .queries = {5}, .heads = 20, .kv_heads = 1, .head_dim = 8, .page = 16},
      {.name = "odd heads", .keys = {70}, .queries = {9}, .heads = 1, .kv_heads = 1, .head_dim = 21},
      {.name = "heads of 256", .keys = {67}, .queries = {3}, .heads = 2, .head_dim = 256, .page = 16},
      {.name = "heads of 512",
       .keys = {300, 2},
       .queries = {3, 2},
       .heads = 2,
       .kv_heads = 1,
       .head_dim = 512,
       .page = 16,
       .softcap = 3,
       .lse = true,
       .splits = 2},
      {.name = "heads of 512, many queries",
       .keys = {40},
       .queries = {35},
       .heads = 2,
       .kv_heads = 1,
       .head_dim = 512,
       .scale = 0.02},
      {.name = "heads of 264", .keys = {20}, .queries = {2}, .heads = 1, .kv_heads = 1, .head_dim = 264, .page = 16},
      {.name = "sliding window",
       .keys = {260, 20},
       .queries = {70, 20},
       .head_dim = 16,
       .page = 16,
       .window = {40, -1}},
      {.name = "long window",
       .keys = {420},
       .queries = {140},
       .heads = 2,
       .head_dim = 8,
       .page = 128,
       .window = {270, -1}},
      {.name = "more blocks of rows than a GPU runs at once",
       .keys = {20, 140, 9, 12, 3},
       .queries = {1, 3, 9, 12, 0},
       .heads = 48,
       .kv_heads = 48,
       .head_dim = 8,
       .page = 16},
      {.name = "two-sided window", .keys = {150}, .queries = {90}, .head_dim = 16, .causal = false, .window = {3, 70}},
      {.name = "softcap", .keys = {80}, .queries = {6}, .softcap = 1.5, .lse = true},
      {.name = "alibi", .keys = {80, 33}, .queries = {6, 1}, .causal = false, .alibi = true, .lse = true},
      {.name = "uneven decodes",
       .keys = {900, 1, 0, 420},
       .queries = {1, 1, 1, 1},
       .heads = 7,
       .kv_heads = 1,
       .page = 16,
       .window = {700, -1},
       .lse = true},
      {.name = "an unpaged decode", .keys = {70}, .queries = {1}, .heads = 8, .kv_heads = 1, .head_dim = 128},
      {.name = "float8", .keys = {150, 17, 0}, .queries = {1, 17, 1}, .page = 16, .lse = true, .float8 = true},
      {.name = "float8 in splits",
       .keys = {450},
       .queries = {2},
       .head_dim = 96,
       .page = 32,
       .splits = 3,
       .float8 = true},
      {.name = "float8, odd heads", .keys = {70, 9}, .queries = {9, 2}, .head_dim = 21, .softcap = 1.5, .float8 = true},
      {.name = "float8, heads of 512",
       .keys = {20},
       .queries = {12},
       .heads = 2,
       .kv_heads = 1,
       .head_dim = 512,
       .page = 16,
       .float8 = true},
      {.name = "a prompt with heads of 256",
       .keys = {150, 40},
       .queries = {70, 40},
       .heads = 3,
       .kv_heads = 1,
       .head_dim = 256,
       .page = 16,
       .window = {100, -1},
       .lse = true},
      {.name = "a capped prompt with heads of 192",
       .keys = {135},
       .queries = {35},
       .heads = 2,
       .kv_heads = 1,
       .head_dim = 192,
       .softcap = 2},
      {.name = "a prompt with heads of 512",
       .keys = {100},
       .queries = {14},
       .heads = 5,
       .kv_heads = 1,
       .head_dim = 512,
       .page = 48,
       .lse = true},
      {.name = "more large heads than a GPU runs at once",
       .keys = {3, 70, 2, 5, 1, 4},
       .queries = {2, 1, 1, 0, 1, 2},
       .heads = 28,
       .kv_heads = 28,
       .head_dim = 136},
      {.name = "decodes with heads of 256",
       .keys = {400, 0, 33},
       .queries = {1, 1, 1},
       .heads = 6,
       .kv_heads = 1,
       .head_dim = 256,
       .page = 16,
       .softcap = 2,
       .lse = true},
      {.name = "decodes with heads of 400",
       .keys = {290, 5, 17},
       .queries = {1, 1, 1},
       .heads = 2,
       .kv_heads = 1,
       .head_dim = 400,
       .page = 16},
      {.name = "decodes of a wide group",
       .keys = {600, 20, 1},
       .queries = {1, 1, 1},
       .heads = 24,
       .head_dim = 80,
       .page = 16},
      {.name = "drafts",
       .keys = {610, 5, 18},
       .queries = {5, 5, 5},
       .heads = 6,
       .head_dim = 128,
       .page = 16,
       .window = {590, -1},
       .lse = true},
      {.name = "few drafts",
       .keys = {530, 3, 18},
       .queries = {4, 4, 4},
       .head_dim = 80,
       .page = 16,
       .window = {515, -1},
       .lse = true},
      {.name = "a long decode with heads of 256",
       .keys = {1300},
       .queries = {1},
       .heads = 1,
       .kv_heads = 1,
       .head_dim = 256,
       .page = 1024},
      {.name = "three spans",
       .keys = {4100, 2050},
       .queries = {6, 4},
       .heads = 1,
       .kv_heads = 1,
       .page = 16,
       .lse = true},
      {.name = "a float8 prompt",
       .keys = {420, 70},
       .queries = {45, 3},
       .heads = 3,
       .kv_heads = 1,
       .head_dim = 128,
       .page = 48,
       .float8 = true},
      {.name = "float8, more tasks than a GPU runs at once",
       .keys = {3, 140, 2, 5, 1, 4},
       .queries = {2, 1, 1, 0, 1, 2},
       .heads = 28,
       .kv_heads = 28,
       .head_dim = 16,
       .float8 = true},
      {.name = "float8 decodes",
       .keys = {1200, 1, 30},
       .queries = {1, 1, 1},
       .head_dim = 128,
       .page = 16,
       .float8 = true},
      {.name = "float8, heads of 256",
       .keys = {210},
       .queries = {9},
       .heads = 2,
       .kv_heads = 1,
       .head_dim = 256,
       .page = 16,
       .float8 = true},
      // Within what the linked libraries take: heads of 128, and pages of 256.
      {.name = "a padded step", .keys = {300, 1, 256, 0}, .queries = {1, 1, 0, 0}, .head_dim = 128, .page = 256},
      {.name = "a chunk", .keys = {270, 5}, .queries = {18, 5}, .heads = 2, .head_dim = 128, .page = 256},
      {.name = "a paged window", .keys = {290}, .queries = {3}, .head_dim = 128, .page = 256, .window = {40, -1}},
      {.name = "every option",
       .keys = {2, 70},
       .queries = {5, 3},
       .head_dim = 128,
       .causal = false,
       .window = {30, 1},
       .softcap = 1.5,
       .alibi = true,
       .lse = true,
       .scale = 0.05},
  };
}

int64_t longest(const Lengths& lengths) { return static_cast<int64_t>(std::ranges::max(lengths)); }

Tensor prefix_sums(Operands& o, const Lengths& lengths) {
  Lengths sums = {0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(sums));
  return o.list(kInt32, sums);
}

Tensor slopes(Operands& o, const AttentionSetup& s) {
  return s.alibi ? o.filled(o.blank(kFloat32, {std::ssize(s.keys), s.heads}), 0.05) : Tensor();
}

Tensor blank_cache(Operands& o, const AttentionSetup& s, const Dims& shape) {
  return o.blank(s.float8 ? kFloat8E4M3 : o.dtype(), shape);
}

Tensor descales(Operands& o, const AttentionSetup& s) {
  return s.float8 ? o.filled(o.blank(kFloat32, {std::ssize(s.keys), s.kv_heads})) : Tensor();
}

struct Cache {
  Tensor keys;
  Tensor values;
  Tensor table;
};

/// Only the rows in use are filled. The rest stay NaN, which must not reach the output.
Cache make_cache(Operands& o, const AttentionSetup& s) {
  const int64_t batch = std::ssize(s.keys);
  const int64_t rows = s.page > 0 ? s.page : longest(s.keys) + 3;
  const int64_t pages = s.page > 0 ? longest(s.keys) / s.page + 2 : 1;
  Cache cache{blank_cache(o, s, {batch * pages, rows, s.kv_heads, s.head_dim}),
              blank_cache(o, s, {batch * pages, rows, s.kv_heads, s.head_dim})};
  if (s.page > 0) cache.table = o.list(kInt32, o.shuffled(batch * pages)).view({batch, pages});
  for (int64_t b = 0; b < batch; ++b) {
    for (int64_t j = 0; j < static_cast<int64_t>(s.keys[b]); ++j) {
      for (const Tensor& part : {cache.keys, cache.values}) {
        o.filled(s.page > 0 ? ops::paged_row("", part, cache.table, b, j) : part.select(0, b).select(0, j));
      }
    }
  }
  return cache;
}

Call varlen(Operands& o, const AttentionSetup& s) {
  // Two more rows than the sequences cover, as in a padded step.
  const auto tokens = static_cast<int64_t>(std::reduce(s.queries.begin(), s.queries.end())) + 2;
  const Dims packed = {static_cast<int64_t>(std::reduce(s.keys.begin(), s.keys.end())), s.kv_heads, s.head_dim};
  const Cache cache =
      s.page > 0 ? make_cache(o, s) : Cache{o.filled(blank_cache(o, s, packed)), o.filled(blank_cache(o, s, packed))};
  return ops::FlashAttnVarlenFunc{.q = o.normal({tokens, s.heads, s.head_dim}),
                                  .k = cache.keys,
                                  .v = cache.values,
                                  .cu_seqlens_q = prefix_sums(o, s.queries),
                                  .cu_seqlens_k = prefix_sums(o, s.keys),
                                  .max_seqlen_q = longest(s.queries) + 50,
                                  .max_seqlen_k = longest(s.keys) + 50,
                                  .softmax_scale = s.scale,
                                  .causal = s.causal,
                                  .window_size = s.window,
                                  .softcap = s.softcap,
                                  .alibi_slopes = slopes(o, s),
                                  .return_attn_probs = s.lse,
                                  .block_table = cache.table,
                                  .out = o.blank({tokens, s.heads, s.head_dim}),
                                  .softmax_lse = s.lse ? o.dense_blank(kFloat32, {s.heads, tokens}) : Tensor(),
                                  .k_descale = descales(o, s),
                                  .v_descale = descales(o, s)};
}

ops::FlashAttnWithKvcache with_cache(Operands& o, const AttentionSetup& s) {
  const Dims shape = {std::ssize(s.keys), static_cast<int64_t>(s.queries[0]), s.heads, s.head_dim};
  const Cache cache = make_cache(o, s);
  return {.q = o.normal(shape),
          .k_cache = cache.keys,
          .v_cache = cache.values,
          .cache_seqlens = o.list(kInt32, s.keys),
          .block_table = cache.table,
          .softmax_scale = s.scale,
          .causal = s.causal,
          .window_size = s.window,
          .softcap = s.softcap,
          .alibi_slopes = slopes(o, s),
          .num_splits = s.splits,
          .return_softmax_lse = s.lse,
          .out = o.blank(shape),
          .softmax_lse = s.lse ? o.dense_blank(kFloat32, {shape[0], s.heads, shape[1]}) : Tensor(),
          .k_descale = descales(o, s),
          .v_descale = descales(o, s)};
}

/// `s.keys` counts the rows before the new ones, whose places in the cache start as NaN.
ops::FlashAttnWithKvcache appending(Operands& o, const AttentionSetup& s, int64_t new_rows, int64_t pairs) {
  ops::FlashAttnWithKvcache op = with_cache(o, s);
  op.k = o.normal({std::ssize(s.keys), new_rows, s.kv_heads, s.head_dim});
  op.v = o.normal(op.k.shape);
  if (pairs == 0) return op;
  op.rotary_cos = o.normal({op.capacity() + 2, pairs}, 0.7);
  op.rotary_sin = o.normal(op.rotary_cos.shape, 0.7);
  return op;
}

void add_appending(std::vector<Case>& cases) {
  for (const AttentionSetup& setup : std::vector<AttentionSetup>{
           {.name = "across pages", .keys = {15, 0, 64}, .queries = {3}, .page = 16, .lse = true},
           {.name = "in splits", .keys = {200, 3}, .queries = {1}, .head_dim = 128, .page = 32, .splits = 3},
           {.name = "to pages of 256", .keys = {255}, .queries = {2}, .heads = 2, .head_dim = 128, .page = 256},
           {.name = "not causal", .keys = {20, 7}, .queries = {3}, .head_dim = 32, .causal = false},
           {.name = "windowed", .keys = {40}, .queries = {2}, .head_dim = 21, .causal = false, .window = {9, -1}}}) {
    for (const int64_t pairs : {int64_t{0}, int64_t{8}, setup.head_dim / 2}) {
      cases.push_back({text("appending {}, {} pairs", setup.name, pairs),
                       [=](Operands& o) {
                         ops::FlashAttnWithKvcache op =
                             appending(o, setup, static_cast<int64_t>(setup.queries[0]), pairs);
                         op.rotary_interleaved = pairs == 8;
                         return op;
                       },
                       kAllowance});
    }
  }
  for (const int64_t new_rows : {0, 3}) {
    cases.push_back({text("appending {} to chosen caches, padded on the left", new_rows),
                     [=](Operands& o) {
                       ops::FlashAttnWithKvcache op = appending(o, {.keys = {30, 30}, .queries = {2}}, new_rows, 16);
                       op.cache_batch_idx = o.list(kInt32, {1, 0});
                       op.cache_leftpad = o.list(kInt32, {7, 0});
                       return op;
                     },
                     kAllowance});
  }
}

/// A sequence with no keys is padding, and has no slot.
ops::RopeCacheAttention decoding(Operands& o, const AttentionSetup& s, bool normalizes) {
  constexpr int64_t kPositions = 8;
  const int64_t tokens_each = s.queries.empty() ? 1 : static_cast<int64_t>(s.queries[0]);
  const int64_t tokens = std::ssize(s.keys) * tokens_each;
  const Cache cache = make_cache(o, s);
  Lengths slots(tokens, -1);
  Lengths positions(tokens);
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t b = token / tokens_each;
    const int64_t row = static_cast<int64_t>(s.keys[b]) - tokens_each + token % tokens_each;
    if (row < 0) continue;
    slots[token] = static_cast<double>(get_int(cache.table.row(b), row / s.page) * s.page + row % s.page);
    positions[token] = static_cast<double>(row % kPositions);
  }
  const Tensor qkv = o.normal({tokens, s.heads + 2 * s.kv_heads, s.head_dim});
  const auto weight = [&] { return normalizes ? o.normal({s.head_dim}) : Tensor(); };
  ops::RopeCacheAttention op{
      qkv.narrow(1, 0, s.heads),
      qkv.narrow(1, s.heads, s.kv_heads),
      qkv.narrow(1, s.heads + s.kv_heads, s.kv_heads),
      weight(),
      weight(),
      1e-6,
      o.list(kInt64, positions),
      o.filled(o.blank(kFloat32, {kPositions, s.rotary_dim > 0 ? s.rotary_dim : s.head_dim}), 0.7),
      cache.keys,
      cache.values,
      o.list(kInt64, slots),
      o.list(kInt32, s.keys),
      cache.table,
      s.window,
      o.blank({tokens, s.heads, s.head_dim})};
  op.softmax_scale = s.scale;
  op.softcap = s.softcap;
  op.gemma_norm = s.gemma_norm;
  op.value_norm = s.value_norm;
  if (s.keys_are_values) op.value = op.key;
  if (s.gated) op.gate = o.normal(op.out.shape);
  if (s.float8) {
    op.k_scale = o.list(kFloat32, Lengths{0.7, 1.1, 0.4, 0.9}).narrow(0, 0, s.kv_heads);
    op.v_scale = o.list(kFloat32, Lengths{1.3, 0.02, 0.6, 0.8}).narrow(0, 0, s.kv_heads);
  }
  // As in a model, where a kernel may then start early.
  for (Tensor* settled : {&op.query_norm_weight, &op.key_norm_weight, &op.positions, &op.cos_sin_cache,
                          &op.slot_mapping, &op.cache_seqlens, &op.block_table}) {
    settled->immutable = normalizes;
  }
  return op;
}

void add_decoding(std::vector<Case>& cases) {
  Lengths many(35);
  std::iota(many.begin(), many.end(), 0);
  for (const AttentionSetup& setup : std::vector<AttentionSetup>{
           {.name = "page edges", .keys = {1, 16, 0, 17, 65}, .head_dim = 128, .page = 16},
           {.name = "many sequences", .keys = many, .heads = 1, .kv_heads = 1, .page = 16},
           {.name = "more heads than a GPU has multiprocessors", .keys = many, .heads = 8, .kv_heads = 4, .page = 16},
           {.name = "long", .keys = {2500}, .heads = 3, .kv_heads = 1, .page = 48},
           {.name = "drafts", .keys = {130, 0, 5, 19}, .queries = {5}, .heads = 8, .head_dim = 128, .page = 16},
           {.name = "drafts across spans", .keys = {2053}, .queries = {16}, .heads = 3, .kv_heads = 1, .page = 16},
           {.name = "a wide group", .keys = {70, 3}, .heads = 40, .kv_heads = 1, .head_dim = 32, .page = 16},
           {.name = "scaled", .keys = {70, 3}, .page = 16, .scale = 0.05},
           {.name = "capped", .keys = {70, 3}, .page = 16, .softcap = 1.5},
           {.name = "windowed", .keys = {500, 9}, .heads = 16, .head_dim = 128, .page = 32, .window = {410, 0}},
           {.name = "float8", .keys = {530, 0, 17}, .head_dim = 128, .page = 16, .float8 = true}}) {
    for (const bool normalizes : {false, true}) {
      cases.push_back({text("{}, norm {}", setup.name, normalizes),
                       [=](Operands& o) { return decoding(o, setup, normalizes); }, 2 * kAllowance});
    }
  }
  for (const AttentionSetup& setup : std::vector<AttentionSetup>{
           {.name = "gemma_norm", .keys = {70, 3}, .page = 16, .scale = 0.05, .gemma_norm = true},
           {.name = "heads of 96 that partly turn",
            .keys = {40, 3},
            .head_dim = 96,
            .page = 16,
            .rotary_dim = 32,
            .value_norm = true,
            .keys_are_values = true},
           {.name = "as Qwen3.5",
            .keys = {280, 0, 17},
            .heads = 6,
            .kv_heads = 1,
            .head_dim = 256,
            .page = 16,
            .rotary_dim = 64,
            .gemma_norm = true,
            .gated = true},
           {.name = "drafts as Qwen3.5",
            .keys = {66, 0, 17},
            .queries = {5},
            .heads = 6,
            .kv_heads = 1,
            .head_dim = 256,
            .page = 16,
            .rotary_dim = 64,
            .gemma_norm = true,
            .gated = true},
           {.name = "float8 drafts as Gemma 4",
            .keys = {35},
            .queries = {7},
            .heads = 8,
            .kv_heads = 1,
            .head_dim = 512,
            .page = 16,
            .window = {20, 0},
            .float8 = true,
            .value_norm = true,
            .keys_are_values = true},
           {.name = "as Gemma 4",
            .keys = {70, 3},
            .heads = 8,
            .kv_heads = 1,
            .head_dim = 512,
            .page = 16,
            .value_norm = true,
            .keys_are_values = true},
           {.name = "float8, heads of 64", .keys = {70, 3}, .page = 16, .float8 = true, .gated = true},
           {.name = "float8, heads of 192",
            .keys = {130},
            .head_dim = 192,
            .page = 16,
            .float8 = true,
            .value_norm = true}}) {
    cases.push_back({setup.name, [=](Operands& o) { return decoding(o, setup, true); }, 2 * kAllowance});
    cases.push_back({setup.name, [=](Operands& o) { return decoding(o, setup, true).rotation(); }, 2 * kAllowance});
  }
}

}  // namespace

std::vector<Case> attention_cases() {
  std::vector<Case> cases;
  add_decoding(cases);
  add_appending(cases);
  for (const AttentionSetup& setup : setups()) {
    cases.push_back({setup.name, [=](Operands& o) { return varlen(o, setup); }, kAllowance});
    cases.push_back({setup.name, [=](Operands& o) { return with_cache(o, setup); }, kAllowance});
  }
  cases.push_back({"whole caches, chosen and padded on the left",
                   [](Operands& o) {
                     ops::FlashAttnWithKvcache op = with_cache(o, {.keys = {90, 90}, .queries = {2}});
                     op.k_cache = op.k_cache.narrow(1, 0, 90);
                     op.v_cache = op.v_cache.narrow(1, 0, 90);
                     op.cache_seqlens = {};
                     op.cache_batch_idx = o.list(kInt32, {1, 0});
                     op.cache_leftpad = o.list(kInt32, {7, 0});
                     return op;
                   },
                   kAllowance});
  return cases;
}

}  // namespace tenon::conformance
