#include <span>

#include "core/thread_pool.h"
#include "ops/token_search.h"
#include "providers/cpu/providers.h"

namespace tenon::cpu {
namespace {

using ops::Measure;
using ops::TokenSearch;

struct Token {
  uint64_t key;
  uint64_t mass;
};

/// One row of logits, as TokenSearch asks about it.
struct Row {
  uint64_t mass_from(uint64_t key) const {
    uint64_t sum = 0;
    for (const Token& token : tokens) sum += token.key >= key ? token.mass : 0;
    return sum;
  }

  /// Each digit moves the tokens that share it to the front, so that the next looks at those alone.
  uint64_t first_reaching(uint64_t target, Measure measure) const {
    constexpr int kDigitBits = 10;
    constexpr int kDigits = 1 << kDigitBits;
    std::span<Token> left = tokens;
    for (int shift = key_bits; left.size() > 1;) {
      shift = std::max(shift - kDigitBits, 0);
      const auto digit_of = [&](const Token& token) { return static_cast<int>((token.key >> shift) % kDigits); };
      uint64_t sums[kDigits] = {};
      for (const Token& token : left) sums[digit_of(token)] += measure == Measure::kMass ? token.mass : 1;
      const int digit = TokenSearch::pick_digit(sums, kDigits, target);
      const auto others = std::ranges::partition(left, [&](const Token& token) { return digit_of(token) == digit; });
      left = left.first(left.size() - others.size());
    }
    return left[0].key;
  }

  std::span<Token> tokens;
  int key_bits;
};

struct TopKTopP : Kernel<ops::TopKTopPSamplingFromLogits> {
  static constexpr std::string_view kName = "radix_search";

  static Refusal supports(const Op& args) { return TokenSearch::supports(args); }

  explicit TopKTopP(const Op& args) {
    workspace_bytes = thread_count() * args.logits.shape[1] * static_cast<int64_t>(sizeof(Token));
  }

  static void run(const Op& args, const Launch& launch) {
    const TokenSearch search(args);
    const Tensor top_k = args.top_k.broadcast_to(args.out.shape);
    const Tensor top_p = args.top_p.broadcast_to(args.out.shape);
    parallel_for(args.out.numel(), [&](int64_t i, int thread) {
      const std::span tokens(reinterpret_cast<Token*>(launch.workspace) + int64_t{thread} * search.size(),
                             search.size());
      visit_float(args.logits.dtype, [&]<class T>(T) { weigh<T>(args, search, args.row_of(i), tokens); });
      set_int(args.out, i,
              search.draw(Row{tokens, search.key_bits()}, get_int(top_k, i), static_cast<float>(get(top_p, i)),
                          uniform(args.seed, args.offset, i)));
    });
  }

  template <class T>
  static void weigh(const Op& args, const TokenSearch& search, int64_t row, std::span<Token> tokens) {
    const T* logits = args.logits.row(row).data<T>();
    float largest = -INFINITY;
    for (int i = 0; i < search.size(); ++i) {
      const auto logit = static_cast<float>(logits[i]);
      if (std::isnan(logit)) args.found_nan(row);
      largest = std::max(largest, TokenSearch::cleaned(logit));
    }
    for (int i = 0; i < search.size(); ++i) {
      const float logit = TokenSearch::cleaned(static_cast<float>(logits[i]));
      tokens[i] = {search.key_of(logit, i), TokenSearch::mass_of(logit, largest)};
    }
  }
};

}  // namespace

void add_top_k_top_p(Registry& registry) { registry.add_native<TopKTopP>(kDevice); }

}  // namespace tenon::cpu
