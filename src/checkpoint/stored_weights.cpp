#include "checkpoint/stored_weights.h"

#include <algorithm>
#include <array>

#include "checkpoint/stored_float.h"

namespace tenon {
namespace {

/// Of the model's class, a multimodal one, DistributedDataParallel, PEFT and TRL. They wrap the whole model.
constexpr auto kOuterWrappers =
    std::to_array<std::string_view>({"model", "language_model", "module", "base_model", "pretrained_model"});
/// Of torch.compile, FSDP and activation checkpointing. They may wrap single layers too.
constexpr auto kInnerWrappers =
    std::to_array<std::string_view>({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"});

/// The dtypes that are read bit for bit, as safetensors spells them.
std::string_view stored_name(DType dtype) {
  using enum DType;
  constexpr auto kNames = std::to_array<std::pair<DType, std::string_view>>(
      {{kFloat8E4M3, "F8_E4M3"}, {kInt8, "I8"}, {kUInt8, "U8"}, {kInt32, "I32"}, {kInt64, "I64"}});
  const auto* found = std::ranges::find(kNames, dtype, &std::pair<DType, std::string_view>::first);
  return found != kNames.end() ? found->second : name_of(dtype);
}

}  // namespace

std::string bare_name(std::string_view name) {
  std::string bare;
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    const std::string_view module = name.substr(0, dot);
    const auto is_in = [&](const auto& wrappers) { return std::ranges::find(wrappers, module) != wrappers.end(); };
    if (!is_in(kInnerWrappers) && !(bare.empty() && is_in(kOuterWrappers))) bare += name.substr(0, dot + 1);
    name.remove_prefix(dot + 1);
  }
  return bare += name;
}

bool are_equal(const StoredTensor& first, const StoredTensor& second) {
  if (first.type != second.type || first.shape != second.shape || first.bytes != second.bytes) return false;
  const int64_t piece_bytes = std::min<int64_t>(first.bytes, 1 << 20);
  std::string first_piece(piece_bytes, '\0');
  std::string second_piece = first_piece;
  for (int64_t done = 0; done < first.bytes && first_piece == second_piece; done += piece_bytes) {
    const int64_t count = std::min(piece_bytes, first.bytes - done);
    first.source->read(first_piece.data(), first.offset + done, count);
    second.source->read(second_piece.data(), second.offset + done, count);
  }
  return first_piece == second_piece;
}

StoredWeights::StoredWeights(std::string origin, std::vector<StoredTensor> tensors) : origin_(std::move(origin)) {
  for (StoredTensor& tensor : tensors) {
    const auto [place, is_new] = tensors_.try_emplace(bare_name(tensor.name));
    StoredTensor& known = place->second;
    if (is_new) {
      known = std::move(tensor);
    } else {
      require(are_equal(known, tensor), "{}: tensor {} is also stored with other values, as {} in {}",
              tensor.source->file, tensor.name, known.name, known.source->file);
    }
  }
}

const StoredTensor& StoredWeights::at(const std::string& name) const {
  const auto found = tensors_.find(bare_name(name));
  require(found != tensors_.end(), "{}: tensor {} is missing", origin_, name);
  return found->second;
}

void StoredWeights::expect(const std::string& name, const Dims& shape, std::optional<DType> dtype) const {
  const StoredTensor& stored = at(name);
  require(dtype ? stored.type == stored_name(*dtype) : StoredFloat::named(stored.type) != nullptr,
          "{}: tensor {} is {}, but Tenon reads {}", stored.source->file, stored.name, stored.type,
          dtype ? stored_name(*dtype) : StoredFloat::kNames);
  require(stored.shape == shape, "{}: tensor {} has shape {}, but the config implies {}", stored.source->file,
          stored.name, stored.shape, shape);
  require(!dtype || stored.bytes == shape.product() * size_of(*dtype),
          "{}: tensor {} is {} {}, which does not make its {} bytes", stored.source->file, stored.name, stored.type,
          stored.shape, stored.bytes);
}

void StoredWeights::rename(const std::string& from, const std::string& to) {
  tensors_[bare_name(to)] = at(from);
  erase(from);
}

void StoredWeights::split(const std::string& whole, const std::vector<NamedShape>& parts) {
  StoredTensor piece = at(whole);
  // By division, since the product of a header's sizes may overflow.
  int64_t element_bytes = piece.bytes;
  for (const int64_t size : piece.shape) element_bytes = size > 0 ? element_bytes / size : 0;
  require(element_bytes > 0 && element_bytes * piece.shape.product() == piece.bytes,
          "{}: tensor {} is {} {}, which does not make its {} bytes", piece.source->file, piece.name, piece.type,
          piece.shape, piece.bytes);
  erase(whole);
  for (const NamedShape& part : parts) {
    piece.shape = part.shape;
    piece.bytes = part.shape.product() * element_bytes;
    require(tensors_.emplace(bare_name(part.name), piece).second,
            "{}: tensor {} is stored both by itself and within {}", origin_, part.name, whole);
    piece.offset += piece.bytes;
  }
}

void StoredWeights::read(const std::string& name, int64_t first, const Tensor& values) const {
  const StoredTensor& stored = at(name);
  if (!is_float(values.dtype)) {
    stored.source->read(values.data(), stored.offset + first * size_of(values.dtype), values.bytes());
    return;
  }
  const StoredFloat& type = *StoredFloat::named(stored.type);
  const int64_t offset = stored.offset + first * type.bytes;
  if (type.dtype == values.dtype) {
    stored.source->read(values.data(), offset, values.bytes());
    return;
  }
  std::vector<std::byte> unconverted(values.numel() * type.bytes);
  stored.source->read(unconverted.data(), offset, std::ssize(unconverted));
  type.convert(values, unconverted.data());
}

}  // namespace tenon
