// The steps of the CUDA back end. Each owns a kernel and knows how to launch it.
#pragma once

#include <memory>
#include <string_view>

#include "src/cuda/device.h"

namespace moiety::cuda {

// Who chose a tactic. A caller gets exactly the one that it names.
enum class Chooser : u8 { cost_model, tuner, caller };

// `tactic` is empty if the cost model is to choose.
std::unique_ptr<GemmStep> make_gemm(const Device& device, const GemmProblem& problem, std::string_view tactic,
                                    Chooser chooser);
std::unique_ptr<WgradStep> make_wgrad(const Device& device, const WgradProblem& problem,
                                      std::string_view tactic, Chooser chooser);
std::unique_ptr<Step<LoraStepParams>> make_lora(const Device& device, const LoraProblem& problem);
std::unique_ptr<Step<RouteParams>> make_route(const Device& device, const RouteProblem& problem);
std::unique_ptr<Step<SmallBatchParams>> make_small_batch(const Device& device,
                                                         const SmallBatchProblem& problem);
std::unique_ptr<Step<SlotLoraParams>> make_slot_lora(const Device& device, const SlotLoraProblem& problem);
std::unique_ptr<GemmStep> make_logits(const Device& device, const LogitsProblem& problem);
std::unique_ptr<Step<SortParams>> make_sort(const Device& device, const SortProblem& problem);
std::unique_ptr<Step<reorder::Params>> make_reorder(const Device& device, const ReorderProblem& problem);
std::unique_ptr<Step<SpreadParams>> make_spread(const Device& device, const SpreadProblem& problem);
std::unique_ptr<Step<recode::Params>> make_recode(const Device& device, const RecodeProblem& problem);
std::unique_ptr<Step<squares::Params>> make_squares(const Device& device, const SquaresProblem& problem);
std::unique_ptr<Step<squares::DgluParams>> make_dglu_squares(const Device& device,
                                                             const DgluSquaresProblem& problem);
std::unique_ptr<Step<FilledRowsParams>> make_filled_rows(const Device& device,
                                                         const FilledRowsProblem& problem);
std::unique_ptr<Step<CombineParams>> make_combine(const Device& device, const CombineProblem& problem);
std::unique_ptr<Step<ColumnSumParams>> make_column_sums(const Device& device,
                                                        const ColumnSumProblem& problem);
std::unique_ptr<Step<RowSumParams>> make_row_sums(const Device& device, const RowSumProblem& problem);
std::unique_ptr<Step<RouteGradientParams>> make_route_gradient(const Device& device,
                                                               const RouteGradientProblem& problem);
std::unique_ptr<Step<dequantize::Params>> make_dequantize(const Device& device,
                                                          const DequantizeStepProblem& problem);
std::unique_ptr<Step<UploadParams>> make_upload(const Device& device, size_t typical_bytes);

}  // namespace moiety::cuda
