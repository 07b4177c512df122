// The C ABI's plans: one way to plan and one to run, for every operation.
#include <algorithm>
#include <future>
#include <memory>
#include <span>
#include <thread>

#include "src/api/check.h"
#include "src/api/check_backward.h"
#include "src/api/check_batched.h"
#include "src/api/check_formats.h"
#include "src/api/check_gradients.h"
#include "src/api/check_moe.h"
#include "src/api/devices.h"
#include "src/api/fp8_copy.h"
#include "src/api/guard.h"
#include "src/api/layer.h"
#include "src/api/plan.h"
#include "src/api/plan_cache.h"

namespace moiety::api {
namespace {

// A plan is small, and a server makes one for each number of tokens it meets.
constexpr size_t kCachedPlans = 1024;

std::string text_of(const char* text) { return text == nullptr ? std::string() : text; }

ops::FusedMoe::Options options_of(const moiety_fused_moe_args& args) {
  return {args.max_workspace_bytes, text_of(args.up_tactic), text_of(args.down_tactic),
          read_max_sms(args.max_sms), args.batch_invariant != 0};
}
ops::BatchedMoe::Options options_of(const moiety_batched_moe_args& args) {
  return {read_expected_rows(args.expected_rows), text_of(args.up_tactic), text_of(args.down_tactic),
          read_max_sms(args.max_sms), args.batch_invariant != 0};
}
ops::FusedMoeBackward::Options options_of(const moiety_fused_moe_backward_args& args) {
  return {text_of(args.dglu_tactic), text_of(args.dx_tactic), text_of(args.wgrad_tactic),
          read_max_sms(args.max_sms)};
}
ops::Layer::Options options_of(const moiety_layer_args& args) { return args.layer->options(); }
auto options_of(const auto& args) {
  if constexpr (requires { args.tactic; }) {
    return ops::TacticOptions{text_of(args.tactic), read_max_sms(args.max_sms)};
  } else if constexpr (requires { args.max_sms; }) {
    return ops::CapOption{read_max_sms(args.max_sms)};
  } else {
    return ops::NoOptions{};
  }
}

// The two directions of the swizzle share an argument struct.
template <class Operation, class Args>
Call<Operation> check_as(const Args& args, Phase phase) {
  if constexpr (std::same_as<Args, moiety_swizzle_args>) {
    return check_swizzle<std::same_as<Operation, ops::Swizzle<true>>>(args, phase);
  } else {
    return check(args, phase);
  }
}

template <class Operation>
std::shared_ptr<const Operation> cached_plan(const typename PlanCache<Operation>::Key& key) {
  // Never destroyed: at exit other threads may still be planning, and the driver may be gone.
  static auto& cache = *new PlanCache<Operation>(kCachedPlans);
  return cache.get(key, [&] {
    auto plan = std::make_shared<const Operation>(backend_of(key.problem.device), key.problem, key.options);
    if (plan->workspace_bytes() > ops::kEndlessBytes)
      fail(MOIETY_BAD_VALUE, "the workspace would take over 2^56 bytes; expected fewer or shorter rows");
    return plan;
  });
}

template <class Operation, class Args>
moiety_status make_plan(const Args* given, moiety_plan** plan) {
  return guard(Operation::kName, [&] {
    moiety_plan*& handle = cleared("plan", plan);
    const Args args = whole("args", given);
    handle = new moiety_plan{.shared = cached_plan<Operation>(
                                 {check_as<Operation>(args, Phase::plan()).problem, options_of(args)})};
  });
}

// Kernels stay loaded when their plans leave the cache. A plan waits for its own, so several are made at
// once, from all over the range of token counts. Returns the largest workspace.
size_t prepare(const std::vector<ops::Layer::Problem>& problems, const ops::Layer::Options& options) {
  constexpr size_t kMostThreads = 8;  // each has a few compilations running
  const size_t threads = std::clamp<size_t>(std::thread::hardware_concurrency(), 1, kMostThreads);
  std::vector<std::future<size_t>> runs(threads);
  for (size_t run = 0; run < threads; ++run) {
    runs[run] = std::async(std::launch::async, [&, run] {
      size_t most = 0;
      for (size_t i = problems.size() * run / threads; i < problems.size() * (run + 1) / threads; ++i) {
        most = std::max(most, cached_plan<ops::Layer>({problems[i], options})->workspace_bytes());
      }
      return most;
    });
  }
  size_t most = 0;
  for (std::future<size_t>& run : runs) most = std::max(most, run.get());
  return most;
}

template <class Operation, class Args>
moiety_status run_plan(const moiety_plan* plan, const Args* given, const moiety_launch& launch) {
  return guard(Operation::kName, [&] {
    const ops::Plan& any = *required("plan", plan).shared;
    if (plan->profile != nullptr) plan->profile->refuse_to_run();
    const auto* const operation = dynamic_cast<const Operation*>(&any);
    if (operation == nullptr) {
      fail(MOIETY_BAD_VALUE, "the plan is for ", any.operation(), "; expected one for ", Operation::kName);
    }
    const Call<Operation> call = check_as<Operation>(
        whole("args", given), Phase::run(ops::used_workspace(launch, any.workspace_bytes())));
    ops::require_served(operation->problem(), call.problem);
    operation->run(call.operands, launch);
  });
}

}  // namespace
}  // namespace moiety::api

namespace api = moiety::api;
namespace ops = moiety::ops;

moiety_status moiety_grouped_gemm_plan(const moiety_grouped_gemm_args* args, moiety_plan** plan) {
  return api::make_plan<ops::GroupedGemm>(args, plan);
}

moiety_status moiety_grouped_gemm_run(const moiety_plan* plan, const moiety_grouped_gemm_args* args,
                                      moiety_launch launch) {
  return api::run_plan<ops::GroupedGemm>(plan, args, launch);
}

moiety_status moiety_grouped_dglu_plan(const moiety_grouped_dglu_args* args, moiety_plan** plan) {
  return api::make_plan<ops::GroupedDglu>(args, plan);
}

moiety_status moiety_grouped_dglu_run(const moiety_plan* plan, const moiety_grouped_dglu_args* args,
                                      moiety_launch launch) {
  return api::run_plan<ops::GroupedDglu>(plan, args, launch);
}

moiety_status moiety_grouped_wgrad_plan(const moiety_grouped_wgrad_args* args, moiety_plan** plan) {
  return api::make_plan<ops::GroupedWgrad>(args, plan);
}

moiety_status moiety_grouped_wgrad_run(const moiety_plan* plan, const moiety_grouped_wgrad_args* args,
                                       moiety_launch launch) {
  return api::run_plan<ops::GroupedWgrad>(plan, args, launch);
}

moiety_status moiety_fp8_copy_plan(const moiety_fp8_copy_args* args, moiety_plan** plan) {
  return api::make_plan<ops::Fp8Copy>(args, plan);
}

moiety_status moiety_fp8_copy_run(const moiety_plan* plan, const moiety_fp8_copy_args* args,
                                  moiety_launch launch) {
  return api::run_plan<ops::Fp8Copy>(plan, args, launch);
}

moiety_status moiety_route_plan(const moiety_route_args* args, moiety_plan** plan) {
  return api::make_plan<ops::Route>(args, plan);
}

moiety_status moiety_route_run(const moiety_plan* plan, const moiety_route_args* args, moiety_launch launch) {
  return api::run_plan<ops::Route>(plan, args, launch);
}

moiety_status moiety_fused_moe_plan(const moiety_fused_moe_args* args, moiety_plan** plan) {
  return api::make_plan<ops::FusedMoe>(args, plan);
}

moiety_status moiety_fused_moe_run(const moiety_plan* plan, const moiety_fused_moe_args* args,
                                   moiety_launch launch) {
  return api::run_plan<ops::FusedMoe>(plan, args, launch);
}

moiety_status moiety_batched_moe_plan(const moiety_batched_moe_args* args, moiety_plan** plan) {
  return api::make_plan<ops::BatchedMoe>(args, plan);
}

moiety_status moiety_batched_moe_run(const moiety_plan* plan, const moiety_batched_moe_args* args,
                                     moiety_launch launch) {
  return api::run_plan<ops::BatchedMoe>(plan, args, launch);
}

moiety_status moiety_fused_moe_backward_plan(const moiety_fused_moe_backward_args* args, moiety_plan** plan) {
  return api::make_plan<ops::FusedMoeBackward>(args, plan);
}

moiety_status moiety_fused_moe_backward_run(const moiety_plan* plan,
                                            const moiety_fused_moe_backward_args* args,
                                            moiety_launch launch) {
  return api::run_plan<ops::FusedMoeBackward>(plan, args, launch);
}

moiety_status moiety_route_backward_plan(const moiety_route_backward_args* args, moiety_plan** plan) {
  return api::make_plan<ops::RouteBackward>(args, plan);
}

moiety_status moiety_route_backward_run(const moiety_plan* plan, const moiety_route_backward_args* args,
                                        moiety_launch launch) {
  return api::run_plan<ops::RouteBackward>(plan, args, launch);
}

moiety_status moiety_grouped_sum_plan(const moiety_grouped_sum_args* args, moiety_plan** plan) {
  return api::make_plan<ops::GroupedSum>(args, plan);
}

moiety_status moiety_grouped_sum_run(const moiety_plan* plan, const moiety_grouped_sum_args* args,
                                     moiety_launch launch) {
  return api::run_plan<ops::GroupedSum>(plan, args, launch);
}

moiety_status moiety_permute_plan(const moiety_permute_args* args, moiety_plan** plan) {
  return api::make_plan<ops::Permute>(args, plan);
}

moiety_status moiety_permute_run(const moiety_plan* plan, const moiety_permute_args* args,
                                 moiety_launch launch) {
  return api::run_plan<ops::Permute>(plan, args, launch);
}

moiety_status moiety_combine_plan(const moiety_combine_args* args, moiety_plan** plan) {
  return api::make_plan<ops::Combine>(args, plan);
}

moiety_status moiety_combine_run(const moiety_plan* plan, const moiety_combine_args* args,
                                 moiety_launch launch) {
  return api::run_plan<ops::Combine>(plan, args, launch);
}

moiety_status moiety_dequantize_plan(const moiety_dequantize_args* args, moiety_plan** plan) {
  return api::make_plan<ops::Dequantize>(args, plan);
}

moiety_status moiety_dequantize_run(const moiety_plan* plan, const moiety_dequantize_args* args,
                                    moiety_launch launch) {
  return api::run_plan<ops::Dequantize>(plan, args, launch);
}

moiety_status moiety_swizzle_scales_plan(const moiety_swizzle_args* args, moiety_plan** plan) {
  return api::make_plan<ops::Swizzle<false>>(args, plan);
}

moiety_status moiety_swizzle_scales_run(const moiety_plan* plan, const moiety_swizzle_args* args,
                                        moiety_launch launch) {
  return api::run_plan<ops::Swizzle<false>>(plan, args, launch);
}

moiety_status moiety_unswizzle_scales_plan(const moiety_swizzle_args* args, moiety_plan** plan) {
  return api::make_plan<ops::Swizzle<true>>(args, plan);
}

moiety_status moiety_unswizzle_scales_run(const moiety_plan* plan, const moiety_swizzle_args* args,
                                          moiety_launch launch) {
  return api::run_plan<ops::Swizzle<true>>(plan, args, launch);
}

moiety_status moiety_quantize_mxfp8_plan(const moiety_mxfp8_args* args, moiety_plan** plan) {
  return api::make_plan<ops::QuantizeMxfp8>(args, plan);
}

moiety_status moiety_quantize_mxfp8_run(const moiety_plan* plan, const moiety_mxfp8_args* args,
                                        moiety_launch launch) {
  return api::run_plan<ops::QuantizeMxfp8>(plan, args, launch);
}

moiety_status moiety_layer_plan(const moiety_layer_args* args, moiety_plan** plan) {
  const moiety_status status = api::make_plan<ops::Layer>(args, plan);
  if (status == MOIETY_OK) (*plan)->tokens = args->x->shape[0];
  return status;
}

moiety_status moiety_layer_run(const moiety_plan* plan, const moiety_layer_args* args, moiety_launch launch) {
  return api::run_plan<ops::Layer>(plan, args, launch);
}

moiety_status moiety_layer_prepare(const moiety_layer* layer, int64_t max_tokens, moiety_dtype out_dtype,
                                   moiety_dtype weights_dtype, size_t* workspace_bytes) {
  return api::guard(ops::Layer::kName, [&] {
    const api::BoundLayer& bound = api::required("layer", layer);
    size_t& bytes = api::required("workspace_bytes", workspace_bytes);
    bytes = api::prepare(bound.problems(max_tokens, out_dtype, weights_dtype), bound.options());
  });
}

size_t moiety_plan_workspace_bytes(const moiety_plan* plan) {
  return plan == nullptr ? 0 : plan->shared->workspace_bytes();
}

moiety_status moiety_plan_output(const moiety_plan* plan, int32_t index, moiety_output* output) {
  return api::guard("plan_output", [&] {
    const std::span<const ops::Output> outputs = api::required("plan", plan).shared->outputs();
    if (index < 0 || index >= std::ssize(outputs)) {
      moiety::fail(MOIETY_BAD_VALUE, "index is ", index, "; expected 0 to ", outputs.size() - 1, " for ",
                   plan->shared->operation());
    }
    const auto& [type, shape] = outputs[index];
    api::required("output", output) = {api::public_dtype(type), static_cast<int32_t>(shape.size())};
    std::ranges::copy(shape, output->shape);
    if (plan->tokens && index == 0) output->shape[0] = *plan->tokens;
  });
}

const char* moiety_plan_explain(const moiety_plan* plan) {
  const char* json = nullptr;
  api::guard("plan_explain", [&] { json = api::required("plan", plan).shared->explanation().c_str(); });
  return json;
}

void moiety_plan_destroy(moiety_plan* plan) { delete plan; }
