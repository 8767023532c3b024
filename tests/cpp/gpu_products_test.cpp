#include <numeric>
#include <random>

#include "core/packing.h"
#include "ops/fused/add_norm_linear.h"
#include "plan/plan.h"
#include "support.h"

// The sweep holds each GEMM kernel to the reference. These tests hold them to each other, and packed weights to plain
// ones, bit for bit.
namespace tenon {
namespace {

using Bits = std::vector<uint16_t>;

Bits normal_bits(DType dtype, int64_t count, float deviation) {
  std::mt19937 random(count);
  std::normal_distribution<float> normal(0, deviation);
  Bits table(1 << 16);
  for (uint16_t& bits : table) {
    bits = dtype == DType::kBFloat16 ? BFloat16(normal(random)).bits : Float16(normal(random)).bits;
  }
  Bits values(count);
  for (uint16_t& bits : values) bits = table[random() % table.size()];
  return values;
}

/// Of every four panels of 64 rows, one is left alone, one is half zeros and so cannot be coded, and two get tiny, huge
/// and non-finite weights that need patches.
Bits awkward_weights(DType dtype, int64_t rows, int64_t depth) {
  constexpr std::array<uint16_t, 9> kOdd = {0, 0x8000, 1, 0x807F, 0x0080, 0x2001, 0x3000, 0xB0FF, 0x4080};
  constexpr std::array<uint16_t, 3> kNotFinite = {0x7F80, 0xFF80, 0x7FC1};
  Bits weights = normal_bits(dtype, rows * depth, 0.03F);
  std::mt19937 random(rows);
  for (int64_t row = 0; row < rows; ++row) {
    uint16_t* const values = &weights[row * depth];
    const int64_t kind = (row / 64 + row / 512) % 4;
    for (int64_t k = 0; kind == 1 && k < depth; k += 2) values[k] = 0;
    for (int64_t i = 0; kind >= 2 && i <= depth / 512; ++i) values[random() % depth] = kOdd[random() % kOdd.size()];
    if (kind == 3 && row % 64 == 5) values[random() % depth] = kNotFinite[random() % kNotFinite.size()];
    if (kind == 2 && row % 64 == 9) std::fill_n(values, depth, 0);
  }
  return weights;
}

class GpuProducts : public DeviceTest {
 protected:
  Tensor on_device(DType dtype, const Dims& shape, Bits values, const Packing* packing = nullptr) {
    const Tensor rows = Tensor::contiguous(host_device(), values.data(), dtype, shape);
    Tensor tensor = rows;
    tensor.device = device;
    tensor.packing = packing;
    tensor.base = memory.emplace_back(device->allocate(tensor.span_bytes())).data();
    if (packing != nullptr) {
      packing->pack(tensor, 0, rows, *stream);
    } else {
      stream->upload(tensor.data(), rows.data(), rows.bytes());
    }
    stream->synchronize();
    return tensor;
  }

  Bits bits_of(const Tensor& tensor) {
    Bits bits(ceil_div(tensor.span_bytes(), 2));
    stream->download(bits.data(), tensor.data(), tensor.span_bytes());
    stream->synchronize();
    return bits;
  }

  /// What the provider of a large batch asks for.
  const Packing* wanted_packing(const Tensor& weight) {
    const auto rows = [&](int64_t width) { return Tensor::contiguous(*device, nullptr, weight.dtype, {64, width}); };
    return selector.choose(ops::Linear{rows(weight.shape[1]), weight, {}, rows(weight.shape[0])}).provider->packing;
  }

  /// Of the last `rows` of `input`.
  Bits multiply(const Bits& input, int64_t rows, const Tensor& weight, const Tensor& bias, bool gated) {
    const int64_t depth = weight.shape[1];
    const int64_t columns = weight.shape[0] / (gated ? 2 : 1);
    const size_t kept = memory.size();
    const auto activations = [&] {
      return on_device(weight.dtype, {rows, depth}, Bits(input.end() - rows * depth, input.end()));
    };
    const Tensor out = Tensor::contiguous(*device, memory.emplace_back(device->allocate(2 * rows * columns)).data(),
                                          weight.dtype, {rows, columns});
    Recorder recorder(*device, selector);
    if (gated) {
      const Tensor norm_weight = on_device(weight.dtype, {depth}, Bits(input.begin(), input.begin() + depth));
      recorder.call(ops::AddNormLinear{activations(), activations(), norm_weight, 1e-6, weight, bias, gated, out});
    } else {
      recorder.call(ops::Linear{activations(), weight, bias, out});
    }
    Arena arena(*device, *stream);
    Plan plan(recorder, *stream, Plan::Replay::kDirect);
    plan.run(arena);
    Bits results = bits_of(out);
    memory.resize(kept);
    return results;
  }

  Selector selector{registry, {.strict = true, .deterministic = true}};
  std::vector<Buffer> memory;
};

TEST_P(GpuProducts, GiveARowTheSameBitsInAnyBatchAndFromPackedWeights) {
  struct Shape {
    int64_t rows;
    int64_t depth;
    bool gated;
    DType dtype = DType::kBFloat16;
  };
  constexpr int64_t kMostTokens = 1400;
  // They have 8, 4, 3, 2 and 1 spans, and several leave so much of Hopper's last wave idle that it relays tiles.
  for (const Shape& shape : {Shape{1024, 4096, true},
                             {4096, 4096, false},
                             {5152, 1600, false},
                             {6144, 2048, true},
                             {6144, 2048, true, DType::kFloat16},
                             {16896, 1024, true},
                             {18432, 1024, true},
                             {18504, 768, false},
                             {17280, 64, true},
                             {208, 328, true}}) {
    const Bits input = normal_bits(shape.dtype, kMostTokens * shape.depth, 1);
    const Bits values = awkward_weights(shape.dtype, shape.rows, shape.depth);
    Tensor plain = on_device(shape.dtype, {shape.rows, shape.depth}, values);
    Tensor packed = on_device(shape.dtype, plain.shape, values, wanted_packing(plain));
    plain.immutable = packed.immutable = true;
    const Tensor bias = on_device(shape.dtype, {shape.rows}, normal_bits(shape.dtype, shape.rows, 1));
    const Bits expected = multiply(input, kMostTokens, plain, bias, shape.gated);
    for (const int64_t tokens : {1, 2, 3, 17, 50, 128, 130, 192, 210, 256, 333, 700, 1400}) {
      for (const Tensor& weight : {plain, packed}) {
        const Bits results = multiply(input, tokens, weight, bias, shape.gated);
        const auto [got, wanted] = std::mismatch(results.rbegin(), results.rend(), expected.rbegin());
        EXPECT_TRUE(got == results.rend())
            << text("{} weights of {}, packed {}, {} tokens: result {} is {:x}, not {:x}", plain.shape, shape.dtype,
                    weight.packing != nullptr, tokens, results.rend() - got - 1, *got, *wanted);
      }
    }
  }
}

TEST_P(GpuProducts, PackedWeightsKeepEveryBitInNoMoreRoom) {
  const Dims shape = {1064, 512};
  Bits values = awkward_weights(DType::kBFloat16, shape[0], shape[1]);
  std::iota(values.end() - (1 << 16), values.end(), 0);
  const Packing* packing = wanted_packing(on_device(DType::kBFloat16, shape, values));
  if (packing == nullptr) GTEST_SKIP() << "this card reads only row-major weights";

  Tensor packed = on_device(DType::kBFloat16, shape, values, packing);
  Bits stored = bits_of(packed);
  EXPECT_LE(packed.span_bytes(), packed.bytes() + shape[0] / 64);
  const auto is_coded = [&](int64_t panel) {
    return !std::equal(&values[panel * 64 * shape[1]], &values[(panel * 64 + 1) * shape[1]],
                       &stored[panel * 64 * shape[1]]);
  };
  EXPECT_EQ((std::array{is_coded(0), is_coded(1), is_coded(2)}), (std::array{true, false, true}));

  packed.base = reinterpret_cast<std::byte*>(stored.data());
  packed.device = &host_device();
  Bits unpacked(values.size());
  packing->unpack(packed, 0, Tensor::contiguous(host_device(), unpacked.data(), packed.dtype, shape));
  EXPECT_TRUE(unpacked == values);
}

INSTANTIATE_TEST_SUITE_P(, GpuProducts, testing::Values("cuda"), [](const auto& device) { return device.param; });

}  // namespace
}  // namespace tenon
