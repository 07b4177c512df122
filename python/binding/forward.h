// The bindings of moiety/moiety.h's operations.
#pragma once

#include "python/binding/errors.h"

namespace moiety::python {

void define_forward(nb::module_& module);

}  // namespace moiety::python
