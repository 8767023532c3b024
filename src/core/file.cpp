#include "core/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/check.h"

namespace tenon {

bool is_listed(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::exists(std::filesystem::symlink_status(path, error));
}

File::File(const std::filesystem::path& path) : name_(path.string()) {
  std::error_code error;
  if (!std::filesystem::exists(path, error)) {
    require(!error, "{} cannot be opened: {}", name_, error.message());
    const std::string target = std::filesystem::read_symlink(path, error);
    refuse("{} is missing{}", name_, target.empty() ? "" : text(": it links to {}, which is not there", target));
  }
  require(std::filesystem::is_regular_file(path, error), "{} is not a regular file", name_);
  size_ = static_cast<int64_t>(std::filesystem::file_size(path, error));
  descriptor_ = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) refuse("{} cannot be opened: {}", name_, std::generic_category().message(errno));
}

File::~File() { close(descriptor_); }

void File::read(void* target, int64_t offset, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, static_cast<char*>(target) + done, bytes - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) refuse("{} cannot be read: {}", name_, std::generic_category().message(errno));
    require(count > 0, "{} is truncated: it ends before byte {}", name_, offset + bytes);
    done += count;
  }
}

}  // namespace tenon
