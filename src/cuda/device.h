// One GPU: its profile, its loaded kernels, and launching them.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "src/backend/backend.h"
#include "src/cuda/driver.h"
#include "src/cuda/kernel_store.h"
#include "src/plan/launch.h"

namespace moiety::cuda {

// Such as 13000 for CUDA 13.0.
int driver_version();
int device_count();
// From the driver, then held to the card that MOIETY_EMULATE names, and with the families that this machine
// has enabled. It creates no context.
DeviceProfile read_profile(int index);

// A kernel's dynamic shared memory.
struct SharedNeed {
  int most_bytes = 0;
  // Left alone, the driver gives an SM only the shared memory that the kernel itself can use, and the rest to
  // L1.
  bool room_for_next_kernel = false;
};

class Device {
 public:
  explicit Device(int index);

  const DeviceProfile& profile() const { return profile_; }
  CUcontext primary_context() const { return primary_context_; }

  // Makes the device current for this thread, unless it already is, and restores the previous one.
  class Scope {
   public:
    explicit Scope(const Device& device);
    explicit Scope(CUcontext context);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    bool pushed_;
  };

  // Each entry point is loaded once and stays loaded, since a captured graph may refer to it at any time.
  CUkernel load(const std::string& image, const std::string& entry, SharedNeed shared) const;

 private:
  CUdevice device_ = 0;
  CUcontext primary_context_ = nullptr;
  DeviceProfile profile_;
  mutable std::mutex mutex_;
  mutable std::map<const std::string*, CUlibrary> libraries_;  // by image
  mutable std::map<std::pair<const std::string*, std::string>, CUkernel> kernels_;
};

// The one that the back end of this GPU uses.
const Device& device_at(int index);

// A kernel that takes one argument. Making one starts its compilation.
class Kernel {
 public:
  Kernel(const Device& device, const KernelSource& source, SharedNeed shared = {});
  // No compilation outlives its plan, so none is running when the process exits.
  ~Kernel() { image_.wait(); }
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;

  void wait_until_compiled() const { image_.get(); }
  void load() { kernel_ = device_.load(image_.get(), entry_, shared_); }
  // The device must be current.
  // `second` is read only if the kernel has a second parameter.
  void launch(const LaunchShape& shape, const void* argument, Stream stream,
              const void* second = nullptr) const;
  // Whether the driver has room for one of the launch's clusters among the SMs that the stream may use. A
  // green context, or a client of MPS, has only some of a card's. The device must be current.
  bool fits(const LaunchShape& shape, Stream stream) const;

 private:
  int largest_cluster(const LaunchShape& shape, CUcontext context) const;

  const Device& device_;
  std::string entry_;
  SharedNeed shared_;
  FutureImage image_;
  CUkernel kernel_ = nullptr;
  mutable std::atomic<int> largest_in_primary_ = 0;  // 0 until the driver is asked
};

}  // namespace moiety::cuda
