#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "bindings.h"
#include "checkpoint/gguf/file.h"
#include "models/open_model.h"

namespace tenon {
namespace {

/// Keeps its Python tensor alive, and may be read and dropped without the GIL.
using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Entry = std::tuple<std::string, std::string, std::vector<int64_t>, Bytes>;

std::vector<StoredTensor> read_with_pytorch(const std::filesystem::path& file) {
  const nb::gil_scoped_acquire lock;
  const nb::object entries = nb::module_::import_("tenon._checkpoint.torch_file").attr("read_tensors")(file);
  std::vector<StoredTensor> tensors;
  for (const auto& [name, type, sizes, bytes] : nb::cast<std::vector<Entry>>(entries)) {
    require(sizes.size() <= kMaxRank, "{}: tensor {} has more than {} axes", file.string(), name, kMaxRank);
    Dims shape;
    for (const int64_t size : sizes) shape.push_back(size);
    const auto read = [held = bytes](void* target, int64_t offset, int64_t count) {
      std::memcpy(target, held.data() + offset, count);
    };
    tensors.push_back({.name = name,
                       .type = type,
                       .shape = shape,
                       .source = std::make_shared<const ByteSource>(ByteSource{file, read}),
                       .bytes = static_cast<int64_t>(bytes.size())});
  }
  return tensors;
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  nb::class_<ModelTraits>(module, "ModelConfig").def_ro("vocab_size", &ModelTraits::vocab_size);
  module.def("check_config", &check_model);
  module.def("locate_gguf", &gguf::locate);
  module.def("read_gguf_metadata", [](const std::filesystem::path& file, const std::string& prefix) {
    const Json keys = gguf::read(file, prefix).keys_under(prefix);
    return keys.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  });
  set_torch_file_reader(read_with_pytorch);
}

}  // namespace tenon
