#pragma once

#include <memory>
#include <string>

#include "core/device.h"
#include "ops/call.h"

namespace tenon {

constexpr int kNativeSlot = 0;
constexpr int kReferenceSlot = 31;

/// Why a provider cannot run a call. Nothing means that it can.
using Refusal = std::optional<std::string>;

struct ByteRange {
  const std::byte* data = nullptr;
  int64_t bytes = 0;
};

struct Launch {
  Stream& stream;
  /// Scratch memory on the device, of the size that the kernel asked for. Its contents are undefined.
  std::byte* workspace;
  /// The matrix that the plan streams next, if that is known. A kernel may prefetch it as its own loads end.
  ByteRange next_weights = {};
};

/// A provider's state for calls of one shape.
class Prepared {
 public:
  virtual ~Prepared() = default;
  /// Neither allocates nor waits for the device, if the provider is capturable.
  virtual void run(const Call& call, const Launch& launch) const = 0;
  virtual int64_t workspace_bytes() const = 0;
};

/// One way to run one operator on one device.
struct Provider {
  std::string op;
  std::string device;
  int slot = kNativeSlot;
  std::string name;    ///< The slot's name, such as "native".
  std::string kernel;  ///< Tells apart the providers that share a slot.
  bool capturable = true;
  /// A row's bits do not depend on the other rows of the call, nor on how many there are.
  bool batch_invariant = true;
  /// It reads a GPU's tensors on the host.
  bool copies_to_host = false;
  /// It takes keys and values in float8, and applies their scales.
  bool takes_float8_cache = false;
  /// For attention: what the size of a KV page must be a multiple of.
  int64_t page_multiple = 1;
  /// The packed form of weights that it reads, besides row-major.
  const Packing* packing = nullptr;
  std::function<Refusal(const Call&)> supports;
  std::function<std::unique_ptr<Prepared>(const Call&)> prepare;
};

/// Base of a native kernel. The derived struct adds `kName` and `run(const Op&, const Launch&) const`, and hides
/// any default below. A constructor from `const Op&` is its `prepare`, and its destructor its `destroy`.
template <class Operator>
struct Kernel {
  using Op = Operator;
  static constexpr bool kBatchInvariant = true;
  static constexpr bool kTakesFloat8Cache = false;
  static const Packing* packing() { return nullptr; }
  static Refusal supports(const Op& /*args*/) { return {}; }
  int64_t workspace_bytes = 0;
};

template <class K>
class PreparedKernel final : public Prepared {
 public:
  explicit PreparedKernel(const Call& call) : kernel_(make(call.args<typename K::Op>())) {}
  void run(const Call& call, const Launch& launch) const override { kernel_.run(call.args<typename K::Op>(), launch); }
  int64_t workspace_bytes() const override { return kernel_.workspace_bytes; }

 private:
  static K make([[maybe_unused]] const typename K::Op& args) {
    if constexpr (std::is_default_constructible_v<K>) {
      return K();
    } else {
      return K(args);
    }
  }

  K kernel_;
};

template <class K>
Provider native_provider(std::string_view device) {
  Provider provider;
  provider.op = K::Op::kName;
  provider.device = device;
  provider.name = "native";
  provider.kernel = K::kName;
  provider.batch_invariant = K::kBatchInvariant;
  provider.takes_float8_cache = K::kTakesFloat8Cache;
  provider.packing = K::packing();
  provider.supports = [](const Call& call) { return K::supports(call.args<typename K::Op>()); };
  provider.prepare = [](const Call& call) { return std::make_unique<PreparedKernel<K>>(call); };
  return provider;
}

}  // namespace tenon
