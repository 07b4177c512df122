#include "python/binding/quantized.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <optional>
#include <span>

#include "python/binding/dtypes.h"
#include "python/binding/operation.h"
#include "python/binding/options.h"

namespace moiety::python {
namespace {

using nb::handle;

std::string device_name(moiety_device device) {
  return device.type == MOIETY_CPU ? "cpu" : "cuda:" + std::to_string(device.index);
}

void release_object(void* object) {
  const nb::gil_scoped_acquire locked;
  Py_DECREF(static_cast<PyObject*>(object));
}

// `pool` is a moiety._storage.Pool: a dict of the arrays that it has allocated, by their addresses. Each of
// them keeps it alive.
moiety_context context_of(handle pool) {
  const auto allocate = [](void* context, moiety_device device, size_t bytes) -> void* {
    const nb::gil_scoped_acquire locked;
    const handle owner(static_cast<PyObject*>(context));
    const auto address = nb::cast<uintptr_t>(owner.attr("allocate")(device_name(device), bytes));
    if (address != 0) owner.inc_ref();
    return reinterpret_cast<void*>(address);
  };
  const auto release = [](void* context, void* data) {
    const nb::gil_scoped_acquire locked;
    const nb::error_scope pending;
    const nb::object owner = nb::steal(static_cast<PyObject*>(context));
    const nb::object address = nb::steal(PyLong_FromVoidPtr(data));
    if (!address.is_valid() || PyDict_DelItem(owner.ptr(), address.ptr()) != 0)
      PyErr_WriteUnraisable(owner.ptr());
  };
  const moiety_allocator allocator{pool.ptr(), allocate, release};
  return {.size = sizeof(moiety_context),
          .stream = reinterpret_cast<void*>(nb::cast<uintptr_t>(pool.attr("stream"))),
          .cpu = allocator,
          .gpu = nb::cast<bool>(pool.attr("serves_gpus")) ? allocator : moiety_allocator{}};
}

moiety_allocator allocator_for(handle pool, const moiety_tensor& tensor) {
  const moiety_context context = context_of(pool);
  return tensor.device.type == MOIETY_CPU || tensor.device.type == MOIETY_CUDA_HOST ? context.cpu
                                                                                    : context.gpu;
}

nb::tuple to_tuple(const int64_t (&shape)[3]) { return nb::make_tuple(shape[0], shape[1], shape[2]); }

nb::tuple parse_layout(handle text) {
  moiety_layout layout{};
  check(moiety_layout_parse(to_name({"QuantizedLayout", "text"}, text), &layout));
  nb::dict arrays;
  for (const moiety_layout_array& array : std::span(layout.arrays).first(layout.count))
    arrays[array.name] = nb::make_tuple(to_tuple(array.shape), name_of(array.dtype));
  return nb::make_tuple(nb::str(layout.text), layout.format, to_tuple(layout.shape), arrays);
}

class Quantized {
 public:
  // From a C function whose last parameter takes the new handle.
  template <class Function, class... Arguments>
  static Quantized of(Function function, Arguments... arguments) {
    moiety_quantized* made = nullptr;
    check(without_gil(function, arguments..., &made));
    return Quantized(made);
  }

  const moiety_quantized* get() const {
    require_unmoved();
    return handle_.get();
  }

  // `address()` tells where an array's memory is now, in a library that can move it.
  void watch(const nb::str& name, const nb::callable& address) {
    watched_.push_back({name, address, nb::cast<uintptr_t>(address())});
  }

  void require_unmoved() const {
    for (const auto& [name, address, kept] : watched_) {
      if (nb::cast<uintptr_t>(address()) == kept) continue;
      raise(PyExc_ValueError, std::string("QuantizedWeights: the tensor '") + name.c_str() +
                                  "' has been moved or freed since they were made of it: wrap it again");
    }
  }

  void hold(handle owner) {
    check(moiety_quantized_hold(handle_.get(), owner.inc_ref().ptr(), release_object));
  }

  nb::tuple describe() const {
    moiety_quantized_info info{};
    moiety_layout layout{};
    check(moiety_quantized_describe(handle_.get(), &info));
    check(moiety_quantized_layout(handle_.get(), &layout));
    return nb::make_tuple(nb::str(layout.text), device_name(info.device),
                          nb::make_tuple(info.block[0], info.block[1]), info.bytes);
  }

  std::vector<uintptr_t> addresses() const {
    std::array<void*, MOIETY_LAYOUT_ARRAYS> all{};
    check(moiety_quantized_tensors(get(), all.data()));
    std::vector<uintptr_t> numbers;
    for (void* const address : all) {
      if (address != nullptr) numbers.push_back(reinterpret_cast<uintptr_t>(address));
    }
    return numbers;
  }

  Quantized to(handle pool, const char* device) const {
    const moiety_context context = context_of(pool);
    return of(moiety_quantized_to_with, get(), device, &context);
  }

  Quantized select(handle pool, const std::vector<int64_t>& experts, const std::vector<int64_t>& rows,
                   std::pair<int64_t, int64_t> columns) const {
    const moiety_context context = context_of(pool);
    return of(moiety_quantized_select_with, get(), moiety_indices{experts.data(), std::ssize(experts)},
              moiety_indices{rows.data(), std::ssize(rows)}, moiety_range{columns.first, columns.second},
              &context);
  }

  Quantized view(int64_t first, int64_t end) const {
    Quantized part = of(moiety_quantized_view, get(), moiety_range{first, end});
    part.watched_ = watched_;
    return part;
  }

  void copy(handle pool, const Quantized& source) const {
    const moiety_context context = context_of(pool);
    check(without_gil(moiety_quantized_copy, get(), source.get(), &context));
  }

  // `like` is an array of `library` on these weights' device, which gives the stream.
  void quantize_from(handle pool, handle library, handle like, handle floats) const {
    Call call({library, nullptr, false}, {"copy_", "like"}, like);
    moiety_context context = context_of(pool);
    context.stream = call.stream();
    check(without_gil(moiety_quantize_into, get(), call.input("source", floats), &context));
  }

  void save(const nb::bytes& path) const {
    check(without_gil(moiety_quantized_save, get(), to_path({"save", "path"}, path)));
  }

 private:
  struct Watched {
    nb::str name;
    nb::callable address;
    uintptr_t kept;
  };

  explicit Quantized(moiety_quantized* made) : handle_(made, moiety_quantized_destroy) {}

  std::shared_ptr<moiety_quantized> handle_;
  std::vector<Watched> watched_;
};

// A call that reads torch's tensors the short way.
Context quick(handle library) {
  const nb::object table = library.attr("torch_table");
  return {library, table.is_none() ? nullptr : nb::cast<const TorchTable*>(table), false};
}

// 0 for None. Checkpoints' configs say -1 for whole rows.
int64_t to_group_size(Label label, handle value) {
  if (value.is_none()) return 0;
  const int64_t size = to_integer(label, value);
  if (size == 0 || size < -1) refuse(PyExc_ValueError, label, "positive, -1 or None", std::to_string(size));
  return size;
}

Quantized quantize(handle pool, handle library, handle w, handle format, handle group_size,
                   handle zero_points) {
  Call call({library, nullptr, false}, {"quantize", "w"}, w);
  const moiety_quantize_args args{.size = sizeof(args),
                                  .w = call.first(),
                                  .format = to_name(call.label("format"), format),
                                  .group_size = to_group_size(call.label("group_size"), group_size),
                                  .zero_points = to_flag(zero_points),
                                  .stream = call.stream(),
                                  .allocator = allocator_for(pool, *call.first())};
  return Quantized::of(moiety_quantize, &args);
}

// Reads the tensors of a checkpoint, each of which is an array or a list with one for each expert.
class CheckpointTensors {
 public:
  CheckpointTensors(handle library, Label label, handle first)
      : library_(library), label_(label), first_(first), call_(quick(library), label, first) {}

  const Call& call() const { return call_; }

  const moiety_tensor* read(const char* name, handle value, bool listed) {
    if (value.is_none() || !listed) return one(name, value);
    std::vector<moiety_tensor>& list = lists_.emplace_back();
    for (const handle item : value) {
      if (item.is_none()) refuse_type(call_.label(name), "an array for each expert", item);
      list.push_back(*one(name, item));
    }
    return list.data();
  }

 private:
  const moiety_tensor* one(const char* name, handle value) {
    const moiety_tensor* const tensor = call_.optional_scale(name, value);
    const moiety_device own = call_.first()->device;
    if (tensor == nullptr || tensor->device.type == MOIETY_CPU ||
        (tensor->device.type == own.type && tensor->device.index == own.index)) {
      return tensor;
    }
    // Another GPU has its own stream, which only the long way waits for.
    if (!patient_) patient_.emplace(Context{library_, nullptr, false}, label_, first_);
    return patient_->optional_scale(name, value);
  }

  handle library_;
  Label label_;
  handle first_;
  Call call_;
  std::optional<Call> patient_;
  std::deque<std::vector<moiety_tensor>> lists_;
};

// `tensors` holds pairs of the caller's name and its value or None, in the order of the struct. With
// `listed`, the values are tuples of that length. `options` are the rest of the struct, by name. With no
// pool, they are read in place.
Quantized import(handle pool, handle library, const char* operation, const char* kind,
                 const nb::list& tensors, int64_t listed, const nb::dict& options) {
  const auto name = [&](size_t index) { return nb::cast<const char*>(tensors[index][0]); };
  const auto option = [&](const char* key) -> nb::object {
    return options.contains(key) ? nb::object(options[key]) : nb::none();
  };
  const auto label = [&](const char* argument) { return Label{operation, argument}; };
  const nb::object first = listed > 0 ? nb::object(tensors[0][1][0]) : nb::object(tensors[0][1]);
  CheckpointTensors given(library, label(name(0)), first);
  const auto tensor = [&](size_t index) {
    return index < tensors.size() ? given.read(name(index), tensors[index][1], listed > 0) : nullptr;
  };
  const nb::object block_rows = option("block_rows"), symmetric = option("symmetric");
  const moiety_checkpoint checkpoint{
      .size = sizeof(checkpoint),
      .kind = kind,
      .weights = listed > 0 ? tensor(0) : given.call().first(),
      .scales = tensor(1),
      .zeros = tensor(2),
      .groups = tensor(3),
      .global_scale = tensor(4),
      .shape = tensor(5),
      .global_divides = to_flag(option("global_divides")),
      .bits = to_optional_positive(label("bits"), option("bits")),
      .block_rows = to_optional_positive(label("block"), block_rows),
      .block_columns =
          to_group_size(label(block_rows.is_none() ? "group_size" : "block"), option("block_columns")),
      .stream = given.call().stream(),
      .allocator = pool.is_none() ? moiety_allocator{} : allocator_for(pool, *given.call().first()),
      .listed = listed,
      .in_place = pool.is_none() ? 1 : 0,
      .symmetric = symmetric.is_none() ? 0 : 2 * to_flag(symmetric) - 1,
      .act_order = to_flag(option("act_order"))};
  return Quantized::of(moiety_quantized_import, &checkpoint);
}

// `tensors` are by name, in the layout's order.
Quantized from_tensors(handle library, const char* layout, const nb::dict& tensors) {
  Call call(quick(library), "from_tensors");
  std::vector<moiety_tensor> described;
  for (const auto [name, tensor] : tensors)
    described.push_back(*call.input(nb::cast<const char*>(name), tensor));
  return Quantized::of(moiety_quantized_from_tensors, layout, described.data(),
                       static_cast<int64_t>(described.size()));
}

Quantized concatenate(handle pool, const nb::tuple& parts, handle axis) {
  std::vector<const moiety_quantized*> handles;
  for (const handle part : parts) {
    handles.push_back(quantized_in(part));
    if (handles.back() == nullptr)
      refuse_type({"concatenate", "parts", std::ssize(handles) - 1}, "a moiety.QuantizedWeights", part);
  }
  const moiety_context context = context_of(pool);
  return Quantized::of(moiety_quantized_concatenate_with, handles.data(),
                       static_cast<int64_t>(handles.size()), to_integer({"concatenate", "axis"}, axis),
                       &context);
}

Quantized load(handle pool, const nb::bytes& path) {
  const moiety_context context = context_of(pool);
  return Quantized::of(moiety_quantized_load_with, to_path({"load", "path"}, path), &context);
}

Quantized load_bytes(handle pool, const nb::bytes& content) {
  const moiety_context context = context_of(pool);
  return Quantized::of(moiety_quantized_load_bytes, content.data(), content.size(), &context);
}

// `like` gives the result's library and device.
nb::object dequantize(Call& call) {
  moiety_dequantize_args args{.size = sizeof(args),
                              .w = quantized_in(call["w"_arg]),
                              .out_dtype = call.option("dtype"_arg, to_optional_dtype)};
  return call.finish(args, moiety_dequantize_plan, moiety_dequantize_run, {&args.out});
}

}  // namespace

const moiety_quantized* quantized_in(nb::handle value) {
  static const nb::handle name = interned("_quantized").release();
  const nb::object held = nb::getattr(value, name, nb::none());
  return nb::isinstance<Quantized>(held) ? nb::cast<const Quantized&>(held).get() : nullptr;
}

void define_quantized(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Quantized>(module, "Quantized")
      .def("describe", &Quantized::describe)
      .def("addresses", &Quantized::addresses)
      .def("watch", &Quantized::watch)
      .def("require_unmoved", &Quantized::require_unmoved)
      .def("hold", &Quantized::hold)
      .def("view", &Quantized::view)
      .def("copy", &Quantized::copy)
      .def("quantize_from", &Quantized::quantize_from, any, any, any, any)
      .def("to", &Quantized::to)
      .def("select", &Quantized::select)
      .def("save", &Quantized::save);
  module.def("quantize", quantize, any, any, any, any, any, any);
  module.def("import_checkpoint", import, any, any, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def("concatenate", concatenate, any, nb::arg(), any);
  module.def("load", load);
  module.def("load_bytes", load_bytes);
  module.def("from_tensors", from_tensors);
  module.def("parse_layout", parse_layout, any);
  define(module, "dequantize", dequantize);
}

}  // namespace moiety::python
