#include "verify/call_checker.h"

#include "ops/fused/conv_delta_rule_norm.h"
#include "ops/fused/linear_pick.h"
#include "ops/fused/rope_cache_attention.h"
#include "selection/host_mirror.h"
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
bool is_weight(const Tensor& tensor) {
  return tensor.immutable && (!is_index(tensor.dtype) || tensor.packing != nullptr);
}

bool rotates(const Call& call) { return call.name() == ops::RopeCacheAttention::kName; }

/// A softmax magnifies a query that rounded the other way, so fused attention is judged on its own rotation.
void attend_to_own_rotation(const Call& got, const Call& expected) {
  auto args = got.args<ops::RopeCacheAttention>();
  args.out = expected.args<ops::RopeCacheAttention>().out;
  run_reference(args.attention());
  if (args.gate) run_reference(ops::Mul{args.out, args.gate, args.out});
}

/// A float32 state shows a key that rounded the other way, so the fused delta rule is judged on its own convolution.
void recall_from_own_convolution(const Call& got, const Call& expected) {
  auto args = expected.args<ops::ConvDeltaRuleNorm>();
  run_reference(args.convolution());
  args.mixed = got.args<ops::ConvDeltaRuleNorm>().mixed;
  fill_outputs(args.delta_rule(), std::byte{0}, *host_device().create_stream());  // The norm reads rows of padding.
  run_reference(args.delta_rule());
  run_reference(args.norm());
}

/// Logits that are right may still break a near tie the other way. So a greedy pick is also right if the reference puts
/// its logit as close to the greatest as the picked logit must be.
void accept_near_ties(const Call& got, const Call& expected) {
  const auto& args = expected.args<ops::LinearPick>();
  const double allowed = allowed_error(expected, args.picked_logits).of_element.relative;
  const Buffer results = host_device().allocate(2 * sizeof(int64_t));
  for (int64_t row = 0; row < args.tokens.numel() && !args.temperature; ++row) {
    const int64_t token = get_int(got.args<ops::LinearPick>().tokens, row);
    if (token < 0 || token >= args.num_tokens) continue;
    Buffer memory;
    const ops::LinearPick alone{
        .input = args.input.narrow(0, row, 1),
        .weight = unpacked_rows(args.weight, token, 1, memory),
        .num_tokens = 1,
        .soft_cap = args.soft_cap,
        .tokens = Tensor::contiguous(host_device(), results.data(), DType::kInt64, {1}),
        .picked_logits = Tensor::contiguous(host_device(), results.data() + sizeof(int64_t), args.input.dtype, {1})};
    run_reference(alone);
    const double greatest = get(args.picked_logits, row);
    if (greatest - get(alone.picked_logits, 0) <= allowed * std::abs(greatest)) set_int(args.tokens, row, token);
  }
}

/// "element [1, 3] is inf", for the first that is not finite in `tensor` and, if that is given, was finite `before`.
std::optional<std::string> first_non_finite(const Tensor& tensor, const Tensor& before = {}) {
  for (int64_t row = 0; row < tensor.num_rows(); ++row) {
    int64_t position = row * tensor.shape[-1];
    for (const double value : get_all(tensor.row(row))) {
      if (!std::isfinite(value) && (!before || std::isfinite(get(before, position)))) {
        return text("element {} is {}", conformance::index_of(position, tensor.shape), value);
      }
      ++position;
    }
  }
  return {};
}

std::string cause_of_non_finite(const Call& given, DType dtype) {
  for (const auto& [field, tensor] : tensors_of(given)) {
    if (!is_weight(tensor)) continue;
    Buffer memory;
    if (const auto element = first_non_finite(unpacked_rows(tensor, 0, tensor.shape[0], memory))) {
      return text("In {}, {}. The checkpoint is damaged{}", field.name, *element,
                  dtype == DType::kFloat16 ? ", or is too large for float16 and needs --dtype bfloat16" : "");
    }
  }
  return text("The weights are finite, so {} has overflowed{}", dtype,
              dtype == DType::kFloat16 ? "; use --dtype bfloat16" : "");
}

/// In what the reference wrote. Rows after the step's tokens are padding, and unused parts of a cache may hold
/// anything.
std::optional<Fault> find_non_finite(const Call& given, const Call& expected, int64_t num_tokens) {
  const auto real_rows = [&](const Tensor& all) {
    const int axis = all.rank() == 4 && all.shape[0] == 1 ? 1 : 0;  // A ragged batch may be [1, T, heads, head_dim].
    return all.narrow(axis, 0, std::min(num_tokens, all.shape[axis]));
  };
  const std::vector<Named> before = tensors_of(given);
  const std::vector<Named> after = tensors_of(expected);
  for (size_t i = 0; i < after.size(); ++i) {
    const auto& [field, tensor] = after[i];
    if (!field.is_written() || !is_float(tensor.dtype)) continue;
    const Tensor old = field.role == Role::kInOut ? real_rows(before[i].tensor) : Tensor();
    if (const auto element = first_non_finite(real_rows(tensor), old)) {
      return Fault{Fault::Kind::kNotFinite, field.name, INFINITY, 0,
                   text("{} in the reference. {}", *element, cause_of_non_finite(given, tensor.dtype))};
    }
  }
  return {};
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
  got.name() == ops::ConvDeltaRuleNorm::kName ? recall_from_own_convolution(got, expected) : run_reference(expected);
  if (rotates(got)) attend_to_own_rotation(got, expected);
  if (got.name() == ops::LinearPick::kName) accept_near_ties(got, expected);

  ++tallies[{std::string(got.name()), observed.provider->name}].calls;
  std::optional<Fault> fault = find_non_finite(given, expected, step.num_tokens);
  // Attention to a provider's own wrong rotation may be anything, so there the comparison comes first.
  if (!fault || (rotates(got) && fault->tensor == "out")) {
    if (auto wrong = compare(*observed.provider, given, got, expected)) fault = std::move(wrong);
  }
  has_found_fault_ = fault.has_value();
  if (fault) on_fault_({observed.provider, observed.layer, step, *fault, &given, &got, &expected});
}

std::optional<Fault> CallChecker::compare(const Provider& provider, const Call& given, const Call& got,
                                          const Call& expected) {
  double& most_used = tallies[{std::string(got.name()), provider.name}].most_used;
  const Call& judged_on = rotates(got) ? got : given;
  const std::vector<Named> arguments = tensors_of(judged_on);
  const std::vector<Named> actual = tensors_of(got);
  const std::vector<Named> wanted = tensors_of(expected);
  std::vector<int64_t> widths;
  for (const auto& [field, tensor] : wanted) {
    if (is_float(tensor.dtype)) widths.push_back(tensor.shape[-1]);
  }
  std::optional<Fault> biased;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const auto& [field, tensor] = wanted[i];
    if (is_weight(tensor) || (!field.is_written() && has_two_names(wanted, tensor))) continue;
    AllowedError allowed = field.is_written() ? allowed_error(judged_on, arguments[i].tensor) : AllowedError();
    allowed.of_element.skips_unwritten = field.role == Role::kOutput;
    if (field.role == Role::kOutput) allowed.of_element.least_typical = size_of_short_rows(expected, tensor);
    if (const auto worst = worst_difference(actual[i].tensor, tensor, allowed.of_element)) {
      most_used = std::max(most_used, worst->share_of_allowed());
      if (!worst->is_allowed()) {
        return Fault{Fault::Kind::kElement, field.name, worst->error(), worst->allowed, worst->describe()};
      }
    }
    // In float32, an element is already held as tightly as a row could be.
    if (allowed.bias == 0 || tensor.dtype == DType::kFloat32 || biased) continue;
    BiasTest& test = bias_tests_[{&provider, step.is_decode, field.name, widths}];
    if (const auto bias = test.add(actual[i].tensor, tensor, allowed.bias)) {
      biased = Fault{Fault::Kind::kBias, field.name, bias->error, bias->allowed, bias->describe()};
    }
  }
  return biased;
}

}  // namespace tenon::verify
