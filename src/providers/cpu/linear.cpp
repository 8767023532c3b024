#include "ops/linear.h"

#include "core/thread_pool.h"
#include "providers/cpu/providers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "providers/cpu/linear.cpp"
#include <hwy/foreach_target.h>

#include "providers/cpu/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE {
namespace {

// The input is widened to float32 once. A task then takes 64 columns, whose weights stay in L2 while the rows stream
// past them. So every weight is read from memory once for each block of rows.
constexpr int64_t kTaskRows = 96 * kTileRows;

class PanelLinear : public Kernel<ops::Linear> {
 public:
  static constexpr std::string_view kName = kTarget;
  static const Packing* packing() { return &panel_packing(); }

  static Refusal supports(const Op& args) { return args.is_unit_last() ? Refusal() : "needs last strides of 1"; }

  explicit PanelLinear(const Op& args)
      : input_stride_(left_stride_for(args.input.shape[-1])),
        input_bytes_(args.input.num_rows() * input_stride_ * size_of(DType::kFloat32)),
        scratch_bytes_(args.weight.packing != nullptr ? 0 : kTileColumns * input_stride_ * size_of(args.weight.dtype)) {
    workspace_bytes = input_bytes_ + scratch_bytes_ * thread_count();
  }

  void run(const Op& args, const Launch& launch) const {
    visit_float(args.out.dtype, [&]<class T>(T) HWY_ATTR { run_as<T>(args, launch.workspace); });
  }

 private:
  template <class T>
  void run_as(const Op& args, std::byte* workspace) const {
    const int64_t rows = args.input.num_rows();
    const int64_t depth = args.input.shape[-1];
    const int64_t columns = args.weight.shape[0];
    const IndexMap input_rows = args.input.row_map();
    const IndexMap out_rows = args.out.row_map();
    auto* const input = reinterpret_cast<float*>(workspace);
    parallel_rows(rows, depth, [&](int64_t row) HWY_ATTR {
      convert(input + row * input_stride_, args.input.data<T>() + input_rows(row), depth);
      input[row * input_stride_ + depth] = 0;  // Completes an odd last pair.
    });

    const int64_t column_tasks = ceil_div(columns, kTileColumns);
    parallel_for(column_tasks * ceil_div(rows, kTaskRows), [&](int64_t task, int thread) HWY_ATTR {
      const int64_t first_column = task % column_tasks * kTileColumns;
      const int64_t width = std::min(kTileColumns, columns - first_column);
      const int64_t first_row = task / column_tasks * kTaskRows;
      const T* panels = panels_of(args.weight, first_column, width,
                                  reinterpret_cast<T*>(workspace + input_bytes_ + thread * scratch_bytes_));
      const T* bias = args.bias ? args.bias.data<T>() + first_column : nullptr;
      multiply_rows(input + first_row * input_stride_, std::min(kTaskRows, rows - first_row), depth, panels,
                    ceil_div(width, kPanelRows), [&](int64_t row, const float* sums) HWY_ATTR {
                      finish(args.out.data<T>() + out_rows(first_row + row) + first_column, sums, bias, width);
                    });
    });
  }

  /// A weight that was not packed at load is packed here, a task's share at a time.
  template <class T>
  static const T* panels_of(const Tensor& weight, int64_t first_row, int64_t rows, T* scratch) {
    const int64_t elements = panel_elements<T>(weight.shape[1]);
    if (weight.packing != nullptr) return weight.data<T>() + first_row / kPanelRows * elements;
    pack_panels(scratch, weight, first_row, rows);
    return scratch;
  }

  template <class T>
  static HWY_INLINE void finish(T* out, const float* sums, const T* bias, int64_t width) {
    for_each_vector(width, [&](int64_t i, int64_t n) HWY_ATTR {
      store(out + i, bias != nullptr ? hn::Add(load(sums + i), load(bias + i, n)) : load(sums + i), n);
    });
  }

  int64_t input_stride_;
  int64_t input_bytes_;
  int64_t scratch_bytes_;
};

void add_kernels(Registry& registry) { registry.add_native<PanelLinear>(kDevice); }

}  // namespace
}  // namespace tenon::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::cpu {
HWY_EXPORT(add_kernels);
void add_linear(Registry& registry) { HWY_DYNAMIC_DISPATCH(add_kernels)(registry); }
}  // namespace tenon::cpu
#endif
