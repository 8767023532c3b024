#include "models/quantization/methods.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace tenon {
namespace {

struct Method {
  std::string_view name;
  std::unique_ptr<Quantization> (*open)(const Settings& config, StoredWeights* stored);
};

constexpr std::array kMethods = {Method{"awq", open_awq}, Method{"compressed-tensors", open_compressed_tensors},
                                 Method{"fp8", open_fp8}, Method{"gptq", open_gptq}};

std::string lower_case(std::string word) {
  for (char& letter : word) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return word;
}

/// Otherwise the first complaint would be of a missing "weight".
void refuse_packed_weights(const StoredWeights& stored) {
  for (const auto& [name, tensor] : stored.tensors()) {
    require(!name.ends_with(".qweight") && !name.ends_with(".weight_packed"),
            "{}: tensor {} is quantised, but config.json has no quantization_config", tensor.source->file, tensor.name);
  }
}

bool has_float8_tensors(const StoredWeights& stored) {
  return std::ranges::any_of(stored.tensors(), [](const auto& named) { return named.second.type.starts_with("F8"); });
}

}  // namespace

std::unique_ptr<Quantization> open_quantization(const Settings& settings, std::string_view option,
                                                StoredWeights* stored) {
  constexpr std::string_view kSupported = "the quant_method awq, compressed-tensors, fp8 or gptq";
  settings.refuse_if(settings.has("quantization"), "quantization", kSupported);
  const char* key = settings.has("quantization_config") ? "quantization_config" : "compression_config";
  if (!settings.has(key)) {
    if (stored != nullptr) refuse_packed_weights(*stored);
    require(option.empty() || option == "fp8",
            "quantization is '{}', but {} has no quantization_config, and only 'fp8' can be applied while loading",
            option, settings.file());
    return option.empty() ? nullptr : fp8_at_load(stored);
  }
  const Settings config = settings.object(key);
  settings.refuse_if(!config.has("quant_method"), key, kSupported);
  const std::string name = lower_case(config.word("quant_method"));
  const auto* method = std::ranges::find(kMethods, name, &Method::name);
  config.refuse_if(method == kMethods.end(), "quant_method", kSupported);
  // vLLM's awq_marlin and gptq_marlin name a kernel as well, which changes nothing here.
  require(option.empty() || option == name || option == name + "_marlin",
          "quantization is '{}', but the checkpoint is quantised with {}; leave the option out", option, name);
  // A checkpoint that was widened and saved again may keep its config.
  if (option == "fp8" && stored != nullptr && !has_float8_tensors(*stored)) return fp8_at_load(config, *stored);
  return method->open(config, stored);
}

int64_t read_group_size(const Settings& config, int64_t fallback) {
  const std::vector<int64_t> given = config.integers("group_size");
  return given == std::vector<int64_t>{-1} ? 0 : config.size("group_size", fallback);
}

Dims read_block(const Settings& config, const char* key) {
  const std::vector<int64_t> sizes = config.integers(key);
  const auto is_size = [](int64_t size) { return size >= 1 && size <= Settings::kMaxSize; };
  config.expect(sizes.size() == 2 && std::ranges::all_of(sizes, is_size), key, "a list of two sizes");
  return {sizes[0], sizes[1]};
}

std::string read_choice(const Settings& config, const char* key, std::initializer_list<std::string_view> supported) {
  std::string choice = lower_case(config.word(key, std::string(*supported.begin())));
  config.refuse_if(std::ranges::find(supported, choice) == supported.end(), key, joined(supported, " or "));
  return choice;
}

}  // namespace tenon
