#include "python/binding/operation.h"

namespace moiety::python {
namespace {

const TorchTable* torch_table_of(nb::handle library) {
  return nb::cast<const TorchTable*>(nb::getattr(library, "torch_table"_arg.key));
}

}  // namespace

Operation Operation::taking(const std::vector<std::string>& parameters) const {
  Operation named(name_, function_);
  named.first_parameter_ = parameters.at(0);
  for (const std::string& name : parameters) named.parameters_.append(name.c_str());
  return named;
}

nb::object Operation::call(nb::pointer_and_handle<Operation> self, nb::handle library,
                           const nb::tuple& arguments, nb::handle out) {
  const TorchTable* torch = torch_table_of(library);
  if (torch != nullptr && out.is_none() && !torch->records_grad(arguments) && !torch->is_intercepted())
    return self.p->perform({library, torch, false}, arguments);
  return library.attr("call")(self.h, arguments, out);
}

nb::object Operation::run(nb::handle library, const nb::tuple& arguments) const {
  return perform({library, torch_table_of(library), false}, arguments);
}

nb::object Operation::explain(nb::handle library, const nb::tuple& arguments) const {
  return perform({library, torch_table_of(library), true}, arguments);
}

nb::object Operation::perform(Context context, const nb::tuple& arguments) const {
  if (arguments.empty() || arguments.size() > parameters_.size())
    raise(PyExc_TypeError, "wrong number of arguments");
  context.given = given(arguments);
  Call call(context, {name_, first_parameter_.c_str()}, arguments[0]);
  return function_(call);
}

void define(nb::module_& module, const char* name, Operation::Function function) {
  module.attr(name) = nb::cast(Operation(name, function));
}

}  // namespace moiety::python
