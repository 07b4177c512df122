#include "python/binding/projection.h"

namespace moiety::python {
namespace {

struct Parts {
  Name w, bias, input_scale, lora, fp8_copy;
};

Parts parts_of(Role role) {
  switch (role) {
    case Role::up: return {"w1"_arg, "bias1"_arg, "x_scale"_arg, "lora1"_arg, "fp8_w1"_arg};
    case Role::down: return {"w2"_arg, "bias2"_arg, "hidden_scale"_arg, "lora2"_arg, "fp8_w2"_arg};
    case Role::shared_up:
      return {"shared.w1"_arg, "shared.bias1"_arg, "shared.x_scale"_arg, "shared.lora1"_arg,
              "shared.fp8_w1"_arg};
    case Role::shared_down:
      return {"shared.w2"_arg, "shared.bias2"_arg, "shared.hidden_scale"_arg, "shared.lora2"_arg,
              "shared.fp8_w2"_arg};
    default: return {"w"_arg, "bias"_arg, "x_scale"_arg, "lora"_arg, "fp8_w"_arg};
  }
}

// A moiety.LoRA is a named tuple.
bool is_lora(nb::handle value) {
  return nb::isinstance<nb::tuple>(value) && nb::len(value) == 3 && nb::hasattr(value, "scale"_arg.key);
}

moiety_lora to_lora(Call& call, const std::string& name, nb::handle lora) {
  if (lora.is_none()) return {};
  if (!is_lora(lora)) refuse_type(call.label(name.c_str()), "a moiety.LoRA or None", lora);
  const std::string a = name + ".a", b = name + ".b", scale = name + ".scale";
  if (nb::hasattr(lora[2], "requires_grad"_arg.key))  // it would get no gradient
    refuse_type(call.label(scale.c_str()), "a number", lora[2]);
  return {call.input(a.c_str(), lora[0]),
          call.input(b.c_str(), lora[1]),
          {1, to_float(call.label(scale.c_str()), lora[2])}};
}

void set_lora(moiety_projection& projection, Call& call, Name name) {
  const nb::handle given = call[name];
  if (given.is_none()) return;
  if (is_lora(given)) {
    projection.lora = to_lora(call, name.text, given);
    return;
  }
  if (!is_list_or_tuple(given) || nb::len(given) != 2)
    refuse_type(call.label(name.text), "a moiety.LoRA, or a pair (gate, up) of them", given);
  const auto pair = nb::tuple(given);
  call.hold(pair);
  projection.gate_lora = to_lora(call, std::string(name.text) + ".gate", pair[0]);
  projection.up_lora = to_lora(call, std::string(name.text) + ".up", pair[1]);
}

}  // namespace

const moiety_projection* projection(Call& call, Role role) {
  if (role >= Role::shared_up && call["shared.w1"_arg].is_none() && call["shared.w2"_arg].is_none())
    return nullptr;
  const auto [w, bias, input_scale, lora, fp8_copy] = parts_of(role);
  moiety_projection parts{.size = sizeof(moiety_projection),
                          .w = call.weights(w.text, call[w]),
                          .bias = call.optional_input(bias),
                          .input_scale = call.optional_scale(input_scale),
                          .fast_accumulation = call.flag("fast_accumulation"_arg),
                          .precision = call.option("precision"_arg, to_precision),
                          .fp8_copy = call.optional_input(fp8_copy)};
  set_lora(parts, call, lora);
  return call.keep(parts);
}

}  // namespace moiety::python
