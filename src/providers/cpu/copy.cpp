#include "ops/copy.h"

#include "core/thread_pool.h"
#include "providers/cpu/providers.h"

namespace tenon::cpu {
namespace {

struct Copy : Kernel<ops::Copy> {
  static constexpr std::string_view kName = "strided";

  static void run(const Op& args, const Launch& /*launch*/) {
    const Tensor target = args.self.rank() == 0 ? args.self.broadcast_to({1}) : args.self;
    const Tensor source = args.src.broadcast_to(target.shape);
    parallel_rows(target.num_rows(), target.shape[-1], [&](int64_t row) {
      if (target.dtype == source.dtype) return copy_elements(target.row(row), source.row(row));
      is_integer(target.dtype) ? convert<int64_t>(target.row(row), source.row(row))
                               : convert<float>(target.row(row), source.row(row));
    });
  }

  /// In pieces, so that reading and writing each need one loop for a dtype rather than one for a pair of them.
  template <class Between>
  static void convert(const Tensor& target, const Tensor& source) {
    std::array<Between, 256> piece{};
    for (int64_t first = 0; first < target.shape[0]; first += std::ssize(piece)) {
      const int64_t count = std::min(std::ssize(piece), target.shape[0] - first);
      visit_kind<Between>(source.dtype, [&]<class T>(T) {
        const T* from = source.data<T>() + first * source.strides[0];
        // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 is a number here.
        for (int64_t i = 0; i < count; ++i) piece[i] = static_cast<Between>(from[i * source.strides[0]]);
      });
      visit_kind<Between>(target.dtype, [&]<class T>(T) {
        T* to = target.data<T>() + first * target.strides[0];
        for (int64_t i = 0; i < count; ++i) to[i * target.strides[0]] = static_cast<T>(piece[i]);
      });
    }
  }

  template <class Between, class Visitor>
  static void visit_kind(DType dtype, const Visitor& visitor) {
    visit_dtype(dtype, [&]<class T>(T element) {
      if constexpr (std::is_integral_v<T> == std::is_integral_v<Between>) visitor(element);
    });
  }
};

}  // namespace

void add_copy(Registry& registry) { registry.add_native<Copy>(kDevice); }

}  // namespace tenon::cpu
