#include "src/plan/refusals.h"

#include "src/support/error.h"

namespace moiety {
namespace {

using operand_tile::kVectorLength;

constexpr const char* kCannotRequantize = "cannot quantize its output; naming it adds a pass that does";

std::string why_not_quantized(const GemmProblem& problem, const DeviceProfile& device) {
  const GemmSpec& spec = problem.spec;
  if (std::string reason = why_not_arranged(problem); !reason.empty()) return reason;
  if (spec.form.is_packed()) {
    if (is_narrow(spec.input)) return "needs bfloat16 or float16 inputs";
    if (splits_strips(problem, packed::kRows)) return "needs a multiple of 8 gates";
    return {};
  }
  if (!device.has_fp8()) return concat("needs QuantizedWeights on ", device.name, ", which has no FP8");
  if (!is_fp8(spec.input) || spec.x_scales > ScaleSpan::block)
    return "needs FP8 inputs, with float32 scales for rows or for blocks of 128";
  if (spec.w_storage != Storage::row_major || problem.k % kVectorBytes != 0)
    return "needs contiguous rows of w that start and end on 16-byte boundaries";
  if (operand_tile::has_strip_scales(spec) && splits_strips(problem, kFp8StripRows))
    return "needs a multiple of 16 gates";
  return {};
}

// What both tensor-core families need of their operands.
std::string why_not_tensor_cores(const GemmProblem& problem, const DeviceProfile& device) {
  const GemmSpec& spec = problem.spec;
  if (spec.codes != DType::none) {
    if (std::string reason = why_not_quantized(problem, device); !reason.empty()) return reason;
  }
  if (spec.input == DType::fp32) return "needs bfloat16 or float16 inputs";
  if (problem.k == 0 || problem.groups == 0) return "needs weights that are not empty";
  if (spec.x_storage != Storage::row_major) return "needs contiguous rows of x on 16-byte boundaries";
  if (spec.w_storage == Storage::strided)
    return "needs contiguous rows or columns of w on 16-byte boundaries";
  if (spec.w_storage == Storage::column_major && splits_strips(problem, kVectorLength)) {
    return "needs the gate and up parts of column-major w to start on 16-byte boundaries";
  }
  return {};
}

}  // namespace

bool splits_strips(const GemmProblem& problem, int rows) {
  return is_gated(problem.spec.activation) && !operand_tile::gates_alternate(problem.spec) &&
         problem.columns() % rows != 0;
}

std::string why_no_wgmma(const DeviceProfile& device) {
  return device.has_wgmma() ? "" : concat("needs compute capability 9.0; ", device.name, " has no wgmma");
}

std::string why_no_mma(DType input, const DeviceProfile& device) {
  if (!device.has_mma()) return concat("needs compute capability 7.5 or later; ", device.name, " is older");
  if (input == DType::bf16 && !device.has_bf16_mma()) {
    return concat("needs float16 inputs on ", device.name,
                  ", whose tensor cores have no bfloat16; that takes the slower simt family");
  }
  return {};
}

std::string why_not_arranged(const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  if (spec.codes != DType::none && spec.form.arrangement == Arrangement::plain)
    return "needs finite scales for runs of 16 columns or a multiple, with no act-order";
  return {};
}

std::string why_not(const wgmma::Tactic& kernel, const GemmProblem& problem, const DeviceProfile& device) {
  if (std::string reason = why_no_wgmma(device); !reason.empty()) return reason;
  if (std::string reason = why_not_tensor_cores(problem, device); !reason.empty()) return reason;
  if (kernel.splits_k && problem.batch_invariant) return "is not batch-invariant";
  if (problem.spec.gather && problem.k % kVectorLength != 0)
    return "gathers only rows that are a multiple of 16 bytes";
  if (kernel.max_tokens > 160 && problem.spec.preactivation != DType::none)
    return "takes no preactivation, for want of registers";
  if (kernel.max_tokens > 128) {  // the sums then leave few registers
    if (operand_tile::promotes(problem.spec)) return "needs fast accumulation";
    if (problem.spec.form.zeros != DType::none) return "takes no zeros or zero points";
  }
  if (problem.spec.requantizes &&
      (kernel.consumers != 2 || !problem.spec.form.is_fp8() || !is_gated(problem.spec.activation) ||
       problem.columns() % kVectorBytes != 0))
    return kCannotRequantize;
  return {};
}

std::string why_not(const mma::Tactic& kernel, const GemmProblem& problem, const DeviceProfile& device) {
  if (std::string reason = why_no_mma(problem.spec.input, device); !reason.empty()) return reason;
  if (problem.spec.requantizes) return kCannotRequantize;
  if (const WeightForm& form = problem.spec.form; form.is_packed()) {
    const bool adds_zeros = form.zeros != DType::none && form.zeros != DType::int16;
    const bool holds_bytes = !device.has_async_copy() && !is_paired(problem.spec.codes);
    if (kernel.max_tokens > (holds_bytes ? 32 : 64) && (holds_bytes || adds_zeros))
      return "needs more registers for this format than there are";
  }
  if (problem.spec.codes != DType::none && problem.k % kVectorLength != 0)
    return "needs rows of x that are a multiple of 16 bytes";
  return why_not_tensor_cores(problem, device);
}

std::string why_not(const simt::Tactic& /*kernel*/, const GemmProblem& problem,
                    const DeviceProfile& /*device*/) {
  return problem.spec.requantizes ? kCannotRequantize : "";
}

}  // namespace moiety
