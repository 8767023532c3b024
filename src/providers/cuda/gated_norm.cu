#include "ops/rmsnorm_fn.h"
#include "providers/cuda/linear_attention.cuh"

// The gated RMSNorm. Its rows are heads, so a few lanes take each. Loads of any width give a lane the same elements.
namespace tenon::cuda {
namespace {

using namespace linear_attention;

template <class P, class T = typename P::Element>
__global__ void gated_norm_kernel(Rows<T> out, Rows<T> x, Rows<T> z, const float* weight, int64_t num_rows, int size,
                                  float epsilon, bool is_sigmoid) {
  const int64_t row = thread_in_grid() / kNormLanes;
  const auto for_each_pack = [&](const auto& visit) {
    for (int first = threadIdx.x % kNormLanes * kNormRun; row < num_rows && first < size;
         first += kNormLanes * kNormRun) {
#pragma unroll
      for (int i = 0; i < kNormRun; i += P::kSize) {
        if (first + i < size) visit(first + i);
      }
    }
  };
  const T* inputs = x[row];
  const T* gates = z[row];
  T* results = out[row];
  await_earlier_kernels();
  float squares = 0;
  for_each_pack([&](int i) {
    const P values = P::load(inputs + i);
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) squares = fmaf(values[j], values[j], squares);
  });
  const float scale = inverse_rms(squares, size, epsilon);
  for_each_pack([&](int i) {
    P values = P::load(inputs + i);
    const P gate = P::load(gates + i);
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      values.set(j, values[j] * scale * weight[i + j] * (is_sigmoid ? sigmoid(gate[j]) : silu<T>(gate[j])));
    }
    values.store(results + i);
  });
}

struct GatedRmsNorm : Kernel<ops::GatedRmsNorm> {
  static constexpr std::string_view kName = "gated_norm_kernel";

  static void run(const Op& args, const Launch& launch) {
    visit_pack(args.x.dtype, have_wide_rows(args.out, args.x, args.z), [&](auto pack) {
      using P = decltype(pack);
      using T = typename P::Element;
      launch_kernel(gated_norm_kernel<P>, Grid::covering(args.x.num_rows() * kNormLanes), launch, Rows<T>(args.out),
                    Rows<T>(args.x), Rows<T>(args.z), args.weight.data<float>(), args.x.num_rows(),
                    static_cast<int>(args.x.shape[-1]), static_cast<float>(args.eps), args.is_sigmoid());
    });
  }
};

}  // namespace

void add_gated_norm(Registry& registry) { registry.add_native<GatedRmsNorm>(kDevice); }

}  // namespace tenon::cuda
