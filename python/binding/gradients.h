// The backward GEMMs.
#pragma once

#include "python/binding/errors.h"

namespace moiety::python {

void define_gradients(nb::module_& module);

}  // namespace moiety::python
