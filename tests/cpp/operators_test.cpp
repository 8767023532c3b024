#include "tenon/operators.h"

#include "support.h"

namespace tenon {
namespace {

using enum DType;
using Values = std::vector<double>;

/// The public interface, on the test's device and stream.
class PublicOperators : public DeviceTest {
 protected:
  Operators open(const std::string& ops_json = "") {
    return Operators({.device = GetParam(), .stream = stream->handle(), .ops_json = ops_json, .strict = true});
  }

  TensorView view(DType dtype, const Dims& shape, const Values& values = {}) {
    const Tensor tensor = upload(dtype, shape, values);
    return {tensor.data(), dtype, {shape.begin(), shape.end()}};
  }

  Values read(const TensorView& view) {
    int64_t count = 1;
    for (const int64_t size : view.shape) count *= size;
    return download(Tensor::contiguous(*device, const_cast<void*>(view.data), view.dtype, {count}));
  }
};

TEST_P(PublicOperators, TakeUpstreamsArgumentsAfterTheResults) {
  Operators ops = open();
  const TensorView x = view(kFloat32, {2, 2}, {1, 2, 4, 3});
  const TensorView transposed = {x.data, kFloat32, {2, 2}, {1, 2}};
  const TensorView out = view(kFloat32, {2, 2});
  const TensorView ids = view(kInt64, {2});
  ops.add(out, x, transposed, 10);
  EXPECT_EQ(read(out), (Values{11, 42, 24, 33}));
  ops.linear(out, x, x, view(kFloat32, {2}, {100, 200}));
  EXPECT_EQ(read(out), (Values{105, 210, 110, 225}));
  ops.gemm(out, x, x, x, 2, -1, /*trans_a=*/1);
  EXPECT_EQ(read(out), (Values{33, 26, 24, 23}));
  ops.argmax(ids, x, 1);
  EXPECT_EQ(read(ids), (Values{1, 0}));
  ops.index_select(out, x, 1, ids);
  EXPECT_EQ(read(out), (Values{2, 1, 3, 4}));
  ops.embedding(out, ids, x);
  EXPECT_EQ(read(out), (Values{4, 3, 1, 2}));
}

TEST_P(PublicOperators, AttendOverWhatTheyCached) {
  Operators ops = open();
  const TensorView keys = view(kFloat32, {1, 2, 1, 2});
  const TensorView values = view(kFloat32, {1, 2, 1, 2});
  ops.reshape_and_cache_flash(view(kFloat32, {2, 1, 2}), view(kFloat32, {2, 1, 2}, {1, 2, 5, 8}), keys, values,
                              view(kInt64, {2}, {1, 0}), "auto", {}, {});
  const TensorView one = view(kFloat32, {1, 1, 1, 2});
  ops.flash_attn_with_kvcache(one, view(kFloat32, {1, 1, 1, 2}), keys, values);
  EXPECT_EQ(read(one), (Values{3, 5}));

  const TensorView both = view(kFloat32, {2, 1, 2});
  const TensorView starts = view(kInt32, {2}, {0, 2});
  ops.flash_attn_varlen_func(both, view(kFloat32, {2, 1, 2}), keys, values, starts, starts, 2, 2, 0, {},
                             /*causal=*/true, {-1, -1}, 0, {}, false, view(kInt32, {1, 1}));
  EXPECT_EQ(read(both), (Values{5, 8, 3, 5}));
}

TEST_P(PublicOperators, HaveTheAdapters) {
  Operators ops = open();
  const TensorView token = view(kInt16, {}, {0});
  ops.random_sample(token, view(kFloat32, {3}, {0, 0.1, -9}), 0.9, 1, 2, 1);
  EXPECT_EQ(read(token), Values{0});
  ops.random_sample(token, view(kFloat32, {3}, {0, 0.1, -9}), 0.9, 1, 1, 1);
  EXPECT_EQ(read(token), Values{1});

  // The module pairs neighbours, and turns the first pair by one radian for each position.
  const TensorView states = view(kFloat32, {1, 1, 4}, {1, 0, 7, 8});
  RoPE(ops, {.max_position_embeddings = 4, .rope_theta = 1e4, .head_dim = 4}).forward(states, view(kInt32, {1}, {2}));
  EXPECT_NEAR(read(states)[0], std::cos(2), 1e-6);
  EXPECT_NEAR(read(states)[1], std::sin(2), 1e-6);
}

TEST_P(PublicOperators, NameTheCauseOfABadCall) {
  const TensorView x = view(kFloat32, {2});
  const auto refusal = [&](const TensorView& other, const std::string& ops_json = "") {
    return refusal_from([&] { open(ops_json).add(x, x, other); });
  };
  EXPECT_TRUE(mentions(refusal({}), {"add: other is required"}));
  EXPECT_TRUE(mentions(refusal({x.data, kInt32, {2}}), {"add: other must be float32"}));
  EXPECT_TRUE(mentions(refusal({x.data, kFloat32, {-2}}), {"negative size"}));
  EXPECT_TRUE(mentions(refusal({x.data, kFloat32, {2}, {1, 1}}), {"has 2 strides"}));
  EXPECT_TRUE(mentions(refusal({nullptr, kFloat32, {2}}), {"has no data"}));
  EXPECT_TRUE(mentions(refusal(x, R"({"add": {"implementations": [8]}})"), {"slot 8 (aten)", "tenon build aten"}));
  EXPECT_TRUE(mentions(refusal_from([] { load_plugin("absent.so"); }), {"absent.so is missing"}));
}

TENON_TEST_ON_EACH_DEVICE(PublicOperators);

}  // namespace
}  // namespace tenon
