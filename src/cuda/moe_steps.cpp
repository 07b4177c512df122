#include <algorithm>
#include <cstring>

#include "kernels/common/steps/moe_launch.h"
#include "src/cuda/plain_step.h"
#include "src/cuda/steps.h"

namespace moiety::cuda {
namespace {

// A row kernel's image has a second entry point, for the launch shapes of an SM cap.
KernelSource under_cap(int max_sms, const Device& device, KernelSource source) {
  if (is_capped(max_sms, device.profile())) source.entry += "_capped";
  return source;
}

class Sort final : public PlainStep<SortParams> {
 public:
  // Plans share a loaded kernel, so it is allowed the shared memory of the largest.
  Sort(const Device& device, const SortProblem& problem)
      : PlainStep(device, sort_source(problem), launch_shape(problem, device.profile()),
                  {most_sort_shared_bytes(problem, device.profile())}),
        problem_(problem) {}

  void run(const SortParams& params, Stream stream) const override {
    SortProblem problem = problem_;
    problem.slots = params.slots.tokens * params.slots.top_k;
    problem.tokens = params.slots.tokens;
    problem.experts = params.slots.experts;
    if (problem.recoding) problem.recoding->rows = params.recoding.rows;
    LaunchShape shape = launch_shape(problem, profile());
    SortArguments arguments{params, SortPass::whole, static_cast<u32>(sorting_blocks(problem, profile())),
                            static_cast<u32>(routing_warps(problem, profile()))};
    if (problem.takes_two_passes() && problem.routes() && params.tickets != nullptr) {
      arguments.pass = SortPass::both;
    } else if (problem.takes_two_passes()) {
      arguments.pass = SortPass::count;
      launch(shape, &arguments, stream);
      arguments.pass = SortPass::place;
      shape.blocks = arguments.blocks;
    }
    launch(shape, &arguments, stream);
  }

 private:
  SortProblem problem_;
};

// Calls with fewer tokens keep the planned launch.
class SmallBatch final : public PlainStep<SmallBatchParams> {
 public:
  SmallBatch(const Device& device, const SmallBatchProblem& problem)
      : PlainStep(device, small_batch_source(problem), launch_shape(problem, device.profile()),
                  {.most_bytes = device.profile().shared_limit(1), .room_for_next_kernel = true}),
        problem_(problem) {}

  StepReport report() const override { return report_of(problem_, profile()); }
  void run(const SmallBatchParams& params, Stream stream) const override {
    launch(planned(), &params, stream);
  }

 private:
  SmallBatchProblem problem_;
};

class SlotLora final : public PlainStep<SlotLoraParams> {
 public:
  // It runs beside the small-batch kernel, and so must divide the SM's memory as that does.
  SlotLora(const Device& device, const SlotLoraProblem& problem)
      : PlainStep(device, slot_lora_source(problem), launch_shape(problem, device.profile()),
                  {.most_bytes = device.profile().shared_limit(1), .room_for_next_kernel = true}) {}

  void run(const SlotLoraParams& params, Stream stream) const override { launch(planned(), &params, stream); }
};

class Logits final : public PlainStep<GemmParams, GemmStep> {
 public:
  // It starts beside the small-batch kernel, and so must divide the SM's memory as that does.
  Logits(const Device& device, const LogitsProblem& problem)
      : PlainStep(device, logits_source(problem), launch_shape(problem, device.profile()),
                  {.most_bytes = device.profile().shared_limit(1), .room_for_next_kernel = true}),
        problem_(problem) {}

  StepReport report() const override { return report_of(problem_, profile()); }
  void run(const GemmParams& params, Stream stream) const override {
    LogitsProblem problem = problem_;
    problem.gemm.rows = params.rows;
    const logits::Arguments arguments{params, logits_tile_experts(problem, profile())};
    launch(launch_shape(problem, profile()), &arguments, stream);
  }

 private:
  LogitsProblem problem_;
};

class Reorder final : public PlainStep<reorder::Params> {
 public:
  // It lies between GEMMs, and so must divide the SM's memory as they do.
  Reorder(const Device& device, const ReorderProblem& problem)
      : PlainStep(device, reorder_source(), launch_shape(problem, device.profile()),
                  {.most_bytes = device.profile().shared_limit(1), .room_for_next_kernel = true}),
        problem_(problem) {}

  void run(const reorder::Params& params, Stream stream) const override {
    ReorderProblem problem = problem_;
    problem.rows = params.groups.rows;
    const reorder::Arguments arguments{params, teams_of(problem, profile())};
    launch(launch_shape(problem, profile()), &arguments, stream);
  }

 private:
  ReorderProblem problem_;
};

template <int kWords>
class Upload final : public PlainStep<UploadParams> {
 public:
  explicit Upload(const Device& device) : PlainStep(device, upload_source(kWords), kUploadShape) {}

  void run(const UploadParams& params, Stream stream) const override {
    const size_t words = params.bytes / sizeof(u32);
    for (size_t first = 0; first < words; first += kWords) {
      UploadArguments<kWords> arguments{static_cast<u32*>(params.to) + first,
                                        static_cast<u32>(std::min<size_t>(words - first, kWords))};
      std::memcpy(arguments.words, static_cast<const u32*>(params.from) + first,
                  arguments.count * sizeof(u32));
      launch(kUploadShape, &arguments, stream);
    }
  }
};

}  // namespace

std::unique_ptr<Step<LoraStepParams>> make_lora(const Device& device, const LoraProblem& problem) {
  return make_sized<LoraStepParams>(device, lora_source(problem), problem,
                                    [](auto& call, const auto& p) { call.rows = p.rows; });
}

std::unique_ptr<Step<RouteParams>> make_route(const Device& device, const RouteProblem& problem) {
  return make_sized<RouteParams>(device, route_source(problem.experts), problem,
                                 [](auto& call, const auto& p) { call.tokens = p.tokens; });
}

std::unique_ptr<Step<SmallBatchParams>> make_small_batch(const Device& device,
                                                         const SmallBatchProblem& problem) {
  return std::make_unique<SmallBatch>(device, problem);
}

std::unique_ptr<Step<SlotLoraParams>> make_slot_lora(const Device& device, const SlotLoraProblem& problem) {
  return std::make_unique<SlotLora>(device, problem);
}

std::unique_ptr<GemmStep> make_logits(const Device& device, const LogitsProblem& problem) {
  return std::make_unique<Logits>(device, problem);
}

std::unique_ptr<Step<SortParams>> make_sort(const Device& device, const SortProblem& problem) {
  return std::make_unique<Sort>(device, problem);
}

std::unique_ptr<Step<reorder::Params>> make_reorder(const Device& device, const ReorderProblem& problem) {
  return std::make_unique<Reorder>(device, problem);
}

std::unique_ptr<Step<SpreadParams>> make_spread(const Device& device, const SpreadProblem& problem) {
  return make_sized<SpreadParams>(device, under_cap(problem.max_sms, device, spread_source(problem.spec)),
                                  problem,
                                  [](auto& call, const auto& p) { call.slots = p.tokens * p.top_k; });
}

std::unique_ptr<Step<recode::Params>> make_recode(const Device& device, const RecodeProblem& problem) {
  return make_sized<recode::Params>(
      device, recode_source(problem.spec), problem,
      [](auto& call, const auto& p) { call.rows = p.rows, call.columns = p.columns; });
}

std::unique_ptr<Step<FilledRowsParams>> make_filled_rows(const Device& device,
                                                         const FilledRowsProblem& problem) {
  return make_sized<FilledRowsParams>(device, filled_rows_source(problem), problem,
                                      [](auto& call, const auto& p) { call.rows = p.groups.rows; });
}

std::unique_ptr<Step<CombineParams>> make_combine(const Device& device, const CombineProblem& problem) {
  return make_sized<CombineParams>(
      device, under_cap(problem.max_sms, device, combine_source(problem.spec)), problem,
      [](auto& call, const auto& p) { call.tokens = p.tokens, call.columns = p.columns; });
}

std::unique_ptr<Step<UploadParams>> make_upload(const Device& device, size_t typical_bytes) {
  if (typical_bytes <= kFewUploadWords * sizeof(u32))
    return std::make_unique<Upload<kFewUploadWords>>(device);
  return std::make_unique<Upload<kMostUploadWords>>(device);
}

}  // namespace moiety::cuda
