#include "conformance/sweep.h"

#include "core/packing.h"
#include "plan/selector.h"

namespace tenon::conformance {
namespace {

/// One unit in the last place for the half types. For float32 it covers sums of a few thousand terms.
double precision_of(DType dtype) {
  if (dtype == DType::kBFloat16) return 0x1p-7;
  if (dtype == DType::kFloat16) return 0x1p-10;
  if (dtype == DType::kFloat64) return 0x1p-52;
  return dtype == DType::kFloat32 ? 1e-5 : 0;
}

Tensor rebased(Tensor tensor, const Buffer& pool, Device& device = host_device()) {
  tensor.base = pool.data();
  tensor.device = &device;
  return tensor;
}

Call rebased(Call call, const Buffer& pool, Device& device = host_device()) {
  call.for_each_tensor([&](const FieldInfo&, Tensor& tensor) { tensor = rebased(tensor, pool, device); });
  return call;
}

class ReferenceSink final : public CallSink {
 public:
  void call(Call call) override { call.is_fused() ? call.decompose(*this) : call.reference(); }
  Tensor temporary(DType dtype, const Dims& shape) override {
    buffers_.push_back(host_device().allocate(shape.product() * size_of(dtype)));
    return Tensor::contiguous(host_device(), buffers_.back().data(), dtype, shape);
  }
  Tensor constant(DType dtype, const Dims& shape, const void* host_data) override {
    const Tensor tensor = temporary(dtype, shape);
    std::copy_n(static_cast<const std::byte*>(host_data), tensor.bytes(), tensor.data());
    return tensor;
  }

 private:
  std::vector<Buffer> buffers_;
};

double typical_magnitude(const std::vector<double>& values) {
  double sum = 0;
  double count = 0;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    sum += std::abs(value);
    ++count;
  }
  return sum / std::max(count, 1.0);
}

/// An error counts against the element's own size plus the tensor's typical one, since sums may cancel.
std::optional<std::string> first_difference(const Tensor& actual, const Tensor& expected, double tolerance) {
  const std::vector<double> got = get_all(actual);
  const std::vector<double> wanted = get_all(expected);
  const double typical = typical_magnitude(wanted);
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) continue;
    if (std::isfinite(wanted[i]) && std::abs(got[i] - wanted[i]) <= tolerance * (std::abs(wanted[i]) + typical))
      continue;
    return text("element {} of {} is {}, not {}", i, actual.shape, got[i], wanted[i]);
  }
  return {};
}

}  // namespace

Trial::Trial(const Case& test_case, DType dtype, Spacing spacing)
    : allowance_(test_case.allowance), operands_(dtype, spacing), call_(test_case.make(operands_)) {
  call_.check();
}

Trial::Outcome Trial::run(const Provider& provider, Device& device, Stream& stream, bool pack_weights) {
  const Buffer pool = device.allocate(operands_.used_bytes());
  stream.upload(pool.data(), operands_.pool(), pool.bytes());
  Call call = rebased(call_, pool, device);
  Buffer packed;
  call.for_each_tensor([&](const FieldInfo& field, Tensor& tensor) {
    if (field.role != Role::kWeight || !pack_weights) return;
    tensor.immutable = true;
    if (provider.packing == nullptr) return;
    ReferenceSink memory;
    const Tensor rows = memory.temporary(tensor.dtype, tensor.shape);
    Tensor source = tensor;
    source.base = operands_.pool();
    copy_elements(rows, source);
    packed = device.allocate(provider.packing->bytes(rows));
    tensor = rebased(rows, packed, device);
    tensor.packing = provider.packing;
    provider.packing->pack(tensor, 0, rows, stream);
  });
  stream.synchronize();
  if (refusal_of(provider, call)) return {};

  const std::unique_ptr<Prepared> prepared = provider.prepare(call);
  const std::vector<std::byte> poison(prepared->workspace_bytes(), std::byte{0xFF});
  const Buffer workspace = device.allocate(prepared->workspace_bytes());
  const Buffer actual = host_device().allocate(pool.bytes());
  // A prepared call must be good for more than one run.
  for (int repeat = 0; repeat < 2; ++repeat) {
    stream.upload(pool.data(), operands_.pool(), pool.bytes());
    stream.upload(workspace.data(), poison.data(), workspace.bytes());
    prepared->run(call, {stream, workspace.data()});
    stream.download(actual.data(), pool.data(), pool.bytes());
    stream.synchronize();
    if (auto fault = compare(actual)) return {true, fault};
  }
  return {true, {}};
}

std::optional<std::string> Trial::compare(const Buffer& actual) {
  if (expected_.data() == nullptr) {
    expected_ = host_device().allocate(actual.bytes());
    std::copy_n(operands_.pool(), actual.bytes(), expected_.data());
    ReferenceSink().call(rebased(call_, expected_));
  }
  std::optional<std::string> fault;
  call_.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
    if (!field.is_written() || fault) return;
    const double tolerance = allowance_ * precision_of(tensor.dtype);
    if (const auto difference = first_difference(rebased(tensor, actual), rebased(tensor, expected_), tolerance)) {
      fault = text("{}: {}", field.name, *difference);
    }
    copy_elements(rebased(tensor, actual), rebased(tensor, expected_));
  });
  const std::byte* end = actual.data() + actual.bytes();
  const std::byte* stray = std::mismatch<const std::byte*>(actual.data(), end, expected_.data()).first;
  if (!fault && stray != end)
    fault = text("byte {} of the pool, which is no output, was changed", stray - actual.data());
  return fault;
}

}  // namespace tenon::conformance
