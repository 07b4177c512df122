#pragma once

namespace moiety::python {

// Lets Python's signal handlers run during long calls on the CPU. One that raises, as that of Ctrl-C does,
// ends the call with MOIETY_INTERRUPTED and leaves its exception pending.
void handle_signals_in_long_calls();

}  // namespace moiety::python
