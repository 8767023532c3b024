#include "models/checkpoint.h"

#include <algorithm>
#include <set>

#include "core/json.h"

namespace tenon {
namespace {

constexpr int64_t kLengthPrefixBytes = 8;

/// Nothing unless `entry[key]` is a short list of sizes.
std::optional<Dims> read_sizes(const Json& entry, const char* key) {
  if (!entry.contains(key) || !entry[key].is_array() || entry[key].size() > kMaxRank) return {};
  Dims sizes;
  for (const Json& size : entry[key]) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0) return {};
    sizes.push_back(size);
  }
  return sizes;
}

/// Compares in floating point, where a header's sizes cannot overflow.
bool fills(const Dims& shape, const StoredFloat& type, int64_t bytes) {
  auto needed = static_cast<double>(type.bytes);
  for (const int64_t size : shape) needed *= static_cast<double>(size);
  return needed == static_cast<double>(bytes);
}

std::set<std::string> shard_names(const std::filesystem::path& index_path) {
  const Json index = read_json_object(index_path);
  require(index.contains("weight_map") && index["weight_map"].is_object(), "{} has no weight_map", index_path.string());
  std::set<std::string> shards;
  for (const Json& shard : index["weight_map"]) {
    const std::filesystem::path path = shard.is_string() ? shard.get<std::string>() : "";
    require(!path.empty() && path.is_relative() && std::ranges::find(path, "..") == path.end(),
            "{}: shard {} is not a file in the model's folder", index_path.string(), excerpt(shard));
    shards.insert(path);
  }
  return shards;
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder) : folder_(folder.string()) {
  const std::filesystem::path single = folder / "model.safetensors";
  const std::filesystem::path index = folder / "model.safetensors.index.json";
  if (is_listed(single)) {
    add_file(single);
    return;
  }
  require(is_listed(index), "{} is missing, and so is model.safetensors.index.json{}", single.string(),
          is_listed(folder / "pytorch_model.bin") ? "; convert pytorch_model.bin to safetensors" : "");
  for (const std::string& shard : shard_names(index)) add_file(folder / shard);
}

void Checkpoint::add_file(const std::filesystem::path& path) {
  const File& file = files_.emplace_back(path);
  int64_t header_bytes = 0;
  file.read(&header_bytes, 0, kLengthPrefixBytes);
  require(header_bytes >= 0 && header_bytes <= file.size() - kLengthPrefixBytes,
          "{} is truncated or not a safetensors file (a Git LFS pointer?): it has {} bytes, but claims a header of {}",
          file.name(), file.size(), static_cast<uint64_t>(header_bytes));
  const int64_t data_start = kLengthPrefixBytes + header_bytes;
  const Json header = parse_json_object(read_json_text(file, kLengthPrefixBytes, header_bytes), file.name());

  std::vector<std::pair<int64_t, int64_t>> extents;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const std::optional<Dims> shape = read_sizes(entry, "shape");
    const std::optional<Dims> offsets = read_sizes(entry, "data_offsets");
    if (!shape || !offsets || offsets->size() != 2 || !entry.contains("dtype") || !entry["dtype"].is_string()) {
      refuse("{}: tensor {} has a malformed entry: {}", file.name(), name, excerpt(entry));
    }
    const int64_t begin = (*offsets)[0];
    const int64_t end = (*offsets)[1];
    require(begin <= end && end <= file.size() - data_start,
            "{} is truncated: tensor {} lies at bytes {} of the data, but there are only {}", file.name(), name,
            *offsets, file.size() - data_start);
    const std::string dtype_name = entry["dtype"];
    const StoredFloat* type = StoredFloat::named(dtype_name);
    require(type == nullptr || fills(*shape, *type, end - begin),
            "{}: tensor {} is {} {}, which does not make its {} bytes", file.name(), name, dtype_name, *shape,
            end - begin);
    const bool is_new =
        tensors_.emplace(name, Stored{&file, dtype_name, type, *shape, data_start + begin, end - begin}).second;
    require(is_new, "{}: tensor {} is also in another shard", file.name(), name);
    extents.emplace_back(begin, end);
  }
  std::ranges::sort(extents);
  const auto overlap = std::ranges::adjacent_find(extents, [](auto a, auto b) { return a.second > b.first; });
  if (overlap != extents.end()) refuse("{}: two tensors overlap at byte {}", file.name(), std::next(overlap)->first);
}

const Checkpoint::Stored& Checkpoint::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  require(found != tensors_.end(), "{}: tensor {} is missing", folder_, name);
  return found->second;
}

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, stored] : tensors_) names.push_back(name);
  return names;
}

bool Checkpoint::are_equal(const std::string& first, const std::string& second) const {
  constexpr int64_t kPieceBytes = 1 << 20;
  const Stored& a = find(first);
  const Stored& b = find(second);
  if (a.dtype_name != b.dtype_name || a.shape != b.shape || a.bytes != b.bytes) return false;
  std::string piece_a(kPieceBytes, '\0');
  std::string piece_b = piece_a;
  for (int64_t done = 0; done < a.bytes && piece_a == piece_b; done += kPieceBytes) {
    a.file->read(piece_a.data(), a.offset + done, std::min(kPieceBytes, a.bytes - done));
    b.file->read(piece_b.data(), b.offset + done, std::min(kPieceBytes, a.bytes - done));
  }
  return piece_a == piece_b;
}

void Checkpoint::split(const Weight::Part& whole, const std::vector<Weight::Part>& parts) {
  expect(whole.name, whole.shape);
  Stored piece = find(whole.name);
  tensors_.erase(whole.name);
  for (const Weight::Part& part : parts) {
    piece.shape = part.shape;
    piece.bytes = part.shape.product() * piece.type->bytes;
    require(tensors_.emplace(part.name, piece).second, "{}: tensor {} is stored both by itself and within {}", folder_,
            part.name, whole.name);
    piece.offset += piece.bytes;
  }
}

void Checkpoint::expect(const std::string& name, const Dims& shape) const {
  const Stored& stored = find(name);
  require(stored.type != nullptr, "{}: tensor {} is {}, but Tenon reads {}", stored.file->name(), name,
          stored.dtype_name, StoredFloat::kNames);
  require(stored.shape == shape, "{}: tensor {} has shape {}, but config.json implies {}", stored.file->name(), name,
          stored.shape, shape);
}

void Checkpoint::read(const std::string& name, int64_t first, const Tensor& values) const {
  const Stored& stored = find(name);
  const int64_t offset = stored.offset + first * stored.type->bytes;
  if (stored.type->dtype == values.dtype) {
    stored.file->read(values.data(), offset, values.bytes());
    return;
  }
  std::vector<std::byte> unconverted(values.numel() * stored.type->bytes);
  stored.file->read(unconverted.data(), offset, std::ssize(unconverted));
  stored.type->convert(values, unconverted.data());
}

}  // namespace tenon
