// The bindings of moiety/backward.h.
#pragma once

#include "python/binding/errors.h"

namespace moiety::python {

void define_backward(nb::module_& module);

}  // namespace moiety::python
