// A file of compiled kernels. Every later release must read format 1:
//
//   "moiety bundle, format 1\n"
//   for each kernel, the fields of a BundleEntry in order, each as its length in decimal, "\n", its bytes,
//   "\n" the checksum of all that, "\n"
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "src/cuda/kernel_source.h"

namespace moiety::cuda {

struct BundleEntry {
  std::string sources;   // the digest of kernels/
  std::string kernel;    // from kernel_key
  std::string compiler;  // NVRTC's "major.minor"
  std::string image;

  // Built from other sources than this library's.
  bool stale() const;
  bool operator==(const BundleEntry&) const = default;
};

// Which kernel, for which target, whatever compiles it.
std::string kernel_key(const KernelSource& source, const Target& target);

// A file that is missing, damaged, or of another kind or a later format is MOIETY_BAD_VALUE. Whoever names a
// bundle trusts its owner and its group, but one with current kernels that any user may write is refused too.
std::vector<BundleEntry> read_bundle(const std::filesystem::path& path);
// The current kernels of a bundle that is to be extended, which need not exist. They will pass for this
// user's own, so nobody but this user and root may have been able to write them.
std::vector<BundleEntry> entries_so_far(const std::filesystem::path& path);
// Atomic.
void write_bundle(const std::filesystem::path& path, const std::vector<BundleEntry>& entries);

}  // namespace moiety::cuda
