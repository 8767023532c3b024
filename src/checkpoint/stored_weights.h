#pragma once

#include <map>
#include <optional>

#include "checkpoint/container.h"
#include "checkpoint/weight_source.h"

namespace tenon {

/// `name` without what trainers and model classes wrap around it: "module.model._orig_mod.norm.weight" and
/// "model.norm.weight" are both "norm.weight".
std::string bare_name(std::string_view name);

/// The tensors of a checkpoint, whatever its container. They are found by their bare names.
class StoredWeights final : public WeightSource {
 public:
  /// Messages call the checkpoint `origin`.
  StoredWeights(std::string origin, std::vector<StoredTensor> tensors);

  /// By bare name.
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  bool contains(const std::string& name) const { return tensors_.contains(bare_name(name)); }
  /// Throws InvalidInput if it is missing.
  const StoredTensor& at(const std::string& name) const;
  /// Throws InvalidInput unless the tensor has this shape, and is stored as `dtype`, or without that as any float.
  void expect(const std::string& name, const Dims& shape, std::optional<DType> dtype = {}) const;

  void rename(const std::string& from, const std::string& to);
  void erase(const std::string& name) { tensors_.erase(bare_name(name)); }
  /// From now on, the values of `whole` go by the names and shapes of `parts`, one after another.
  void split(const std::string& whole, const std::vector<NamedShape>& parts);

  void read(const std::string& name, int64_t first, const Tensor& values) const override;

 private:
  std::string origin_;
  std::map<std::string, StoredTensor> tensors_;
};

/// Whether two stored tensors have the same type, shape and bytes.
bool are_equal(const StoredTensor& first, const StoredTensor& second);

}  // namespace tenon
