#include "plan/selection.h"

#include <set>

#include "core/json.h"
#include "ops/catalog.h"

namespace tenon {
namespace {

struct SlotName {
  int slot;
  std::string_view name;
};

constexpr auto kSlotNames = std::to_array<SlotName>(
    {{kNativeSlot, "native"}, {8, "aten"}, {16, "flash_attn"}, {17, "cudnn"}, {kReferenceSlot, "reference"}});

[[noreturn]] void refuse_slot(std::string_view given) {
  std::vector<std::string_view> names;
  names.reserve(kSlotNames.size());
  for (const SlotName& entry : kSlotNames) names.push_back(entry.name);
  refuse("{} is no provider: give a whole number from 0 to {}, or one of {}", given, kNumSlots - 1, joined(names));
}

std::optional<int> slot_named(std::string_view name) {
  const auto* found = std::ranges::find(kSlotNames, name, &SlotName::name);
  return found == kSlotNames.end() ? std::nullopt : std::optional(found->slot);
}

int read_slot(const Json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() < kNumSlots) return value;
  const std::optional<int> named = value.is_string() ? slot_named(value.get<std::string>()) : std::nullopt;
  if (!named) refuse_slot(excerpt(value));
  return *named;
}

Selection::Rule read_rule(const Json& value) {
  require(value.is_object(), R"(the selection must be an object such as {{"implementations": [0]}}, got {})",
          excerpt(value));
  std::vector<std::string> unknown;
  for (const auto& [key, entry] : value.items()) {
    if (key != "implementations" && key != "prefer") unknown.push_back(key);
  }
  require(unknown.empty(), "unknown keys: {}; there are implementations and prefer", joined(unknown));
  require(value.contains("implementations"), "implementations is missing");

  Selection::Rule rule;
  if (const Json& list = value["implementations"]; list != "all") {
    require(list.is_array() && !list.empty(), R"(implementations must be "all" or a list of providers, got {})",
            excerpt(list));
    rule.slots.emplace();
    for (const Json& entry : list) {
      const int slot = read_slot(entry);
      require(!rule.slots->test(slot), "implementations lists slot {} twice", describe_slot(slot));
      rule.slots->set(slot);
    }
  }
  if (value.contains("prefer")) {
    rule.preferred = read_slot(value["prefer"]);
    require(rule.allows(*rule.preferred), "prefer names slot {}, which implementations leaves out",
            describe_slot(*rule.preferred));
  }
  return rule;
}

}  // namespace

int parse_slot(std::string_view name) {
  for (int slot = 0; slot < kNumSlots; ++slot) {
    if (name == text("{}", slot) || slot_named(name) == slot) return slot;
  }
  refuse_slot(text("'{}'", name));
}

std::string describe_slot(int slot) {
  const auto* found = std::ranges::find(kSlotNames, slot, &SlotName::slot);
  return found == kSlotNames.end() ? text("{}", slot) : text("{} ({})", slot, found->name);
}

Selection Selection::from_file(const std::filesystem::path& path) {
  const File file(path);
  return from_json(read_json_text(file, 0, file.size()), file.name());
}

Selection Selection::from_json(const std::string& json, const std::string& source) {
  Selection selection;
  selection.source_ = source;
  const Json rules = parse_json_object(json, source, DuplicateKeys::kRefuse);
  for (const auto& [op, value] : rules.items()) {
    require(std::ranges::count(ops::Canonical::kNames, op) > 0, "{}: there is no operator '{}'; there are {}", source,
            op, joined(ops::Canonical::kNames));
    try {
      selection.rules_[op] = read_rule(value);
    } catch (const InvalidInput& error) {
      refuse("{}: {}: {}", source, op, error.what());
    }
  }
  return selection;
}

Selection Selection::of_one(std::string_view op, int slot) {
  Selection selection;
  selection.source_ = "provider";
  selection.rules_[std::string(op)].slots.emplace().set(slot);
  return selection;
}

const Selection::Rule* Selection::find(std::string_view op) const {
  const auto found = rules_.find(op);
  return found == rules_.end() ? nullptr : &found->second;
}

void Selection::check_available(const Registry& registry, std::string_view device) const {
  for (const auto& [op, rule] : rules_) {
    std::set<int> available = {kReferenceSlot};
    for (const Provider& provider : registry.providers()) {
      if (provider.op == op && provider.device == device) available.insert(provider.slot);
    }
    std::vector<std::string> missing;
    std::vector<std::string> present;
    for (int slot = 0; slot < kNumSlots; ++slot) {
      if (available.contains(slot)) {
        present.push_back(describe_slot(slot));
      } else if ((rule.slots && rule.allows(slot)) || rule.preferred == slot) {
        missing.push_back(describe_slot(slot));
      }
    }
    require(missing.empty(), "{}: {} has no provider on {} in slot {}; it has {}", source_, op, device, joined(missing),
            joined(present));
  }
}

}  // namespace tenon
