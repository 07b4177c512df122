#include "src/api/activation.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <span>

#include "src/backend/names.h"
#include "src/support/error.h"
#include "src/support/join.h"

namespace moiety::api {
namespace {

using ops::describe;

constexpr int kLastKind = MOIETY_IDENTITY + static_cast<int>(kLastActivation);
static_assert(ops::kActivationNames.size() == kLastKind);
static_assert(ops::kGateLayoutNames.size() == MOIETY_INTERLEAVED32 + 1);

constexpr float kNoLimit = std::numeric_limits<float>::infinity();

// A kind uses the parameters that have a default.
struct Defaults {
  std::optional<float> alpha, beta, limit;
};

Defaults defaults_of(Activation kind) {
  switch (kind) {
    case Activation::swiglu: return {1, 0, kNoLimit};
    case Activation::swiglu_step: return {.limit = 7};
    case Activation::situ: return {.alpha = 4, .beta = 25};
    default: return {};
  }
}

std::optional<float> read_parameter(Activation kind, const char* name, moiety_optional_float given,
                                    std::optional<float> usual) {
  if (given.given == 0) return usual;
  if (!usual) {
    fail(MOIETY_BAD_VALUE, "the activation's ", name, " is ", given.value, ", but ", describe(kind),
         " does not use it; expected none");
  }
  return given.value;
}

float read_coefficient(Activation kind, const char* name, moiety_optional_float given,
                       std::optional<float> usual) {
  const float value = read_parameter(kind, name, given, usual).value_or(0);
  if (!std::isfinite(value)) {
    fail(MOIETY_BAD_VALUE, "the activation's ", name, " is ", value, "; expected a finite number");
  }
  if (kind == Activation::situ && !std::isnormal(value)) {
    fail(MOIETY_BAD_VALUE, "the activation's ", name, " is ", value,
         ", but situ divides by it; expected a number away from 0");
  }
  return value;
}

i32 index_of(const char* what, std::string_view name, std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    fail(MOIETY_BAD_VALUE, "the activation's ", what, " is '", name, "'; expected ", alternatives(names));
  }
  return static_cast<i32>(found - names.begin());
}

}  // namespace

CheckedActivation read_activation(const moiety_activation& given, Activation usual) {
  if (given.kind < MOIETY_ACTIVATION_DEFAULT || given.kind > kLastKind) {
    fail(MOIETY_BAD_VALUE, "the activation's kind is ", given.kind, "; expected a moiety_activation_kind");
  }
  if (given.layout < MOIETY_GATE_UP || given.layout > MOIETY_INTERLEAVED32) {
    fail(MOIETY_BAD_VALUE, "the activation's layout is ", given.layout, "; expected a moiety_gate_layout");
  }
  const auto kind =
      given.kind == MOIETY_ACTIVATION_DEFAULT ? usual : static_cast<Activation>(given.kind - MOIETY_IDENTITY);
  const auto layout = static_cast<GateLayout>(given.layout);
  if (!is_gated(kind) && layout != GateLayout::gate_up) {
    fail(MOIETY_BAD_VALUE, "the activation's layout is ", describe(layout), ", but ", describe(kind),
         " is not gated; expected no layout");
  }

  const Defaults defaults = defaults_of(kind);
  const ActivationParams params{
      read_coefficient(kind, "alpha", given.alpha, defaults.alpha),
      read_coefficient(kind, "beta", given.beta, defaults.beta),
      read_parameter(kind, "limit", given.limit, defaults.limit).value_or(kNoLimit)};
  if (std::isnan(params.limit) || params.limit <= 0) {
    fail(MOIETY_BAD_VALUE, "the activation's limit is ", params.limit, "; expected a positive number");
  }
  return {kind, layout, params};
}

bool has_parameters(Activation kind) {
  const auto [alpha, beta, limit] = defaults_of(kind);
  return alpha || beta || limit;
}

void parse_activation(const char* kind, const char* layout, moiety_activation& activation) {
  if (kind == nullptr) fail(MOIETY_BAD_VALUE, "kind is null; expected ", alternatives(ops::kActivationNames));
  moiety_activation parsed = activation;
  parsed.kind = MOIETY_IDENTITY + index_of("kind", kind, ops::kActivationNames);
  parsed.layout = layout == nullptr ? MOIETY_GATE_UP : index_of("layout", layout, ops::kGateLayoutNames);
  read_activation(parsed, Activation::identity);
  activation = parsed;
}

}  // namespace moiety::api
