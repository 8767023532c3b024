#include "core/thread_pool.h"
#include "ops/round_rows_to_int8.h"
#include "providers/cpu/providers.h"

namespace tenon::cpu {
namespace {

using ops::RoundedVector;

struct RoundRowsToInt8 : Kernel<ops::RoundRowsToInt8> {
  static constexpr std::string_view kName = "by_row";

  template <class T>
  static RoundedVector round_row(const T* values, int8_t* codes, int64_t size) {
    float greatest = 0;
    for (int64_t i = 0; i < size; ++i) greatest = std::fmax(greatest, std::abs(static_cast<float>(values[i])));
    const float scale = RoundedVector::scale_for(greatest, Op::kMostCode);
    double errors = 0;
    double squares = 0;
    for (int64_t i = 0; i < size; ++i) {
      const float units = static_cast<float>(values[i]) / scale;
      const float code = RoundedVector::code_of(units);
      codes[i] = static_cast<int8_t>(code);
      errors += (units - code) * (units - code);
      squares += units * units;
    }
    return {scale, static_cast<float>(scale * std::sqrt(errors)), static_cast<float>(scale * std::sqrt(squares))};
  }

  static void run(const Op& args, const Launch& /*launch*/) {
    const int64_t size = args.input.shape[1];
    visit_float(args.input.dtype, [&]<class T>(T) {
      parallel_rows(args.input.shape[0], size, [&](int64_t row) {
        *args.measures.row(row).data<RoundedVector>() =
            round_row(args.input.row(row).data<T>(), args.codes.row(row).data<int8_t>(), size);
      });
    });
  }
};

}  // namespace

void add_round_rows(Registry& registry) { registry.add_native<RoundRowsToInt8>(kDevice); }

}  // namespace tenon::cpu
