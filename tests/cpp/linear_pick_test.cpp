#include "ops/fused/linear_pick.h"

#include <random>

#include "ops/logit_bounds.h"
#include "plan/plan.h"
#include "support.h"

namespace tenon {
namespace {

/// Each of these strains the bounds in its own way.
enum class HeadKind : uint8_t {
  kPlain,
  kOutliers,  ///< A few elements set the scales, and the rest round coarsely.
  kNearTies,  ///< All rows are nearly one row, so the order of summation decides.
  kAligned,   ///< Every rounding error has the input's sign, which is Cauchy-Schwarz's worst case.
  kExtreme,   ///< Rows of any magnitude, so that sums underflow and overflow.
  kNotFinite,
  kZeros,
};
constexpr int kHeadKinds = 7;

struct SeededHead {
  SeededHead(HeadKind kind, int64_t rows, int64_t tokens, int64_t depth, uint64_t seed)
      : input(rows * depth), weight(tokens * depth) {
    // Triangular on (-1, 1).
    const auto next = [&seed] {
      const uint64_t bits = mix_bits(seed++);
      return static_cast<double>(bits >> 32) * 0x1p-32 - static_cast<double>(bits & UINT32_MAX) * 0x1p-32;
    };
    for (double& value : input) value = kind == HeadKind::kAligned ? 1 : next();
    for (int64_t token = 0; token < tokens; ++token) {
      const double magnitude = kind == HeadKind::kExtreme ? std::exp2(std::round(135 * next())) : 1;
      const double lean = next() < 0 ? -0.49 : 0.49;
      for (int64_t k = 0; k < depth; ++k) {
        double& value = weight[token * depth + k];
        value = kind == HeadKind::kZeros ? 0 : magnitude * next();
        if (kind == HeadKind::kNearTies && token > 0) value = weight[k] * (1 + value / 64);
        if (kind == HeadKind::kAligned) value = (k == 0 ? 127 : std::round(2 * value) + lean) / 128;
        if (kind == HeadKind::kOutliers && k == token % 5) value *= 300;
      }
    }
    const auto anywhere = [&](std::vector<double>& values) -> double& {
      return values[mix_bits(seed++) % values.size()];
    };
    if (kind == HeadKind::kOutliers) anywhere(input) = 2000;
    if (kind == HeadKind::kExtreme) {
      const double magnitude = std::exp2(std::round(100 * next()));
      for (double& value : input) value *= magnitude;
    }
    for (int count = 0; kind == HeadKind::kNotFinite && count < 3; ++count) {
      anywhere(next() < 0.5 ? weight : input) = std::array{NAN, INFINITY, -INFINITY}[mix_bits(seed++) % 3];
    }
  }

  std::vector<double> input;
  std::vector<double> weight;
};

class Int8Bounds : public DeviceTest {};

// The input is rounded to 8 bits here, which strains its share of the bound more than a kernel's 16 do.
TEST_P(Int8Bounds, HoldEverySumAndRuleOutMostTokens) {
  constexpr int64_t kTokens = 300;
  Selector selector(registry, {.strict = true});
  for (int trial = 0; trial < 6 * kHeadKinds; ++trial) {
    const auto kind = static_cast<HeadKind>(trial % kHeadKinds);
    const int depth = std::array{16, 80, 512}[trial % 3];
    SeededHead head(kind, 1, kTokens, depth, uint64_t{1} << 32 << trial % 32);
    head.weight.insert(head.weight.end(), head.input.begin(), head.input.end());
    const ops::RoundRowsToInt8 rounding{
        upload(DType::kBFloat16, {kTokens + 1, depth}, head.weight),
        upload(DType::kInt8, {kTokens + 1, depth}, std::vector<double>(head.weight.size())),
        upload(DType::kFloat32, {kTokens + 1, 3}, std::vector<double>(3 * (kTokens + 1)))};
    Recorder recorder(*device, selector);
    recorder.call(rounding);
    Arena arena(*device, *stream);
    Plan(recorder, *stream, Plan::Replay::kDirect).run(arena);
    const std::vector<double> values = download(rounding.input);
    const std::vector<double> codes = download(rounding.codes);
    const std::vector<double> measures = download(rounding.measures);
    const auto measures_of = [&](int64_t row) {
      const auto at = [&](int i) { return static_cast<float>(measures[3 * row + i]); };
      return ops::RoundedVector{at(0), at(1), at(2)};
    };

    std::vector<ops::Interval> intervals;
    for (int64_t token = 0; token < kTokens; ++token) {
      double of_codes = 0;
      double exact = 0;
      float summed = 0;
      for (int64_t k = 0; k < depth; ++k) {
        of_codes += codes[token * depth + k] * codes[kTokens * depth + k];
        exact += values[token * depth + k] * values[kTokens * depth + k];
        summed += static_cast<float>(values[token * depth + k] * values[kTokens * depth + k]);
      }
      const auto [lower, upper] = intervals.emplace_back(
          ops::bound_product(static_cast<float>(of_codes), measures_of(kTokens), measures_of(token), depth));
      for (const double sum : {exact, double{summed}}) {
        const double as_picked = std::isnan(sum) ? INFINITY : sum;
        ASSERT_TRUE(lower <= as_picked && as_picked <= upper)
            << "trial " << trial << ", token " << token << ": " << sum << " is outside " << lower << ", " << upper;
      }
    }
    if (kind != HeadKind::kPlain) continue;
    const float floor = std::ranges::max(intervals, {}, &ops::Interval::lower).lower;
    EXPECT_LT(std::ranges::count_if(intervals, [&](ops::Interval each) { return each.upper >= floor; }), kTokens / 20);
  }
}

TENON_TEST_ON_EACH_DEVICE(Int8Bounds);

TEST(TokenNoise, LiesJustUnderItsCeiling) {
  for (int step = 0; step <= 1 << 20; ++step) {
    const float small = std::exp2(-33 * static_cast<float>(step) * 0x1p-20F);
    for (const float unclamped : {small, 1 - small}) {
      const float uniform = std::clamp(unclamped, 0x1p-33F, 1 - 0x1p-24F);
      const float gap = ops::TokenRace::noise_ceiling(uniform) - ops::TokenRace::noise(uniform);
      ASSERT_TRUE(gap > 5e-4 && gap < ops::TokenRace::kCeilingSlack - 0.1) << uniform << " has the gap " << gap;
    }
  }
}

TEST(ScoreBounds, NeverRuleOutTheWinnerOfARace) {
  std::mt19937 random(5);
  std::normal_distribution<float> normal;
  for (int trial = 0; trial < 2000; ++trial) {
    const float temperature = std::exp2(static_cast<float>(trial % 41 - 20) * (trial % 7 == 0 ? 6.0F : 0.5F));
    const float offset = trial % 3 == 0 ? 3e6F * temperature : 0;  // The logits then have few bits to spare.
    std::vector<float> logits(50);
    for (float& logit : logits) logit = std::min(offset, 1e38F) + std::min(temperature, 1e30F) * normal(random);
    const ops::TokenRace race{std::ranges::max(logits), 1 / temperature, 0, 1, ops::random_stream(trial, 0)};
    ops::Standing standing;
    std::vector<ops::Interval> scores;
    for (int token = 0; const float logit : logits) {
      scores.push_back(ops::bound_score({logit, logit}, temperature, ops::token_uniform(race.stream, token)));
      race.enter(standing, logit, token++);
    }
    ASSERT_GE(scores[standing.winner].upper, std::ranges::max(scores, {}, &ops::Interval::lower).lower) << trial;
  }
}

class ScreenedPick : public DeviceTest {
 protected:
  Tensor blank(DType dtype, const Dims& shape) { return upload(dtype, shape, std::vector<double>(shape.product())); }

  /// The tokens, and then the bits of their logits.
  std::vector<double> results_of(const ops::LinearPick& pick, bool is_fused) {
    Selector selector(registry, {.strict = true, .deterministic = true});
    Recorder recorder(*device, selector);
    if (pick.codes) recorder.call(ops::RoundRowsToInt8{pick.weight, pick.codes, pick.measures});
    recorder.call(pick);
    EXPECT_EQ(recorder.steps().back().call.name() == pick.kName, is_fused);
    Arena arena(*device, *stream);
    Plan(recorder, *stream, Plan::Replay::kDirect).run(arena);
    std::vector<double> results = download(pick.tokens);
    const Tensor bytes =
        Tensor::contiguous(*device, pick.picked_logits.data(), DType::kUInt8, {pick.picked_logits.bytes()});
    std::ranges::copy(download(bytes), std::back_inserter(results));
    return results;
  }
};

TEST_P(ScreenedPick, HasTheBitsOfTheFullProductAndTheOrdinaryPick) {
  if (std::ranges::count(registry.providers(), ops::LinearPick::kName, &Provider::op) == 0) {
    GTEST_SKIP() << "no kernel fuses the head and the pick";
  }
  std::mt19937 random(11);
  const auto one_of = [&](std::initializer_list<double> values) { return values.begin()[random() % values.size()]; };
  for (int trial = 0; trial < 4 * kHeadKinds; ++trial) {
    const DType dtype = trial % 4 == 3 ? DType::kFloat16 : DType::kBFloat16;
    const int64_t depth = trial == 0 || trial == 2 ? 1072 : 16 + trial % 5 * 64;
    const int64_t tokens = 8500 + random() % 500;
    const SeededHead head(static_cast<HeadKind>(trial % kHeadKinds), 8, tokens, depth, uint64_t{random()} << 32);
    const Tensor input = upload(dtype, {8, depth}, head.input);
    const Tensor weight = upload(dtype, {tokens, depth}, head.weight);
    const Tensor codes = blank(DType::kInt8, weight.shape);
    const Tensor measures = blank(DType::kFloat32, {tokens, 3});
    for (int round = 0; round < 12; ++round) {
      const int64_t rows = round < 8 ? 1 + round % 2 : 3 + random() % 6;
      const auto each = [&](DType type, std::initializer_list<double> choices) {
        std::vector<double> values(rows);
        for (double& value : values) value = one_of(choices);
        return upload(type, {rows}, values);
      };
      ops::LinearPick pick{.input = input.narrow(0, random() % (9 - rows), rows),
                           .weight = weight,
                           .num_tokens = tokens - round % 3,
                           .soft_cap = one_of({0, 0, 30, 0.7}),
                           .tokens = blank(DType::kInt64, {rows}),
                           .picked_logits = blank(dtype, {rows})};
      if (round % 4 != 0) {
        pick.take_settings({{},
                            each(DType::kFloat32, {0, 1e-4, 0.3, 0.6, 1, 20, 1e30}),
                            each(DType::kFloat32, {0, 0, 0, 0, 0, 0.2}),
                            each(DType::kInt64, {0, 0, 0, 2, 50, 300}),
                            each(DType::kFloat32, {1, 1, 1, 1, 0.8}),
                            each(DType::kInt64, {1, 2, 3, 4}),
                            each(DType::kInt64, {static_cast<double>(trial), 100.0 + round}),
                            {}});
      }
      ops::LinearPick screened = pick;
      screened.codes = codes;
      screened.measures = measures;
      const std::vector<double> got = results_of(screened, /*is_fused=*/true);
      ASSERT_EQ(got, results_of(pick, /*is_fused=*/false)) << "trial " << trial << ", round " << round;
    }
  }
}

TENON_TEST_ON_EACH_DEVICE(ScreenedPick);

}  // namespace
}  // namespace tenon
