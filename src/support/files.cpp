#include "src/support/files.h"

#include <fcntl.h>

#include <algorithm>

#include "src/support/draft.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

std::string hex(uint64_t value) {
  std::string digits(kChecksumDigits, '0');
  for (size_t i = 0; i < kChecksumDigits; ++i) digits[i] = "0123456789abcdef"[value >> (60 - 4 * i) & 15];
  return digits;
}

// A missing file is no error here.
std::error_code why_irregular(fs::file_status status) {
  if (!fs::exists(status) || fs::is_regular_file(status)) return {};
  return std::make_error_code(fs::is_directory(status) ? std::errc::is_a_directory
                                                       : std::errc::not_supported);
}

}  // namespace

std::string checksum(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hex(hash);
}

std::ifstream open_file(const fs::path& path, std::error_code& error) {
  error = why_irregular(fs::status(expanded(path), error));
  if (error) return {};
  std::ifstream file(expanded(path), std::ios::binary);
  if (!file) error = last_system_error();
  return file;
}

Descriptor open_descriptor(const fs::path& path, std::error_code& error) {
  error = why_irregular(fs::status(expanded(path), error));
  if (error) return Descriptor();
  Descriptor file(open(expanded(path).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!file) error = last_system_error();
  return file;
}

std::string read_file(const Descriptor& file, std::error_code& error, size_t most_bytes) {
  error.clear();
  std::string bytes(std::min<size_t>(file.status().st_size, most_bytes), '\0');
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pread(file.number(), &bytes[done], bytes.size() - done, static_cast<off_t>(done));
    if (count > 0) {
      done += count;
    } else if (count == 0) {
      bytes.resize(done);
    } else if (errno != EINTR) {
      error = last_system_error();
      return {};
    }
  }
  return bytes;
}

std::string read_file(const fs::path& path, std::error_code& error, size_t most_bytes) {
  const Descriptor file = open_descriptor(path, error);
  return error ? "" : read_file(file, error, most_bytes);
}

std::error_code replace_file(const fs::path& path, std::span<const std::string_view> pieces,
                             Contents contents) try {
  constexpr auto kReadAndWrite = fs::perms{0666};
  const fs::perms allowed =
      contents == Contents::code ? ~(fs::perms::group_write | fs::perms::others_write) : fs::perms::mask;
  const fs::path target = fs::absolute(expanded(path));
  std::error_code ignored;
  const fs::file_status old = fs::status(target, ignored);
  if (const std::error_code error = why_irregular(old)) return error;
  fs::create_directories(target.parent_path());

  const fs::perms permissions = (fs::exists(old) ? old.permissions() : kReadAndWrite) & allowed;
  Draft draft(target.parent_path(), permissions);
  if (fs::exists(old)) draft.set_permissions(permissions);
  for (const std::string_view piece : pieces) draft.append(piece);
  draft.publish(target);
  return {};
} catch (const std::system_error& error) {
  return error.code();
}

}  // namespace moiety
