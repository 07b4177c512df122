#include "tests/fuzz/support/harness.h"

#include <algorithm>
#include <cstdlib>

#include "src/support/files.h"
#include "src/support/log.h"

namespace moiety::fuzz {
namespace {

namespace fs = std::filesystem;

struct Folder {
  Folder() {
    std::string name = fs::temp_directory_path() / "moiety-fuzz-XXXXXX";
    require(mkdtemp(name.data()) != nullptr, "a folder can be made", name);
    path = name;
  }
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path;
};

}  // namespace

void require(bool holds, std::string_view promise, std::string_view detail) {
  if (holds) return;
  log_line(concat("broken promise: ", promise, ". ", detail));
  std::abort();
}

void require_readable(std::string_view message) {
  constexpr size_t kLongest = 1000;
  const auto is_text = [](char character) { return character >= ' ' && character <= '~'; };
  require(!message.empty() && message.size() <= kLongest && std::ranges::all_of(message, is_text),
          "a message is one short line of text", message);
}

bool accepted(moiety_status status) {
  if (status == MOIETY_OK) return true;
  require(status == MOIETY_BAD_VALUE || status == MOIETY_BAD_TYPE || status == MOIETY_UNAVAILABLE,
          "bad arguments are refused", moiety_last_error());
  if (status != MOIETY_UNAVAILABLE) require_readable(moiety_last_error());
  return false;
}

const fs::path& scratch_folder() {
  static const Folder folder;
  return folder.path;
}

// A new file, since some file systems flush one that is truncated.
void overwrite(const fs::path& path, std::string_view bytes) {
  fs::remove(path);
  std::ofstream file(path, std::ios::binary);
  require(!(file << bytes).flush().fail(), "a file can be written", path.native());
}

std::string contents(const fs::path& path) {
  std::error_code error;
  std::string bytes = read_file(path, error);
  require(!error, "a file can be read", path.native());
  return bytes;
}

}  // namespace moiety::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  [[maybe_unused]] static const int quiet = setenv("MOIETY_LOG", "quiet", 0);
  moiety::fuzz::test_one({reinterpret_cast<const char*>(data), size});
  return 0;
}
