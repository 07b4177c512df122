// What messages and the public interface call the values of a problem.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "kernels/common/activations/activation.h"
#include "kernels/common/formats/scales.h"
#include "src/plan/problem.h"

namespace moiety::ops {

// Each in the order of its enum.
inline constexpr auto kDTypeNames = std::to_array<std::string_view>(
    {"none", "bfloat16", "float16", "float32", "int32", "int64", "int16", "float8_e4m3fn", "float8_e5m2",
     "float4_e2m1fn_x2", "int8", "uint8", "int4", "uint4", "float8_e8m0fnu"});
inline constexpr auto kActivationNames =
    std::to_array<std::string_view>({"identity", "relu", "relu2", "gelu", "gelu_tanh", "silu", "swiglu",
                                     "swiglu_step", "situ", "geglu", "geglu_tanh", "reglu"});
inline constexpr auto kGateLayoutNames =
    std::to_array<std::string_view>({"gate_up", "up_gate", "interleaved", "interleaved32"});
inline constexpr auto kStorageNames = std::to_array<std::string_view>(
    {"row-major with 16-byte alignment", "column-major with 16-byte alignment", "strided or unaligned"});
inline constexpr auto kScaleSpanNames =
    std::to_array<std::string_view>({"none", "row", "block", "narrow", "finer", "micro"});
inline constexpr auto kArrangementNames =
    std::to_array<std::string_view>({"plain", "fp8_rows", "fp8_blocks", "packed"});

inline std::string_view describe(DType type) { return kDTypeNames[static_cast<size_t>(type)]; }
inline std::string_view describe(Activation kind) { return kActivationNames[static_cast<size_t>(kind)]; }
inline std::string_view describe(GateLayout layout) { return kGateLayoutNames[static_cast<size_t>(layout)]; }
inline std::string_view describe(Storage storage) { return kStorageNames[static_cast<size_t>(storage)]; }
inline std::string_view describe(ScaleSpan span) { return kScaleSpanNames[static_cast<size_t>(span)]; }
inline std::string_view describe(Fp8Recipe recipe) {
  return std::to_array<std::string_view>({"absent", "in blocks", "in MXFP8"})[static_cast<size_t>(recipe)];
}
inline std::string describe(const WeightForm& form) {
  std::string text(kArrangementNames[static_cast<size_t>(form.arrangement)]);
  if (form.scales != DType::none)
    text.append("+").append(describe(form.scales)).append("/").append(std::to_string(form.group));
  if (form.zeros != DType::none) text.append("+").append(describe(form.zeros));
  if (form.narrow_scales != DType::none) text.append("+").append(describe(form.narrow_scales));
  if (form.square_blocks) text += "+square";
  if (form.in_order) text += "+in_order";
  if (form.sorted) text += "+sorted";
  return form.row_factors ? text + "+rows" : text;
}
inline std::string_view describe(bool flag) { return flag ? "true" : "false"; }
inline std::string describe(i32 count) { return std::to_string(count); }

}  // namespace moiety::ops
