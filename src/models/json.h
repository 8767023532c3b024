#pragma once

#include <nlohmann/json.hpp>

#include "models/file.h"

namespace tenon {

using Json = nlohmann::json;

/// Parses a JSON object of at most 100 MB, nested at most 32 deep, from part of a file.
Json read_json_object(const File& file, int64_t offset, int64_t bytes);
Json read_json_object(const std::filesystem::path& path);

/// A value as it may be quoted in a message.
std::string excerpt(const Json& value);

}  // namespace tenon
