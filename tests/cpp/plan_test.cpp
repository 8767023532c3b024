#include <random>

#include "core/packing.h"
#include "ops/adapters/select_last_token_hidden.h"
#include "ops/all_gather.h"
#include "ops/all_reduce.h"
#include "ops/embedding.h"
#include "ops/linear.h"
#include "ops/lora_expand.h"
#include "ops/lora_shrink.h"
#include "plan/plan_cache.h"
#include "support.h"

namespace tenon {
namespace {

using enum DType;
using Values = std::vector<double>;

TEST(Layout, NeverOverlapsBuffersThatAreInUseTogether) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<Lifetime> buffers(random() % 30);
    for (Lifetime& buffer : buffers) {
      buffer.bytes = static_cast<int64_t>(1 + random() % 3000);
      buffer.first = static_cast<int>(random() % 20);
      buffer.last = buffer.first + static_cast<int>(random() % 6);
    }
    const auto [offsets, bytes] = lay_out(buffers);
    for (size_t a = 0; a < buffers.size(); ++a) {
      ASSERT_EQ(offsets[a] % Buffer::kAlignment, 0);
      ASSERT_LE(offsets[a] + buffers[a].bytes, bytes);
      for (size_t b = 0; b < a; ++b) {
        const bool together = buffers[a].first <= buffers[b].last && buffers[b].first <= buffers[a].last;
        const bool overlap = offsets[a] < offsets[b] + buffers[b].bytes && offsets[b] < offsets[a] + buffers[a].bytes;
        ASSERT_FALSE(together && overlap);
      }
    }
  }
}

TEST(Layout, ReusesMemoryAlongAChain) {
  std::vector<Lifetime> chain(50);
  for (int step = 0; step < 50; ++step) chain[step] = {1024, step, step + 1};
  EXPECT_EQ(lay_out(chain).bytes, 2048);
}

using Plans = DeviceTest;

TEST_P(Plans, ReplayTheCollectivesOfOneRankInOneGraph) {
  const Tensor counter = upload(kFloat32, {2}, {0, 10});
  const Tensor gathered = upload(kFloat32, {1, 2}, Values(2));
  Selector selector(registry, {});
  Recorder recorder(*device, selector);
  recorder.call(ops::Add{counter, upload(kFloat32, {1}, {1}), 1, counter});
  recorder.call(ops::AllReduce{counter});
  recorder.call(ops::AllGather{gathered, counter});
  for (const Recorder::Step& step : recorder.steps()) {
    if (step.reason.find("cannot be loaded") != std::string::npos) GTEST_SKIP() << step.reason;
    if (GetParam() == "cuda" && step.call.name() != "add") {
      EXPECT_EQ(step.provider->kernel, "nccl") << step.reason;
      EXPECT_TRUE(step.provider->capturable);
    }
  }

  Arena arena(*device, *stream);
  Plan plan(recorder, *stream, Plan::Replay::kGraph);
  for (const double runs : {1, 2, 3}) {
    plan.run(arena);
    EXPECT_EQ(download(gathered), (Values{runs, 10 + runs}));
  }
}

TEST_P(Plans, RunOnceEachTimeBeforeAndAfterALateCapture) {
  const Tensor counter = upload(kFloat32, {1}, {0});
  Selector selector(registry, {});
  Recorder recorder(*device, selector);
  recorder.call(ops::Add{counter, upload(kFloat32, {1}, {1}), 1, counter});
  Arena arena(*device, *stream);
  Plan plan(recorder, *stream, Plan::Replay::kGraphAfterSecondRun);
  for (const double runs : {1, 2, 3}) {
    plan.run(arena);
    EXPECT_EQ(download(counter), Values{runs});
  }
}

TEST_P(Plans, ShrinkBesideAProductUnlessTheProductWritesItsInput) {
  const Tensor slots = upload(kInt32, {1}, {0});
  const Tensor ranks = upload(kInt32, {1, 1}, {1});
  const Tensor x = upload(kFloat32, {1, 2}, {1, 2});
  for (const bool reads_product : {false, true}) {
    Selector selector(registry, {});
    Recorder recorder(*device, selector);
    const Tensor out = upload(kFloat32, {1, 2}, Values(2));
    const Tensor doubled = recorder.temporary(kFloat32, {1, 2});
    const Tensor shrunk = recorder.temporary(kFloat32, {1, 1, 1});
    recorder.call(ops::Add{x, x, 1, doubled});
    recorder.call(ops::Linear{doubled, upload(kFloat32, {2, 2}, {1, 2, 3, 4}), {}, out});
    recorder.call(ops::LoraShrink{reads_product ? out : x, upload(kFloat32, {1, 1, 1, 2}, {1, 10}), shrunk, slots,
                                  ranks, upload(kFloat32, {1, 1}, {1})});
    recorder.call(
        ops::LoraExpand{shrunk, upload(kFloat32, {1, 1, 2}, {1, 2}), out, slots, ranks, upload(kInt32, {2}, {0, 2})});
    EXPECT_EQ(recorder.steps()[2].may_run_beside_previous, !reads_product);
    // Side by side, it must not take the memory of the product's input.
    const std::vector<int64_t> offsets = lay_out(recorder.lifetimes()).offsets;
    EXPECT_EQ(offsets[shrunk.placeholder] == offsets[doubled.placeholder], reads_product);

    Arena arena(*device, *stream);
    Plan plan(recorder, *stream, Plan::Replay::kGraph);
    plan.run(arena);
    EXPECT_EQ(download(out), reads_product ? (Values{240, 482}) : (Values{31, 64}));
  }
}

TEST_P(Plans, SelectLastTokenHiddenIsAddThenIndexSelectAndReadsNewOffsets) {
  const Tensor hidden = upload(kFloat32, {1, 5, 2}, {0, 1, 10, 11, 20, 21, 30, 31, 40, 41});
  const Tensor offsets = upload(kInt32, {3}, {0, 2, 5});
  const Tensor output = upload(kFloat32, {1, 2, 2}, Values(4));
  Selector selector(registry, {.strict = true});
  Recorder recorder(*device, selector);
  recorder.call(adapters::SelectLastTokenHidden{output, hidden, offsets});
  ASSERT_EQ(recorder.steps().size(), 2);
  EXPECT_EQ(recorder.steps()[0].call.name(), "add");
  EXPECT_EQ(recorder.steps()[1].call.name(), "index_select");

  Arena arena(*device, *stream);
  Plan plan(recorder, *stream, Plan::Replay::kGraph);
  plan.run(arena);
  EXPECT_EQ(download(output), (Values{10, 11, 40, 41}));

  // The constant one belongs to the plan, so it survives the arena.
  arena.reserve(1 << 22);
  const std::array<int32_t, 3> other_offsets = {0, 1, 3};
  stream->upload(offsets.data(), other_offsets.data(), offsets.bytes());
  plan.run(arena);
  EXPECT_EQ(download(output), (Values{0, 1, 20, 21}));
}

/// Records out = (x + x) * weight^T + x. No native kernel takes the transposed weight.
void record_with_fallback(Recorder& recorder, const Tensor& x, const Tensor& weight, const Tensor& out) {
  const Tensor doubled = recorder.temporary(kFloat32, x.shape);
  const Tensor product = recorder.temporary(kFloat32, x.shape);
  recorder.call(ops::Add{x, x, 1, doubled});
  recorder.call(ops::Linear{doubled, weight.move_axis(0, 1), {}, product});
  recorder.call(ops::Add{product, x, 1, out});
}

TEST_P(Plans, FallBackToTheReferenceWithOneWarningAndSplitTheGraphAroundIt) {
  const Tensor x = upload(kFloat32, {1, 2}, {1, 2});
  const Tensor weight = upload(kFloat32, {2, 2}, {1, 2, 3, 4});
  std::vector<std::string> warnings;
  Selector selector(registry, {.warn = [&](const std::string& message) { warnings.push_back(message); }});
  Recorder recorder(*device, selector);
  record_with_fallback(recorder, x, weight, x);
  record_with_fallback(recorder, x, weight, x);
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(mentions(warnings[0], {"linear", "last strides of 1", "reference"}));

  Arena arena(*device, *stream);
  Plan plan(recorder, *stream, Plan::Replay::kGraph);
  plan.run(arena);
  EXPECT_EQ(download(x), (Values{177, 258}));
}

TEST_P(Plans, StrictRefusesTheReferenceWithEachProvidersReason) {
  const Tensor x = upload(kFloat32, {1, 2}, {1, 2});
  const Tensor weight = upload(kFloat32, {2, 2}, {1, 2, 3, 4});
  Selector selector(registry, {.strict = true});
  Recorder recorder(*device, selector);
  EXPECT_TRUE(mentions(refusal_from([&] { record_with_fallback(recorder, x, weight, x); }),
                       {"linear", "native/", "last strides of 1", "strict"}));
}

TEST_P(Plans, TheCacheDropsThePlanUnusedForLongest) {
  Selector selector(registry, {});
  PlanCache<int> cache(2);
  std::vector<int> built;
  for (const int key : {1, 2, 1, 3, 1, 2}) {
    cache.get(key, [&] {
      built.push_back(key);
      return Plan(Recorder(*device, selector), *stream, Plan::Replay::kDirect);
    });
  }
  EXPECT_EQ(built, (std::vector{1, 2, 3, 2}));
}

TENON_TEST_ON_EACH_DEVICE(Plans);

struct NotesNextWeights : Kernel<ops::Linear> {
  static constexpr std::string_view kName = "notes";
  static inline std::vector<std::pair<const void*, int64_t>> seen;

  static void run(const Op& /*args*/, const Launch& launch) {
    seen.emplace_back(launch.next_weights.data, launch.next_weights.bytes);
  }
};

TEST(Plan, TellsAKernelTheNextWeightsIfTheyAreWholeAndImmutable) {
  Registry registry;
  registry.add_native<NotesNextWeights>("cpu");
  Selector selector(registry, {});
  Recorder recorder(host_device(), selector);
  std::array<std::array<float, 8>, 4> memory = {};
  const auto multiply = [&](int index, int64_t columns, bool immutable) {
    Tensor weight = Tensor::contiguous(host_device(), memory[index].data(), kFloat32, {2, 4}).narrow(1, 0, columns);
    weight.immutable = immutable;
    const Tensor out = recorder.temporary(kFloat32, {1, 2});
    recorder.call(ops::Linear{recorder.temporary(kFloat32, {1, columns}), weight, {}, out});
    recorder.call(ops::Add{out, out, 1, out});
  };
  multiply(0, 4, true);
  multiply(1, 2, true);
  multiply(2, 4, false);
  multiply(3, 4, true);
  const auto stream = host_device().create_stream();
  Arena arena(host_device(), *stream);
  Plan(recorder, *stream, Plan::Replay::kDirect).run(arena);
  const decltype(NotesNextWeights::seen) expected = {{nullptr, 0}, {nullptr, 0}, {memory[3].data(), 32}, {nullptr, 0}};
  EXPECT_EQ(NotesNextWeights::seen, expected);
}

TEST(Packing, IsChosenOnlyIfEveryReaderAcceptsIt) {
  Registry registry;
  Selector selector(registry, {});
  Recorder recorder(open_device(registry, "cpu", {}), selector);
  const Tensor tied = recorder.temporary(kFloat32, {32, 32});
  const Tensor also_added = recorder.temporary(kFloat32, {32, 32});
  const Tensor x = recorder.temporary(kFloat32, {32, 32});
  recorder.call(ops::Embedding{.input = recorder.temporary(kInt32, {32}), .weight = tied, .out = x});
  recorder.call(ops::Linear{x, tied, {}, recorder.temporary(kFloat32, x.shape)});
  recorder.call(ops::Add{x, also_added, 1, x});
  recorder.call(ops::Linear{x, also_added, {}, recorder.temporary(kFloat32, x.shape)});
  const std::vector<const Packing*> packings = recorder.agreed_packings();
  EXPECT_NE(packings[tied.placeholder], nullptr);
  EXPECT_EQ(packings[also_added.placeholder], nullptr);
}

TEST(Packing, IsUndoneForTheReference) {
  Registry registry;
  Device& cpu = open_device(registry, "cpu", {});
  const auto stream = cpu.create_stream();
  std::array<float, 6> rows = {1, 2, 3, 4, 5, 6};
  std::array<float, 3> input = {1, 10, 100};
  std::array<float, 2> out = {};
  Tensor weight = Tensor::contiguous(cpu, nullptr, kFloat32, {2, 3});
  weight.packing = std::ranges::find(registry.providers(), "linear", &Provider::op)->packing;
  const Buffer packed = cpu.allocate(weight.span_bytes());
  weight.base = packed.data();
  weight.packing->pack(weight, 0, Tensor::contiguous(cpu, rows.data(), kFloat32, {2, 3}), *stream);

  const Registry no_providers;
  Selector selector(no_providers, {});
  Recorder recorder(cpu, selector);
  recorder.call(ops::Linear{Tensor::contiguous(cpu, input.data(), kFloat32, {3}),
                            weight,
                            {},
                            Tensor::contiguous(cpu, out.data(), kFloat32, {2})});
  Arena arena(cpu, *stream);
  Plan(recorder, *stream, Plan::Replay::kDirect).run(arena);
  EXPECT_EQ(out, (std::array<float, 2>{321, 654}));
}

}  // namespace
}  // namespace tenon
