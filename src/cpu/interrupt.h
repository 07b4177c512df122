// Ending long work early, when the program asks for it; see moiety_set_interrupt_check.
#pragma once

#include <atomic>
#include <cstdint>

namespace moiety::cpu {

void set_interrupt_check(int32_t (*check)());

// True inside the check. It may call Moiety again, while the thread's working memory is in use.
bool is_checking_for_interrupt();

// Lives on the calling thread for one job. That thread's time adds up over its jobs, so a call of many short
// ones is checked as often as a call of one long one.
class Interrupt {
 public:
  Interrupt();

  // Each thread asks before each piece of work. Thread 0 is the calling one.
  bool stops(int thread) {
    if (thread == 0) poll();
    return stopped_.load(std::memory_order_relaxed);
  }

  // Once all threads have returned. Throws MOIETY_INTERRUPTED if they were stopped.
  void finish();

 private:
  void poll();

  int64_t last_poll_;
  std::atomic<bool> stopped_ = false;
};

}  // namespace moiety::cpu
