#include "python/binding/tools.h"

#include <exception>
#include <vector>

#include "moiety/tools.h"
#include "python/binding/options.h"

namespace moiety::python {
namespace {

// From a moiety._cli.model.Model.
moiety_model to_model(nb::handle model) {
  const auto field = [model](const char* name, auto convert) {
    return convert({"model", name}, model.attr(name));
  };
  return {.size = sizeof(moiety_model),
          .experts = field("experts", to_integer),
          .top_k = field("top_k", to_integer),
          .hidden = field("hidden", to_integer),
          .intermediate = field("intermediate", to_integer),
          .dtype = field("dtype", to_optional_dtype),
          .activation = field("activation", to_activation),
          .column_major = static_cast<int32_t>(field("column_major", to_integer)),
          .biases = static_cast<int32_t>(field("biases", to_integer)),
          .max_sms = field("max_sms", to_max_sms),
          .weight_on_input = static_cast<int32_t>(field("weight_on_input", to_integer)),
          .format = field("format", to_optional_name),
          .group_size = model.attr("group_size").is_none() ? 0 : field("group_size", to_integer),
          .zero_points = to_flag(model.attr("zero_points")),
          .fast_accumulation = to_flag(model.attr("fast_accumulation")),
          .precision = field("precision", to_precision),
          .lora_rank = static_cast<int32_t>(field("lora_rank", to_integer)),
          .lora_dtype = field("lora_dtype", to_optional_dtype),
          .lora_pair = to_flag(model.attr("lora_pair")),
          .lora_stacked = to_flag(model.attr("lora_stacked")),
          .backward = to_flag(model.attr("backward"))};
}

nb::object explain_model(nb::handle described, const char* device, nb::handle tokens) {
  const moiety_model model = to_model(described);
  moiety_plan* planned = nullptr;
  check(without_gil(moiety_model_plan, &model, device, to_integer({"model", "tokens"}, tokens), &planned));
  const Plan plan(planned, moiety_plan_destroy);
  return json(moiety_plan_explain(planned));
}

// An exception from the callback, such as KeyboardInterrupt, cancels the work and is raised afterwards.
struct Progress {
  static int32_t report(void* context, int64_t done, int64_t total) {
    auto& self = *static_cast<Progress*>(context);
    const nb::gil_scoped_acquire locked;
    try {
      self.callback(done, total);
      return 0;
    } catch (...) {
      self.failure = std::current_exception();
      return 1;
    }
  }

  nb::handle callback;
  std::exception_ptr failure;
};

void warm(nb::handle described, const char* device, nb::handle max_tokens, const nb::bytes& path,
          nb::handle callback) {
  const moiety_model model = to_model(described);
  Progress progress{.callback = callback};
  const moiety_status status =
      without_gil(moiety_warm, &model, device, to_integer({"warm", "max_tokens"}, max_tokens),
                  to_path({"warm", "path"}, path), moiety_progress{Progress::report, &progress});
  if (progress.failure) std::rethrow_exception(progress.failure);
  check(status);
}

nb::object time_family(nb::handle described, const char* device, int64_t tokens, const char* family) {
  const moiety_model model = to_model(described);
  const char* text = nullptr;
  check(without_gil(moiety_time_family, &model, device, tokens, family, &text));
  return json(text);
}

// Each pair is a kind of work and a ratio.
void judge_family(const char* device, const char* family, bool passed, const nb::list& pairs) {
  std::vector<moiety_speedup> speedups;
  for (const nb::handle pair : pairs)
    speedups.push_back({to_name({"judge_family", "work"}, pair[0]), nb::cast<double>(pair[1])});
  check(moiety_judge_family(device, family, passed ? 1 : 0, speedups.data(), speedups.size()));
}

template <auto kFunction>
nb::object report() {
  const char* text = nullptr;
  check(without_gil(kFunction, &text));
  return json(text);
}

}  // namespace

void define_tools(nb::module_& module) {
  module.def("explain_model", explain_model);
  module.def("profiles", report<moiety_profiles>);
  module.def("doctor", report<moiety_doctor>);
  module.def("time_family", time_family);
  module.def("judge_family", judge_family);
  module.def("warm", warm);
  module.def("add_bundle", [](const nb::bytes& path) {
    check(without_gil(moiety_add_bundle, to_path({"load_bundle", "path"}, path)));
  });
}

}  // namespace moiety::python
