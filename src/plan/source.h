// A kernel is one file of kernels/ and the constants that it is compiled with. Token counts are never among
// them.
#pragma once

#include <string>
#include <string_view>

#include "kernels/common/formats/squares.h"
#include "kernels/common/steps/gemm.h"
#include "kernels/common/steps/shared_gate.h"
#include "kernels/common/steps/wgrad.h"

namespace moiety {

struct KernelSource {
  std::string path;
  std::string entry;
  std::string configuration;  // the text of "configuration.h"
};

// Values as C++ spells them.
std::string literal(int value);
std::string literal(bool value);
std::string literal(DType value);
std::string literal(Activation value);
std::string literal(GateLayout value);
std::string literal(Storage value);
std::string literal(Gathered value);
std::string literal(ScaleSpan value);
std::string literal(squares::Scaling value);
std::string literal(const WeightForm& form);
std::string literal(const GradientSpec& spec);
std::string literal(const LoraSpec& spec);

// Callers take their struct apart with a structured binding, which stops compiling when it gains a field.
template <class... Fields>
std::string constant(const char* declaration, const Fields&... fields) {
  return "__device__ constexpr " + std::string(declaration) + "{" + ((literal(fields) + ", ") + ...) + "};\n";
}

// Each defines kSpec, unless it is given another declaration.
std::string constant(const GemmSpec& spec, const char* declaration = "GemmSpec kSpec");
std::string constant(const WgradSpec& spec);

// Defines kGate.
std::string constant(const GateSpec& spec);
// Defines kExpertsPerLane, for a router of so many experts. With none it is 0.
std::string router_constant(int experts);

// `header` declares the constants' types.
std::string configuration(std::string_view header, const std::string& constants);

}  // namespace moiety
