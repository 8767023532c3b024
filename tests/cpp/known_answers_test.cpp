#include "ops/add.h"
#include "ops/embedding.h"
#include "ops/flash_attn_with_kvcache.h"
#include "ops/fused_experts.h"
#include "ops/gemm.h"
#include "ops/top_k_top_p_sampling_from_logits.h"
#include "ops/topk_softmax.h"
#include "plan/plan.h"
#include "support.h"

// The sweep holds kernels to the references. These hold both to answers worked out by hand from upstream's contracts.
namespace tenon {
namespace {

using enum DType;
using Values = std::vector<double>;

class KnownAnswers : public DeviceTest {
 protected:
  Tensor zeros(DType dtype, const Dims& shape) { return upload(dtype, shape, Values(shape.product())); }

  void run(const Call& call) {
    Selector selector(registry, {});
    Recorder recorder(*device, selector);
    recorder.call(call);
    Arena arena(*device, *stream);
    Plan(recorder, *stream, Plan::Replay::kDirect).run(arena);
    stream->synchronize();
  }

  std::string refusal_of(const Call& call) {
    return refusal_from([&] { run(call); });
  }

  void expect_near(const Tensor& tensor, const Values& expected, double tolerance = 1e-5) {
    expect_near(download(tensor), expected, tolerance);
  }

  static void expect_near(const Values& actual, const Values& expected, double tolerance) {
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) EXPECT_NEAR(actual[i], expected[i], tolerance) << "element " << i;
  }
};

TEST_P(KnownAnswers, Add) {
  const Tensor bytes = upload(kUInt8, {2}, {200, 3});
  run(ops::Add{bytes, bytes, 1, bytes});
  EXPECT_EQ(download(bytes), (Values{144, 6}));
  const Tensor flags = zeros(kBool, {2});
  EXPECT_TRUE(mentions(refusal_of(ops::Add{flags, flags, 1, flags}), {"add: input", "bool"}));
}

TEST_P(KnownAnswers, MaxNormScalesTheUsedRowsOfTheTable) {
  for (const DType dtype : {kFloat32, kFloat16, kBFloat16}) {
    for (const auto& [norm_type, norm] : {std::pair<double, double>{1, 7}, {2, 5}, {INFINITY, 4}}) {
      ops::Embedding op{.input = upload(kInt32, {3}, {0, 1, 0}),
                        .weight = upload(dtype, {3, 2}, {3, -4, 0.25, 0.5, 6, 8}),
                        .max_norm = norm / 2,
                        .norm_type = norm_type,
                        .out = zeros(dtype, {3, 2})};
      run(op);
      expect_near(op.weight, {1.5, -2, 0.25, 0.5, 6, 8});
      expect_near(op.out, {1.5, -2, 0.25, 0.5, 1.5, -2});
      op.weight.immutable = true;
      EXPECT_TRUE(mentions(refusal_of(op), {"max_norm writes weight"}));
    }
  }
}

TEST_P(KnownAnswers, Gemm) {
  ops::Gemm gemm{upload(kFloat32, {2, 2}, {1, 2, 3, 4}),
                 upload(kFloat32, {2, 1}, {10, 1}),
                 upload(kFloat32, {}, {1}),
                 2,
                 3,
                 1,
                 0,
                 zeros(kFloat32, {2, 1})};
  run(gemm);
  expect_near(gemm.Y, {29, 51});
  gemm.C = zeros(kFloat32, {3});
  EXPECT_TRUE(mentions(refusal_of(gemm), {"gemm: C [3]", "Y [2, 1]"}));
  gemm.transB = 1;
  EXPECT_TRUE(mentions(refusal_of(gemm), {"A [2, 2]", "B [2, 1]", "transB 1"}));
}

TEST_P(KnownAnswers, TopkSoftmax) {
  const double two = std::log(2);
  ops::TopkSoftmax op{zeros(kFloat32, {3, 2}),      zeros(kInt32, {3, 2}),
                      zeros(kInt32, {3, 2}),        upload(kFloat32, {3, 3}, {0, two, 0, NAN, 0, 0, 0, two, 0}),
                      /*renormalize=*/false,        upload(kFloat32, {3}, {0, 0, 1}),
                      upload(kBool, {3}, {0, 0, 1})};
  run(op);
  expect_near(op.topk_weights, {0.25, 0.5, 0, 0, 0.25, 0.5});
  EXPECT_EQ(download(op.topk_ids), (Values{2, 1, 2, 0, -1, -1}));
  EXPECT_EQ(download(op.token_expert_indices), (Values{0, 3, 1, 4, 2, 5}));
  op.topk_weights = zeros(kFloat32, {3, 4});
  EXPECT_TRUE(mentions(refusal_of(op), {"topk_weights [3, 4]", "1 to 3 experts"}));
}

TEST_P(KnownAnswers, FusedExperts) {
  ops::FusedExperts op{.hidden_states = upload(kFloat32, {1, 1}, {2}),
                       .w1 = upload(kFloat32, {2, 2, 1}, {9, 9, 1, 3}),
                       .w2 = upload(kFloat32, {2, 1, 1}, {9, 0.25}),
                       .topk_weights = upload(kFloat32, {1, 2}, {0.5, 0.5}),
                       .topk_ids = upload(kInt32, {1, 2}, {1, -1}),
                       .out = zeros(kFloat32, {1, 1})};
  const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
  run(op);
  expect_near(op.out, {0.5 * 0.25 * silu(2) * 6});
  op.apply_router_weight_on_input = true;
  op.topk_ids = upload(kInt32, {1, 2}, {1, device == &host_device() ? -1.0 : 2.0});
  run(op);
  expect_near(op.out, {0.25 * silu(1) * 3});
  if (device == &host_device()) {
    op.topk_ids = upload(kInt32, {1, 2}, {1, 2});
    EXPECT_TRUE(mentions(refusal_of(op), {"fused_experts", "out of range [0, 2)"}));
  }
  op.activation = "gelu";
  EXPECT_TRUE(mentions(refusal_of(op), {"activation 'gelu'"}));
}

TEST_P(KnownAnswers, DrawsFollowTheFilteredDistribution) {
  constexpr int64_t kDraws = 20000;
  ops::TopKTopPSamplingFromLogits op{
      .logits = upload(kFloat32, {1, 4}, {std::log(0.2), std::log(0.5), std::log(0.1), std::log(0.2)}),
      .indices = zeros(kInt32, {kDraws}),
      .out = zeros(kInt32, {kDraws})};
  const auto shares = [&](const char* order, double top_k, double top_p) {
    op.filter_apply_order = order;
    op.top_k = upload(kInt32, {}, {top_k});
    op.top_p = upload(kFloat32, {}, {top_p});
    ++op.offset;
    run(op);
    Values result(4);
    for (const double token : download(op.out)) result.at(static_cast<size_t>(token)) += 1.0 / kDraws;
    return result;
  };
  expect_near(shares("top_k_first", 0, 1), {0.2, 0.5, 0.1, 0.2}, 0.015);
  expect_near(shares("top_k_first", 2, 1), {2.0 / 7, 5.0 / 7, 0, 0}, 0.015);
  expect_near(shares("top_k_first", 2, 0.6), {0, 1, 0, 0}, 1e-9);
  expect_near(shares("joint", 2, 0.6), {2.0 / 9, 5.0 / 9, 0, 2.0 / 9}, 0.015);

  op.logits = upload(kFloat32, {1, 2}, {0, NAN});
  op.check_nan = true;
  EXPECT_TRUE(mentions(refusal_of(op), {"row 0", "NaN"}));
  op.filter_apply_order = "top_p_first";
  EXPECT_TRUE(mentions(refusal_of(op), {"filter_apply_order", "'top_p_first'"}));
}

TEST_P(KnownAnswers, AppendedKeysAreStoredRotated) {
  const Dims token = {1, 1, 1, 2};
  // The caches have two rows, and a third that they must leave alone.
  const Tensor keys = zeros(kFloat32, {1, 3, 1, 2});
  ops::FlashAttnWithKvcache op{.q = zeros(kFloat32, token),
                               .k_cache = keys.narrow(1, 0, 2),
                               .v_cache = zeros(kFloat32, {1, 2, 1, 2}),
                               .k = upload(kFloat32, token, {1, 2}),
                               .v = upload(kFloat32, token, {4, 6}),
                               .rotary_cos = upload(kFloat32, {2, 1}, {1, 0}),
                               .rotary_sin = upload(kFloat32, {2, 1}, {0, 1}),
                               .cache_seqlens = upload(kInt32, {1}, {1}),
                               .out = zeros(kFloat32, token)};
  run(op);
  expect_near(op.out, {2, 3});
  EXPECT_EQ(download(keys), (Values{0, 0, -2, 1, 0, 0}));
  op.cache_seqlens = upload(kInt32, {1}, {2});
  if (device == &host_device()) {
    EXPECT_TRUE(mentions(refusal_of(op), {"out of range", "room for 2"}));
  } else {
    run(op);
  }
  EXPECT_EQ(download(keys), (Values{0, 0, -2, 1, 0, 0}));
  op.cache_seqlens = {};
  EXPECT_TRUE(mentions(refusal_of(op), {"k and v need cache_seqlens"}));
}

TENON_TEST_ON_EACH_DEVICE(KnownAnswers);

}  // namespace
}  // namespace tenon
