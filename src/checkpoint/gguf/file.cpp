#include "checkpoint/gguf/file.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include "checkpoint/stored_float.h"
#include "core/integer.h"

namespace tenon::gguf {
namespace {

constexpr int64_t kMaxHeaderBytes = 100'000'000;
constexpr int64_t kMaxValues = 1 << 22;
constexpr int64_t kMaxEntries = 1 << 16;
constexpr int64_t kMaxParts = 999;
constexpr int64_t kMaxAxis = int64_t{1} << 32;

constexpr auto kFloatTypes =
    std::to_array<std::pair<uint32_t, std::string_view>>({{0, "F32"}, {1, "F16"}, {30, "BF16"}});
// Only for the refusal.
constexpr auto kOtherTypes = std::to_array<std::pair<uint32_t, std::string_view>>({{16, "IQ2_XXS"},
                                                                                   {17, "IQ2_XS"},
                                                                                   {18, "IQ3_XXS"},
                                                                                   {19, "IQ1_S"},
                                                                                   {21, "IQ3_S"},
                                                                                   {22, "IQ2_S"},
                                                                                   {29, "IQ1_M"},
                                                                                   {34, "TQ1_0"},
                                                                                   {35, "TQ2_0"},
                                                                                   {39, "MXFP4"},
                                                                                   {40, "NVFP4"}});

std::string_view name_in(std::span<const std::pair<uint32_t, std::string_view>> types, uint32_t id) {
  const auto found = std::ranges::find(types, id, &std::pair<uint32_t, std::string_view>::first);
  return found != types.end() ? found->second : "";
}

/// Reads the header front to back. Every count is held to a limit before anything is made of it.
class HeaderReader {
 public:
  explicit HeaderReader(const File& file) : file_(file) {}

  int64_t position() const { return position_; }

  template <class T>
  T number() {
    T value;
    std::memcpy(&value, take(sizeof value), sizeof value);
    return value;
  }

  int64_t count(std::string_view subject, int64_t most) {
    const auto value = number<uint64_t>();
    require(value <= static_cast<uint64_t>(most), "{} is damaged or too large: {} is {}, and the limit is {}",
            file_.name(), subject, value, most);
    return static_cast<int64_t>(value);
  }

  std::string string() {
    const int64_t length = string_length();
    return {take(length), static_cast<size_t>(length)};
  }

  /// Of a key or a tensor. Messages quote it.
  std::string name() {
    std::string name = string();
    require(name.size() <= 256 && std::ranges::all_of(name, [](char c) { return c >= ' ' && c <= '~'; }),
            "{} is damaged: the name before byte {} is too long, or is not ASCII", file_.name(), position_);
    return name;
  }

  Json value(bool keeps_items) {
    constexpr uint32_t kArray = 9;
    const auto type = number<uint32_t>();
    if (type != kArray) return scalar(type);
    const auto item_type = number<uint32_t>();
    const int64_t length = count("the length of an array", values_left_);
    values_left_ -= length;
    Json items = Json::array();
    for (int64_t i = 0; i < length; ++i) keeps_items ? items.push_back(scalar(item_type)) : skip(item_type);
    return items;
  }

 private:
  static constexpr uint32_t kString = 8;

  void skip(uint32_t type) {
    if (type == kString) {
      take(string_length());
    } else {
      scalar(type);
    }
  }

  int64_t string_length() { return count("the length of a string", kMaxHeaderBytes); }

  Json scalar(uint32_t type) {
    // clang-format off
    switch (type) {
      case 0: return number<uint8_t>();
      case 1: return number<int8_t>();
      case 2: return number<uint16_t>();
      case 3: return number<int16_t>();
      case 4: return number<uint32_t>();
      case 5: return number<int32_t>();
      case 6: return number<float>();
      case 7: return number<uint8_t>() != 0;
      case kString: return string();
      case 10: return number<uint64_t>();
      case 11: return number<int64_t>();
      case 12: return number<double>();
      default: refuse("{} is damaged: its metadata has a value of type {}", file_.name(), type);
    }
    // clang-format on
  }

  const char* take(int64_t bytes) {
    constexpr int64_t kReadAhead = 1 << 16;
    const int64_t start = std::exchange(position_, position_ + bytes);
    require(position_ <= file_.size(), "{} is cut short: it ends inside its header", file_.name());
    require(position_ <= kMaxHeaderBytes, "{} has a header of more than {} bytes", file_.name(), kMaxHeaderBytes);
    if (position_ > window_start_ + std::ssize(window_)) {
      window_start_ = start;
      window_.resize(std::min(bytes + kReadAhead, file_.size() - start));
      file_.read(window_.data(), start, std::ssize(window_));
    }
    return window_.data() + (start - window_start_);
  }

  const File& file_;
  std::string window_;
  int64_t window_start_ = 0;
  int64_t position_ = 0;
  int64_t values_left_ = kMaxValues;
};

/// Its offset still counts from the start of the data.
StoredTensor read_tensor(HeaderReader& header, const File& file) {
  StoredTensor tensor{.name = header.name()};
  const auto rank = header.number<uint32_t>();
  require(rank >= 1 && rank <= 4, "{} is damaged: tensor {} has {} axes", file.name(), tensor.name, rank);
  for (uint32_t axis = 0; axis < rank; ++axis) tensor.shape.push_back(0);
  for (int axis = tensor.shape.size(); axis-- > 0;) tensor.shape[axis] = header.count("the size of an axis", kMaxAxis);
  const auto id = header.number<uint32_t>();
  tensor.offset = header.count("the offset of a tensor", INT64_MAX / 2);
  tensor.blocks = find_block_format(id);
  tensor.type = tensor.blocks != nullptr ? "U8" : name_in(kFloatTypes, id);
  if (tensor.type.empty()) {
    const std::string_view name = name_in(kOtherTypes, id);
    refuse("{}: tensor {} has the type {}, but Tenon reads F32, F16, BF16, {}", file.name(), tensor.name,
           name.empty() ? std::to_string(id) : std::string(name), block_format_names());
  }
  if (tensor.blocks != nullptr) {
    require(tensor.shape[-1] % tensor.blocks->weights == 0, "{} is damaged: the rows of tensor {} are not whole blocks",
            file.name(), tensor.name);
    tensor.shape = tensor.blocks->stored_shape(tensor.shape);
  }
  tensor.bytes = tensor.blocks != nullptr ? 1 : StoredFloat::named(tensor.type)->bytes;
  for (const int64_t size : tensor.shape) {
    require(size > 0, "{} is damaged: tensor {} is empty", file.name(), tensor.name);
    require(size <= file.size() / tensor.bytes, "{} is cut short: tensor {} is larger than it", file.name(),
            tensor.name);
    tensor.bytes *= size;
  }
  return tensor;
}

int64_t whole_number(const Contents& contents, const char* key, int64_t fallback, int64_t most) {
  const Json value = contents.metadata.value(key, Json(fallback));
  require(value.is_number_integer() && value >= 0 && value <= most, "{}: {} must be 0 to {}, got {}", contents.file,
          key, most, excerpt(value));
  return value;
}

Contents read_part(const std::filesystem::path& path, std::string_view wanted) {
  const auto file = std::make_shared<const File>(path);
  HeaderReader header(*file);
  require(file->size() >= 4 && std::memcmp(header.number<std::array<char, 4>>().data(), "GGUF", 4) == 0,
          "{} is not a GGUF file; a model is such a file, or a folder that holds config.json", file->name());
  const auto version = header.number<uint32_t>();
  require(version == 2 || version == 3, "{} has version {} of GGUF, but Tenon reads 2 and 3, little-endian",
          file->name(), version);
  const int64_t num_tensors = header.count("the number of tensors", kMaxEntries);
  const int64_t num_keys = header.count("the number of keys", kMaxEntries);
  Contents contents{file->name(), Json::object(), {}};
  for (int64_t i = 0; i < num_keys; ++i) {
    const std::string key = header.name();
    require(!contents.metadata.contains(key), "{} is damaged: it has the key {} twice", file->name(), key);
    contents.metadata[key] = header.value(!key.starts_with("tokenizer.") || key.starts_with(wanted));
  }
  for (int64_t i = 0; i < num_tensors; ++i) contents.tensors.push_back(read_tensor(header, *file));

  const int64_t alignment = whole_number(contents, "general.alignment", 32, 1 << 30);
  require(std::has_single_bit(static_cast<uint64_t>(alignment)), "{}: general.alignment must be a power of two",
          file->name());
  const auto source = std::make_shared<const ByteSource>(ByteSource{file->name(), std::bind_front(&File::read, file)});
  // Tensors that shared their bytes would let a small file ask for any amount of memory.
  std::ranges::sort(contents.tensors, {}, &StoredTensor::offset);
  const int64_t start = round_up(header.position(), alignment);
  for (int64_t end = start; StoredTensor& tensor : contents.tensors) {
    tensor.source = source;
    tensor.offset += start;
    require(tensor.offset >= end, "{} is damaged: tensor {} overlaps another", file->name(), tensor.name);
    end = tensor.offset + tensor.bytes;
    require(end <= file->size(), "{} is cut short: tensor {} ends at byte {} of {}", file->name(), tensor.name, end,
            file->size());
  }
  return contents;
}

std::string part_suffix(int64_t index, int64_t count) { return text("-{:05}-of-{:05}.gguf", index + 1, count); }

bool is_later_part(std::string_view name) {
  const size_t at = name.rfind("-of-");
  return at != std::string_view::npos && at >= 6 && name[at - 6] == '-' && name.substr(at - 5, 5) != "00001" &&
         name.size() - at == std::string_view("-of-00002.gguf").size();
}

}  // namespace

const StoredTensor* Contents::find(std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &StoredTensor::name);
  return found != tensors.end() ? &*found : nullptr;
}

Json Contents::keys_under(std::string_view prefix) const {
  Json keys = Json::object();
  for (const auto& [key, value] : metadata.items()) {
    if (key.starts_with(prefix)) keys[key.substr(prefix.size())] = value;
  }
  return keys;
}

std::optional<std::filesystem::path> locate(const std::filesystem::path& model) {
  std::error_code error;
  if (!std::filesystem::is_directory(model, error)) return is_listed(model) ? std::optional(model) : std::nullopt;
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(model, error)) {
    const std::string name = entry.path().filename();
    if (name.ends_with(".safetensors") || name.starts_with("pytorch_model")) return {};
    const bool is_other = name.starts_with('.') || name.find("mmproj") != std::string::npos ||
                          name.starts_with("imatrix") || name.ends_with("imatrix.gguf");
    if (name.ends_with(".gguf") && !is_other && !is_later_part(name)) names.insert(name);
  }
  require(names.size() <= 1, "{} holds several GGUF files, so name one: {}", model.string(), joined(names));
  return names.empty() ? std::nullopt : std::optional(model / *names.begin());
}

Contents read(const std::filesystem::path& path, std::string_view wanted) {
  Contents given = read_part(path, wanted);
  const int64_t count = whole_number(given, "split.count", 1, kMaxParts);
  if (count <= 1) return given;
  const std::string suffix = part_suffix(whole_number(given, "split.no", 0, count - 1), count);
  require(given.file.ends_with(suffix), "{} is part of a split file, so its name must end in {}", given.file, suffix);
  const std::string stem = given.file.substr(0, given.file.size() - suffix.size());
  Contents whole = read_part(stem + part_suffix(0, count), wanted);
  for (int64_t index = 1; index < count; ++index) {
    Contents part = read_part(stem + part_suffix(index, count), wanted);
    require(whole_number(part, "split.no", 0, kMaxParts) == index, "{} is not part {} of the model", part.file,
            index + 1);
    std::ranges::move(part.tensors, std::back_inserter(whole.tensors));
    require(std::ssize(whole.tensors) <= kMaxEntries, "{} has more than {} tensors", whole.file, kMaxEntries);
  }
  return whole;
}

}  // namespace tenon::gguf
