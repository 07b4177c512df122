// The operations on quantized formats. Each is one step, and needs no workspace.
#pragma once

#include "src/backend/format_backend.h"
#include "src/ops/core/plan.h"
#include "src/ops/core/problem.h"
#include "src/ops/inputs/offsets.h"

namespace moiety::ops {

struct NoOptions {
  bool operator==(const NoOptions&) const = default;
};

// `Kind` has the operation's name, its properties, its outputs and the making of its step.
template <class Kind, class Params>
class OneStep final : public Plan {
 public:
  static constexpr const char* kName = Kind::kName;
  using Problem = Kind;
  using Options = NoOptions;
  using Operands = Params;

  OneStep(const Backend& backend, const Problem& problem, Options /*options*/)
      : Plan(kName, backend), problem_(problem), step_(add(Kind::kStep, problem.step(backend))) {
    load(problem.outputs(), 0);
  }

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const {
    if constexpr (requires { operands.offsets; }) {
      if (operands.offsets.data != nullptr)
        check_offsets(backend(), problem_.device, operands.offsets, operands.groups, operands.rows,
                      launch.stream);
    }
    step_->run(operands, launch.stream);
  }

 private:
  Problem problem_;
  const Step<Params>* step_;
};

struct DequantizeProblem {
  static constexpr const char *kName = "dequantize", *kStep = "decode";

  Device device;
  i32 experts, n, k;
  DType output;

  bool operator==(const DequantizeProblem&) const = default;

  static void properties(auto visit, const auto&... p) {
    visit("the device", p.device...);
    visit("the number of experts", p.experts...);
    visit("the number of rows", p.n...);
    visit("the number of columns", p.k...);
    visit("out's dtype", p.output...);
  }

  std::vector<Output> outputs() const { return {{output, {experts, n, k}}}; }
  auto step(const Backend& backend) const { return backend.dequantize({experts, n, k}); }
};

template <bool kInverse>
struct SwizzleProblem {
  static constexpr const char* kName = kInverse ? "unswizzle_scales" : "swizzle_scales";
  static constexpr const char* kStep = kInverse ? "unswizzle" : "swizzle";

  Device device;
  bool columnwise;
  Storage storage;  // of both buffers
  DType output;
  i32 out_bytes;

  bool operator==(const SwizzleProblem&) const = default;

  static void properties(auto visit, const auto&... p) {
    visit("the device", p.device...);
    visit("columnwise", p.columnwise...);
    visit("the layout of scales and out", p.storage...);
    visit("out's dtype", p.output...);
    visit("the length of out", UpTo{p.out_bytes}...);
  }

  std::vector<Output> outputs() const { return {{output, {out_bytes}}}; }
  auto step(const Backend& backend) const {
    return backend.formats().swizzle({kInverse, columnwise, storage == Storage::row_major});
  }
};

struct Mxfp8Problem {
  static constexpr const char *kName = "quantize_mxfp8", *kStep = "quantize";

  Device device;
  DType input;
  bool columnwise, swizzled;
  Storage storage;  // of x and values
  i32 rows, columns, flat_scales;

  bool operator==(const Mxfp8Problem&) const = default;

  static void properties(auto visit, const auto&... p) {
    visit("the device", p.device...);
    visit("x's dtype", p.input...);
    visit("columnwise", p.columnwise...);
    visit("swizzled", p.swizzled...);
    visit("the layout of x and values", p.storage...);
    visit("the number of rows", UpTo{p.rows}...);
    visit("the number of columns", p.columns...);
    visit("the length of scales", UpTo{p.flat_scales}...);
  }

  std::vector<Output> outputs() const {
    const Output plain{DType::uint8, {rows, ceil_div(columns, mxfp8::kMicroBlock)}};
    return {{DType::e4m3, {rows, columns}},
            columnwise || swizzled ? Output{DType::uint8, {flat_scales}} : plain};
  }
  auto step(const Backend& backend) const {
    return backend.formats().mxfp8(
        {input, columnwise, swizzled,
         !columnwise && storage == Storage::row_major && columns % mxfp8::kMicroBlock == 0});
  }
};

using Dequantize = OneStep<DequantizeProblem, dequantize::Params>;
template <bool kInverse>
using Swizzle = OneStep<SwizzleProblem<kInverse>, swizzle::Params>;
using QuantizeMxfp8 = OneStep<Mxfp8Problem, mxfp8::Params>;

}  // namespace moiety::ops
