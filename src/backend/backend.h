// What a device offers to the operations. An operation is written once, as a sequence of these steps.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/common/formats/dequantize.h"
#include "kernels/common/formats/plain_rows.h"
#include "kernels/common/steps/epilogue.h"
#include "kernels/common/steps/filled_rows.h"
#include "kernels/common/steps/gemm.h"
#include "kernels/common/steps/moe.h"
#include "kernels/common/steps/reorder.h"
#include "kernels/common/steps/route.h"
#include "kernels/common/steps/route_gradient.h"
#include "kernels/common/steps/small_batch.h"
#include "src/plan/problem.h"

namespace moiety {

using Stream = void*;

struct StepReport {
  std::string family;  // of a GPU's kernels, or "cpu"
  std::string tactic;  // empty for a step that has only one way
  int shared_bytes = 0;
  std::vector<TacticReport> tactics;  // every alternative, the chosen one included
  i64 blocks = 0;                     // launched for the planned size; 0 where planning does not tell
  bool tuned = false;                 // the tactic was chosen by measurement
  DType dtype = DType::none;          // of the rows that a GEMM multiplies
};

// Making a step only starts its compilation, so that the steps of one plan compile side by side.
class AnyStep {
 public:
  virtual ~AnyStep() = default;
  // Waits for the kernel and loads it. Call it once, before any run.
  virtual void load() {}
  virtual StepReport report() const = 0;
};

template <class Params>
class Step : public AnyStep {
 public:
  // Thread-safe. Empty work is allowed and launches nothing. On the CPU the work is done on return.
  virtual void run(const Params& params, Stream stream) const = 0;
};

class GemmStep : public Step<GemmParams> {
 public:
  // For a GEMM that may have an adapter. Only one whose spec has reads `lora`.
  virtual void run_adapted(const GemmParams& params, const LoraParams& /*lora*/, Stream stream) const {
    run(params, stream);
  }
  // Whether GemmParams::tile_counter is worth a launch of its own to zero.
  virtual bool wants_tile_counter() const { return false; }
  // The columns of GemmParams::row_sums. A row's sum is theirs, in order.
  virtual i32 row_sum_parts() const { return 0; }
};

class WgradStep : public Step<WgradParams> {
 public:
  virtual size_t scratch_bytes() const { return 0; }
};

// Copies a small host block to the device in stream order. The bytes travel as kernel arguments: the source
// may go as soon as `run` returns, and a captured graph holds its own copy.
struct UploadParams {
  void* to;  // 4-byte aligned
  const void* from;
  size_t bytes;  // a multiple of 4
};

class FormatBackend;
struct DeviceProfile;

class Backend {
 public:
  virtual ~Backend() = default;

  // Such as "NVIDIA H100 80GB HBM3", or "CPU".
  virtual std::string name() const = 0;
  // Null for the CPU.
  virtual const DeviceProfile* card() const { return nullptr; }

  // An empty `tactic` leaves the choice to the back end. An unknown or refused one is MOIETY_BAD_VALUE.
  virtual std::unique_ptr<GemmStep> gemm(const GemmProblem& problem, std::string_view tactic) const = 0;
  virtual std::unique_ptr<WgradStep> wgrad(const WgradProblem& problem, std::string_view tactic) const = 0;
  virtual std::unique_ptr<Step<LoraStepParams>> lora(const LoraProblem& problem) const = 0;
  virtual std::unique_ptr<Step<RouteParams>> route(const RouteProblem& problem) const = 0;
  virtual std::unique_ptr<Step<SortParams>> sort(const SortProblem& problem) const = 0;
  virtual std::unique_ptr<Step<SpreadParams>> spread(const SpreadProblem& problem) const = 0;
  virtual std::unique_ptr<Step<CombineParams>> combine(const CombineProblem& problem) const = 0;
  virtual std::unique_ptr<Step<ColumnSumParams>> column_sums(const ColumnSumProblem& problem) const = 0;
  virtual std::unique_ptr<Step<RowSumParams>> row_sums(const RowSumProblem& problem) const = 0;
  virtual std::unique_ptr<Step<RouteGradientParams>> route_gradient(
      const RouteGradientProblem& problem) const = 0;
  virtual std::unique_ptr<Step<dequantize::Params>> dequantize(
      const DequantizeStepProblem& problem) const = 0;
  // `typical_bytes` sizes the kernel's argument; a run may have any length.
  virtual std::unique_ptr<Step<UploadParams>> upload(size_t typical_bytes) const = 0;

  // Not every back end has the steps for a few tokens. Ask first.
  virtual Verdict judge(const SmallBatchProblem& /*problem*/) const { return {"needs a GPU"}; }
  virtual std::unique_ptr<Step<SmallBatchParams>> small_batch(const SmallBatchProblem& /*problem*/) const {
    return nullptr;
  }
  virtual Verdict judge(const SlotLoraProblem& /*problem*/) const { return {"needs a GPU"}; }
  virtual std::unique_ptr<Step<SlotLoraParams>> slot_lora(const SlotLoraProblem& /*problem*/) const {
    return nullptr;
  }
  virtual Verdict judge(const LogitsProblem& /*problem*/) const { return {"needs a GPU"}; }
  virtual std::unique_ptr<GemmStep> logits(const LogitsProblem& /*problem*/) const { return nullptr; }

  // An empty `tactic` means any.
  virtual bool has_tensor_cores_for(const GemmProblem& /*problem*/, std::string_view /*tactic*/) const {
    return false;
  }
  virtual bool takes_block_scaled(const WgradProblem& /*problem*/, std::string_view /*tactic*/) const {
    return false;
  }
  // One with no tensor cores is only asked to round.
  virtual std::unique_ptr<Step<recode::Params>> recode(const RecodeProblem& problem) const = 0;
  // Or, in this step, to make the scales of FP8 rows float32.
  virtual std::unique_ptr<Step<FilledRowsParams>> filled_rows(const FilledRowsProblem& problem) const = 0;
  // Only one with tensor cores is asked for this.
  virtual std::unique_ptr<Step<reorder::Params>> reorder(const ReorderProblem& /*problem*/) const {
    return nullptr;
  }

  // For 16-bit operands that may be quantized; see plan/fp8.h. The steps are asked only of one with a recipe.
  virtual Fp8Recipe fp8_recipe() const { return Fp8Recipe::none; }
  virtual bool gains(const GemmProblem& /*plain*/, const GemmProblem& /*fp8*/, double /*pass_bytes*/,
                     std::string_view /*tactic*/) const {
    return false;
  }
  virtual bool gains(const WgradProblem& /*plain*/, const WgradProblem& /*fp8*/, double /*pass_bytes*/,
                     std::string_view /*tactic*/) const {
    return false;
  }
  virtual std::unique_ptr<Step<squares::Params>> squares(const SquaresProblem& /*problem*/) const {
    return nullptr;
  }
  virtual std::unique_ptr<Step<squares::DgluParams>> dglu_squares(
      const DgluSquaresProblem& /*problem*/) const {
    return nullptr;
  }

  virtual const FormatBackend& formats() const = 0;
  // That of `formats`, which a profile lacks.
  virtual std::unique_ptr<Step<plain_rows::Params>> plain_rows(const plain_rows::Spec& spec,
                                                               int max_sms) const;

  // Waits for the stream and returns the indices. Returns none while the stream is being captured.
  virtual std::vector<i64> read(const IndexVector& indices, i32 count, Stream stream) const = 0;
};

}  // namespace moiety
