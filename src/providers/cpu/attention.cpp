#include "core/thread_pool.h"
#include "ops/cache_append.h"
#include "ops/flash_attn_varlen_func.h"
#include "providers/cpu/attention_bounds.h"
#include "providers/cpu/providers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "providers/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "providers/cpu/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE {
namespace {

// A task is one KV head and a run of rows, where a row is a query token and one head of its group. It walks the keys
// in tiles with an online softmax. Tiles start at multiples of 64 keys in prefill and in decode, and a hidden key
// adds an exact zero, so a row's bits do not depend on what else is in the call.
constexpr int kKeyTile = 64;
constexpr int kTaskRows = 16 * kTileRows;

/// One thread's memory. Rows of queries and sums are head_dim, rounded up to whole panels, apart.
struct Scratch {
  HWY_ALIGN float queries[kTaskRows * ops::kMaxHeadDim];
  HWY_ALIGN float sums[kTaskRows * ops::kMaxHeadDim];
  HWY_ALIGN float keys[kKeyTile * ops::kMaxHeadDim];  ///< Panels of the tensors' own type.
  HWY_ALIGN float values[kKeyTile * ops::kMaxHeadDim];
  HWY_ALIGN float scores[kTileRows][kKeyTile];
  float largest[kTaskRows];
  float total[kTaskRows];
};

template <class T>
class Task {
 public:
  Task(const ops::AttentionProblem& problem, int index, int kv_head, int first_row, Scratch& scratch)
      : p_(problem),
        s_(scratch),
        sequence_(problem.sequence(index)),
        index_(index),
        kv_head_(kv_head),
        first_row_(first_row),
        rows_(std::min(kTaskRows, sequence_.num_queries * problem.group_size() - first_row)),
        width_(round_up<int64_t>(problem.head_dim, kPanelRows)) {}

  void run() {
    if (rows_ <= 0) return;
    start();
    for (int tile = first_key(0) / kKeyTile * kKeyTile; tile < end_key(rows_ - 1); tile += kKeyTile) {
      const int keys = std::min(kKeyTile, end_key(rows_ - 1) - tile);
      load_tile(tile, keys);
      for (int row = 0; row < rows_; row += kTileRows) {
        const int height = std::min(kTileRows, rows_ - row);
        if (tile < end_key(row + height - 1) && first_key(row) < tile + keys) attend(row, height, tile, keys);
      }
    }
    finish();
  }

 private:
  int token(int row) const { return (first_row_ + row) / p_.group_size(); }
  int head(int row) const { return kv_head_ * p_.group_size() + (first_row_ + row) % p_.group_size(); }
  int first_key(int row) const { return p_.visible_keys(sequence_, token(row)).first; }
  int end_key(int row) const { return p_.visible_keys(sequence_, token(row)).end; }

  void start() {
    std::fill_n(s_.queries, rows_ * width_, 0.0F);
    std::fill_n(s_.sums, rows_ * width_, 0.0F);
    std::fill_n(s_.largest, rows_, -INFINITY);
    std::fill_n(s_.total, rows_, 0.0F);
    for (int row = 0; row < rows_; ++row) {
      convert(s_.queries + row * width_, p_.q.at<T>(index_, sequence_.first_query + token(row), head(row)),
              p_.head_dim);
    }
  }

  void load_tile(int tile, int keys) {
    const T* key_rows[kKeyTile];
    const T* value_rows[kKeyTile];
    for (int j = 0; j < keys; ++j) {
      const auto [block, row] = p_.locate(index_, sequence_.first_key + tile + j);
      key_rows[j] = p_.k.at<T>(block, row, kv_head_);
      value_rows[j] = p_.v.at<T>(block, row, kv_head_);
    }
    // Pages are too short and too scattered for the hardware's prefetcher alone.
    const auto prefetch = [&](const T* const* rows, int first) {
      for (int j = first; j < std::min<int>(keys, first + kPanelRows); ++j) {
        for (int d = 0; d < p_.head_dim; d += 64 / sizeof(T)) __builtin_prefetch(rows[j] + d);
      }
    };
    prefetch(key_rows, 0);
    for (int j = 0; j < keys; j += kPanelRows) {
      prefetch(key_rows, j + kPanelRows);
      prefetch(value_rows, j);
      pack_panel(key_panels() + j / kPanelRows * panel_elements<T>(p_.head_dim), key_rows + j,
                 std::min<int64_t>(kPanelRows, keys - j), p_.head_dim);
    }
    for (int j = 0; j < keys; ++j) {
      for (int64_t d = 0; d < width_; d += kLanes) {
        const Vec part = d < p_.head_dim ? load(value_rows[j] + d, std::min(kLanes, p_.head_dim - d)) : splat(0);
        store(s_.values + d / kPanelRows * kKeyTile * kPanelRows + index_in_panel<float>(d % kPanelRows, j), part);
      }
    }
  }

  void attend(int row, int height, int tile, int keys) {
    multiply(Product<T>{s_.queries + row * width_, width_, key_panels(), panel_elements<T>(p_.head_dim),
                        round_up(p_.head_dim, kGroup<T>), s_.scores[0], kKeyTile, /*accumulate=*/false},
             height, ceil_div(keys, kPanelRows));
    for (int i = 0; i < height; ++i) {
      adjust_scores(s_.scores[i], row + i, tile);
      exponentiate(s_.scores[i], row + i);
    }
    multiply(Product<float>{s_.scores[0], kKeyTile, s_.values, kKeyTile * kPanelRows, keys, s_.sums + row * width_,
                            width_, /*accumulate=*/true},
             height, width_ / kPanelRows);
  }

  void adjust_scores(float* scores, int row, int tile) const {
    const auto first = static_cast<float>(first_key(row) - tile);
    const auto end = static_cast<float>(end_key(row) - tile);
    const auto own_key = static_cast<float>(sequence_.position(token(row)) - tile);
    const float slope = p_.slope(index_, head(row));
    for (int64_t j = 0; j < kKeyTile; j += kLanes) {
      const Vec key = hn::Iota(kFloats, static_cast<float>(j));
      Vec score = hn::Mul(load(scores + j), splat(p_.scale));
      if (p_.softcap > 0) score = hn::Mul(splat(p_.softcap), hn::Tanh(kFloats, hn::Div(score, splat(p_.softcap))));
      if (slope != 0) score = hn::NegMulAdd(splat(slope), hn::Abs(hn::Sub(splat(own_key), key)), score);
      const auto visible = hn::And(hn::Ge(key, splat(first)), hn::Lt(key, splat(end)));
      store(scores + j, hn::IfThenElse(visible, score, splat(-INFINITY)));
    }
  }

  /// Turns scores into weights, and rescales the row's sums if its largest score has grown.
  void exponentiate(float* scores, int row) {
    Vec most = splat(s_.largest[row]);
    for (int64_t j = 0; j < kKeyTile; j += kLanes) most = hn::Max(most, load(scores + j));
    const float largest = max_of(most);
    const float shift = largest == -INFINITY ? 0 : largest;
    Vec total = splat(0);
    for (int64_t j = 0; j < kKeyTile; j += kLanes) {
      const Vec weight = exp(hn::Sub(load(scores + j), splat(shift)));
      total = hn::Add(total, weight);
      store(scores + j, round_to<T>(weight));
    }
    if (largest != s_.largest[row]) {
      const float factor = std::exp(s_.largest[row] - shift);
      float* sums = s_.sums + row * width_;
      for (int64_t d = 0; d < width_; d += kLanes) store(sums + d, hn::Mul(load(sums + d), splat(factor)));
      s_.total[row] *= factor;
      s_.largest[row] = largest;
    }
    s_.total[row] += sum_of(total);
  }

  void finish() const {
    for (int row = 0; row < rows_; ++row) {
      const int query = sequence_.first_query + token(row);
      const float total = s_.total[row];
      T* out = p_.out.at<T>(index_, query, head(row));
      for_each_vector(p_.head_dim, [&](int64_t d, int64_t n) HWY_ATTR {
        store(out + d, total == 0 ? splat(0) : hn::Div(load(s_.sums + row * width_ + d), splat(total)), n);
      });
      if (p_.lse != nullptr)
        *p_.lse_at(index_, query, head(row)) = total == 0 ? INFINITY : s_.largest[row] + std::log(total);
    }
  }

  T* key_panels() const { return reinterpret_cast<T*>(s_.keys); }

  const ops::AttentionProblem& p_;
  Scratch& s_;
  ops::AttentionProblem::Sequence sequence_;
  int index_;
  int kv_head_;
  int first_row_;
  int rows_;
  int64_t width_;
};

void attend(const ops::AttentionProblem& problem, Scratch* scratch) {
  const int64_t row_tasks = ceil_div(int64_t{problem.max_queries} * problem.group_size(), kTaskRows);
  visit_float(problem.dtype, [&]<class T>(T) HWY_ATTR {
    parallel_for(row_tasks * problem.num_kv_heads * problem.batch, [&](int64_t task, int thread) HWY_ATTR {
      // Late rows see the most keys, so they go first.
      const auto first_row = static_cast<int>((row_tasks - 1 - task % row_tasks) * kTaskRows);
      const auto head = static_cast<int>(task / row_tasks);
      Task<T>(problem, head / problem.num_kv_heads, head % problem.num_kv_heads, first_row, scratch[thread]).run();
    });
  });
}

template <class Op>
struct TiledAttention : Kernel<Op> {
  static constexpr std::string_view kName = kTarget;

  TiledAttention() { this->workspace_bytes = thread_count() * static_cast<int64_t>(sizeof(Scratch)); }
  void run(const Op& args, const Launch& launch) const {
    check_attention_bounds(Op::kName, args.problem());
    attend(args.problem(), reinterpret_cast<Scratch*>(launch.workspace));
  }
};

void append(const ops::CacheAppend& work, const Launch& /*launch*/) {
  const int head_dim = work.problem.head_dim;
  visit_float(work.problem.dtype, [&]<class T>(T) {
    parallel_rows(work.num_heads(), head_dim, [&](int64_t head) { work.move_head<T>(head, 0, 1); });
  });
}

void add_kernels(Registry& registry) {
  registry.add_native<TiledAttention<ops::FlashAttnVarlenFunc>,
                      ops::AfterAppend<TiledAttention<ops::FlashAttnWithKvcache>, append>>(kDevice);
}

}  // namespace
}  // namespace tenon::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::cpu {
HWY_EXPORT(add_kernels);
void add_attention(Registry& registry) { HWY_DYNAMIC_DISPATCH(add_kernels)(registry); }
}  // namespace tenon::cpu
#endif
