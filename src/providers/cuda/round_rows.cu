#include "providers/cuda/round_row.cuh"

namespace tenon::cuda {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads)
    round_rows_kernel(Rows<T> input, int64_t size, Rows<int8_t> codes, Rows<float> measures) {
  await_earlier_kernels();
  int8_t* const row = codes[blockIdx.x];
  const ops::RoundedVector rounded = round_row(input[blockIdx.x], size, ops::RoundRowsToInt8::kMostCode,
                                               [&](int64_t i, int code) { row[i] = static_cast<int8_t>(code); });
  if (threadIdx.x == 0) *reinterpret_cast<ops::RoundedVector*>(measures[blockIdx.x]) = rounded;
}

struct RoundRowsToInt8 : Kernel<ops::RoundRowsToInt8> {
  static constexpr std::string_view kName = "round_rows_kernel";

  static void run(const Op& args, const Launch& launch) {
    visit_float_type(args.input.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(round_rows_kernel<T>, {static_cast<unsigned>(args.input.shape[0]), kThreads}, launch,
                    Rows<T>(args.input), args.input.shape[1], Rows<int8_t>(args.codes), Rows<float>(args.measures));
    });
  }
};

}  // namespace

void add_round_rows(Registry& registry) { registry.add_native<RoundRowsToInt8>(kDevice); }

}  // namespace tenon::cuda
