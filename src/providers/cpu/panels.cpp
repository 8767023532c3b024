#include "providers/cpu/panels.h"

#include "core/thread_pool.h"

namespace tenon::cpu {
namespace {

class PanelPacking final : public Packing {
 public:
  std::string_view name() const override { return "cpu_panels"; }

  int64_t bytes(const Tensor& matrix) const override {
    const int64_t elements = visit_float(matrix.dtype, [&]<class T>(T) { return panel_elements<T>(matrix.shape[1]); });
    return ceil_div(matrix.shape[0], kPanelRows) * elements * size_of(matrix.dtype);
  }

  void pack(const Tensor& packed, int64_t first_row, const Tensor& rows, Stream& /*stream*/) const override {
    visit_float(packed.dtype, [&]<class T>(T) {
      const int64_t elements = panel_elements<T>(rows.shape[1]);
      parallel_rows(ceil_div(rows.shape[0], kPanelRows), elements, [&](int64_t panel) {
        pack_panel(packed.data<T>() + (first_row / kPanelRows + panel) * elements, rows, panel * kPanelRows);
      });
    });
  }

  void unpack(const Tensor& packed, int64_t first_row, const Tensor& rows) const override {
    visit_float(packed.dtype, [&]<class T>(T) {
      const int64_t columns = packed.shape[1];
      for (int64_t row = first_row; row < first_row + rows.shape[0]; ++row) {
        const T* panel = packed.data<T>() + row / kPanelRows * panel_elements<T>(columns);
        T* out = rows.data<T>() + (row - first_row) * rows.strides[0];
        for (int64_t column = 0; column < columns; ++column) {
          out[column * rows.strides[1]] = panel[index_in_panel<T>(row % kPanelRows, column)];
        }
      }
    });
  }
};

}  // namespace

const Packing& panel_packing() {
  static const PanelPacking packing;
  return packing;
}

}  // namespace tenon::cpu
