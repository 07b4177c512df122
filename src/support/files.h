// Whole files that other processes may read, write or damage at any time. Only regular files count: a pipe
// would block a reader, and a device must not be replaced. Every path is expanded.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>
#include <string_view>

#include "src/support/descriptor.h"
#include "src/support/paths.h"

namespace moiety {

constexpr size_t kChecksumDigits = 16;

// 64-bit FNV-1a, which has only to catch accidents. File formats depend on it.
std::string checksum(std::string_view bytes);

std::ifstream open_file(const std::filesystem::path& path, std::error_code& error);
Descriptor open_descriptor(const std::filesystem::path& path, std::error_code& error);

// The file's first `most_bytes`, or all of a shorter one.
std::string read_file(const Descriptor& file, std::error_code& error, size_t most_bytes = SIZE_MAX);
std::string read_file(const std::filesystem::path& path, std::error_code& error,
                      size_t most_bytes = SIZE_MAX);

// Only its owner may write a file of code, whatever the umask and the old file allow.
enum class Contents : std::uint8_t { data, code };

// Readers see the old file or the new one, never a part. It keeps the file's permissions, and makes the
// folder if there is none.
std::error_code replace_file(const std::filesystem::path& path, std::span<const std::string_view> pieces,
                             Contents contents = Contents::data);
inline std::error_code replace_file(const std::filesystem::path& path, std::string_view bytes,
                                    Contents contents = Contents::data) {
  return replace_file(path, std::span(&bytes, 1), contents);
}

}  // namespace moiety
