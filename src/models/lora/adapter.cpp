#include "models/lora/adapter.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "checkpoint/stored_float.h"
#include "checkpoint/stored_weights.h"
#include "core/element.h"
#include "core/file.h"
#include "models/lora/peft_config.h"

namespace tenon {
namespace {

constexpr std::string_view kLoraA = ".lora_A.weight";
constexpr std::string_view kLoraB = ".lora_B.weight";
constexpr std::string_view kPeftPrefix = "base_model.model.";

StoredWeights open_adapter_tensors(const std::filesystem::path& folder, const UnusedModules& unused) {
  const std::filesystem::path file = folder / "adapter_model.safetensors";
  require(is_listed(file) || !is_listed(folder / "adapter_model.bin"),
          "{} holds only adapter_model.bin, which is a pickle; save the adapter as safetensors", folder.string());
  std::vector<StoredTensor> tensors = read_safetensors(file);
  std::erase_if(tensors, [&](const StoredTensor& tensor) { return unused.hold(tensor.name); });
  require(!tensors.empty(), "{} adapts no module of the language model", file.string());
  return {file, std::move(tensors)};
}

std::string_view why_not_adapted(std::string_view name) {
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  if (has("lora_magnitude_vector")) return "belongs to DoRA, which is not supported";
  if (has(".experts.")) return "adapts experts, which is not supported";
  if (has("embed_tokens") || has("lm_head")) return "changes the embeddings or lm_head, which is not supported";
  if (name.ends_with(".bias")) return "is a bias, which an adapter may not have";
  if (name.ends_with(kLoraA) || name.ends_with(kLoraB)) return "adapts a module that is no linear layer of this model";
  return "is neither a lora_A.weight nor a lora_B.weight; whole modules, as of modules_to_save, are not supported";
}

void refuse_stray_tensors(const StoredWeights& stored, const LoraTarget& target) {
  std::set<std::string> known;
  for (const LoraSite& site : target.sites) {
    for (const LinearModule& module : site) {
      for (const std::string_view factor : {kLoraA, kLoraB}) known.insert(bare_name(text("{}{}", module.name, factor)));
    }
  }
  for (const auto& [name, tensor] : stored.tensors()) {
    require(known.contains(name), "{}: tensor {} {}", tensor.source->file, tensor.name, why_not_adapted(name));
  }
}

/// A contiguous host tensor of zeros, and its memory.
struct HostMatrix {
  HostMatrix(DType dtype, const Dims& shape)
      : memory(host_device().allocate(shape.product() * size_of(dtype))),
        values(Tensor::contiguous(host_device(), memory.data(), dtype, shape)) {}

  Buffer memory;
  Tensor values;
};

class AdapterReader {
 public:
  AdapterReader(const std::filesystem::path& folder, const LoraTarget& target)
      : target_(&target),
        config_(folder / "adapter_config.json"),
        stored_(open_adapter_tensors(folder, target.unused)) {
    refuse_stray_tensors(stored_, target);
  }

  void add_module(const LinearModule& module, LoraFactors& whole) const {
    const auto [rank, scaling] = rank_and_scaling(module);
    whole.ranks.push_back(static_cast<int32_t>(rank));
    whole.scalings.push_back(static_cast<float>(scaling));
    if (rank == 0) return;
    append(module, kLoraA, {rank, module.shape[1]}, whole.values);
    append(module, kLoraB, {module.shape[0], rank}, whole.values);
  }

 private:
  std::pair<int64_t, double> rank_and_scaling(const LinearModule& module) const {
    const std::string a = text("{}{}", module.name, kLoraA);
    if (!stored_.contains(a) && !stored_.contains(text("{}{}", module.name, kLoraB))) return {0, 0};
    const StoredTensor& tensor = stored_.at(a);
    std::string name = tensor.name.substr(0, tensor.name.rfind(".lora_A."));
    if (name.starts_with(kPeftPrefix)) name.erase(0, kPeftPrefix.size());
    if (const auto setting = config_.setting_that_omits(name)) {
      refuse("{} adapts {}, but {} in adapter_config.json leaves that module out", tensor.source->file, name, *setting);
    }
    const int64_t rank = config_.rank(name);
    require(rank <= target_->settings.max_lora_rank, "{}: {} has rank {}, but max_lora_rank is {}", tensor.source->file,
            name, rank, target_->settings.max_lora_rank);
    return {rank, config_.scaling(name)};
  }

  void append(const LinearModule& module, std::string_view factor, const Dims& shape,
              std::vector<std::byte>& bytes) const {
    const std::string name = text("{}{}", module.name, factor);
    const StoredTensor& tensor = stored_.at(name);
    const StoredFloat* type = StoredFloat::named(tensor.type);
    require(type != nullptr && type->bytes > 1, "{}: tensor {} is {}, but an adapter must be F64, F32, F16 or BF16",
            tensor.source->file, tensor.name, tensor.type);
    require(tensor.shape == shape, "{}: tensor {} has shape {}, but the model and adapter_config.json imply {}",
            tensor.source->file, tensor.name, tensor.shape, shape);
    const size_t start = bytes.size();
    bytes.resize(start + shape.product() * size_of(target_->dtype));
    const Tensor matrix = Tensor::contiguous(host_device(), &bytes[start], target_->dtype, shape);
    stored_.read(name, 0, matrix);
    const bool is_finite = visit_float(target_->dtype, [&]<class T>(T) {
      const T* const values = matrix.data<T>();
      return std::all_of(values, values + shape.product(), [](T x) { return std::isfinite(static_cast<float>(x)); });
    });
    require(is_finite, "{}: tensor {} holds a value that is not finite in {}", tensor.source->file, tensor.name,
            target_->dtype);
  }

  const LoraTarget* target_;
  PeftConfig config_;
  StoredWeights stored_;
};

/// `axis` is the one that the factor has in common with the module's weight.
void copy_share(const LinearModule& module, int axis, const Tensor& whole, const Tensor& held) {
  const bool is_cut = module.share && module.share_axis == axis;
  const Tensor own = is_cut ? whole.narrow(axis, module.share->start, module.share->length) : whole;
  copy_elements(held.narrow(axis, 0, own.shape[axis]), own);
}

/// Moves `values` past the site's factors.
LoraAdapter::Site share_of_site(const LoraSite& site, std::span<const int32_t> ranks, DType dtype,
                                const std::byte*& values) {
  const auto next_factor = [&](const Dims& shape) {
    const Tensor factor = Tensor::contiguous(host_device(), const_cast<std::byte*>(values), dtype, shape);
    values += factor.bytes();
    return factor;
  };
  int64_t outputs = 0;
  for (const LinearModule& module : site) outputs += module.held_shape()[0];
  LoraAdapter::Site held;
  HostMatrix b(dtype, {std::ranges::max(ranks), outputs});
  for (int64_t slice = 0, first = 0; slice < std::ssize(site); first += site[slice++].held_shape()[0]) {
    const LinearModule& module = site[slice];
    const int64_t rank = ranks[slice];
    HostMatrix a(dtype, {rank, module.held_shape()[1]});
    if (rank > 0) {
      const Tensor columns = b.values.narrow(0, 0, rank).narrow(1, first, module.held_shape()[0]);
      copy_share(module, /*axis=*/1, next_factor({rank, module.shape[1]}), a.values);
      copy_share(module, /*axis=*/0, next_factor({module.shape[0], rank}), columns.move_axis(0, 1));
    }
    held.a.push_back(std::move(a.memory));
  }
  held.b = std::move(b.memory);
  return held;
}

}  // namespace

LoraFactors read_lora_factors(const std::filesystem::path& folder, const LoraTarget& target) {
  require(target.settings.max_loras > 0, "the adapter {} cannot be used, since enable_lora is not set",
          folder.string());
  const AdapterReader reader(folder, target);
  LoraFactors whole;
  for (const LoraSite& site : target.sites) {
    for (const LinearModule& module : site) reader.add_module(module, whole);
  }
  return whole;
}

std::shared_ptr<const LoraAdapter> take_lora_share(const LoraFactors& whole,
                                                   const std::shared_ptr<const LoraTarget>& target) {
  auto adapter = std::make_shared<LoraAdapter>(LoraAdapter{target, {}, whole.ranks, whole.scalings});
  std::span<const int32_t> ranks = whole.ranks;
  const std::byte* values = whole.values.data();
  for (const LoraSite& site : target->sites) {
    adapter->sites.push_back(share_of_site(site, ranks.first(site.size()), target->dtype, values));
    ranks = ranks.subspan(site.size());
  }
  return adapter;
}

}  // namespace tenon
