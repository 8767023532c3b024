#include "core/json.h"

#include <set>

#include "core/check.h"

namespace tenon {
namespace {

constexpr int64_t kMaxBytes = 100'000'000;
constexpr int kMaxDepth = 32;

/// Refuses deep nesting, and turns the Infinity and NaN that Python writes into strings, which no setting takes for a
/// number.
std::string screened(const std::string& source, const std::string& file) {
  std::string result;
  int depth = 0;
  bool quoted = false;
  for (size_t at = 0; at < source.size(); ++at) {
    const std::string_view rest = std::string_view(source).substr(at);
    if (quoted) {
      if (rest[0] == '\\') result += source[at++];
      quoted = rest[0] != '"';
    } else if (rest.starts_with("NaN") || rest.starts_with("Infinity") || rest.starts_with("-Infinity")) {
      const size_t length = rest[0] == 'N' ? 3 : rest.find('y') + 1;
      result += text("\"{}\"", rest.substr(0, length));
      at += length - 1;
      continue;
    } else {
      quoted = rest[0] == '"';
      if (rest[0] == ']' || rest[0] == '}') --depth;
      if (rest[0] == '[' || rest[0] == '{') ++depth;
      require(depth <= kMaxDepth, "{}: JSON is nested more than {} deep", file, kMaxDepth);
    }
    result += source[at];
  }
  return result;
}

Json::parser_callback_t refusing_duplicates(const std::string& source) {
  return [source, open = std::vector<std::set<std::string>>()](int /*depth*/, Json::parse_event_t event,
                                                               Json& value) mutable {
    if (event == Json::parse_event_t::object_start) open.emplace_back();
    if (event == Json::parse_event_t::object_end) open.pop_back();
    if (event == Json::parse_event_t::key) {
      require(open.back().insert(value.get<std::string>()).second, "{}: duplicate key {}", source, excerpt(value));
    }
    return true;
  };
}

}  // namespace

std::string read_json_text(const File& file, int64_t offset, int64_t bytes) {
  require(bytes <= kMaxBytes, "{}: {} bytes of JSON are more than the limit of {}", file.name(), bytes, kMaxBytes);
  std::string json(bytes, '\0');
  file.read(json.data(), offset, bytes);
  return json;
}

Json parse_json_object(const std::string& json, const std::string& source, DuplicateKeys duplicates) {
  try {
    Json parsed = Json::parse(screened(json, source),
                              duplicates == DuplicateKeys::kRefuse ? refusing_duplicates(source) : nullptr);
    require(parsed.is_object(), "{} must hold a JSON object, got {}", source, excerpt(parsed));
    return parsed;
  } catch (const Json::exception& error) {
    // What follows "; last read" quotes the file's own bytes, which need not be text.
    const std::string_view message = error.what();
    const size_t start = message.find("] ") + 2;
    refuse("{} is not valid UTF-8 JSON: {}", source, message.substr(start, message.find("; last read") - start));
  }
}

Json read_json_object(const std::filesystem::path& path) {
  const File file(path);
  return parse_json_object(read_json_text(file, 0, file.size()), file.name());
}

std::string excerpt(const Json& value) {
  constexpr size_t kMaxLength = 80;
  const std::string whole = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return whole.size() <= kMaxLength ? whole : whole.substr(0, kMaxLength) + "...";
}

}  // namespace tenon
