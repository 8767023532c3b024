#include "models/open_model.h"

#include <set>

#include "models/checkpoint.h"

namespace tenon {
namespace {

/// Tools that save tied embeddings keep either name, or both.
void settle_tying(Checkpoint& checkpoint, ModelConfig& config, const Warn& warn) {
  if (!config.tie_word_embeddings || !checkpoint.contains(Llama::kHeadName)) return;
  if (!checkpoint.contains(Llama::kEmbeddingName)) {
    const Dims shape = {config.vocab_size, config.hidden_size};
    checkpoint.split({Llama::kHeadName, shape}, {{Llama::kEmbeddingName, shape}});
  } else if (!checkpoint.are_equal(Llama::kEmbeddingName, Llama::kHeadName)) {
    warn("config.json ties the embeddings, but the checkpoint's lm_head.weight differs from them, so it is used");
    config.tie_word_embeddings = false;
  }
}

void check_against(Checkpoint& checkpoint, Llama& model, const Warn& warn) {
  std::set<std::string> used = {Llama::kHeadName};
  for (const Weight& weight : model.weight_table()) {
    if (weight.stacked && checkpoint.contains(weight.stacked->name)) checkpoint.split(*weight.stacked, weight.parts);
    for (const Weight::Part& part : weight.parts) {
      checkpoint.expect(part.name, part.shape);
      used.insert(part.name);
    }
  }
  std::vector<std::string> unused = checkpoint.names();
  // Old checkpoints store RoPE's frequencies, which follow from the config.
  std::erase_if(unused, [&](const std::string& name) { return used.contains(name) || name.ends_with(".inv_freq"); });
  for (const std::string& name : unused) {
    require(name.find("_scale") == std::string::npos,
            "the checkpoint's tensor {} is a quantisation scale, but Tenon runs unquantised weights", name);
  }
  if (!unused.empty()) {
    warn(text("config.json has no use for {} of the checkpoint's tensors, such as {}", unused.size(), unused.front()));
  }
}

}  // namespace

OpenModel open_model(const std::filesystem::path& folder, std::string_view load_format, uint64_t seed, const Warn& warn,
                     const std::string& hf_overrides, Rank rank) {
  ModelConfig config = read_config(folder, hf_overrides);
  if (load_format == "dummy") return {std::make_unique<Llama>(std::move(config), rank), dummy_weights(seed)};
  require(load_format == "auto" || load_format == "safetensors",
          "load_format must be auto, safetensors or dummy, got '{}'", load_format);

  auto checkpoint = std::make_unique<Checkpoint>(folder);
  settle_tying(*checkpoint, config, warn);
  auto model = std::make_unique<Llama>(std::move(config), rank);
  check_against(*checkpoint, *model, warn);
  return {std::move(model), std::move(checkpoint)};
}

}  // namespace tenon
