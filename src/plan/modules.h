#pragma once

#include "ops/registry.h"

namespace tenon {

bool has_module(std::string_view name);
/// Loads libtenon_<name>.so from beside the core library and lets it register itself.
void load_module(Registry& registry, std::string_view name);

/// Loads the module of the device that a user names: "auto", "cpu", "cuda" (or "nvidia") or "metax".
Device& open_device(Registry& registry, std::string_view name, const Warn& warn);

}  // namespace tenon
