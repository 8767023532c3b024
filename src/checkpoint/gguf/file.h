#pragma once

#include <optional>

#include "checkpoint/container.h"
#include "core/json.h"

namespace tenon::gguf {

/// A GGUF file as it is stored, or all the parts of a split one.
struct Contents {
  std::string file;
  Json metadata;
  std::vector<StoredTensor> tensors;

  /// Null if there is none.
  const StoredTensor* find(std::string_view name) const;
  /// The metadata whose keys start with `prefix`, without it.
  Json keys_under(std::string_view prefix) const;
};

/// `model` itself if it is a file. For a folder with no other weights, its one model in GGUF. Otherwise nothing.
std::optional<std::filesystem::path> locate(const std::filesystem::path& model);

/// `path` may be any part of a split file. The tokenizer's arrays are nearly all of a header, so they are checked but
/// left empty unless their key starts with `wanted`. The default is the one that the config needs.
Contents read(const std::filesystem::path& path, std::string_view wanted = "tokenizer.ggml.tokens");

}  // namespace tenon::gguf
