#pragma once

#include <span>

#include "conformance/last_row.h"
#include "ops/provider.h"

namespace tenon::conformance {

/// A case with its operands, and what the reference makes of them.
class Trial {
 public:
  /// `registered` has the providers among which a model would choose, in their order.
  Trial(const Case& test_case, DType dtype, Spacing spacing, std::span<const Provider* const> registered = {});

  const Call& call() const { return call_; }

  struct Outcome {
    Refusal refusal;
    std::optional<std::string> fault;
  };

  /// Holds the provider to the reference, and checks that it changes no other byte and gives the same bits twice.
  /// If it promises batch invariance, it must also give those bits to the last row alone. So must the native kernel
  /// that would take its place for one row.
  /// Throws only if the device itself has failed.
  Outcome run(const Provider& provider, Device& device, Stream& stream, bool pack_weights);

 private:
  /// What the pool holds after the call.
  Buffer run_once(const Prepared& prepared, const Call& call, const Buffer& pool, Stream& stream) const;
  std::optional<std::string> run_twice(const Provider& provider, const Call& call, const Buffer& pool, Stream& stream);
  const Provider* deterministic_choice(const Call& call) const;
  std::optional<std::string> run_last_row(const Provider& provider, const Call& call, const Buffer& pool,
                                          const Buffer& of_batch, Stream& stream) const;
  std::optional<std::string> compare(const Buffer& actual, bool is_native);
  std::string describe_stray_write(int64_t offset) const;

  std::span<const Provider* const> registered_;
  double allowance_;
  Operands operands_;
  Call call_;
  std::optional<LastRow> last_row_;
  Buffer expected_;  ///< Worked out when first needed.
};

}  // namespace tenon::conformance
