#include "src/cuda/backend.h"

#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "src/cuda/embedded.h"
#include "src/cuda/formats.h"
#include "src/cuda/gpu_bench.h"
#include "src/cuda/steps.h"
#include "src/plan/families/small_batch.h"
#include "src/plan/fp8.h"
#include "src/plan/logits.h"
#include "src/plan/planner.h"
#include "src/plan/wgrad.h"
#include "src/tune/tuner.h"

namespace moiety::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : device_(index) {}

  const Device& device() const { return device_; }

  std::string name() const override { return device_.profile().name; }
  const DeviceProfile* card() const override { return &device_.profile(); }

  std::unique_ptr<GemmStep> gemm(const GemmProblem& problem, std::string_view tactic) const override {
    const auto [name, chooser] = settle(problem.plain_part(), tactic);
    if (chooser == Chooser::tuner && problem != problem.plain_part() && !has_tensor_cores_for(problem, name))
      return make_gemm(device_, problem, {}, Chooser::cost_model);
    return make_gemm(device_, problem, name, chooser);
  }
  std::unique_ptr<WgradStep> wgrad(const WgradProblem& problem, std::string_view tactic) const override {
    const auto [name, chooser] = settle(problem, tactic);
    return make_wgrad(device_, problem, name, chooser);
  }
  std::unique_ptr<Step<LoraStepParams>> lora(const LoraProblem& problem) const override {
    return make_lora(device_, problem);
  }
  std::unique_ptr<Step<RouteParams>> route(const RouteProblem& problem) const override {
    return make_route(device_, problem);
  }
  std::unique_ptr<Step<SortParams>> sort(const SortProblem& problem) const override {
    return make_sort(device_, problem);
  }
  std::unique_ptr<Step<reorder::Params>> reorder(const ReorderProblem& problem) const override {
    return make_reorder(device_, problem);
  }
  std::unique_ptr<Step<SpreadParams>> spread(const SpreadProblem& problem) const override {
    return make_spread(device_, problem);
  }
  std::unique_ptr<Step<CombineParams>> combine(const CombineProblem& problem) const override {
    return make_combine(device_, problem);
  }
  std::unique_ptr<Step<ColumnSumParams>> column_sums(const ColumnSumProblem& problem) const override {
    return make_column_sums(device_, problem);
  }
  std::unique_ptr<Step<RowSumParams>> row_sums(const RowSumProblem& problem) const override {
    return make_row_sums(device_, problem);
  }
  std::unique_ptr<Step<RouteGradientParams>> route_gradient(
      const RouteGradientProblem& problem) const override {
    return make_route_gradient(device_, problem);
  }
  std::unique_ptr<Step<dequantize::Params>> dequantize(const DequantizeStepProblem& problem) const override {
    return make_dequantize(device_, problem);
  }
  std::unique_ptr<Step<UploadParams>> upload(size_t typical_bytes) const override {
    return make_upload(device_, typical_bytes);
  }

  Verdict judge(const SmallBatchProblem& problem) const override {
    return moiety::judge(problem, device_.profile());
  }
  std::unique_ptr<Step<SmallBatchParams>> small_batch(const SmallBatchProblem& problem) const override {
    return make_small_batch(device_, problem);
  }
  Verdict judge(const SlotLoraProblem& problem) const override {
    return moiety::judge(problem, device_.profile());
  }
  std::unique_ptr<Step<SlotLoraParams>> slot_lora(const SlotLoraProblem& problem) const override {
    return make_slot_lora(device_, problem);
  }
  Verdict judge(const LogitsProblem& problem) const override {
    return moiety::judge(problem, device_.profile());
  }
  std::unique_ptr<GemmStep> logits(const LogitsProblem& problem) const override {
    return make_logits(device_, problem);
  }

  bool takes_block_scaled(const WgradProblem& problem, std::string_view tactic) const override {
    return has_tactic_for(problem, device_.profile(), tactic);
  }
  bool has_tensor_cores_for(const GemmProblem& problem, std::string_view tactic) const override {
    return moiety::has_tensor_cores_for(problem, device_.profile(), tactic);
  }
  std::unique_ptr<Step<recode::Params>> recode(const RecodeProblem& problem) const override {
    return make_recode(device_, problem);
  }
  std::unique_ptr<Step<FilledRowsParams>> filled_rows(const FilledRowsProblem& problem) const override {
    return make_filled_rows(device_, problem);
  }

  Fp8Recipe fp8_recipe() const override { return fp8_recipe_; }
  bool gains(const GemmProblem& plain, const GemmProblem& fp8, double pass_bytes,
             std::string_view tactic) const override {
    return moiety::gains(plain, fp8, pass_bytes, device_.profile(), tactic);
  }
  bool gains(const WgradProblem& plain, const WgradProblem& fp8, double pass_bytes,
             std::string_view tactic) const override {
    return moiety::gains(plain, fp8, pass_bytes, device_.profile(), tactic);
  }
  std::unique_ptr<Step<squares::Params>> squares(const SquaresProblem& problem) const override {
    return make_squares(device_, problem);
  }
  std::unique_ptr<Step<squares::DgluParams>> dglu_squares(const DgluSquaresProblem& problem) const override {
    return make_dglu_squares(device_, problem);
  }

  const FormatBackend& formats() const override { return formats_; }

  std::vector<i64> read(const IndexVector& indices, i32 count, Stream stream) const override {
    const Device::Scope scope(device_);
    auto* const queue = static_cast<CUstream>(stream);
    CUstreamCaptureStatus capture{};
    check(driver().cuStreamIsCapturing(queue, &capture), "query the stream");
    if (count == 0 || capture != CU_STREAM_CAPTURE_STATUS_NONE) return {};

    // The whole span comes over, whatever the stride.
    const i64 bytes = bytes_of(indices.type);
    const i64 last = (count - 1) * indices.stride;
    const i64 lowest = std::min(last, i64{0});
    std::vector<i64> span(std::abs(last) + 1);
    check(
        driver().cuMemcpyDtoHAsync(span.data(), reinterpret_cast<CUdeviceptr>(indices.data) + lowest * bytes,
                                   span.size() * bytes, queue),
        "read from the GPU");
    check(driver().cuStreamSynchronize(queue), "wait for the stream");
    std::vector<i64> values(count);
    for (i32 i = 0; i < count; ++i)
      values[i] = load_integer(indices.type, span.data(), i * indices.stride - lowest);
    return values;
  }

 private:
  // With no tactic named the tuner is asked first, and may measure.
  std::pair<std::string, Chooser> settle(const tune::Problem& problem, std::string_view tactic) const {
    if (!tactic.empty()) return {std::string(tactic), Chooser::caller};
    const std::string winner = tune::tuner().tactic_for(
        problem, {device_.profile(), embedded_digest(), [&] { return make_gpu_bench(device_); }});
    return {winner, winner.empty() ? Chooser::cost_model : Chooser::tuner};
  }

  Device device_;
  CudaFormats formats_{device_};
  Fp8Recipe fp8_recipe_ = fp8_recipe_of(device_.profile());
};

const CudaBackend& backend_at(int index) {
  // Never destroyed: cached plans refer to their device until the process ends.
  static auto& backends = *new std::map<int, CudaBackend>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return backends.try_emplace(index, index).first->second;
}

}  // namespace

const Backend& backend(int index) { return backend_at(index); }
const Device& device_at(int index) { return backend_at(index).device(); }

}  // namespace moiety::cuda
