#pragma once

#include <bitset>
#include <filesystem>
#include <map>

#include "ops/registry.h"

namespace tenon {

constexpr int kNumSlots = 32;

/// A slot's number from its name, or from its number in digits. Throws InvalidInput for anything else.
int parse_slot(std::string_view name);
/// "8 (aten)"
std::string describe_slot(int slot);

/// The providers that a user allows for each operator: the content of an ops.json.
class Selection {
 public:
  struct Rule {
    std::optional<std::bitset<kNumSlots>> slots;  ///< Nothing stands for "all".
    std::optional<int> preferred;

    bool allows(int slot) const { return !slots || slots->test(slot); }
  };

  /// Names no operator.
  Selection() = default;
  static Selection from_file(const std::filesystem::path& path);
  /// Messages call the text `source`.
  static Selection from_json(const std::string& json, const std::string& source);
  static Selection of_one(std::string_view op, int slot);

  /// Null if the operator is not named.
  const Rule* find(std::string_view op) const;
  /// Throws InvalidInput if a slot that is named has no provider of its operator on the device.
  void check_available(const Registry& registry, std::string_view device) const;

 private:
  std::string source_;
  std::map<std::string, Rule, std::less<>> rules_;
};

}  // namespace tenon
