#include <random>

#include "ops/flash_attn_varlen_func.h"
#include "ops/fused/mul_sigmoid.h"
#include "ops/fused/rope_cache_attention.h"
#include "selection/selector.h"
#include "support.h"

// The sweep compares each attention kernel with itself. These tests compare the kernels of prefill, of decode and of
// drafts with each other, on a sequence that is long enough for split-KV.
namespace tenon {
namespace {

using enum DType;
using Values = std::vector<double>;

constexpr int64_t kPage = 16;
constexpr int64_t kKvHeads = 2;

struct Form {
  int64_t head_dim;
  int64_t group;
  DType dtype = kBFloat16;
  bool float8 = false;
  int64_t window = -1;
  double softcap = 0;
};

constexpr std::array kForms = {
    Form{.head_dim = 64, .group = 3, .dtype = kFloat16},
    Form{.head_dim = 64, .group = 2, .float8 = true},
    Form{.head_dim = 96, .group = 1, .window = 2500, .softcap = 3},
    Form{.head_dim = 128, .group = 4},
    Form{.head_dim = 128, .group = 2, .window = 100},
    Form{.head_dim = 128, .group = 2, .dtype = kFloat16, .float8 = true, .window = 200},
    Form{.head_dim = 256, .group = 3, .softcap = 5},
    Form{.head_dim = 256, .group = 1, .float8 = true},
    Form{.head_dim = 512, .group = 1, .dtype = kFloat16},
};

class AttentionOrder : public DeviceTest {
 protected:
  struct Result {
    Values out;  ///< [tokens, heads, head_dim]
    Values lse;  ///< [heads, tokens]. Unlike the output, it shows every bit of a float32 sum.
  };

  /// Makes one sequence's queries and its cache, whose pages are in order.
  void start(const Form& chosen) {
    form = chosen;
    length = GetParam() == "cpu" ? 400 : 4400;
    heads = kKvHeads * form.group;
    queries = normal(form.dtype, {length, heads, form.head_dim});
    const Dims cache = {length / kPage, kPage, kKvHeads, form.head_dim};
    keys = normal(form.float8 ? kFloat8E4M3 : form.dtype, cache);
    values = normal(keys.dtype, cache);
    scales = form.float8 ? upload(kFloat32, {kKvHeads}, {0.7, 1.3}) : Tensor();
  }

  Tensor normal(DType dtype, const Dims& shape) {
    std::normal_distribution<double> distribution;
    Values all(shape.product());
    for (double& value : all) value = distribution(random_);
    return upload(dtype, shape, all);
  }

  Tensor counting(DType dtype, int64_t count, int64_t first = 0, int64_t step = 1) {
    Values all;
    for (int64_t i = 0; i < count; ++i) all.push_back(static_cast<double>(first + i * step));
    return upload(dtype, {count}, all);
  }

  Tensor table(int64_t sequences, int64_t most_keys) {
    const int64_t pages = ceil_div(most_keys, kPage);
    return counting(kInt32, pages).broadcast_to({sequences, pages});
  }

  /// Returns false for a fused call that has no kernel.
  bool run(const Call& call) {
    call.check();
    const Provider* provider = Selector(registry, {.strict = true, .deterministic = true}).choose(call).provider;
    if (provider == nullptr) return false;
    const std::unique_ptr<Prepared> prepared = provider->prepare(call);
    const Buffer workspace = device->allocate(prepared->workspace_bytes());
    prepared->run(call, {*stream, workspace.data()});
    stream->synchronize();
    return true;
  }

  ops::FlashAttnVarlenFunc prefill_call(const Tensor& chunk, int64_t end) {
    const int64_t tokens = chunk.shape[0];
    return {.q = chunk,
            .k = keys,
            .v = values,
            .cu_seqlens_q = counting(kInt32, 2, 0, tokens),
            .cu_seqlens_k = counting(kInt32, 2, 0, end),
            .max_seqlen_q = tokens,
            .max_seqlen_k = end,
            .causal = true,
            .window_size = {form.window, 0},
            .softcap = form.softcap,
            .return_attn_probs = true,
            .block_table = table(1, end),
            .out = upload(form.dtype, chunk.shape, {}),
            .softmax_lse = upload(kFloat32, {heads, tokens}, {}),
            .k_descale = ops::for_each_sequence(scales, 1),
            .v_descale = ops::for_each_sequence(scales, 1)};
  }

  Result prefill(int64_t first, int64_t end) {
    const ops::FlashAttnVarlenFunc op = prefill_call(queries.narrow(0, first, end - first), end);
    run(op);
    return {download(op.out), download(op.softmax_lse)};
  }

  /// Sequence n is the first `shortest + n * step` tokens, and attends with its last `tokens`.
  void expect_decodes(const Result& whole, int64_t sequences, int64_t tokens, int64_t shortest, int64_t step,
                      int64_t num_splits = 0) {
    SCOPED_TRACE(text("{} sequences of {} tokens, from {} keys", sequences, tokens, shortest));
    const Dims shape = {sequences, tokens, heads, form.head_dim};
    Tensor q = queries.narrow(0, shortest - tokens, tokens).broadcast_to(shape);
    q.strides[0] = step * queries.strides[0];
    const ops::FlashAttnWithKvcache op{.q = q,
                                       .k_cache = keys,
                                       .v_cache = values,
                                       .cache_seqlens = counting(kInt32, sequences, shortest, step),
                                       .block_table = table(sequences, shortest + (sequences - 1) * step),
                                       .causal = true,
                                       .window_size = {form.window, 0},
                                       .softcap = form.softcap,
                                       .num_splits = num_splits,
                                       .return_softmax_lse = true,
                                       .out = upload(form.dtype, shape, {}),
                                       .softmax_lse = upload(kFloat32, {sequences, heads, tokens}, {}),
                                       .k_descale = ops::for_each_sequence(scales, sequences),
                                       .v_descale = ops::for_each_sequence(scales, sequences)};
    run(op);
    const Values out = download(op.out);
    const Values lse = download(op.softmax_lse);
    const auto part = [&](const Values& all, int64_t n) {
      const int64_t size = std::ssize(all) / sequences;
      return Values(all.begin() + n * size, all.begin() + (n + 1) * size);
    };
    int64_t differences = 0;
    for (int64_t n = 0; n < sequences; ++n) {
      differences += count_differences(whole, {part(out, n), part(lse, n)}, shortest + n * step - tokens);
    }
    EXPECT_EQ(differences, 0);
  }

  /// Between `part` and the tokens of the whole sequence from `first` on.
  int64_t count_differences(const Result& whole, const Result& part, int64_t first) const {
    const int64_t tokens = std::ssize(part.lse) / heads;
    int64_t count = 0;
    for (int64_t i = 0; i < std::ssize(part.out); ++i) {
      count += part.out[i] == whole.out[first * heads * form.head_dim + i] ? 0 : 1;
    }
    for (int64_t i = 0; i < std::ssize(part.lse); ++i) {
      count += part.lse[i] == whole.lse[i / tokens * length + first + i % tokens] ? 0 : 1;
    }
    return count;
  }

  Form form{};
  int64_t length = 0;
  int64_t heads = 0;
  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor scales;

 private:
  std::mt19937 random_{7};  // NOLINT(cert-msc*)
};

TEST_P(AttentionOrder, GivesAQueryTheSameBitsInEveryPhase) {
  for (const Form& each : kForms) {
    SCOPED_TRACE(text("heads of {}, float8 {}", each.head_dim, each.float8));
    start(each);
    const Result whole = prefill(0, length);
    for (const int64_t first : {int64_t{3}, length / 2 - 170, length - 77}) {
      EXPECT_EQ(count_differences(whole, prefill(first, first + 77), first), 0) << "a chunk from " << first;
    }
    for (const int64_t tokens : {1, 5, 16}) {
      for (const int64_t keys_of_one : {int64_t{16}, int64_t{259}, length / 5, length / 2 - 149, length}) {
        expect_decodes(whole, 1, tokens, keys_of_one, 0);
      }
      for (const int64_t sequences : {3, 20, 50})
        expect_decodes(whole, sequences, tokens, 17, (length - 17) / sequences);
    }
    expect_decodes(whole, 380, 1, 1, length / 380);
    expect_decodes(whole, 900, 1, length, 0);
    expect_decodes(whole, 9, 2, 30, length / 9, /*num_splits=*/1);
    expect_decodes(whole, 4, 40, 41, length / 4);
  }
}

TEST_P(AttentionOrder, FusesTheNewTokensWithoutChangingABit) {
  for (const Form& each : kForms) {
    start(each);
    for (const int64_t tokens : {1, 5, 16}) {
      SCOPED_TRACE(text("{} tokens with heads of {}, float8 {}", tokens, each.head_dim, each.float8));
      const int64_t end = tokens == 5 ? 258 : length / 2 - 149;
      const Dims shape = {tokens, heads, each.head_dim};
      const Tensor inputs = normal(each.dtype, {tokens, 2 * heads + 2 * kKvHeads, each.head_dim});
      const Tensor copy = upload(each.dtype, inputs.shape, download(inputs));
      ops::RopeCacheAttention op{.query_norm_weight = normal(each.dtype, {each.head_dim}),
                                 .key_norm_weight = normal(each.dtype, {each.head_dim}),
                                 .epsilon = 1e-6,
                                 .positions = counting(kInt64, tokens),
                                 .cos_sin_cache = normal(kFloat32, {tokens, each.head_dim / 2}),
                                 .key_cache = keys,
                                 .value_cache = values,
                                 .slot_mapping = counting(kInt64, tokens, end - tokens),
                                 .cache_seqlens = counting(kInt32, 1, end),
                                 .block_table = table(1, end),
                                 .window_size = {each.window, 0},
                                 .out = upload(each.dtype, shape, {}),
                                 .softcap = each.softcap,
                                 .k_scale = scales,
                                 .v_scale = scales};
      const auto take = [&](const Tensor& all) {
        op.query = all.narrow(1, 0, heads);
        op.gate = all.narrow(1, heads, heads);
        op.key = all.narrow(1, 2 * heads, kKvHeads);
        op.value = all.narrow(1, 2 * heads + kKvHeads, kKvHeads);
      };
      take(inputs);
      if (!run(op)) GTEST_SKIP() << "nothing fuses the new tokens here";
      take(copy);
      ASSERT_TRUE(run(op.rotation()));
      const ops::FlashAttnVarlenFunc apart = prefill_call(op.query, end);
      run(apart);
      ASSERT_TRUE(run(ops::MulSigmoid{apart.out, op.gate}));
      EXPECT_TRUE(download(op.out) == download(apart.out));
    }
  }
}

TENON_TEST_ON_EACH_DEVICE(AttentionOrder);

}  // namespace
}  // namespace tenon
