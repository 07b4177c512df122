// An operation, as Python holds it.
#pragma once

#include <string>
#include <vector>

#include "python/binding/call.h"

namespace moiety::python {

class Operation {
 public:
  using Function = nb::object (*)(Call&);

  Operation(const char* name, Function function) : name_(name), function_(function) {}

  // The same, for arguments in the order of these names. The first is the array that decides the library.
  Operation taking(const std::vector<std::string>& parameters) const;

  const char* name() const { return name_; }
  Given given(const nb::tuple& arguments) const { return {parameters_, arguments}; }

  // The whole call. The library comes back to `run`, unless it has nothing to do around it.
  static nb::object call(nb::pointer_and_handle<Operation> self, nb::handle library,
                         const nb::tuple& arguments, nb::handle out);
  nb::object run(nb::handle library, const nb::tuple& arguments) const;
  nb::object explain(nb::handle library, const nb::tuple& arguments) const;

 private:
  nb::object perform(Context context, const nb::tuple& arguments) const;

  const char* name_;
  Function function_;
  std::string first_parameter_;
  Parameters parameters_;
};

void define(nb::module_& module, const char* name, Operation::Function function);

}  // namespace moiety::python
