#include "core/thread_pool.h"
#include "ops/fused_add_rms_norm.h"
#include "ops/rotary_embedding.h"
#include "ops/silu_and_mul.h"
#include "providers/cpu/providers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "providers/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "providers/cpu/simd-inl.h"

// Kernels that pass once or twice over each row.
HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE {
namespace {

/// Calls `body(row of first, row of second)` for every row, with pointers of the tensors' type.
template <class Body>
void for_each_row(const Tensor& first, const Tensor& second, const Body& body) {
  const IndexMap first_rows = first.row_map();
  const IndexMap second_rows = second.row_map();
  visit_float(first.dtype, [&]<class T>(T) HWY_ATTR {
    parallel_rows(first.num_rows(), first.shape[-1], [&](int64_t row) HWY_ATTR {
      body(first.data<T>() + first_rows(row), second.data<T>() + second_rows(row));
    });
  });
}

template <class T>
void normalize(T* out, const T* input, const T* weight, int64_t size, double epsilon) {
  Vec squares = splat(0);
  for_each_vector(size, [&](int64_t i, int64_t n) HWY_ATTR {
    const Vec x = load(input + i, n);
    squares = hn::MulAdd(x, x, squares);
  });
  const Vec scale = splat(1 / std::sqrt(sum_of(squares) / static_cast<float>(size) + static_cast<float>(epsilon)));
  for_each_vector(size, [&](int64_t i, int64_t n) HWY_ATTR {
    const Vec x = hn::Mul(load(input + i, n), scale);
    store(out + i, weight != nullptr ? hn::Mul(x, load(weight + i, n)) : x, n);
  });
}

struct RmsNorm : Kernel<ops::RmsNorm> {
  static constexpr std::string_view kName = kTarget;

  static void run(const Op& args, const Launch& /*launch*/) {
    for_each_row(args.out, args.input, [&]<class T>(T* out, const T* input) HWY_ATTR {
      normalize(out, input, args.weight.data<T>(), args.input.shape[-1], args.epsilon);
    });
  }
};

struct FusedAddRmsNorm : Kernel<ops::FusedAddRmsNorm> {
  static constexpr std::string_view kName = kTarget;

  static void run(const Op& args, const Launch& /*launch*/) {
    const int64_t size = args.input.shape[-1];
    for_each_row(args.input, args.residual, [&]<class T>(T* input, T* residual) HWY_ATTR {
      for_each_vector(size, [&](int64_t i, int64_t n) HWY_ATTR {
        store(residual + i, hn::Add(load(input + i, n), load(residual + i, n)), n);
      });
      normalize(input, residual, args.weight.data<T>(), size, args.epsilon);
    });
  }
};

struct SiluAndMul : Kernel<ops::SiluAndMul> {
  static constexpr std::string_view kName = kTarget;

  static void run(const Op& args, const Launch& /*launch*/) {
    const int64_t size = args.out.shape[-1];
    for_each_row(args.out, args.input, [&]<class T>(T* out, const T* input) HWY_ATTR {
      for_each_vector(size, [&](int64_t i, int64_t n) HWY_ATTR {
        store(out + i, silu_times<T>(load(input + i, n), load(input + size + i, n)), n);
      });
    });
  }
};

struct RotaryEmbedding : Kernel<ops::RotaryEmbedding> {
  static constexpr std::string_view kName = kTarget;

  static void run(const Op& args, const Launch& /*launch*/) {
    visit_float(args.query.dtype, [&]<class T>(T) HWY_ATTR {
      visit_float(args.cos_sin_cache.dtype, [&]<class Table>(Table) HWY_ATTR {
        rotate<T, Table>(args, args.by_head(args.query));
        if (args.key) rotate<T, Table>(args, args.by_head(args.key));
      });
    });
  }

  template <class T, class Table>
  static void rotate(const Op& args, const Tensor& states) {
    const Tensor& table = args.cos_sin_cache;
    const IndexMap rows = states.row_map();
    const int64_t heads = states.shape[-2];
    parallel_rows(args.positions.numel(), heads * args.head_size, [&](int64_t token) HWY_ATTR {
      const int64_t position = checked_index(Op::kName, args.positions.data<int64_t>()[token], table.shape[0]);
      for (int64_t head = 0; head < heads; ++head) {
        rotate_head(states.data<T>() + rows(token * heads + head) + args.rope_dim_offset,
                    table.data<Table>() + position * table.strides[0], table.shape[1] / 2, args);
      }
    });
  }

  template <class T, class Table>
  static void rotate_head(T* head, const Table* angles, int64_t pairs, const Op& args) {
    for_each_vector(pairs, [&](int64_t i, int64_t n) HWY_ATTR {
      // Neighbouring pairs are first sorted into two runs, as NeoX has them.
      T sorted[2][kLanes];
      for (int64_t j = 0; !args.is_neox && j < 2 * n; ++j) sorted[j % 2][j / 2] = head[2 * i + j];
      T* first = args.is_neox ? head + i : sorted[0];
      T* second = args.is_neox ? head + pairs + i : sorted[1];
      const Vec cos = load(angles + i, n);
      const Vec sin = hn::Mul(load(angles + pairs + i, n), splat(args.inverse ? -1.0F : 1.0F));
      const Vec x = load(first, n);
      const Vec y = load(second, n);
      store(first, hn::NegMulAdd(y, sin, hn::Mul(x, cos)), n);
      store(second, hn::MulAdd(x, sin, hn::Mul(y, cos)), n);
      for (int64_t j = 0; !args.is_neox && j < 2 * n; ++j) head[2 * i + j] = sorted[j % 2][j / 2];
    });
  }
};

void add_kernels(Registry& registry) {
  registry.add_native<RmsNorm, FusedAddRmsNorm, SiluAndMul, RotaryEmbedding>(kDevice);
}

}  // namespace
}  // namespace tenon::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::cpu {
HWY_EXPORT(add_kernels);
void add_elementwise(Registry& registry) { HWY_DYNAMIC_DISPATCH(add_kernels)(registry); }
}  // namespace tenon::cpu
#endif
