#pragma once

#include "models/llama.h"

namespace tenon {

/// A model whose weights are known to be readable, but have not been read.
struct OpenModel {
  std::unique_ptr<Llama> model;
  std::unique_ptr<WeightSource> source;
};

/// `load_format` is "auto" or "safetensors" for the folder's weights, or "dummy" for seeded ones.
OpenModel open_model(const std::filesystem::path& folder, std::string_view load_format, uint64_t seed, const Warn& warn,
                     const std::string& hf_overrides = {}, Rank rank = {});

}  // namespace tenon
