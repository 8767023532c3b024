#include "ops/fused_experts.h"

#include "core/thread_pool.h"
#include "providers/cpu/providers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "providers/cpu/fused_experts.cpp"
#include <hwy/foreach_target.h>

#include "providers/cpu/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE {
namespace {

// A choice is a token and one of its k experts. Choices are sorted by expert, so that a task can pack some columns of
// one expert's weights once and multiply all of that expert's rows by them. out is written only after every token has
// been read, which is what lets it be hidden_states.

/// The parts of the workspace. A row is a choice's place in the sorted order.
struct Memory {
  /// With a null `base`, only `bytes` means anything.
  Memory(const ops::FusedExperts& args, std::byte* base) {
    const auto take = [&]<class T>(T*& part, int64_t count) {
      part = base != nullptr ? reinterpret_cast<T*>(base + bytes) : nullptr;
      bytes += round_up(count * static_cast<int64_t>(sizeof(T)), Buffer::kAlignment);
    };
    const int64_t choices = args.topk_ids.numel();
    const int64_t size = args.w2.shape[1];
    const int64_t inner = args.w2.shape[2];
    panel_bytes = kTileColumns * left_stride_for(std::max(size, inner)) * size_of(args.out.dtype);
    take(first_rows, args.w1.shape[0] + 1);
    take(rows, choices);
    take(weights, choices);
    take(inputs, choices * left_stride_for(size));
    take(activations, choices * left_stride_for(inner));
    take(panels, panel_bytes * thread_count());
  }

  int64_t bytes = 0;
  int64_t panel_bytes = 0;
  int64_t* first_rows = nullptr;  ///< Of each expert, and then the end of the last.
  int64_t* rows = nullptr;        ///< Of each choice, or -1 if it has no expert here.
  float* weights = nullptr;
  float* inputs = nullptr;  ///< The experts' results later take their place.
  float* activations = nullptr;
  std::byte* panels = nullptr;
};

template <class T>
class Pass {
 public:
  Pass(const ops::FusedExperts& args, std::byte* workspace)
      : args_(args),
        m_(args, workspace),
        experts_(args.w1.shape[0]),
        size_(args.w2.shape[1]),
        inner_(args.w2.shape[2]),
        count_(args.topk_ids.shape[1]) {}

  void run() const {
    route();
    parallel_rows(args_.topk_ids.numel(), size_, [&](int64_t choice) HWY_ATTR { gather(choice); });
    for_each_task(inner_, kGateColumns, &Pass::expand);
    for_each_task(size_, kTileColumns, &Pass::contract);
    parallel_rows(args_.out.shape[0], count_ * size_, [&](int64_t token) HWY_ATTR { sum(token); });
  }

 private:
  /// Half of a tile is gates, and half their up columns.
  static constexpr int64_t kGateColumns = kTileColumns / 2;

  struct Task {
    int64_t expert;
    int64_t first_row;
    int64_t rows;
    int64_t first_column;
    int64_t width;
    T* panels;
  };

  float* input(int64_t row) const { return m_.inputs + row * left_stride_for(size_); }
  float* activation(int64_t row) const { return m_.activations + row * left_stride_for(inner_); }

  /// A counting sort. Each expert's entry counts down from its end to its start.
  void route() const {
    const int64_t choices = args_.topk_ids.numel();
    std::fill_n(m_.first_rows, experts_ + 1, 0);
    for (int64_t choice = 0; choice < choices; ++choice) {
      m_.rows[choice] = args_.expert_of(choice);
      if (m_.rows[choice] >= 0) ++m_.first_rows[m_.rows[choice]];
    }
    std::partial_sum(m_.first_rows, m_.first_rows + experts_ + 1, m_.first_rows);
    for (int64_t choice = 0; choice < choices; ++choice) {
      if (m_.rows[choice] >= 0) m_.rows[choice] = --m_.first_rows[m_.rows[choice]];
    }
  }

  void gather(int64_t choice) const {
    const int64_t row = m_.rows[choice];
    if (row < 0) return;
    m_.weights[row] = static_cast<float>(get(args_.topk_weights, choice));
    convert(input(row), args_.hidden_states.data<T>() + choice / count_ * args_.hidden_states.strides[0], size_);
    input(row)[size_] = activation(row)[inner_] = 0;  // Completes an odd last pair.
  }

  void for_each_task(int64_t columns, int64_t width, void (Pass::*body)(const Task&) const) const {
    const int64_t column_tasks = ceil_div(columns, width);
    parallel_for(experts_ * column_tasks, [&](int64_t task, int thread) HWY_ATTR {
      const int64_t expert = task / column_tasks;
      const int64_t rows = m_.first_rows[expert + 1] - m_.first_rows[expert];
      const int64_t first_column = task % column_tasks * width;
      if (rows == 0) return;
      (this->*body)({expert, m_.first_rows[expert], rows, first_column, std::min(width, columns - first_column),
                     reinterpret_cast<T*>(m_.panels + thread * m_.panel_bytes)});
    });
  }

  void expand(const Task& task) const {
    const Tensor matrix = args_.w1.select(0, task.expert);
    const int64_t panels = ceil_div(task.width, kPanelRows);
    pack_panels(task.panels, matrix, task.first_column, task.width);
    pack_panels(task.panels + panels * panel_elements<T>(size_), matrix, inner_ + task.first_column, task.width);
    const auto finish = [&](int64_t i, const float* sums) HWY_ATTR {
      const Vec weight = splat(args_.apply_router_weight_on_input ? m_.weights[task.first_row + i] : 1);
      for_each_vector(task.width, [&](int64_t c, int64_t n) HWY_ATTR {
        const Vec gate = round_to<T>(hn::Mul(load(sums + c), weight));
        const Vec up = round_to<T>(hn::Mul(load(sums + panels * kPanelRows + c), weight));
        store(activation(task.first_row + i) + task.first_column + c, round_to<T>(silu_times<T>(gate, up)), n);
      });
    };
    multiply_rows(input(task.first_row), task.rows, size_, task.panels, 2 * panels, finish);
  }

  void contract(const Task& task) const {
    pack_panels(task.panels, args_.w2.select(0, task.expert), task.first_column, task.width);
    const auto finish = [&](int64_t i, const float* sums) HWY_ATTR {
      const Vec weight = splat(args_.apply_router_weight_on_input ? 1 : m_.weights[task.first_row + i]);
      for_each_vector(task.width, [&](int64_t c, int64_t n) HWY_ATTR {
        store(input(task.first_row + i) + task.first_column + c, round_to<T>(hn::Mul(load(sums + c), weight)), n);
      });
    };
    multiply_rows(activation(task.first_row), task.rows, inner_, task.panels, ceil_div(task.width, kPanelRows), finish);
  }

  void sum(int64_t token) const {
    for_each_vector(size_, [&](int64_t c, int64_t n) HWY_ATTR {
      Vec total = splat(0);
      for (int64_t choice = token * count_; choice < (token + 1) * count_; ++choice) {
        if (m_.rows[choice] >= 0) total = hn::Add(total, load(input(m_.rows[choice]) + c, n));
      }
      store(args_.out.data<T>() + token * args_.out.strides[0] + c, total, n);
    });
  }

  const ops::FusedExperts& args_;
  Memory m_;
  int64_t experts_;
  int64_t size_;
  int64_t inner_;
  int64_t count_;
};

struct GroupedExperts : Kernel<ops::FusedExperts> {
  static constexpr std::string_view kName = kTarget;

  explicit GroupedExperts(const Op& args) { workspace_bytes = Memory(args, nullptr).bytes; }

  static void run(const Op& args, const Launch& launch) {
    visit_float(args.out.dtype, [&]<class T>(T) HWY_ATTR { Pass<T>(args, launch.workspace).run(); });
  }
};

void add_kernels(Registry& registry) { registry.add_native<GroupedExperts>(kDevice); }

}  // namespace
}  // namespace tenon::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::cpu {
HWY_EXPORT(add_kernels);
void add_fused_experts(Registry& registry) { HWY_DYNAMIC_DISPATCH(add_kernels)(registry); }
}  // namespace tenon::cpu
#endif
