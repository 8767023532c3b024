#pragma once

#include "checkpoint/settings.h"
#include "checkpoint/stored_weights.h"
#include "models/quantization/quantization.h"

namespace tenon {

/// What a model's `settings` and the option `quantization` ask for; null for plain weights. `stored` is null for dummy
/// weights, and must outlive the result. Throws InvalidInput, with its name, for a scheme that Tenon lacks.
std::unique_ptr<Quantization> open_quantization(const Settings& settings, std::string_view option,
                                                StoredWeights* stored);

// One for each quant_method. `config` is the quantization_config.
std::unique_ptr<Quantization> open_awq(const Settings& config, StoredWeights* stored);
std::unique_ptr<Quantization> open_compressed_tensors(const Settings& config, StoredWeights* stored);
std::unique_ptr<Quantization> open_fp8(const Settings& config, StoredWeights* stored);
std::unique_ptr<Quantization> open_gptq(const Settings& config, StoredWeights* stored);

/// For the tensors of gguf::original_tensors. Dummy weights take their types from those.
std::unique_ptr<Quantization> open_gguf(const Settings& settings, const StoredWeights& stored, bool is_dummy);

/// Quantises plain weights as they load.
std::unique_ptr<Quantization> fp8_at_load(const StoredWeights* stored);
/// The same under a stale `config` of the method fp8, of which only the list of modules to leave plain counts.
std::unique_ptr<Quantization> fp8_at_load(const Settings& config, const StoredWeights& stored);

/// A group_size, with 0 for the -1 that stands for a whole row.
int64_t read_group_size(const Settings& config, int64_t fallback);
/// The outputs and the inputs of a block.
Dims read_block(const Settings& config, const char* key);
/// The value of `key`, in lower case, which must be one of `supported`. The first is the default.
std::string read_choice(const Settings& config, const char* key, std::initializer_list<std::string_view> supported);

}  // namespace tenon
