// The bindings of the operations on block scales.
#pragma once

#include "python/binding/errors.h"

namespace moiety::python {

void define_scales(nb::module_& module);

}  // namespace moiety::python
