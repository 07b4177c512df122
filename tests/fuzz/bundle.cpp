// Reads a bundle as it is, and with its checksum set right, and looks its kernels up.
#include <algorithm>

#include "src/cuda/bundles.h"
#include "src/cuda/embedded.h"
#include "src/support/error.h"
#include "src/support/files.h"
#include "tests/fuzz/support/harness.h"

namespace moiety::fuzz {
namespace {

void try_file(std::string_view bytes) {
  constexpr int kDriver = 12;
  const std::filesystem::path path = scratch_folder() / "bundle";
  overwrite(path, bytes);
  std::vector<cuda::BundleEntry> entries;
  try {
    entries = cuda::read_bundle(path);
  } catch (const Failure& failure) {
    require(failure.status() == MOIETY_BAD_VALUE, "a damaged bundle is refused", failure.what());
    return require_readable(failure.what());
  }

  for (size_t index = 0; index < entries.size(); index += 2) entries[index].sources = cuda::embedded_digest();
  for (const cuda::BundleEntry& entry : entries)
    require_readable("NVRTC " + entry.compiler);  // as warnings do
  std::filesystem::remove(path);
  cuda::write_bundle(path, entries);
  require(cuda::read_bundle(path) == entries, "a bundle keeps its entries");
  cuda::Bundles bundles(path.native());
  for (const cuda::BundleEntry& wanted : entries) {
    const std::optional<std::string> image = bundles.find(wanted.kernel, kDriver);
    const auto gave_it = [&](const cuda::BundleEntry& entry) {
      return !entry.stale() && entry.kernel == wanted.kernel && entry.image == image;
    };
    require(!image || std::ranges::any_of(entries, gave_it), "an image is that of its kernel");
  }
}

}  // namespace

void test_one(std::string_view input) {
  try_file(input);
  const std::string body(input.substr(0, input.size() - std::min(input.size(), kChecksumDigits + 1)));
  if (const std::string sealed = body + checksum(body) + '\n'; sealed != input) try_file(sealed);
}

}  // namespace moiety::fuzz
