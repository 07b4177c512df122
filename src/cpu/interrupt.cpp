#include "src/cpu/interrupt.h"

#include <ctime>

#include "src/support/error.h"

namespace moiety::cpu {
namespace {

constexpr int64_t kMillisecondsBetweenChecks = 200;

std::atomic<int32_t (*)()> interrupt_check = nullptr;
thread_local int64_t unchecked_milliseconds = 0;
thread_local bool checking = false;

// The coarse clock only loads what the kernel stored at its last tick.
int64_t milliseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

}  // namespace

void set_interrupt_check(int32_t (*check)()) { interrupt_check = check; }

bool is_checking_for_interrupt() { return checking; }

Interrupt::Interrupt() : last_poll_(milliseconds()) {}

void Interrupt::poll() {
  const int64_t now = milliseconds();
  if (now == last_poll_ || checking || stopped_) return;
  unchecked_milliseconds += now - last_poll_;
  last_poll_ = now;
  const auto check = interrupt_check.load();
  if (unchecked_milliseconds < kMillisecondsBetweenChecks || check == nullptr) return;
  checking = true;
  stopped_ = check() != 0;
  checking = false;
  unchecked_milliseconds = 0;
  last_poll_ = milliseconds();
}

void Interrupt::finish() {
  poll();
  if (stopped_) fail(MOIETY_INTERRUPTED, "the call was interrupted, and its outputs are incomplete");
}

}  // namespace moiety::cpu
