// One call of an operation: it reads the arrays, plans, allocates what the caller left out, and runs.
#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <memory_resource>
#include <vector>

#include "python/binding/given.h"
#include "python/binding/options.h"
#include "python/binding/torch_table.h"

namespace moiety::python {

struct Context {
  nb::handle library;       // the moiety._arrays.Library of the first array
  const TorchTable* torch;  // that library's, or null
  bool explain;             // return the plan's JSON and run nothing
  Given given;
};

class Call {
 public:
  // The first array decides the device, the stream, and the kind of the results.
  Call(Context context, Label label, nb::handle first);
  // One that only reads arrays.
  Call(Context context, const char* operation)
      : context_(context), operation_(operation), torch_(context.torch) {}

  Label label(const char* argument) const { return {operation_, argument}; }

  void* stream() const { return launch_.stream; }
  nb::handle operator[](Name name) const { return context_.given[name]; }

  // `convert` is one of options.h.
  auto option(Name name, auto convert) const { return convert(label(name.text), (*this)[name]); }
  int32_t flag(Name name) const { return to_flag((*this)[name]); }
  int32_t max_sms() const { return option("max_sms"_arg, to_max_sms); }
  // How chosen experts are weighed; and with the second also how they are chosen.
  moiety_router scoring() const;
  moiety_router router() const;

  const moiety_tensor* input(Name name) { return input(name.text, (*this)[name]); }
  const moiety_tensor* optional_input(Name name) { return optional_input(name.text, (*this)[name]); }
  const moiety_tensor* optional_scale(Name name) { return optional_scale(name.text, (*this)[name]); }

  const moiety_tensor* first() const { return first_tensor_; }
  const moiety_tensor* input(const char* argument, nb::handle array);
  const moiety_tensor* optional_input(const char* argument, nb::handle array);
  // Also takes a number, which becomes a host tensor of one value.
  const moiety_tensor* optional_scale(const char* argument, nb::handle scale);
  // Also takes a list of pairs of integers, which becomes a host tensor.
  const moiety_tensor* pairs(const char* argument, nb::handle values);
  // An array, a list or tuple of matrices, or QuantizedWeights.
  moiety_weights weights(const char* argument, nb::handle arrays);
  // An array of the caller's that stands for output `index`, which is one of the first three.
  const moiety_tensor* optional_output(Name name, size_t index);
  // Both stand for the first output. The second takes a list or tuple of matrices.
  const moiety_tensor* optional_out() { return optional_output("out"_arg, 0); }
  const moiety_experts* separate_out();
  // Returns its size; 0 for None.
  size_t optional_workspace();

  // Bit i asks for output i to be allocated as the transposes of dense matrices. Returns the bits, or none if
  // the library's arrays have no strides.
  int32_t allocate_transposed(int32_t outputs);

  // Another thread may change a list while the GIL is released, so a call holds its items.
  void hold(const nb::tuple& items) { held_.push_back(items); }

  // A copy that lives as long as the call.
  template <class Struct = moiety_tensor>
  const Struct* keep(const Struct& value) {
    return allocator_.new_object<Struct>(value);
  }

  // `outputs` are fields of `args`, in its order. Returns the one result, or a tuple of several, with None
  // for one that the plan does not compute.
  template <class Args>
  nb::object finish(const Args& args, moiety_status (*make_plan)(const Args*, moiety_plan**),
                    moiety_status (*run)(const moiety_plan*, const Args*, moiety_launch),
                    std::initializer_list<const moiety_tensor**> outputs) {
    moiety_plan* planned = nullptr;
    check(without_gil(make_plan, &args, &planned));
    const Plan plan(planned, moiety_plan_destroy);
    if (context_.explain) return json(moiety_plan_explain(planned));
    nb::object results = allocate_outputs(planned, outputs);
    if (!has_workspace_) allocate_workspace(moiety_plan_workspace_bytes(planned));
    check(without_gil(run, planned, &args, launch_));
    return results;
  }

 private:
  using Experts = std::unique_ptr<moiety_experts, decltype(&moiety_experts_destroy)>;

  moiety_tensor describe(Label label, nb::handle array, bool callers_output = false);
  moiety_tensor describe_in_python(Label label, nb::handle array, bool callers_output);
  const moiety_experts* separate(const char* argument, nb::handle arrays, bool callers_output);

  nb::object empty(const moiety_output& output) const;
  nb::object allocate_output(const moiety_plan* plan, int32_t index, const moiety_tensor** field);
  nb::object allocate_outputs(const moiety_plan* plan, std::initializer_list<const moiety_tensor**> outputs);
  void allocate_workspace(size_t bytes);

  Context context_;
  const char* operation_;
  nb::handle first_;
  std::array<nb::handle, 3> callers_outputs_;
  const TorchTable* torch_;
  const moiety_tensor* first_tensor_ = nullptr;
  moiety_launch launch_{};
  bool has_workspace_ = false;
  int32_t transposed_outputs_ = 0;

  // What the argument struct points at. A usual call fits in `stack_` and never reaches the heap.
  std::array<std::byte, 3072> stack_;
  std::pmr::monotonic_buffer_resource arena_{stack_.data(), stack_.size()};
  std::pmr::polymorphic_allocator<> allocator_{&arena_};
  std::vector<nb::object> held_;
  std::vector<Experts> experts_;
  TorchTable::Memory torch_workspace_;
};

}  // namespace moiety::python
