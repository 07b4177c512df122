// What the planner knows about a GPU.
#pragma once

#include <algorithm>
#include <string>

namespace moiety {

// What a kernel is compiled for.
struct Target {
  int architecture;
  bool portable = false;  // PTX, which the driver finishes, instead of machine code

  // As the compiler spells it. Only the "a" target has wgmma.
  std::string name() const {
    return (portable ? "compute_" : "sm_") + std::to_string(architecture) + (architecture == 90 ? "a" : "");
  }
};

// The narrowest operands that they take.
enum class TensorCores : unsigned char { none, half, fp8 };

struct DeviceProfile {
  std::string name;
  int architecture;  // 90 for compute capability 9.0
  int sms;
  int shared_per_block, shared_per_sm;  // bytes
  int l2_bytes;
  double clock_hz;
  double memory_bytes_per_second;
  int mma_macs_per_cycle;  // of one SM: mma.sync on dense 16-bit inputs, summed in FP32
  bool emulated = false;   // a newer card stands in for this architecture

  Target target() const { return {architecture, emulated}; }

  bool has_mma() const { return architecture >= 75; }
  bool has_async_copy() const { return architecture >= 80; }
  bool has_bf16_mma() const { return architecture >= 80; }
  bool has_fp8() const { return architecture >= 89; }
  TensorCores tensor_cores() const {
    return has_fp8() ? TensorCores::fp8 : has_mma() ? TensorCores::half : TensorCores::none;
  }
  // Features do not accumulate: the generations after Hopper have no wgmma.
  bool has_wgmma() const { return architecture == 90; }
  bool has_dependent_launch() const { return architecture >= 90 && !emulated; }

  // What the driver keeps for itself in each block's shared memory.
  int reserved_shared() const { return architecture >= 80 ? 1024 : 0; }
  // The most that each of `blocks` blocks on one SM can have.
  int shared_limit(int blocks) const {
    return std::min(shared_per_block, shared_per_sm / blocks - reserved_shared());
  }
};

}  // namespace moiety
