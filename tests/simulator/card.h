// The simulated card, as the mock driver and the tests see it. Any thread may call it.
#pragma once

#include <atomic>
#include <mutex>

#include "tests/driver/hardware.h"
#include "tests/simulator/machine/stream.h"

namespace moiety::simulator {

class Card final : public mock::Hardware {
 public:
  explicit Card(Capacity capacity) : stream_(environment_, capacity) {}

  void* allocate(size_t bytes) override;
  void free(void* address) noexcept override;
  void prepare(CUdeviceptr address, size_t bytes) override;
  void encode(CUtensorMap& map, const mock::TensorLayout& layout) override;
  void launch(const std::string& image, const std::string& entry, const CUlaunchConfig& config,
              void** arguments) override;
  // It throws the first Fault since it was last called.
  void synchronize() override;
  bool is_capturing() override { return is_capturing_; }

  // Meanwhile, launches on the default stream are kept and do not run.
  void set_capturing(bool captures) { is_capturing_ = captures; }
  // Returns a number for those since the last call, by which they can be replayed.
  size_t take_captured();
  void replay(size_t number);

  // Memory that another allocator owns.
  void adopt(u64 address, u64 bytes);
  void give_up(u64 address);

  void set_timing(Timing timing);
  // Returns the limit that held before.
  u64 set_most_steps(u64 steps);
  // What each later launch runs in place of a module's own text; null for the text itself. The edit's result
  // must last until its next call.
  using Edit = const char* (*)(const char* ptx);
  void set_edit(Edit edit);
  void set_rules(Rules rules);
  // A line for each of Environment::forms since the last call.
  std::string take_forms();

 private:
  void drain();

  std::recursive_mutex mutex_;  // an edit may give memory up
  Environment environment_;
  Stream stream_;
  Edit edit_ = nullptr;
  std::map<std::pair<const std::string*, std::string>, std::shared_ptr<const Kernel>> kernels_;
  std::string fault_;
  std::atomic<bool> is_capturing_ = false;
  std::vector<std::vector<Launch>> captured_{1};  // the last is still growing
};

}  // namespace moiety::simulator
