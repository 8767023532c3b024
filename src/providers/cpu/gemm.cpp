#include "ops/gemm.h"

#include "core/thread_pool.h"
#include "providers/cpu/providers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "providers/cpu/gemm.cpp"
#include <hwy/foreach_target.h>

#include "providers/cpu/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE {
namespace {

// As in linear, the left operand is widened to float32 once, and a task packs the columns that it multiplies.
constexpr int64_t kTaskRows = 96 * kTileRows;

/// `count` elements that lie `step` apart.
template <class T>
HWY_INLINE Vec load_spaced(const T* source, int64_t step, int64_t count) {
  if (step == 1) return load(source, count);
  T lanes[kLanes] = {};
  for (int64_t i = 0; i < std::min(count, kLanes); ++i) lanes[i] = source[i * step];
  return load(lanes);
}

template <class T>
HWY_INLINE void store_spaced(T* target, int64_t step, Vec value, int64_t count) {
  if (step == 1) return store(target, value, count);
  T lanes[kLanes];
  store(lanes, value);
  for (int64_t i = 0; i < std::min(count, kLanes); ++i) target[i * step] = lanes[i];
}

template <class T>
T* element_at(const Tensor& matrices, int64_t batch, int64_t row, int64_t column) {
  return matrices.data<T>() + batch * matrices.strides[0] + row * matrices.strides[1] + column * matrices.strides[2];
}

class PanelGemm : public Kernel<ops::Gemm> {
 public:
  static constexpr std::string_view kName = kTarget;

  explicit PanelGemm(const Op& args)
      : left_stride_(left_stride_for(args.matrices().left.shape[2])),
        left_bytes_(args.Y.num_rows() * left_stride_ * size_of(DType::kFloat32)),
        scratch_bytes_(kTileColumns * left_stride_ * size_of(args.Y.dtype)) {
    workspace_bytes = left_bytes_ + scratch_bytes_ * thread_count();
  }

  void run(const Op& args, const Launch& launch) const {
    visit_float(args.Y.dtype, [&]<class T>(T) HWY_ATTR { run_as<T>(args, launch.workspace); });
  }

 private:
  template <class T>
  void run_as(const Op& args, std::byte* workspace) const {
    const Op::Matrices m = args.matrices();
    const int64_t rows = m.out.shape[1];
    const int64_t columns = m.out.shape[2];
    const int64_t depth = m.left.shape[2];
    auto* const left = reinterpret_cast<float*>(workspace);
    parallel_rows(m.left.num_rows(), depth, [&](int64_t row) HWY_ATTR {
      float* target = left + row * left_stride_;
      for_each_vector(depth, [&](int64_t i, int64_t n) HWY_ATTR {
        store(target + i, load_spaced(element_at<T>(m.left, row / rows, row % rows, i), m.left.strides[2], n));
      });
      target[depth] = 0;  // Completes an odd last pair.
    });

    const int64_t column_tasks = ceil_div(columns, kTileColumns);
    const int64_t row_tasks = ceil_div(rows, kTaskRows);
    parallel_for(m.out.shape[0] * row_tasks * column_tasks, [&](int64_t task, int thread) HWY_ATTR {
      const int64_t batch = task / column_tasks / row_tasks;
      const int64_t first_row = task / column_tasks % row_tasks * kTaskRows;
      const int64_t first_column = task % column_tasks * kTileColumns;
      const int64_t width = std::min(kTileColumns, columns - first_column);
      auto* const panels = reinterpret_cast<T*>(workspace + left_bytes_ + thread * scratch_bytes_);
      pack_panels(panels, m.right.select(0, batch), first_column, width);
      const auto finish = [&](int64_t row, const float* sums) HWY_ATTR {
        for_each_vector(width, [&](int64_t i, int64_t n) HWY_ATTR {
          Vec y = hn::Mul(load(sums + i), splat(static_cast<float>(args.alpha)));
          if (m.addend) {
            const T* addend = element_at<T>(m.addend, batch, first_row + row, first_column + i);
            y = hn::MulAdd(load_spaced(addend, m.addend.strides[2], n), splat(static_cast<float>(args.beta)), y);
          }
          store_spaced(element_at<T>(m.out, batch, first_row + row, first_column + i), m.out.strides[2], y, n);
        });
      };
      multiply_rows(left + (batch * rows + first_row) * left_stride_, std::min(kTaskRows, rows - first_row), depth,
                    panels, ceil_div(width, kPanelRows), finish);
    });
  }

  int64_t left_stride_;
  int64_t left_bytes_;
  int64_t scratch_bytes_;
};

void add_kernels(Registry& registry) { registry.add_native<PanelGemm>(kDevice); }

}  // namespace
}  // namespace tenon::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::cpu {
HWY_EXPORT(add_kernels);
void add_gemm(Registry& registry) { HWY_DYNAMIC_DISPATCH(add_kernels)(registry); }
}  // namespace tenon::cpu
#endif
