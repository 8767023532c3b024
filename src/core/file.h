#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace tenon {

/// Whether a folder has this entry, even as a link that leads nowhere. Opening such a link says what is wrong with it.
bool is_listed(const std::filesystem::path& path);

/// A regular file, open for reading at any offset from any thread. Errors name its path.
class File {
 public:
  explicit File(const std::filesystem::path& path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::string& name() const { return name_; }
  int64_t size() const { return size_; }
  void read(void* target, int64_t offset, int64_t bytes) const;

 private:
  std::string name_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

}  // namespace tenon
