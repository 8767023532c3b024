#pragma once

#include <list>
#include <map>
#include <vector>

#include "core/file.h"
#include "models/stored_float.h"
#include "models/weights.h"

namespace tenon {

/// The safetensors files of a folder, single or sharded. Opening it reads and checks the headers alone.
class Checkpoint final : public WeightSource {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  std::vector<std::string> names() const;
  bool contains(const std::string& name) const { return tensors_.contains(name); }
  /// Whether two stored tensors have the same dtype, shape and bytes.
  bool are_equal(const std::string& first, const std::string& second) const;
  /// From now on, the values of `whole` go by the names and shapes of `parts`, one after another.
  void split(const Weight::Part& whole, const std::vector<Weight::Part>& parts);

  void expect(const std::string& name, const Dims& shape) const override;
  void read(const std::string& name, int64_t first, const Tensor& values) const override;

 private:
  struct Stored {
    const File* file;
    std::string dtype_name;
    const StoredFloat* type;  ///< Null for a type that Tenon cannot read.
    Dims shape;
    int64_t offset;
    int64_t bytes;
  };

  void add_file(const std::filesystem::path& path);
  const Stored& find(const std::string& name) const;

  std::string folder_;
  std::list<File> files_;
  std::map<std::string, Stored> tensors_;
};

}  // namespace tenon
