#include "python/binding/call.h"

#include <nanobind/stl/string.h>

#include <string>

#include "python/binding/dtypes.h"

#include "python/binding/quantized.h"
#include "python/binding/view.h"

namespace moiety::python {
namespace {

std::string place_of(moiety_device device) {
  switch (device.type) {
    case MOIETY_CPU:
    case MOIETY_CUDA_HOST: return "cpu";
    case MOIETY_CUDA:
    case MOIETY_CUDA_MANAGED: return "cuda:" + std::to_string(device.index);
    default: return "DLPack device type " + std::to_string(device.type);
  }
}

void* address_of(const moiety_tensor& tensor) { return static_cast<char*>(tensor.data) + tensor.byte_offset; }

// The C ABI takes a workspace as a bare address, so only the binding can check it.
void check_workspace(Label label, const moiety_tensor& workspace, moiety_device device) {
  if (!same(workspace.dtype, kByte)) refuse(PyExc_TypeError, label, "uint8", name_of(workspace.dtype));
  if (workspace.ndim != 1) {
    refuse(PyExc_ValueError, label, "1-D", std::to_string(workspace.ndim) + " dimensions");
  }
  if (workspace.strides != nullptr && workspace.shape[0] > 1 && workspace.strides[0] != 1) {
    refuse(PyExc_ValueError, label, "contiguous", "stride " + std::to_string(workspace.strides[0]));
  }
  if (place_of(workspace.device) != place_of(device)) {
    refuse(PyExc_ValueError, label, "on x's device, " + place_of(device), place_of(workspace.device));
  }
}

}  // namespace

Call::Call(Context context, Label label, nb::handle first)
    : context_(context), operation_(label.operation), first_(first), torch_(context.torch) {
  moiety_tensor tensor{};
  if (torch_ != nullptr && torch_->describe(first, tensor)) {
    launch_.stream = torch_->current_stream(tensor.device);
  } else {
    launch_.stream = reinterpret_cast<void*>(nb::cast<uintptr_t>(context.library.attr("stream")(first)));
    tensor = describe_in_python(label, first, false);
  }
  first_tensor_ = keep(tensor);
}

moiety_tensor Call::describe(Label label, nb::handle array, bool callers_output) {
  moiety_tensor tensor{};
  if (torch_ != nullptr && torch_->describe(array, tensor)) return tensor;
  return describe_in_python(label, array, callers_output);
}

moiety_tensor Call::describe_in_python(Label label, nb::handle array, bool callers_output) {
  const auto stream = reinterpret_cast<uintptr_t>(launch_.stream);
  held_.push_back(context_.library.attr("view")(label.text(), array, stream, callers_output));
  return nb::cast<const View&>(held_.back()).tensor();
}

moiety_router Call::scoring() const {
  moiety_router router{.unnormalized = 1 - flag("renormalize"_arg),
                       .scale = {.given = 1, .value = option("scale"_arg, to_float)}};
  const moiety_status status = moiety_score_parse(option("score"_arg, to_name), &router.score);
  if (status != MOIETY_OK) raise_status(status, operation_);
  return router;
}

moiety_router Call::router() const {
  moiety_router router = scoring();
  router.top_k = option("top_k"_arg, to_integer);
  router.groups = option("groups"_arg, to_positive);
  router.top_groups = option("top_groups"_arg, to_positive);
  return router;
}

const moiety_tensor* Call::input(const char* argument, nb::handle array) {
  return keep(describe(label(argument), array));
}

const moiety_tensor* Call::optional_input(const char* argument, nb::handle array) {
  return array.is_none() ? nullptr : input(argument, array);
}

const moiety_tensor* Call::optional_scale(const char* argument, nb::handle scale) {
  if (scale.is_none() || nb::hasattr(scale, "__dlpack__")) return optional_input(argument, scale);
  if (PyNumber_Check(scale.ptr()) == 0) refuse_type(label(argument), "a number or an array", scale);
  static constexpr int64_t kOne = 1;
  return keep({.data = allocator_.new_object<float>(to_float(label(argument), scale)),
               .device = {MOIETY_CPU, 0},
               .ndim = 1,
               .dtype = {MOIETY_FLOAT, 32, 1},
               .shape = &kOne});
}

const moiety_tensor* Call::pairs(const char* argument, nb::handle values) {
  if (!is_list_or_tuple(values)) return input(argument, values);
  const nb::tuple rows(values);
  auto* const shape = allocator_.allocate_object<int64_t>(2 + 2 * rows.size());
  shape[0] = static_cast<int64_t>(rows.size());
  shape[1] = 2;
  int64_t* next = shape + 2;
  for (const nb::handle pair : rows) {
    if (!is_list_or_tuple(pair) || nb::len(pair) != 2)
      refuse(PyExc_TypeError, label(argument), "an array, or a list of pairs", nb::repr(pair).c_str());
    for (const int place : {0, 1}) *next++ = to_integer(label(argument), pair[place]);
  }
  return keep({.data = shape + 2,
               .device = {MOIETY_CPU, 0},
               .ndim = 2,
               .dtype = {MOIETY_INT, 64, 1},
               .shape = shape});
}

moiety_weights Call::weights(const char* argument, nb::handle arrays) {
  if (moiety_tensor tensor{}; torch_ != nullptr && torch_->describe(arrays, tensor))
    return {.stacked = keep(tensor)};
  if (!is_list_or_tuple(arrays)) {
    if (nb::hasattr(arrays, "__dlpack__"_arg.key)) return {.stacked = input(argument, arrays)};
    if (const moiety_quantized* quantized = quantized_in(arrays)) return {.quantized = quantized};
    refuse_type(label(argument), "an array, a list or tuple of arrays, or QuantizedWeights", arrays);
  }
  return {.separate = separate(argument, arrays, false)};
}

const moiety_experts* Call::separate(const char* argument, nb::handle arrays, bool callers_output) {
  const nb::tuple matrices(arrays);
  hold(matrices);
  std::vector<moiety_tensor> tensors;
  tensors.reserve(matrices.size());
  for (const nb::handle matrix : matrices) {
    tensors.push_back(describe({operation_, argument, std::ssize(tensors)}, matrix, callers_output));
  }
  moiety_experts* experts = nullptr;
  const moiety_status status =
      moiety_experts_from_tensors(tensors.data(), static_cast<int32_t>(tensors.size()), &experts);
  if (status != MOIETY_OK) raise_status(status, label(argument).text());
  experts_.emplace_back(experts, moiety_experts_destroy);
  return experts;
}

const moiety_tensor* Call::optional_output(Name name, size_t index) {
  const nb::handle array = (*this)[name];
  if (array.is_none()) return nullptr;
  callers_outputs_.at(index) = array;
  return keep(describe(label(name.text), array, true));
}

const moiety_experts* Call::separate_out() {
  callers_outputs_[0] = (*this)["out"_arg];
  return separate("out", callers_outputs_[0], true);
}

size_t Call::optional_workspace() {
  const nb::handle array = (*this)["workspace"_arg];
  if (array.is_none()) return 0;
  const moiety_tensor workspace = describe(label("workspace"), array, true);
  check_workspace(label("workspace"), workspace, first_tensor_->device);
  has_workspace_ = true;
  launch_.workspace = address_of(workspace);
  launch_.workspace_bytes = static_cast<size_t>(workspace.shape[0]);
  return launch_.workspace_bytes;
}

int32_t Call::allocate_transposed(int32_t outputs) {
  if (outputs != 0 && nb::cast<bool>(context_.library.attr("has_strides"))) transposed_outputs_ = outputs;
  return transposed_outputs_;
}

nb::object Call::empty(const moiety_output& output) const {
  const nb::object shape = nb::steal(PyTuple_New(output.ndim));
  if (!shape.is_valid()) throw nb::python_error();
  for (int32_t axis = 0; axis < output.ndim; ++axis) {
    PyTuple_SetItem(shape.ptr(), axis, nb::int_(output.shape[axis]).release().ptr());
  }
  return context_.library.attr("empty")(first_, shape, name_of(output.dtype));
}

nb::object Call::allocate_output(const moiety_plan* plan, int32_t index, const moiety_tensor** field) {
  if (index < std::ssize(callers_outputs_) && callers_outputs_[index].is_valid())
    return nb::borrow(callers_outputs_[index]);
  moiety_output output{};
  check(moiety_plan_output(plan, index, &output));
  if (output.ndim == 0) return nb::none();
  if ((transposed_outputs_ >> index & 1) != 0) {
    std::swap(output.shape[output.ndim - 2], output.shape[output.ndim - 1]);
    nb::object view = empty(output).attr("swapaxes")(-2, -1);
    *field = keep(describe(label("the result"), view));
    return view;
  }
  moiety_tensor tensor{};
  nb::object result =
      torch_ != nullptr ? torch_->empty_like(first_, *first_tensor_, output, tensor) : nb::object();
  if (!result.is_valid()) {
    result = empty(output);
    tensor = describe(label("the result"), result);
  }
  *field = keep(tensor);
  return result;
}

nb::object Call::allocate_outputs(const moiety_plan* plan,
                                  std::initializer_list<const moiety_tensor**> outputs) {
  if (outputs.size() == 1) return allocate_output(plan, 0, *outputs.begin());
  nb::list results;
  for (const moiety_tensor** field : outputs) {
    results.append(allocate_output(plan, static_cast<int32_t>(results.size()), field));
  }
  return nb::tuple(results);
}

void Call::allocate_workspace(size_t bytes) {
  if (bytes == 0) return;
  launch_.workspace_bytes = bytes;
  if (torch_ != nullptr) torch_workspace_ = torch_->allocate(first_tensor_->device, launch_.stream, bytes);
  if (torch_workspace_) {
    launch_.workspace = torch_workspace_.get();
    return;
  }
  const nb::object array = empty({.dtype = kByte, .ndim = 1, .shape = {static_cast<int64_t>(bytes)}});
  held_.push_back(array);
  launch_.workspace = address_of(describe(label("the workspace"), array));
}

}  // namespace moiety::python
