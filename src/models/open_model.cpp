#include "models/open_model.h"

#include <algorithm>
#include <array>

#include "checkpoint/folder.h"
#include "checkpoint/gguf/translation.h"
#include "checkpoint/stored_float.h"
#include "core/file.h"
#include "models/blocks/vocabulary.h"
#include "models/config.h"
#include "models/family.h"
#include "models/quantization/methods.h"
#include "models/weight_checks.h"

namespace tenon {
namespace {

struct Described {
  const Family& family;
  Settings settings;
};

Described describe(const Settings& saved, const std::string& hf_overrides) {
  const Family& family = find_family(saved.overridden(hf_overrides));
  const Settings settings = (family.multimodal_type.empty() ? saved : saved.of_text_model()).overridden(hf_overrides);
  settings.refuse_if(!family.reads_per_layer_config && !settings.object("per_layer_config").is_empty(),
                     "per_layer_config", "layers of one shape");
  return {family, settings.with_defaults(family.defaults)};
}

/// The encoders of images and sound.
constexpr auto kNonTextModules =
    std::to_array<std::string_view>({"visual", "vision_tower", "vision_embedder", "embed_vision",
                                     "multi_modal_projector", "audio_tower", "embed_audio"});

UnusedModules unused_modules_of(const Family& family, const Settings& settings, bool with_mtp = false) {
  UnusedModules unused;
  if (family.has_mtp && !with_mtp) unused.add("mtp");
  if (!family.multimodal_type.empty()) {
    for (const std::string_view module : kNonTextModules) unused.add(module);
  }
  if (family.unused_modules != nullptr) {
    for (const std::string& module : family.unused_modules(settings)) unused.add(module);
  }
  return unused;
}

std::vector<StoredTensor> without_unused(std::vector<StoredTensor> tensors, const UnusedModules& unused) {
  std::erase_if(tensors, [&](const StoredTensor& tensor) { return unused.hold(tensor.name); });
  return tensors;
}

/// Layers may differ in their heads, so only the whole model can tell.
bool can_split(const Family& family, const Settings& settings, int ranks) {
  try {
    family.build({settings, {.count = ranks}, [](const std::string& /*warning*/) {}});
    return true;
  } catch (const InvalidInput&) {
    return false;
  }
}

std::vector<int> possible_rank_counts(const Family& family, const Settings& settings) {
  const int64_t num_heads = settings.size("num_attention_heads");
  std::vector<int> counts;
  for (int ranks = 1; ranks <= num_heads; ++ranks) {
    if (num_heads % ranks == 0 && can_split(family, settings, ranks)) counts.push_back(ranks);
  }
  return counts;
}

std::unique_ptr<Model> build(const Family& family, Settings settings, const Quantization* quantization, Rank rank,
                             const Warn& warn, bool with_mtp = false, const StoredWeights* cache_scales = nullptr) {
  if (family.overflows_float16 && read_dtype(settings) == DType::kFloat16) {
    settings = settings.with("dtype", std::string(name_of(DType::kBFloat16)));
  }
  try {
    return family.build({settings, rank, warn, quantization, with_mtp, cache_scales});
  } catch (const InvalidInput& error) {
    if (rank.count <= 1 || can_split(family, settings, rank.count) || !can_split(family, settings, 1)) throw;
    refuse("{}; these sizes can: {}", error.what(), joined(possible_rank_counts(family, settings)));
  }
}

std::string weight_name(std::string_view module) { return text("{}.weight", module); }

/// Tools that save tied embeddings keep either name, or both.
void settle_tying(StoredWeights& stored, Settings& settings, const Warn& warn) {
  const std::string embeddings = weight_name(Vocabulary::kEmbeddingModule);
  const std::string head = weight_name(Vocabulary::kHeadModule);
  const bool is_packed =
      stored.contains(head + "_packed") || stored.contains(text("{}.qweight", Vocabulary::kHeadModule));
  if (!settings.flag("tie_word_embeddings") || !(is_packed || stored.contains(head))) return;
  if (!is_packed && (!stored.contains(embeddings) || are_equal(stored.at(embeddings), stored.at(head)))) {
    stored.rename(head, embeddings);
  } else {
    warn("config.json ties the embeddings, but the checkpoint's lm_head.weight differs from them, so it is used");
    settings = settings.with("tie_word_embeddings", false);
  }
}

/// Where config.json names no dtype, Transformers takes that of the weights.
void settle_dtype(const StoredWeights& stored, Settings& settings) {
  const std::string embeddings = weight_name(Vocabulary::kEmbeddingModule);
  if (settings.has("dtype") || !stored.contains(embeddings)) return;
  const StoredFloat* type = StoredFloat::named(stored.at(embeddings).type);
  if (type != nullptr && type->dtype) settings = settings.with("dtype", std::string(name_of(*type->dtype)));
}

/// Transformers too ignores these, unless it trusts remote code or has PEFT.
void warn_of_additions(const std::filesystem::path& folder, const Settings& settings, const Warn& warn) {
  if (settings.object("auto_map").has("AutoModelForCausalLM")) {
    warn("config.json names model code of its own in auto_map, which Tenon never runs; the standard model is used");
  }
  if (is_listed(folder / "adapter_config.json")) {
    warn(
        "the adapter of adapter_config.json is not applied, since config.json is there too; if the weights do not hold "
        "it yet, give it as a LoRARequest");
  }
}

OpenModel open_gguf_model(const std::filesystem::path& file, std::string_view load_format, uint64_t seed,
                          const Warn& warn, const std::string& hf_overrides, Rank rank, std::string_view quantization) {
  require(load_format == "auto" || load_format == "gguf" || load_format == "dummy",
          "load_format must be auto, gguf or dummy for {}, got '{}'", file.string(), load_format);
  require(quantization.empty() || quantization == "gguf", "quantization is '{}', but {} is GGUF; leave the option out",
          quantization, file.string());
  const gguf::Contents contents = gguf::read(file);
  const Settings saved = gguf::original_settings(contents);
  const auto [family, settings] = describe(saved, hf_overrides);
  const UnusedModules unused = unused_modules_of(family, settings);
  auto stored = std::make_unique<StoredWeights>(file, without_unused(gguf::original_tensors(contents, saved), unused));
  const auto method = open_gguf(settings, *stored, load_format == "dummy");
  std::unique_ptr<Model> model = build(family, settings, method.get(), rank, warn);
  if (load_format == "dummy") return {std::move(model), dummy_weights(seed), unused};
  match_weights(model->weight_table(), read_num_layers(settings), *stored, warn);
  return {std::move(model), std::move(stored), unused};
}

}  // namespace

OpenModel open_model(const std::filesystem::path& folder, std::string_view load_format, uint64_t seed, const Warn& warn,
                     const std::string& hf_overrides, Rank rank, std::string_view quantization, Extras extras) {
  if (const auto file = gguf::locate(folder)) {
    require(!extras.mtp, "speculative_config: the method mtp needs the original checkpoint, and not a GGUF file");
    return open_gguf_model(*file, load_format, seed, warn, hf_overrides, rank, quantization);
  }
  auto [family, settings] = describe(read_folder_settings(folder), hf_overrides);
  require(!extras.mtp || family.has_mtp, "speculative_config: the method mtp needs a drafting head, which {} has not",
          family.model_type);
  const UnusedModules unused = unused_modules_of(family, settings, extras.mtp);
  if (load_format == "dummy") {
    const auto method = open_quantization(settings, quantization, /*stored=*/nullptr);
    return {build(family, settings, method.get(), rank, warn, extras.mtp), dummy_weights(seed), unused};
  }
  require(load_format == "auto" || load_format == "safetensors",
          "load_format must be auto, safetensors or dummy, got '{}'", load_format);

  warn_of_additions(folder, settings, warn);
  const Containers containers = load_format == "auto" ? Containers::kAny : Containers::kSafetensorsOnly;
  auto stored = std::make_unique<StoredWeights>(
      folder, without_unused(read_folder_tensors(folder, settings, containers), unused));
  settle_tying(*stored, settings, warn);
  settle_dtype(*stored, settings);
  require(!extras.mtp || stored->contains("mtp.norm.weight"),
          "speculative_config: the method mtp needs the tensors under mtp, which {} was saved without",
          folder.string());
  const auto method = open_quantization(settings, quantization, stored.get());
  std::unique_ptr<Model> model =
      build(family, settings, method.get(), rank, warn, extras.mtp, extras.cache_scales ? stored.get() : nullptr);
  match_weights(model->weight_table(), read_num_layers(settings), *stored, warn);
  return {std::move(model), std::move(stored), unused};
}

ModelTraits check_model(const std::filesystem::path& folder, const std::string& hf_overrides, int ranks) {
  const auto file = gguf::locate(folder);
  const auto [family, settings] =
      describe(file ? gguf::original_settings(gguf::read(*file)) : read_folder_settings(folder), hf_overrides);
  // Only the tensors tell which modules are quantised, so here the config is checked and then left aside.
  open_quantization(settings, /*option=*/{}, /*stored=*/nullptr);
  return build(family, settings, /*quantization=*/nullptr, {.count = ranks}, [](const std::string& /*warning*/) {})
      ->traits();
}

}  // namespace tenon
