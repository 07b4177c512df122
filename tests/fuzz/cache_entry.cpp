// Reads an entry of the kernel cache as it is, and with its checksum set right. Only what writing gives may
// hit.
#include "src/cuda/disk_cache.h"
#include "src/support/files.h"
#include "tests/fuzz/support/harness.h"

namespace moiety::fuzz {
namespace {

constexpr const char* kKey = "sm_90\nkernel";

void try_entry(std::string_view bytes) {
  const cuda::DiskCache cache(scratch_folder());
  const std::filesystem::path path = scratch_folder() / (checksum(kKey) + ".kernel");
  overwrite(path, bytes);
  const std::optional<std::string> image = cache.read(kKey);
  require(cache.survey().bytes == bytes.size(), "a survey counts damaged entries too");
  if (!image) return;
  std::filesystem::remove(path);
  cache.write(kKey, *image);
  require(contents(path) == bytes, "a hit is an entry that was written");
}

}  // namespace

void test_one(std::string_view input) {
  try_entry(input);
  const size_t end_of_key = input.find('\0');
  if (end_of_key == std::string_view::npos) return;
  const std::string_view image = input.substr(std::min(end_of_key + 1 + kChecksumDigits, input.size()));
  try_entry(std::string(input.substr(0, end_of_key + 1)).append(checksum(image)).append(image));
}

}  // namespace moiety::fuzz
