#include "ops/add.h"
#include "ops/rotary_embedding.h"
#include "ops/silu_and_mul.h"
#include "providers/cuda/kernel.cuh"

// Kernels in which a thread makes one element, pack or pair.
namespace tenon::cuda {
namespace {

template <class T, class Alpha>
__global__ void add_kernel(Elements<T> out, Elements<T> input, Elements<T> other, Alpha alpha, int64_t count) {
  await_earlier_kernels();
  const int64_t i = thread_in_grid();
  if (i >= count) return;
  if constexpr (std::is_integral_v<T>) {
    out[i] = static_cast<T>(input[i] + static_cast<uint64_t>(alpha) * other[i]);
  } else if constexpr (std::is_same_v<T, double>) {
    out[i] = input[i] + alpha * other[i];
  } else {
    out[i] = static_cast<T>(fmaf(alpha, static_cast<float>(other[i]), static_cast<float>(input[i])));
  }
}

struct Add : Kernel<ops::Add> {
  static constexpr std::string_view kName = "add_kernel";

  static void run(const Op& args, const Launch& launch) {
    const auto run_as = [&](auto element) {
      using T = decltype(element);
      using Alpha =
          std::conditional_t<std::is_integral_v<T>, int64_t, std::conditional_t<std::is_same_v<T, double>, T, float>>;
      launch_kernel(add_kernel<T, Alpha>, Grid::covering(args.out.numel()), launch, Elements<T>(args.out),
                    Elements<T>(args.input.broadcast_to(args.out.shape)),
                    Elements<T>(args.other.broadcast_to(args.out.shape)), static_cast<Alpha>(args.alpha),
                    args.out.numel());
    };
    if (is_float(args.out.dtype)) return visit_float_type(args.out.dtype, run_as);
    if (args.out.dtype == DType::kFloat64) return run_as(double());
    visit_word(args.out.dtype, run_as);  // Sums that wrap around have the same bits with or without a sign.
  }
};

template <class P, class T = typename P::Element>
__global__ void silu_and_mul_kernel(Rows<T> out, Rows<T> input, int size) {
  await_earlier_kernels();
  const T* gates = input[blockIdx.x];
  T* results = out[blockIdx.x];
  for (auto i = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x) * P::kSize; i < size;
       i += static_cast<int>(gridDim.y * blockDim.x) * P::kSize) {
    P gate = P::load(gates + i);
    const P up = P::load(gates + size + i);
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) gate.set(j, silu_times<T>(gate[j], up[j]));
    gate.store(results + i);
  }
}

struct SiluAndMul : Kernel<ops::SiluAndMul> {
  static constexpr std::string_view kName = "silu_and_mul_kernel";

  static void run(const Op& args, const Launch& launch) {
    constexpr int kThreads = 128;
    const int64_t size = args.out.shape[-1];
    visit_pack(args.out.dtype, have_wide_rows(args.out, args.input), [&](auto pack) {
      using P = decltype(pack);
      using T = typename P::Element;
      const dim3 blocks(args.out.num_rows(), std::min(ceil_div(size, kThreads * P::kSize), kMaxGridHeight));
      launch_kernel(silu_and_mul_kernel<P>, {blocks, kThreads}, launch, Rows<T>(args.out), Rows<T>(args.input),
                    static_cast<int>(size));
    });
  }
};

struct Rotation {
  const int64_t* positions;
  int64_t num_positions;
  int64_t num_pairs_in_all;
  int heads;
  int pairs;
  int offset;
  bool is_neox;
  bool inverse;
};

template <class T, class Table>
__global__ void rotary_kernel(Rows<T> states, Rows<Table> table, Rotation r) {
  await_earlier_kernels();
  if (thread_in_grid() >= r.num_pairs_in_all) return;
  const int64_t row = thread_in_grid() / r.pairs;
  const int64_t pair = thread_in_grid() % r.pairs;
  const int64_t position = r.positions[row / r.heads];
  if (position < 0 || position >= r.num_positions) return;
  const auto cos = static_cast<float>(table[position][pair]);
  const float sin = static_cast<float>(table[position][r.pairs + pair]) * (r.inverse ? -1.0F : 1.0F);
  T* first = states[row] + r.offset + (r.is_neox ? pair : 2 * pair);
  T* second = first + (r.is_neox ? r.pairs : 1);
  const float2 turned = rotate(static_cast<float>(*first), static_cast<float>(*second), cos, sin);
  *first = static_cast<T>(turned.x);
  *second = static_cast<T>(turned.y);
}

struct RotaryEmbedding : Kernel<ops::RotaryEmbedding> {
  static constexpr std::string_view kName = "rotary_kernel";

  static void run(const Op& args, const Launch& launch) {
    rotate_heads(args, args.by_head(args.query), launch);
    if (args.key) rotate_heads(args, args.by_head(args.key), launch);
  }

  static void rotate_heads(const Op& args, const Tensor& states, const Launch& launch) {
    const Tensor& table = args.cos_sin_cache;
    const auto pairs = static_cast<int>(table.shape[1] / 2);
    const Rotation rotation{args.positions.data<int64_t>(),
                            table.shape[0],
                            states.num_rows() * pairs,
                            static_cast<int>(states.shape[-2]),
                            pairs,
                            static_cast<int>(args.rope_dim_offset),
                            args.is_neox,
                            args.inverse};
    visit_float_type(states.dtype, [&](auto element) {
      visit_float_type(table.dtype, [&](auto angle) {
        using T = decltype(element);
        using Table = decltype(angle);
        launch_kernel(rotary_kernel<T, Table>, Grid::covering(rotation.num_pairs_in_all), launch, Rows<T>(states),
                      Rows<Table>(table), rotation);
      });
    });
  }
};

}  // namespace

void add_elementwise(Registry& registry) { registry.add_native<Add, SiluAndMul, RotaryEmbedding>(kDevice); }

}  // namespace tenon::cuda
