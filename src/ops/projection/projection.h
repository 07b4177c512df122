// One matrix product for each expert, y = x @ w[e].T + bias[e], with all that belongs to its weights. Every
// operation takes its weights as a Projection, and has it fill in the kernel's spec and parameters. So a new
// property of a projection is added here, and no operation names it.
#pragma once

#include "src/ops/core/host_block.h"
#include "src/ops/core/problem.h"
#include "src/ops/core/transposed.h"
#include "src/ops/projection/lora.h"

namespace moiety::ops {

// What messages call a projection's parts.
struct ProjectionNames {
  const char *w, *bias, *input_scale;
  LoraNames lora;
  const char* fp8_copy;
};

inline constexpr ProjectionNames kOnlyProjection{
    "w",
    "bias",
    "x_scale",
    {"lora", {"lora.a", "lora.b"}, {"lora.gate.a", "lora.gate.b"}, {"lora.up.a", "lora.up.b"}},
    "fp8_w"};

// What block-scaled MMA can make of the scales of rows that come quantized.
enum class ScaleFit : u8 {
  none,       // they are not of the weights' type and span
  rewritten,  // a pass must lay them out as ScaleSpan::micro says
  in_place,
};

inline std::string_view describe(ScaleFit fit) {
  return std::to_array<std::string_view>({"none", "rewritten", "in place"})[static_cast<size_t>(fit)];
}

// The pass takes any layout, and the scales of one row may look laid out where those of more were not.
inline bool serves(ScaleFit planned, ScaleFit given) {
  return planned == given || (planned == ScaleFit::rewritten && given == ScaleFit::in_place);
}

// What a plan knows of it.
struct Projection {
  i32 experts, n, k;  // the weights are [experts, n, k]
  Storage storage;
  bool separate;
  DType codes;  // `none` unless the weights are quantized
  WeightForm form;
  DType bias;              // `none` if absent
  ScaleSpan input_scales;  // of rows that come quantized
  bool static_scale;       // rows that do not are rounded to FP8 by one given scale
  bool fast_accumulation;
  ScaleFit input_fit;
  DType precision;  // the codes to which 16-bit rows may be quantized for packed weights; or `none`
  Lora lora;
  i32 places;          // of sorted weights; see ColumnOrder
  bool may_quantize;   // the weights have 16 bits, and the precision allows FP8; see Fp8Weights
  Fp8Recipe fp8_copy;  // of such a copy of them that the caller brings; or `none`

  // What a call brings.
  struct Operands {
    Weights weights;
    Matrix bias;
    InputScales input_scales;
    Lora::Operands lora;
    std::byte* fp8_copy;

    void append_table_to(HostBlock& block) { weights.experts.table = block.append(weights.table); }
  };

  bool quantized() const { return codes != DType::none; }
  // The columns of rows that are in the weights' order.
  i32 depth() const { return form.sorted ? places : k; }
  size_t table_bytes() const { return separate ? experts * sizeof(Matrix) : 0; }

  // Its rows come quantized, with these scales.
  void take_input_scales(const InputScales& scales) {
    input_scales = scales.span();
    input_fit = fit_of(scales);
    static_scale = false;
  }

  // Padding may hold anything, so scales stay in place only if the kernels would read none.
  ScaleFit fit_of(const InputScales& scales) const {
    const Matrix& values = scales.values;
    if (!form.in_order || scales.type != form.scales) return ScaleFit::none;
    const auto address = reinterpret_cast<uintptr_t>(values.data);
    const bool is_laid_out =
        scales.swizzled_bytes > 0
            ? address % kVectorBytes == 0 && k % (scale_layout::kTileBlocks * form.group) == 0
            : (address | values.row_stride) % sizeof(u32) == 0 && k % packed::kDepth == 0;
    return is_laid_out && scales.block_columns == form.group && values.column_stride == 1
               ? ScaleFit::in_place
               : ScaleFit::rewritten;
  }

  // The GEMM x @ w.T + bias. `rest` describes the rows, the epilogue and the output.
  GemmProblem forward(GemmSpec rest, i32 rows) const {
    rest.w_storage = storage;
    rest.codes = codes;
    rest.form = form;
    rest.bias = bias;
    rest.x_scales = input_scales;
    rest.fast_accumulation = fast_accumulation;
    rest.lora = lora.spec(Side::b);
    return {rest, rows, experts, n, k};
  }

  GemmParams forward(const Operands& operands, GemmParams rest) const {
    rest.w = operands.weights.experts;
    rest.w_scales = operands.weights.scales;
    rest.bias = operands.bias;
    rest.x_scales = operands.input_scales;
    rest.groups = experts;
    rest.n = n;
    rest.k = k;
    return rest;
  }

  // The GEMM dy @ w. It has no bias, and takes any rounding of x for the identity. Run it as a
  // TransposedGemm, since not every kernel reads codes along their columns.
  GemmProblem backward(GemmSpec rest, i32 rows) const {
    rest.transposed = quantized();
    rest.w_storage = quantized() ? storage : transposed(storage);
    rest.codes = codes;
    rest.form = form;
    rest.lora = lora.spec(Side::a);
    return {rest, rows, experts, k, n};
  }

  GemmParams backward(const Operands& operands, GemmParams rest) const {
    const Experts& stored = operands.weights.experts;
    rest.w = {quantized() ? stored.first : transposed(stored.first), stored.expert_stride};
    rest.w_scales = operands.weights.scales;
    rest.groups = experts;
    rest.n = rest.columns = k;
    rest.k = n;
    return rest;
  }

  bool operator==(const Projection&) const = default;

  static void properties(const ProjectionNames& names, auto visit, const auto&... p) {
    visit("the number of experts", p.experts...);
    visit(Phrase{"the number of ", names.w, "'s rows"}, p.n...);
    visit(Phrase{"the number of ", names.w, "'s columns"}, p.k...);
    visit(Phrase{"the dtype of ", names.w, "'s codes"}, p.codes...);
    visit(Phrase{"the form of ", names.w, "'s codes"}, p.form...);
    visit(Phrase{"the number of ", names.w, "'s sorted columns"}, p.places...);
    visit(Phrase{"whether ", names.w, " is separate"}, p.separate...);
    visit(names.w, p.storage...);
    visit(Phrase{"", names.bias, "'s dtype"}, p.bias...);
    visit(Phrase{"the span of ", names.input_scale, ""}, p.input_scales...);
    visit(Phrase{"whether a static ", names.input_scale, " is given"}, p.static_scale...);
    visit("fast_accumulation", p.fast_accumulation...);
    visit(Phrase{"how the tensor cores read ", names.input_scale, ""}, p.input_fit...);
    visit("the dtype that precision allows", p.precision...);
    visit(Phrase{"whether precision allows ", names.w, " to be quantized"}, p.may_quantize...);
    visit(names.fp8_copy, p.fp8_copy...);
    Lora::properties(names.lora.name, visit, p.lora...);
  }
};

}  // namespace moiety::ops
