#include "models/quantization/stacked_experts.h"

#include "models/config.h"
#include "models/quantization/recipes.h"

namespace tenon {
namespace {

struct Stack {
  std::string parent;  ///< Ends with "experts.".
  std::string_view name;
  std::vector<std::string_view> modules;  ///< Of one expert, in the order of their rows.

  std::string tensor(std::string_view suffix) const { return text("{}{}{}", parent, name, suffix); }
};

std::vector<Stack> find_stacks(const StoredWeights& stored, std::string_view scale_suffix) {
  std::vector<Stack> stacks;
  for (Stack stack : {Stack{"", "gate_up_proj", {"gate_proj", "up_proj"}}, Stack{"", "down_proj", {"down_proj"}}}) {
    const std::string ending = text("{}{}", stack.name, scale_suffix);
    for (const auto& [name, tensor] : stored.tensors()) {
      if (!name.ends_with(ending)) continue;
      stack.parent = name.substr(0, name.size() - ending.size());
      if (stack.parent.ends_with("experts.")) stacks.push_back(stack);
    }
  }
  return stacks;
}

void split(StoredWeights& stored, const Stack& stack, std::string_view suffix) {
  const StoredTensor whole = stored.at(stack.tensor(suffix));
  const auto count = std::ssize(stack.modules);
  require(whole.shape.size() == 3 && whole.shape[0] <= kMaxModuleCount && whole.shape[1] % count == 0,
          "{}: tensor {} has shape {}, which is not a stack of experts with rows for each module", whole.source->file,
          whole.name, whole.shape);
  std::vector<NamedShape> parts;
  parts.reserve(whole.shape[0] * count);
  for (int64_t i = 0; i < whole.shape[0] * count; ++i) {
    parts.push_back({text("{}{}.{}.weight{}", stack.parent, i / count, stack.modules[i % count], suffix),
                     {whole.shape[1] / count, whole.shape[2]}});
  }
  stored.split(whole.name, parts);
}

/// It repeats the shape of the packed stack, but counts the inputs where that counts words of 4 or 8 of them.
void drop_repeated_shape(StoredWeights& stored, const Stack& stack) {
  const std::string name = stack.tensor("_shape");
  const DType dtype = dtype_of_sizes(stored, name);
  stored.expect(name, {3}, dtype);
  const Dims sizes = read_sizes(stored, name, dtype, 3);
  const StoredTensor& packed = stored.at(stack.tensor("_packed"));
  const auto is_packed_by = [&](int64_t per_word) {
    return sizes[2] % per_word == 0 && packed.shape == Dims{sizes[0], sizes[1], sizes[2] / per_word};
  };
  require(is_packed_by(8) || is_packed_by(4), "{}: tensor {} says {}, but {} has shape {}", packed.source->file, name,
          sizes, packed.name, packed.shape);
  stored.erase(name);
}

}  // namespace

void unstack_experts(StoredWeights& stored, std::string_view scale_suffix) {
  for (const Stack& stack : find_stacks(stored, scale_suffix)) {
    if (stored.contains(stack.tensor("_shape"))) drop_repeated_shape(stored, stack);
    split(stored, stack, stored.contains(stack.tensor("_packed")) ? "_packed" : "");
    split(stored, stack, scale_suffix);
    if (stored.contains(stack.tensor("_zero_point"))) split(stored, stack, "_zero_point");
  }
}

}  // namespace tenon
