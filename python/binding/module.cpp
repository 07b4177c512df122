// moiety._native.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "python/binding/backward.h"
#include "python/binding/forward.h"
#include "python/binding/gradients.h"
#include "python/binding/layer.h"
#include "python/binding/operation.h"
#include "python/binding/options.h"
#include "python/binding/quantized.h"
#include "python/binding/scales.h"
#include "python/binding/signals.h"
#include "python/binding/tools.h"
#include "python/binding/view.h"

namespace moiety::python {

NB_MODULE(_native, module) {
  // The libraries and activations that a program keeps in globals may well outlive this module.
  nb::set_leak_warnings(false);

  module.def("version", moiety_version);
  module.def("add_nvrtc_folder",
             [](const nb::bytes& folder) { check(moiety_add_nvrtc_folder(folder.c_str())); });

  nb::class_<View>(module, "View")
      .def(nb::init<const std::string&, nb::object>())
      .def(nb::init<const std::string&, nb::object, uintptr_t, std::pair<int32_t, int32_t>,
                    const std::string&, std::vector<int64_t>, std::vector<int64_t>, bool>())
      .def_prop_ro("address", &View::address)
      .def_prop_ro("writable", &View::writable);
  nb::class_<TorchTable>(module, "TorchTable")
      .def(nb::init<const nb::module_&>())
      .def("records_grad", &TorchTable::records_grad)
      .def("fingerprint", &TorchTable::fingerprint);
  // nanobind lets None through only where an argument says so.
  const auto any = nb::arg().none();
  nb::class_<Operation>(module, "Operation")
      .def_prop_ro("name", &Operation::name)
      .def("taking", &Operation::taking)
      .def("call", &Operation::call, nb::arg(), nb::arg(), any)
      .def("run", &Operation::run)
      .def("explain", &Operation::explain);
  const nb::class_<moiety_activation> parsed_activation(module, "ParsedActivation");

  module.def("parse_activation", parse_activation, any, any, any, any, any);
  define_forward(module);
  define_backward(module);
  define_gradients(module);
  define_layer(module);
  define_quantized(module);
  define_scales(module);
  define_tools(module);
  define_tuning(module);
  handle_signals_in_long_calls();
}

}  // namespace moiety::python
