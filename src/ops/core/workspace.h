// How a plan divides the caller's workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/common/base.h"
#include "src/support/error.h"

namespace moiety::ops {

constexpr size_t kWorkspaceAlignment = 256;
// More than any machine has. Sizes stop growing here, so that their sums cannot overflow.
constexpr size_t kEndlessBytes = size_t{1} << 56;

// The offset of an array of T from the workspace's aligned base.
template <class T>
struct Part {
  size_t offset = 0;

  T* in(std::byte* base) const { return reinterpret_cast<T*>(base + offset); }
};

class WorkspaceLayout {
 public:
  template <class T>
  Part<T> reserve(size_t count) {
    const Part<T> part{end_};
    end_ += round_up(std::min(count, kEndlessBytes) * sizeof(T), kWorkspaceAlignment);
    return part;
  }

  size_t end() const { return end_; }
  // With the slack that aligning the base may take.
  size_t bytes() const { return end_ == 0 ? 0 : end_ + kWorkspaceAlignment; }

 private:
  size_t end_ = 0;
};

// The aligned part that a plan of `needed` bytes uses. It is empty if the workspace will not do.
inline std::span<std::byte> used_workspace(const moiety_launch& launch, size_t needed) {
  if (needed == 0 || launch.workspace_bytes < needed || launch.workspace == nullptr) return {};
  const auto address = reinterpret_cast<uintptr_t>(launch.workspace);
  return {static_cast<std::byte*>(launch.workspace) + (round_up(address, kWorkspaceAlignment) - address),
          needed - kWorkspaceAlignment};
}

// The aligned base of a workspace that must have `needed` bytes.
inline std::byte* workspace_base(const moiety_launch& launch, size_t needed) {
  if (launch.workspace_bytes < needed) {
    fail(MOIETY_BAD_VALUE, "the workspace has ", launch.workspace_bytes, " bytes; expected at least ",
         needed);
  }
  if (needed > 0 && launch.workspace == nullptr)
    fail(MOIETY_BAD_VALUE, "the workspace is null; expected ", needed, " bytes");
  return used_workspace(launch, needed).data();
}

}  // namespace moiety::ops
