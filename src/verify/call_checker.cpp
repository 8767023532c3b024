#include "verify/call_checker.h"

#include "ops/fused/rope_cache_attention.h"
#include "plan/host_mirror.h"
#include "verify/allowed_error.h"

namespace tenon::verify {
namespace {

struct Named {
  FieldInfo field;
  Tensor tensor;
};

std::vector<Named> tensors_of(const Call& call) {
  std::vector<Named> tensors;
  call.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) { tensors.push_back({field, tensor}); });
  return tensors;
}

/// Whether the call works in place on this tensor.
bool has_two_names(const std::vector<Named>& tensors, const Tensor& tensor) {
  return std::ranges::count(tensors, tensor.data(), [](const Named& other) { return other.tensor.data(); }) > 1;
}

/// Fills with one byte the float tensors that the call only writes.
void fill_outputs(const Call& call, std::byte filling, Stream& stream) {
  const std::vector<Named> tensors = tensors_of(call);
  for (const auto& [field, tensor] : tensors) {
    if (field.role != Role::kOutput || !is_float(tensor.dtype)) continue;
    if (!tensor.is_contiguous() || has_two_names(tensors, tensor)) continue;
    const std::vector<std::byte> bytes(tensor.bytes(), filling);
    stream.upload(tensor.data(), bytes.data(), tensor.bytes());
    stream.synchronize();
  }
}

/// Such a tensor is copied once and not compared. Lengths and pages are small enough to watch.
bool is_weight(const Tensor& tensor) { return tensor.immutable && is_float(tensor.dtype); }

/// A softmax magnifies a query that rounded the other way, so fused attention is judged on its own rotation.
void attend_to_own_rotation(const Call& got, const Call& expected) {
  auto args = got.args<ops::RopeCacheAttention>();
  args.out = expected.args<ops::RopeCacheAttention>().out;
  run_reference(args.attention());
}

}  // namespace

void CallChecker::observe(const ObservedCall& observed) {
  if (has_found_fault_) return observed.run();
  on_call_();
  Stream& stream = *observed.stream;
  // Rows of padding that no call writes would hold whatever the arena did, and overflow in float32 alone.
  fill_outputs(*observed.call, std::byte{0}, stream);

  Call with_weights = *observed.call;
  const HostMirror weights(with_weights, stream,
                           [](const Tensor& tensor) { return is_weight(tensor) && tensor.device != &host_device(); });
  const auto can_change = [](const Tensor& tensor) { return !is_weight(tensor); };
  Call given = with_weights;
  Call expected = with_weights;
  Call got = with_weights;
  const HostMirror given_memory(given, stream, can_change);
  const HostMirror expected_memory(expected, stream, can_change);
  observed.run();
  const HostMirror got_memory(got, stream, can_change);
  fill_outputs(expected, conformance::kPoison, *host_device().create_stream());
  run_reference(expected);
  const bool rotates = got.name() == ops::RopeCacheAttention::kName;
  if (rotates) attend_to_own_rotation(got, expected);

  Tally& tally = tallies[{observed.provider->op, observed.provider->name}];
  ++tally.calls;
  const std::vector<Named> actual = tensors_of(got);
  const std::vector<Named> wanted = tensors_of(expected);
  for (size_t i = 0; i < wanted.size() && !has_found_fault_; ++i) {
    const auto& [field, tensor] = wanted[i];
    if (is_weight(tensor) || (!field.is_written() && has_two_names(wanted, tensor))) continue;
    conformance::Tolerance tolerance =
        field.is_written() ? allowed_error(rotates ? got : given, tensor) : conformance::Tolerance();
    tolerance.skips_unwritten = field.role == Role::kOutput;
    const std::optional<conformance::Difference> worst = worst_difference(actual[i].tensor, tensor, tolerance);
    if (!worst) continue;
    tally.most_used = std::max(tally.most_used, worst->share_of_allowed());
    has_found_fault_ = !worst->is_allowed();
    if (has_found_fault_) {
      on_fault_({observed.provider, observed.layer, step, field.name, *worst, &given, &got, &expected});
    }
  }
}

}  // namespace tenon::verify
