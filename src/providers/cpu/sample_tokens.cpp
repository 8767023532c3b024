#include <span>

#include "core/thread_pool.h"
#include "ops/adjust_logits.h"
#include "ops/token_race.h"
#include "providers/cpu/providers.h"

namespace tenon::cpu {
namespace {

/// Element `i` of a vector with any stride.
template <class T>
T& at(const Tensor& vector, int64_t i) {
  return vector.data<T>()[i * vector.strides[0]];
}

void widen(const Tensor& row, float* out) {
  visit_float(row.dtype, [&]<class T>(T) {
    std::transform(row.data<T>(), row.data<T>() + row.numel(), out, [](T logit) { return static_cast<float>(logit); });
  });
}

struct AdjustLogits : Kernel<ops::AdjustLogits> {
  static constexpr std::string_view kName = "scatter";

  static void run(const Op& args, const Launch& /*launch*/) {
    const int64_t size = args.logits.shape[1];
    parallel_rows(args.logits.shape[0], size, [&](int64_t row) {
      auto* out = args.out.row(row).data<float>();
      widen(args.logits.row(row), out);
      const Op::Penalties penalties{at<float>(args.repetition_penalties, row), at<float>(args.frequency_penalties, row),
                                    at<float>(args.presence_penalties, row)};
      for (int64_t i = 0; i < at<int32_t>(args.lengths, row); ++i) {
        const int64_t entry = checked_index(Op::kName, at<int32_t>(args.starts, row) + i, args.token_ids.shape[0]);
        float& logit = out[checked_index(Op::kName, at<int32_t>(args.token_ids, entry), size)];
        logit = penalties.apply(logit + at<float>(args.biases, entry), at<int32_t>(args.counts, entry));
      }
    });
  }
};

/// One row of logits, as TokenRace asks about it.
struct Row {
  float logit(int token) const { return logits[token]; }

  ops::Standing race(const ops::TokenRace& race, float least) const {
    ops::Standing standing;
    for (int token = 0; token < std::ssize(logits); ++token) {
      if (logits[token] >= least) race.enter(standing, logits[token], token);
    }
    return standing;
  }

  std::span<const float> logits;
};

struct SampleTokens : Kernel<ops::SampleTokens> {
  static constexpr std::string_view kName = "gumbel_race";

  static Refusal supports(const Op& args) { return ops::TokenRace::supports(args); }

  /// Each thread has room for a row, and for its top k.
  explicit SampleTokens(const Op& args) {
    workspace_bytes = thread_count() * 2 * args.logits.shape[1] * size_of(DType::kFloat32);
  }

  static void run(const Op& args, const Launch& launch) {
    const int64_t size = args.logits.shape[1];
    parallel_for(args.logits.shape[0], [&](int64_t row, int thread) {
      if (!(at<float>(args.temperature, row) > 0)) return;
      const std::span logits(reinterpret_cast<float*>(launch.workspace) + thread * 2 * size, size);
      widen(args.logits.row(row), logits.data());
      std::ranges::transform(logits, logits.begin(), [](float logit) { return ops::TokenSearch::cleaned(logit); });

      float least = -INFINITY;
      if (const int64_t k = at<int64_t>(args.top_k, row); k >= 1 && k < size) {
        const std::span top(logits.data() + size, k);
        std::ranges::partial_sort_copy(logits, top, std::greater());
        least = top.back();
      }
      const ops::TokenRace race{std::ranges::max(logits), 1 / at<float>(args.temperature, row),
                                at<float>(args.min_p, row), at<float>(args.top_p, row),
                                ops::random_stream(at<int64_t>(args.seeds, row), at<int64_t>(args.positions, row))};
      at<int64_t>(args.out, row) = race.draw(Row{logits}, least);
    });
  }
};

}  // namespace

void add_sample_tokens(Registry& registry) { registry.add_native<AdjustLogits, SampleTokens>(kDevice); }

}  // namespace tenon::cpu
