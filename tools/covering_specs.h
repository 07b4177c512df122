// The epilogues, layouts and formats that the covering set deals out among the tactics.
#pragma once

#include <array>

#include "kernels/common/formats/squares.h"
#include "kernels/common/steps/gemm.h"
#include "kernels/common/steps/wgrad.h"

namespace moiety::tools {

struct Variant {
  const char* name;
  GemmSpec spec;
};

constexpr GemmSpec aligned(GemmSpec spec, Storage weights) {
  spec.x_storage = spec.out_storage = Storage::row_major;
  spec.w_storage = weights;
  return spec;
}

constexpr GemmSpec up(DType type, Activation activation, GateLayout layout, DType bias = DType::none) {
  return {.input = type,
          .output = type,
          .bias = bias,
          .activation = activation,
          .layout = layout,
          .gather = true};
}

constexpr GemmSpec with_rare_terms(GemmSpec spec) {
  spec.x_scale = spec.expert_activation = DType::fp32;
  return spec;
}

using enum DType;

// Each family takes these in turn. Their number is prime, so a tactic meets other ones on the next target.
constexpr auto kVariants = std::to_array<Variant>({
    {"up gate_up", aligned(up(bf16, Activation::swiglu, GateLayout::gate_up), Storage::row_major)},
    {"down", aligned({.input = bf16, .output = bf16}, Storage::row_major)},
    {"up interleaved, column-major, bias",
     aligned(up(bf16, Activation::swiglu, GateLayout::interleaved, bf16), Storage::column_major)},
    {"scaled, added to float32", aligned({.input = fp16,
                                          .output = fp32,
                                          .alpha = fp32,
                                          .row_bias = fp16,
                                          .row_scale = fp32,
                                          .accumulate = true},
                                         Storage::row_major)},
    {"up up_gate, column-major, scaled rows, parameters by expert",
     aligned(with_rare_terms(up(fp16, Activation::swiglu, GateLayout::up_gate)), Storage::column_major)},
    {"down, column-major, bias",
     aligned({.input = fp16, .output = fp16, .bias = fp16}, Storage::column_major)},
    {"up interleaved32, bias",
     aligned(up(fp16, Activation::situ, GateLayout::interleaved32, fp32), Storage::row_major)},
});

constexpr GemmSpec keeping(GemmSpec spec) {
  spec.preactivation = spec.output;
  return spec;
}

constexpr GemmSpec gradient(DType type, Activation activation, GateLayout layout, bool gather) {
  return {.input = type,
          .output = type,
          .alpha = gather ? none : fp32,
          .row_scale = fp32,
          .gather = gather,
          .preactivation = type,
          .gradient = {true, activation, layout, gather ? none : fp32, gather, true}};
}

constexpr auto training_variants(DType type) {
  return std::to_array<Variant>({
      {"gradient of swiglu",
       aligned(gradient(type, Activation::swiglu, GateLayout::gate_up, true), Storage::column_major)},
      {"up, keeping",
       aligned(keeping(up(type, Activation::swiglu, GateLayout::gate_up, type)), Storage::row_major)},
      {"gradient of geglu",
       aligned(gradient(fp16, Activation::geglu_tanh, GateLayout::interleaved, false), Storage::row_major)},
  });
}

constexpr auto wgrad_specs(DType type) {
  return std::to_array<WgradSpec>(
      {{type, type, Gathered::x}, {fp16, fp32, Gathered::neither, true}, {type, type, Gathered::dy}});
}

constexpr auto kWgradsInBands =
    std::to_array<WgradSpec>({{.input = e4m3, .output = bf16, .in_bands = true},
                              {.input = e4m3, .output = fp32, .accumulate = true, .in_bands = true}});

constexpr auto kImages = [] {
  using enum squares::Scaling;
  return std::to_array<squares::Spec>({{bf16, true, line, line},
                                       {bf16, true, absent, square},
                                       {bf16, true, absent, line},
                                       {bf16, false, square, square},
                                       {fp16, false, square, absent},
                                       {bf16, false, micro, micro},
                                       {fp16, true, absent, micro}});
}();

struct Format {
  const char* name;
  DType input, codes;
  WeightForm form;
  ScaleSpan x_scales = ScaleSpan::none;
  bool fast_accumulation = false;

  GemmSpec in(GemmSpec spec) const {
    spec.input = input, spec.codes = codes, spec.form = form, spec.x_scales = x_scales;
    spec.fast_accumulation = fast_accumulation;
    spec.w_storage = Storage::row_major;
    return spec;
  }
};

constexpr WeightForm packed_form(DType scales, u8 group, DType zeros = none, bool row_factors = false) {
  return {Arrangement::packed, row_factors, scales, zeros, group};
}

constexpr auto kPackedFormats = std::to_array<Format>({
    {"int4", bf16, int4x2, packed_form(bf16, 128)},
    {"mxfp4", bf16, e2m1x2, packed_form(e8m0, 32)},
    {"uint4 with zero points", bf16, uint4x2, packed_form(fp16, 32, int16)},
    {"nvfp4", fp16, e2m1x2, packed_form(e4m3, 16, none, true)},
    {"int8", bf16, int8, packed_form(none, 0, none, true)},
    {"mxfp8", bf16, e4m3, packed_form(e8m0, 32)},
    {"uint8 with zeros", fp16, uint8, packed_form(fp32, 64, fp32)},
});

constexpr auto kFp8Formats = std::to_array<Format>({
    {"fp8_block",
     e4m3,
     e4m3,
     {.arrangement = Arrangement::fp8_blocks, .square_blocks = true},
     ScaleSpan::block},
    {"fp8_block with e8m0 scales",
     e4m3,
     e4m3,
     {.arrangement = Arrangement::fp8_blocks, .square_blocks = true, .narrow_scales = e8m0},
     ScaleSpan::block},
    {"fp8_block with bfloat16 scales",
     e4m3,
     e4m3,
     {.arrangement = Arrangement::fp8_blocks, .narrow_scales = bf16},
     ScaleSpan::block},
    {"fp8_channel by blocks of x", e4m3, e4m3, {Arrangement::fp8_rows, true}, ScaleSpan::block},
    {"fp8_channel", e4m3, e4m3, {Arrangement::fp8_rows, true}, ScaleSpan::row},
    {"fp8, fast", e5m2, e4m3, {Arrangement::fp8_rows, true}, ScaleSpan::row, true},
    {"e5m2 tensors", e4m3, e5m2, {Arrangement::fp8_rows}},
});

constexpr auto kFp8DecodedFormats = std::to_array<Format>({
    {"int4 by fp8", e4m3, int4x2, packed_form(bf16, 128), ScaleSpan::row},
    {"mxfp4 by blocks of e5m2", e5m2, e2m1x2, packed_form(e8m0, 32), ScaleSpan::block},
    {"mxfp4 by fp8", e4m3, e2m1x2, packed_form(e8m0, 32), ScaleSpan::row},
    {"nvfp4 by fp8", e4m3, e2m1x2, packed_form(e4m3, 16, none, true), ScaleSpan::row},
});

constexpr WeightForm in_order(WeightForm form) {
  form.in_order = form.scales == e8m0 || form.scales == e4m3;
  return form;
}

constexpr auto kBlockScaledFormats = std::to_array<Format>({
    {"mxfp8 by mxfp8", e4m3, e4m3, in_order(packed_form(e8m0, 32)), ScaleSpan::micro},
    {"mxfp4 by mxfp8", e4m3, e2m1x2, in_order(packed_form(e8m0, 32)), ScaleSpan::micro},
    {"mxfp4 by mxfp4", e2m1x2, e2m1x2, in_order(packed_form(e8m0, 32)), ScaleSpan::micro},
    {"nvfp4 by nvfp4", e2m1x2, e2m1x2, in_order(packed_form(e4m3, 16, none, true)), ScaleSpan::micro},
    {"mxfp8 by e5m2", e5m2, e4m3, in_order(packed_form(e8m0, 32)), ScaleSpan::micro},
});

constexpr GemmSpec up_from_counts() {
  GemmSpec spec = kVariants[0].spec;
  spec.gather = false;
  spec.up_from_counts = true;
  return spec;
}

constexpr GemmSpec adapted(GemmSpec spec, DType factors, bool split, bool by_row) {
  const DType shrunk = is_narrow(spec.input) ? bf16 : spec.input;
  spec.lora = {shrunk, {factors, split ? shrunk : none}, split, spec.layout, by_row};
  return spec;
}

constexpr std::array kBlockScaledWgrads = {
    WgradSpec{.input = e5m2, .output = bf16, .x_codes = e4m3},
    WgradSpec{.input = e4m3, .output = fp32, .accumulate = true, .x_codes = e4m3}};

}  // namespace moiety::tools
