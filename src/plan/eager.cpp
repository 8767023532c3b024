#include "plan/eager.h"

namespace tenon {
namespace {

constexpr size_t kMostPrepared = 1024;
// The most that any provider asks of an address.
constexpr uintptr_t kAlignmentBytes = 16;

}  // namespace

EagerRunner::EagerRunner(const Registry& registry, Device& device, std::unique_ptr<Stream> stream, Warn warn)
    : registry_(&registry),
      stream_(std::move(stream)),
      default_selector_(registry, {.warn = std::move(warn)}),
      workspace_(device, *stream_) {}

void EagerRunner::note(const Tensor& tensor) {
  note(reinterpret_cast<uintptr_t>(tensor.device));
  if (!tensor) return;
  const std::array<uint8_t, 3> kind = {
      static_cast<uint8_t>(tensor.dtype), static_cast<uint8_t>(tensor.rank()),
      static_cast<uint8_t>(reinterpret_cast<uintptr_t>(tensor.data()) % kAlignmentBytes)};
  note(kind);
  note(tensor.immutable);
  for (const Dims* dims : {&tensor.shape, &tensor.strides}) {
    signature_.append(reinterpret_cast<const char*>(dims->begin()), dims->size() * sizeof(int64_t));
  }
}

std::unique_ptr<Prepared> EagerRunner::prepare(const Call& call, std::optional<int> slot) {
  call.check();
  if (!slot) return default_selector_.choose(call).provider->prepare(call);
  const Selection selection = Selection::of_one(call.name(), *slot);
  selection.check_available(*registry_, call.device().name());
  return Selector(*registry_, {.selection = selection}).choose(call).provider->prepare(call);
}

void EagerRunner::run_noted(const Call& call, std::optional<int> slot) {
  auto found = prepared_.find(signature_);
  if (found == prepared_.end()) {
    if (prepared_.size() >= kMostPrepared) prepared_.clear();
    found = prepared_.emplace(signature_, prepare(call, slot)).first;
  }
  workspace_.reserve(found->second->workspace_bytes());  // On every call, since an earlier attempt may have failed.
  found->second->run(call, {*stream_, workspace_.data()});
}

}  // namespace tenon
