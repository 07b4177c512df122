#include "python/binding/signals.h"

#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "moiety/moiety.h"

namespace moiety::python {
namespace {

int32_t run_handlers() {
  // Only the main thread runs them. Any other would wait for the GIL in vain, or at exit be ended by it.
  if (syscall(SYS_gettid) != getpid()) return 0;
  const nanobind::gil_scoped_acquire locked;
  return PyErr_CheckSignals();
}

}  // namespace

void handle_signals_in_long_calls() {
  moiety_set_interrupt_check(run_handlers);
  Py_AtExit([] { moiety_set_interrupt_check(nullptr); });
}

}  // namespace moiety::python
