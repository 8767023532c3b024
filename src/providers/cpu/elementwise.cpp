#include "core/thread_pool.h"
#include "ops/fused/qk_norm_rope_cache.h"
#include "ops/gelu_tanh_and_mul.h"
#include "ops/gemma_rms_norm.h"
#include "ops/rotary_embedding.h"
#include "providers/cpu/providers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "providers/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "providers/cpu/norm-inl.h"

// Elementwise and row-wise kernels, which read each row once or twice.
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

template <class Op>
struct Norm : Kernel<Op> {
  static constexpr std::string_view kName = kTarget;

  static void run(const Op& args, const Launch& /*launch*/) {
    for_each_row(args.out, args.input, [&]<class T>(T* out, const T* input) HWY_ATTR {
      normalize(out, input, args.weight.template data<T>(), args.input.shape[-1], args.epsilon, Op::kAddsOne);
    });
  }
};

template <class Op>
struct AddAndNorm : Kernel<Op> {
  static constexpr std::string_view kName = kTarget;

  static void run(const Op& args, const Launch& /*launch*/) {
    for_each_row(args.input, args.residual, [&]<class T>(T* input, T* residual) HWY_ATTR {
      add_and_normalize(input, residual, args.weight.template data<T>(), args.input.shape[-1], args.epsilon,
                        Op::kAddsOne);
    });
  }
};

template <class Op>
struct Gate : Kernel<Op> {
  static constexpr std::string_view kName = kTarget;

  static void run(const Op& args, const Launch& /*launch*/) {
    const int64_t size = args.out.shape[-1];
    for_each_row(args.out, args.input, [&]<class T>(T* out, const T* input) HWY_ATTR {
      for_each_vector(size, [&](int64_t i, int64_t n) HWY_ATTR {
        store(out + i, gated<T>(Op::kActivation, load(input + i, n), load(input + size + i, n)), n);
      });
    });
  }
};

struct Turn {
  bool is_neox = true;
  bool is_inverse = false;
};

template <class T, class Table>
HWY_INLINE void rotate_head(T* head, const Table* angles, int64_t pairs, Turn turn) {
  for_each_vector(pairs, [&](int64_t i, int64_t n) HWY_ATTR {
    // Interleaved pairs are first separated into two halves, which is NeoX's layout.
    T sorted[2][kLanes];
    for (int64_t j = 0; !turn.is_neox && j < 2 * n; ++j) sorted[j % 2][j / 2] = head[2 * i + j];
    T* first = turn.is_neox ? head + i : sorted[0];
    T* second = turn.is_neox ? head + pairs + i : sorted[1];
    const Vec cos = load(angles + i, n);
    const Vec sin = hn::Mul(load(angles + pairs + i, n), splat(turn.is_inverse ? -1.0F : 1.0F));
    const Vec x = load(first, n);
    const Vec y = load(second, n);
    store(first, hn::NegMulAdd(y, sin, hn::Mul(x, cos)), n);
    store(second, hn::MulAdd(x, sin, hn::Mul(y, cos)), n);
    for (int64_t j = 0; !turn.is_neox && j < 2 * n; ++j) head[2 * i + j] = sorted[j % 2][j / 2];
  });
}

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
                    table.data<Table>() + position * table.strides[0], table.shape[1] / 2,
                    {args.is_neox, args.inverse});
      }
    });
  }
};

struct QkNormRopeCache : Kernel<ops::QkNormRopeCache> {
  static constexpr std::string_view kName = kTarget;

  static Refusal supports(const Op& args) {
    return args.cos_sin_cache.dtype == DType::kFloat32 ? Refusal() : "needs a float32 cos_sin_cache";
  }

  static void run(const Op& args, const Launch& /*launch*/) {
    const int64_t elements = (args.query.shape[1] + 2 * args.key.shape[1]) * args.key.shape[2];
    visit_float(args.query.dtype, [&]<class T>(T) HWY_ATTR {
      parallel_rows(args.key.shape[0], elements, [&](int64_t token) HWY_ATTR { pass<T>(args, token); });
    });
  }

  template <class T>
  static void pass(const Op& args, int64_t token) {
    const Tensor& table = args.cos_sin_cache;
    const int64_t size = args.key.shape[2];
    const int64_t position =
        checked_index(ops::RotaryEmbedding::kName, args.positions.data<int64_t>()[token], table.shape[0]);
    const auto head_of = [&](const Tensor& states, int64_t head) {
      return states.data<T>() + token * states.strides[0] + head * states.strides[1];
    };
    const auto turn = [&](const Tensor& states, const Tensor& weight) HWY_ATTR {
      for (int64_t head = 0; head < states.shape[1]; ++head) {
        T* values = head_of(states, head);
        if (weight) normalize(values, values, weight.data<T>(), size, args.epsilon, args.gemma_norm);
        rotate_head(values, table.data<float>() + position * table.strides[0], table.shape[1] / 2, Turn());
      }
    };
    const int64_t slot = token < args.slot_mapping.shape[0] ? args.slot_mapping.data<int64_t>()[token] : -1;
    const int64_t page = args.key_cache.shape[1];
    if (slot >= 0) checked_index(ops::ReshapeAndCacheFlash::kName, slot, args.key_cache.shape[0] * page);
    const auto write = [&](const Tensor& cache, const Tensor& states, bool normalizes) HWY_ATTR {
      for (int64_t head = 0; slot >= 0 && head < states.shape[1]; ++head) {
        T* cached =
            cache.data<T>() + slot / page * cache.strides[0] + slot % page * cache.strides[1] + head * cache.strides[2];
        std::copy_n(head_of(states, head), size, cached);
        if (normalizes) normalize<T>(cached, cached, /*weight=*/nullptr, size, args.epsilon, /*adds_one=*/false);
      }
    };
    write(args.value_cache, args.value, args.value_norm);  // First, since the values may be the keys.
    turn(args.query, args.query_norm_weight);
    turn(args.key, args.key_norm_weight);
    write(args.key_cache, args.key, /*normalizes=*/false);
  }
};

void add_kernels(Registry& registry) {
  registry.add_native<Norm<ops::RmsNorm>, Norm<ops::GemmaRmsNorm>, AddAndNorm<ops::FusedAddRmsNorm>,
                      AddAndNorm<ops::GemmaFusedAddRmsNorm>, Gate<ops::SiluAndMul>, Gate<ops::GeluTanhAndMul>,
                      RotaryEmbedding, QkNormRopeCache>(kDevice);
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
