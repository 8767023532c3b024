#pragma once

#include <unordered_map>

#include "plan/arena.h"
#include "plan/selector.h"

namespace tenon {

/// Runs single calls at once, outside any plan, on one stream. A call that is like an earlier one in all but its
/// tensors' addresses is neither checked nor prepared again.
class EagerRunner {
 public:
  EagerRunner(const Registry& registry, Device& device, std::unique_ptr<Stream> stream, Warn warn);

  Stream& stream() const { return *stream_; }

  /// `slot` is the only one allowed, if given.
  template <class Op>
  void run(const Op& args, std::optional<int> slot) {
    signature_.assign(Op::kName);
    note(slot);
    for_each_field(args, [&](const FieldInfo&, const auto& value) { note(value); });
    run_noted(args, slot);
  }

 private:
  template <class Value>
  void note(const Value& value) {
    signature_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <class Value>
  void note(const std::optional<Value>& value) {
    note(value.has_value());
    note(value.value_or(Value()));
  }
  void note(const std::string& value) {
    note(value.size());
    signature_ += value;
  }
  void note(const Tensor& tensor);

  void run_noted(const Call& call, std::optional<int> slot);
  std::unique_ptr<Prepared> prepare(const Call& call, std::optional<int> slot);

  const Registry* registry_;
  std::unique_ptr<Stream> stream_;
  Selector default_selector_;
  Arena workspace_;
  std::string signature_;
  std::unordered_map<std::string, std::unique_ptr<Prepared>> prepared_;
};

}  // namespace tenon
