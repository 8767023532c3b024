#include "core/thread_pool.h"
#include "ops/argmax.h"
#include "ops/compute_topk_logprobs.h"
#include "providers/cpu/providers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "providers/cpu/sampling.cpp"
#include <hwy/foreach_target.h>

#include "providers/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE {
namespace {

/// The order of argmax, in which NaN is greatest.
template <class Real>
bool beats(Real challenger, Real holder) {
  return !std::isnan(holder) && !(challenger <= holder);
}

/// Calls `visit(index, value)` for at least those elements that beat `bar` as it then stands, which `visit` may raise.
/// Few do, so most vectors are passed over whole.
template <class T, class Visit>
HWY_INLINE void for_each_contender(const T* row, int64_t size, const float& bar, const Visit& visit) {
  for_each_vector(size, [&](int64_t first, int64_t n) HWY_ATTR {
    const Vec values = load(row + first, n);
    if (hn::AllTrue(kFloats, hn::Le(values, splat(bar)))) return;
    float lanes[kLanes];
    store(lanes, values);
    for (int64_t i = 0; i < n; ++i) visit(first + i, lanes[i]);
  });
}

struct Argmax : Kernel<ops::Argmax> {
  static constexpr std::string_view kName = kTarget;

  static void run(const Op& args, const Launch& /*launch*/) {
    const Op::Search search = args.search();
    const IndexMap outputs = args.out.element_map();
    const auto run_as = [&]<class T>(T) HWY_ATTR {
      parallel_rows(args.out.numel(), search.length, [&](int64_t output) HWY_ATTR {
        args.out.data<int64_t>()[outputs(output)] = find(args.input.data<T>() + search.starts(output), search);
      });
    };
    args.input.dtype == DType::kFloat64 ? run_as(double()) : visit_float(args.input.dtype, run_as);
  }

  static int64_t find(const double* row, const Op::Search& search) {
    int64_t best = 0;
    for (int64_t i = 1; i < search.length; ++i) {
      if (beats(row[search.steps(i)], row[search.steps(best)])) best = i;
    }
    return best;
  }

  template <class T>
  static int64_t find(const T* row, const Op::Search& search) {
    int64_t best = 0;
    auto most = static_cast<float>(row[0]);
    const auto visit = [&](int64_t index, float value) {
      if (beats(value, most)) std::tie(best, most) = std::pair(index, value);
    };
    if (search.steps.is_uniform() && search.steps.uniform_stride() == 1) {
      for_each_contender(row, search.length, most, visit);
    } else {
      for (int64_t i = 0; i < search.length; ++i) visit(i, static_cast<float>(row[search.steps(i)]));
    }
    return best;
  }
};

struct ComputeTopkLogprobs : Kernel<ops::ComputeTopkLogprobs> {
  static constexpr std::string_view kName = kTarget;

  static void run(const Op& args, const Launch& /*launch*/) {
    visit_float(args.logits.dtype, [&]<class T>(T) HWY_ATTR {
      parallel_rows(args.logits.shape[0], args.logits.shape[1], [&](int64_t row) HWY_ATTR { score<T>(args, row); });
    });
  }

  template <class T>
  static void score(const Op& args, int64_t row) {
    const int64_t size = args.logits.shape[1];
    const int64_t count = args.num_logprobs;
    const T* logits = args.logits.data<T>() + row * args.logits.strides[0];
    int64_t* tokens = args.logprob_token_ids.data<int64_t>() + row * (1 + count);
    float* values = args.logprobs.data<float>() + row * (1 + count);
    tokens[0] = checked_index(Op::kName, args.sampled_token_ids.data<int64_t>()[row], size);
    values[0] = static_cast<float>(logits[tokens[0]]);
    find_top(logits, size, tokens + 1, values + 1, count);
    args.selected_token_ranks.data<int64_t>()[row] = rank_of(logits, size, tokens[0]);

    int64_t best = 0;
    float most = 0;
    find_top(logits, size, &best, &most, 1);
    // Summed in pieces, since one float32 chain over a whole vocabulary would lose digits.
    constexpr int64_t kPiece = 1024;
    double total = 0;
    for (int64_t first = 0; first < size; first += kPiece) {
      Vec sum = splat(0);
      for_each_vector(std::min(kPiece, size - first), [&](int64_t i, int64_t n) HWY_ATTR {
        const Vec term = exp(hn::Sub(load(logits + first + i, n), splat(most)));
        sum = hn::Add(sum, hn::IfThenElseZero(hn::FirstN(kFloats, n), term));
      });
      total += sum_of(sum);
    }
    for (int64_t i = 0; i <= count; ++i) values[i] = values[i] - most - static_cast<float>(std::log(total));
  }

  /// Keeps the best `count` in order, by insertion.
  template <class T>
  static void find_top(const T* logits, int64_t size, int64_t* tokens, float* values, int64_t count) {
    if (count == 0) return;
    int64_t held = 0;
    float bar = NAN;  // Lets everything through until the list is full.
    for_each_contender(logits, size, bar, [&](int64_t token, float value) {
      if (held == count && !beats(value, bar)) return;
      int64_t place = held < count ? held++ : count - 1;
      for (; place > 0 && beats(value, values[place - 1]); --place) {
        tokens[place] = tokens[place - 1];
        values[place] = values[place - 1];
      }
      tokens[place] = token;
      values[place] = value;
      if (held == count) bar = values[count - 1];
    });
  }

  template <class T>
  static int64_t rank_of(const T* logits, int64_t size, int64_t token) {
    const auto own = static_cast<float>(logits[token]);
    const float bar = own == -INFINITY ? NAN : std::nextafter(own, -INFINITY);
    int64_t rank = 1;
    for_each_contender(logits, size, bar, [&](int64_t other, float value) {
      rank += (other < token ? !beats(own, value) : beats(value, own)) ? 1 : 0;
    });
    return rank;
  }
};

void add_kernels(Registry& registry) { registry.add_native<Argmax, ComputeTopkLogprobs>(kDevice); }

}  // namespace
}  // namespace tenon::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::cpu {
HWY_EXPORT(add_kernels);
void add_sampling(Registry& registry) { HWY_DYNAMIC_DISPATCH(add_kernels)(registry); }
}  // namespace tenon::cpu
#endif
