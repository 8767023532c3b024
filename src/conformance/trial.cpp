#include "conformance/trial.h"

#include "conformance/compare.h"
#include "core/packing.h"
#include "selection/host_mirror.h"
#include "selection/selector.h"

namespace tenon::conformance {
namespace {

Tensor rebased(Tensor tensor, const Buffer& pool, Device& device = host_device()) {
  tensor.base = pool.data();
  tensor.device = &device;
  return tensor;
}

Call rebased(Call call, const Buffer& pool, Device& device = host_device()) {
  call.for_each_tensor([&](const FieldInfo&, Tensor& tensor) { tensor = rebased(tensor, pool, device); });
  return call;
}

}  // namespace

Trial::Trial(const Case& test_case, DType dtype, Spacing spacing, std::span<const Provider* const> registered)
    : registered_(registered),
      allowance_(test_case.allowance),
      operands_(dtype, spacing),
      call_(test_case.make(operands_)) {
  call_.check();
  // With odd strides, a row alone may be aligned as its batch is not, and so get another kernel.
  if (spacing == Spacing::kPadded) last_row_ = last_row_of(call_, operands_);
  if (last_row_) last_row_->call.check();
}

Trial::Outcome Trial::run(const Provider& provider, Device& device, Stream& stream, bool pack_weights) {
  const Buffer pool = device.allocate(operands_.used_bytes());
  stream.upload(pool.data(), operands_.pool(), pool.bytes());
  Call call = rebased(call_, pool, device);
  std::vector<Buffer> packed;
  call.for_each_tensor([&](const FieldInfo& field, Tensor& tensor) {
    if (field.role != Role::kWeight || !pack_weights) return;
    tensor.immutable = true;
    if (provider.packing == nullptr) return;
    const Buffer memory = host_device().allocate(tensor.bytes());
    const Tensor rows = Tensor::contiguous(host_device(), memory.data(), tensor.dtype, tensor.shape);
    Tensor source = tensor;
    source.base = operands_.pool();
    copy_elements(rows, source);
    tensor = rebased(rows, packed.emplace_back(device.allocate(provider.packing->bytes(rows))), device);
    tensor.packing = provider.packing;
    provider.packing->pack(tensor, 0, rows, stream);
  });
  stream.synchronize();
  try {
    if (Refusal refusal = refusal_of(provider, call)) return {std::move(refusal)};
    return {{}, run_twice(provider, call, pool, stream)};
  } catch (const Error& error) {
    stream.synchronize();
    return {{}, error.what()};
  }
}

Buffer Trial::run_once(const Prepared& prepared, const Call& call, const Buffer& pool, Stream& stream) const {
  const std::vector<std::byte> poison(prepared.workspace_bytes(), kPoison);
  const Buffer workspace = call.device().allocate(prepared.workspace_bytes());
  Buffer result = host_device().allocate(pool.bytes());
  stream.upload(pool.data(), operands_.pool(), pool.bytes());
  stream.upload(workspace.data(), poison.data(), workspace.bytes());
  prepared.run(call, {stream, workspace.data()});
  stream.download(result.data(), pool.data(), pool.bytes());
  stream.synchronize();
  return result;
}

const Provider* Trial::deterministic_choice(const Call& call) const {
  const auto found = std::ranges::find_if(registered_, [&](const Provider* provider) {
    return provider->op == call.name() && provider->slot == kNativeSlot && provider->batch_invariant &&
           !refusal_of(*provider, call);
  });
  return found == registered_.end() ? nullptr : *found;
}

std::optional<std::string> Trial::run_last_row(const Provider& provider, const Call& call, const Buffer& pool,
                                               const Buffer& of_batch, Stream& stream) const {
  if (!last_row_ || !provider.batch_invariant) return {};
  Call alone = rebased(last_row_->call, pool, call.device());
  alone.for_each_tensor([&](const FieldInfo& field, Tensor& tensor) {
    call.for_each_tensor([&](const FieldInfo& same, const Tensor& as_packed) {
      if (field.role == Role::kWeight && same.name == field.name) tensor = as_packed;
    });
  });
  const Provider* const stand_in = deterministic_choice(call) == &provider ? deterministic_choice(alone) : nullptr;
  for (const Provider* of_row : {&provider, stand_in == &provider ? nullptr : stand_in}) {
    if (of_row == nullptr || refusal_of(*of_row, alone)) continue;
    const Buffer result = run_once(*of_row->prepare(alone), alone, pool, stream);
    const auto difference =
        worst_difference(rebased(last_row_->result, result), rebased(last_row_->result, of_batch), {});
    if (!difference) continue;
    return text("it promises batch invariance, but the last row alone gets another {}{}: {}", last_row_->result_name,
                of_row == &provider ? "" : text(" from {}", of_row->kernel), difference->describe());
  }
  return {};
}

std::optional<std::string> Trial::run_twice(const Provider& provider, const Call& call, const Buffer& pool,
                                            Stream& stream) {
  const std::unique_ptr<Prepared> prepared = provider.prepare(call);
  const std::array results = {run_once(*prepared, call, pool, stream), run_once(*prepared, call, pool, stream)};
  std::optional<std::string> variation;
  call_.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
    if (!field.is_written()) return;
    if (const auto difference = worst_difference(rebased(tensor, results[1]), rebased(tensor, results[0]), {})) {
      variation = text("{} varies between runs: {}", field.name, difference->describe());
    }
  });
  if (!variation) variation = run_last_row(provider, call, pool, results[0], stream);
  for (const Buffer& result : results) {
    if (auto fault = compare(result, provider.slot == kNativeSlot)) return fault;
  }
  return variation;
}

/// Overwrites the outputs in `actual` with the right ones, so that any other difference is a stray write.
std::optional<std::string> Trial::compare(const Buffer& actual, bool is_native) {
  if (expected_.data() == nullptr) {
    expected_ = host_device().allocate(actual.bytes());
    std::copy_n(operands_.pool(), actual.bytes(), expected_.data());
    run_reference(rebased(call_, expected_));
  }
  std::optional<std::string> fault;
  call_.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
    if (!field.is_written() || fault) return;
    // Upstream returns new tensors, so what a reference leaves unwritten, such as padding, may hold anything.
    const Tolerance tolerance{.relative = allowance_ * precision_of(tensor.dtype),
                              .skips_unwritten = !is_native && field.role == Role::kOutput};
    const auto worst = worst_difference(rebased(tensor, actual), rebased(tensor, expected_), tolerance);
    if (worst && !worst->is_allowed()) fault = text("{}: {}", field.name, worst->describe());
    copy_elements(rebased(tensor, actual), rebased(tensor, expected_));
  });
  const std::byte* end = actual.data() + actual.bytes();
  const std::byte* stray = std::mismatch<const std::byte*>(actual.data(), end, expected_.data()).first;
  return fault || stray == end ? fault : describe_stray_write(stray - actual.data());
}

std::string Trial::describe_stray_write(int64_t offset) const {
  std::string description;
  int64_t least_distance = INT64_MAX;
  call_.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
    const int64_t size = size_of(tensor.dtype);
    const int64_t place = offset - tensor.offset_bytes;
    const IndexMap elements = tensor.element_map();
    for (int64_t i = 0; i < tensor.numel() && place >= 0; ++i) {
      if (elements(i) != place / size) continue;
      description = text("changed {}, which it may only read", field.name);
      least_distance = -1;
    }
    const int64_t distance = std::max({int64_t{0}, -place, place - tensor.span_bytes() + 1});
    if (distance >= least_distance) return;
    least_distance = distance;
    description = distance == 0 ? text("wrote outside its output, between the rows of {}", field.name)
                                : text("wrote outside its output, at byte {} {} {}", distance,
                                       place < 0 ? "before" : "after", field.name);
  });
  return description;
}

}  // namespace tenon::conformance
