#include "src/plan/source.h"

#include "kernels/common/steps/route.h"
#include "src/support/error.h"

namespace moiety {

std::string literal(int value) { return std::to_string(value); }
std::string literal(bool value) { return value ? "true" : "false"; }
std::string literal(DType value) { return "DType{" + literal(static_cast<int>(value)) + "}"; }
std::string literal(Activation value) { return "Activation{" + literal(static_cast<int>(value)) + "}"; }
std::string literal(GateLayout value) { return "GateLayout{" + literal(static_cast<int>(value)) + "}"; }
std::string literal(Storage value) { return "Storage{" + literal(static_cast<int>(value)) + "}"; }
std::string literal(Gathered value) { return "Gathered{" + literal(static_cast<int>(value)) + "}"; }
std::string literal(ScaleSpan value) { return "ScaleSpan{" + literal(static_cast<int>(value)) + "}"; }

std::string literal(squares::Scaling value) {
  return "squares::Scaling{" + literal(static_cast<int>(value)) + "}";
}

std::string literal(const WeightForm& form) {
  const auto& [arrangement, row_factors, scales, zeros, group, square_blocks, narrow_scales, in_order,
               sorted] = form;
  return concat("WeightForm{Arrangement{", static_cast<int>(arrangement), "}, ", literal(row_factors), ", ",
                literal(scales), ", ", literal(zeros), ", ", int{group}, ", ", literal(square_blocks), ", ",
                literal(narrow_scales), ", ", literal(in_order), ", ", literal(sorted), "}");
}

std::string literal(const GradientSpec& spec) {
  const auto& [present, activation, layout, beta, keeps_activation, sums_rows] = spec;
  return concat("GradientSpec{", literal(present), ", ", literal(activation), ", ", literal(layout), ", ",
                literal(beta), ", ", literal(keeps_activation), ", ", literal(sums_rows), "}");
}

std::string literal(const LoraSpec& spec) {
  const auto& [shrunk, factors, split, layout, by_row] = spec;
  return concat("LoraSpec{", literal(shrunk), ", {", literal(factors[0]), ", ", literal(factors[1]), "}, ",
                literal(split), ", ", literal(layout), ", ", literal(by_row), "}");
}

std::string constant(const GemmSpec& spec, const char* declaration) {
  const auto& [input, output, alpha, bias, row_bias, row_scale, activation, layout, gather, accumulate, x, w,
               out, x_scale, expert_activation, codes, form, x_scales, fast_accumulation, requantizes,
               preactivation, gradient, up_from_counts, joins_shared, lora, transposed, x_zipped] = spec;
  return constant(declaration, input, output, alpha, bias, row_bias, row_scale, activation, layout, gather,
                  accumulate, x, w, out, x_scale, expert_activation, codes, form, x_scales, fast_accumulation,
                  requantizes, preactivation, gradient, up_from_counts, joins_shared, lora, transposed,
                  x_zipped);
}

// The planner has checked the storage of dy and x, so one kernel serves every kind.
std::string constant(const WgradSpec& spec) {
  const auto& [input, output, gathered, accumulate, dy, x, out, x_codes, in_bands] = spec;
  return constant("WgradSpec kSpec", input, output, gathered, accumulate, Storage::strided, Storage::strided,
                  out, x_codes, in_bands);
}

std::string constant(const GateSpec& spec) {
  const auto& [input, weights, vectorized] = spec;
  return constant("GateSpec kGate", input, weights, vectorized);
}

std::string router_constant(int experts) {
  return constant("int kExpertsPerLane", experts > 0 ? route_experts_per_lane(experts) : 0);
}

std::string configuration(std::string_view header, const std::string& constants) {
  return concat("#pragma once\n#include \"", header, "\"\nnamespace moiety {\n", constants, "}\n");
}

}  // namespace moiety
