#pragma once

#include <filesystem>

#include "models/linear_module.h"
#include "models/unused_modules.h"

namespace tenon {

struct LoraSettings {
  /// The adapters that one step can use. 0 turns LoRA off.
  int64_t max_loras = 0;
  int64_t max_lora_rank = 16;
};

/// What an adapter must fit: one rank's part of a model.
struct LoraTarget {
  LoraSettings settings;
  DType dtype = DType::kFloat32;
  std::vector<LoraSite> sites;
  UnusedModules unused;
};

/// One rank's part of an adapter, on the host, in the layout and dtype of the device's slots.
struct LoraAdapter {
  struct Site {
    std::vector<Buffer> a;  ///< For each module, [its rank, inputs].
    Buffer b;               ///< [the greatest of those ranks, outputs of all the modules]
  };

  std::shared_ptr<const LoraTarget> target;
  std::vector<Site> sites;
  /// For each module of each site in turn. Rank 0 is a module that is not adapted.
  std::vector<int32_t> ranks;
  std::vector<float> scalings;
};

/// A whole adapter in the model's dtype. It is read once for all ranks, since a trainer may rewrite its files any time.
struct LoraFactors {
  /// As in LoraAdapter.
  std::vector<int32_t> ranks;
  std::vector<float> scalings;
  std::vector<std::byte> values;  ///< The lora_A and then the lora_B of each module in turn.
};

/// Reads a folder as PEFT saves it. Throws InvalidInput, which names the cause, for one that does not fit or that needs
/// more than plain LoRA. Safe to call from any thread.
LoraFactors read_lora_factors(const std::filesystem::path& folder, const LoraTarget& target);

std::shared_ptr<const LoraAdapter> take_lora_share(const LoraFactors& whole,
                                                   const std::shared_ptr<const LoraTarget>& target);

}  // namespace tenon
