#include "src/plan/refusals.h"

#include "kernels/common/tiles/operand_tile.h"
#include "src/support/error.h"

namespace moiety {
namespace {

using operand_tile::kVectorLength;

std::string why_not_quantized(const GemmProblem& problem, const DeviceProfile& device) {
  const GemmSpec& spec = problem.spec;
  if (std::string reason = why_not_arranged(problem); !reason.empty()) return reason;
  if (spec.form.is_packed()) {
    if (is_narrow(spec.input)) return "needs bfloat16 or float16 inputs";
    if (splits_strips(problem, packed::kRows)) return "needs a multiple of 8 gates";
    return {};
  }
  if (!device.has_fp8()) return concat("needs QuantizedWeights on ", device.name, ", which has no FP8");
  if (spec.transposed && is_narrow(spec.input)) return "needs bfloat16 or float16 inputs";
  if (!spec.transposed && (!is_fp8(spec.input) || spec.x_scales > ScaleSpan::block))
    return "needs FP8 inputs, with float32 scales for rows or for blocks of 128";
  if (spec.w_storage != Storage::row_major || problem.stored_columns() % kVectorBytes != 0)
    return "needs contiguous rows of w that start and end on 16-byte boundaries";
  if (operand_tile::has_strip_scales(spec) && splits_strips(problem, kFp8StripRows))
    return "needs a multiple of 16 gates";
  return {};
}

}  // namespace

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

std::string why_not_tensor_cores(const WgradSpec& spec) {
  if (spec.input == DType::fp32) return "needs bfloat16 or float16 inputs";
  if (spec.dy_storage != Storage::row_major || spec.x_storage != Storage::row_major)
    return "needs contiguous rows of dy and x on 16-byte boundaries";
  return {};
}

std::string why_not_block_scaled(const GemmProblem& problem) {
  if (problem.spec.lora.present() && problem.spec.form.scales == DType::e4m3)
    return "takes no adapter beside rows that may have factors, which would scale its product too";
  if (problem.k == 0 || problem.groups == 0) return "needs weights that are not empty";
  if (problem.spec.x_storage != Storage::row_major) return "needs contiguous rows of x on 16-byte boundaries";
  if (splits_strips(problem, packed::kRows)) return "needs a multiple of 8 gates";
  return {};
}

std::string why_not_unscaled(const WgradSpec& spec) {
  return spec.is_quantized() ? "needs dy and x to be widened first, as they are if it is named" : "";
}

bool splits_strips(const GemmProblem& problem, int rows) {
  return is_gated(problem.spec.activation) && !operand_tile::gates_alternate(problem.spec) &&
         problem.columns() % rows != 0;
}

std::string why_not_arranged(const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  if (spec.codes != DType::none && spec.form.arrangement == Arrangement::plain)
    return "needs scales for runs of 16 columns or a multiple, or one act-order for all of an expert's rows";
  if (spec.form.sorted)
    return "needs bfloat16 or float16 inputs, which a pass can put in the weights' act-order";
  return {};
}

bool stores_rounded_vectors(const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  return spec.output != DType::fp32 && !spec.accumulate && spec.preactivation == DType::none &&
         spec.out_storage == Storage::row_major && problem.columns() % kVectorLength == 0;
}

}  // namespace moiety
