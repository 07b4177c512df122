// An operation, as Python holds it. Its arguments come as one tuple, in the order of the public
// function of the same name.
#pragma once

#include <cstddef>
#include <utility>

#include "python/binding/call.h"

namespace moiety::python {

class Operation {
 public:
  template <auto kFunction>
  static Operation of(const char* name) {
    return {name, [](Context context, const nb::tuple& arguments) {
              return spread(kFunction, context, arguments);
            }};
  }

  const char* name() const { return name_; }

  // The whole call. The library comes back to `run`, unless it has nothing to do around it.
  static nb::object call(nb::pointer_and_handle<Operation> self, nb::handle library,
                         const nb::tuple& arguments, nb::handle out) {
    const TorchTable* torch = torch_table_of(library);
    if (torch != nullptr && out.is_none() && !torch->records_grad(arguments) && !torch->is_intercepted()) {
      return self.p->function_({library, torch, false}, arguments);
    }
    return library.attr("call")(self.h, arguments, out);
  }

  nb::object run(nb::handle library, const nb::tuple& arguments) const {
    return function_({library, torch_table_of(library), false}, arguments);
  }

  nb::object explain(nb::handle library, const nb::tuple& arguments) const {
    return function_({library, torch_table_of(library), true}, arguments);
  }

 private:
  using Function = nb::object (*)(Context, const nb::tuple&);

  Operation(const char* name, Function function) : name_(name), function_(function) {}

  static const TorchTable* torch_table_of(nb::handle library) {
    static const nb::handle name = interned("torch_table").release();
    return nb::cast<const TorchTable*>(library.attr(name));
  }

  template <class... Handles>
  static nb::object spread(nb::object (*function)(Context, Handles...), Context context,
                           const nb::tuple& arguments) {
    if (arguments.size() != sizeof...(Handles)) raise(PyExc_TypeError, "wrong number of arguments");
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return function(context, PyTuple_GetItem(arguments.ptr(), kIndex)...);
    }
    (std::index_sequence_for<Handles...>());
  }

  const char* name_;
  Function function_;
};

template <auto kFunction>
void define(nb::module_& module, const char* name) {
  module.attr(name) = nb::cast(Operation::of<kFunction>(name));
}

}  // namespace moiety::python
