// The C ABI of tools.h, and all else that compiles ahead of time.
#include "moiety/tools.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <utility>

#include "src/api/check_moe.h"
#include "src/api/devices.h"
#include "src/api/guard.h"
#include "src/api/layer.h"
#include "src/api/model.h"
#include "src/api/plan.h"
#include "src/cpu/tactics.h"
#include "src/cuda/backend.h"
#include "src/ops/layer/training.h"
#include "src/plan/profiles.h"
#include "src/plan/standing.h"
#include "src/support/json.h"

namespace moiety::api {
namespace {

std::shared_ptr<const ops::Plan> plan_layer(const ops::ProfileBackend& backend, const moiety_model& model,
                                            i64 tokens) {
  const ModelArguments arguments(model, Device::first_gpu, backend.profile().tensor_cores(), tokens,
                                 "tokens");
  return std::make_shared<const ops::FusedMoe>(
      backend, check(arguments.get(), Phase::plan()).problem,
      ops::FusedMoe::Options{.max_sms = read_max_sms(model.max_sms)});
}

// Either adapter may be left out, or both.
void add_with_fewer_adapters(std::vector<ops::Layer::Problem>& problems) {
  for (const auto projection : {&ops::FeedForward::up, &ops::FeedForward::down}) {
    for (ops::Layer::Problem problem : std::vector(problems)) {
      ops::Lora& lora = (problem.block.experts.*projection).lora;
      if (std::exchange(lora, {}).present()) problems.push_back(problem);
    }
  }
}

// All of a family's tactics are compiled, so a few batches stand for the rest: those of 1, 8, 64 and so on,
// and the largest.
std::vector<cuda::PlanMaker> training_plans(const std::vector<ops::Layer::Problem>& problems,
                                            const ops::Layer::Options& options) {
  const auto tokens_of = [](const ops::Layer::Problem& problem) {
    return static_cast<u32>(problem.block.tokens);
  };
  const u32 most = tokens_of(std::ranges::max(problems, {}, tokens_of));
  std::vector<cuda::PlanMaker> plans;
  for (const ops::Layer::Problem& problem : problems) {
    const u32 tokens = tokens_of(problem);
    if (tokens == most || (std::has_single_bit(tokens) && std::countr_zero(tokens) % 3 == 0))
      plans.emplace_back([=](const Backend& backend) { ops::plan_training(backend, problem, options); });
  }
  return plans;
}

// A layer that is given its ids and has no shared expert is `fused_moe`.
std::vector<cuda::PlanMaker> plans_of_every_batch(const DeviceProfile& card, const moiety_model& model,
                                                  i64 max_tokens) {
  if (max_tokens < 1) fail(MOIETY_BAD_VALUE, "max_tokens is ", max_tokens, "; expected 1 or more");
  const ModelArguments arguments(model, Device::first_gpu, card.tensor_cores(), max_tokens, "max_tokens");
  std::vector<ops::Layer::Problem> problems;
  std::vector configs{arguments.layer()};
  for (moiety_layer_config config : arguments.layers_with_shared()) {
    configs.push_back(config);
    config.shared.gate = nullptr;
    configs.push_back(config);
  }
  for (moiety_layer_config& config : configs) {
    for (const i64 rank : {0, 1}) {  // only the first adds bias2
      config.tensor_parallel = {rank, 2};
      const BoundLayer layer(config);
      for (const DType weights : {DType::bf16, DType::fp16, DType::fp32}) {
        for (const ops::Layer::Problem& problem : layer.problems(max_tokens, {}, public_dtype(weights))) {
          if (std::ranges::find(problems, problem) == problems.end()) problems.push_back(problem);
        }
      }
    }
  }
  add_with_fewer_adapters(problems);
  const ops::Layer::Options options{.max_sms = read_max_sms(model.max_sms)};
  std::vector<cuda::PlanMaker> plans;
  if (model.backward != 0) plans = training_plans(problems, options);
  const auto add = [&](const ops::Layer::Problem& problem) {
    plans.emplace_back([=](const Backend& backend) { const ops::Layer planned(backend, problem, options); });
  };
  for (ops::Layer::Problem& problem : problems) {
    add(problem);
    if (!is_fp8(problem.block.experts.up.codes)) continue;
    for (const bool has_hidden_scale : {true, false}) {
      for (ops::FeedForward* experts : {&problem.block.experts, &problem.block.shared}) {
        experts->up.static_scale = is_fp8(experts->up.codes);
        experts->down.static_scale = is_fp8(experts->down.codes) && has_hidden_scale;
      }
      add(problem);
    }
  }
  return plans;
}

int gpu_index(const char* device) {
  const std::optional<Device> present = parse_device(&required("device", device));
  if (!present || present == Device::cpu) fail(MOIETY_BAD_VALUE, "device is '", device, "'; expected cuda:N");
  return static_cast<int>(*present);
}

std::vector<tune::Speedup> read_speedups(const moiety_speedup* speedups, size_t count) {
  std::vector<tune::Speedup> checked;
  for (size_t index = 0; index < count; ++index) {
    const auto [work, ratio] = (&required("speedups", speedups))[index];
    const auto* const found =
        std::ranges::find(kWorkNames, std::string_view(&required("a speedup's work", work)));
    if (found == kWorkNames.end())
      fail(MOIETY_BAD_VALUE, "a speedup's work is '", work, "'; expected ", alternatives(kWorkNames));
    if (!std::isfinite(ratio) || ratio <= 0)
      fail(MOIETY_BAD_VALUE, "a speedup's ratio is ", ratio, "; expected a positive number");
    checked.push_back({kWorks.at(found - kWorkNames.begin()), ratio});
  }
  return checked;
}

std::string doctor_json() {
  const cuda::Diagnosis found = cuda::diagnose();
  const auto tactic_json = [](const cpu::Tactic& tactic) {
    return json::object(
        {{"name", json::string(tactic.name)}, {"refused", json::string_or_null(tactic.refused)}});
  };
  const std::string cpu_tactics = json::array(cpu::tactics_for({.input = DType::bf16}), tactic_json);
  return json::object({{"version", json::string(moiety_version())},
                       {"cuda", json::boolean(found.built)},
                       {"driver", found.driver},
                       {"gpus", found.gpus},
                       {"nvrtc", found.nvrtc},
                       {"cache", found.cache},
                       {"bundles", found.bundles},
                       {"cpu", json::object({{"tactics", cpu_tactics}})}});
}

}  // namespace
}  // namespace moiety::api

namespace api = moiety::api;

moiety_status moiety_model_plan(const moiety_model* model, const char* device, int64_t tokens,
                                moiety_plan** plan) {
  std::optional<api::ModelArguments> real;
  const moiety_status status = api::guard("model_plan", [&] {
    moiety_plan*& handle = api::cleared("plan", plan);
    const moiety_model checked = api::whole("model", model);
    if (const auto present = api::parse_device(&api::required("device", device))) {
      real.emplace(checked, *present, api::backend_of(*present).formats().tensor_cores(), tokens, "tokens");
      return;
    }
    auto backend = std::make_unique<const moiety::ops::ProfileBackend>(
        moiety::with_chosen_families(moiety::named_profile(device)));
    auto described = api::plan_layer(*backend, checked, tokens);
    handle = new moiety_plan{std::move(backend), std::move(described)};
  });
  return real ? moiety_fused_moe_plan(&real->get(), plan) : status;
}

moiety_status moiety_profiles(const char** json) {
  return api::guard("profiles", [&] {
    static const std::string text = moiety::json::array(moiety::named_profiles(), moiety::profile_json);
    api::required("json", json) = text.c_str();
  });
}

moiety_status moiety_doctor(const char** json) {
  return api::guard("doctor", [&] {
    thread_local std::string text;
    const char*& result = api::required("json", json);
    text = api::doctor_json();
    result = text.c_str();
  });
}

moiety_status moiety_time_family(const moiety_model* model, const char* device, int64_t tokens,
                                 const char* family, const char** json) {
  return api::guard("time_family", [&] {
    thread_local std::string text;
    const char*& result = api::required("json", json);
    const moiety_model checked = api::whole("model", model);
    if (tokens < 1) moiety::fail(MOIETY_BAD_VALUE, "tokens is ", tokens, "; expected 1 or more");
    text = moiety::cuda::time_family(api::gpu_index(device), &api::required("family", family),
                                     [&](const auto& backend) { api::plan_layer(backend, checked, tokens); });
    result = text.c_str();
  });
}

moiety_status moiety_judge_family(const char* device, const char* family, int32_t passed,
                                  const moiety_speedup* speedups, size_t count) {
  return api::guard("judge_family", [&] {
    moiety::cuda::judge_family(api::gpu_index(device), &api::required("family", family), passed != 0,
                               api::read_speedups(speedups, count));
  });
}

moiety_status moiety_warm(const moiety_model* model, const char* device, int64_t max_tokens, const char* path,
                          moiety_progress progress) {
  return api::guard("warm", [&] {
    const moiety_model checked = api::whole("model", model);
    const moiety::cuda::Warming warming{
        [&](const auto& card) { return api::plans_of_every_batch(card, checked, max_tokens); },
        &api::required("path", path),
        [&](int64_t done, int64_t total) {
          if (progress.report != nullptr && progress.report(progress.context, done, total) != 0)
            moiety::fail(MOIETY_FAILED, "cancelled; the bundle is as it was");
        }};
    const auto present = api::parse_device(&api::required("device", device));
    if (present == api::Device::cpu) {
      moiety::fail(MOIETY_BAD_VALUE,
                   "device is 'cpu', which compiles nothing; expected cuda:N or a profile's name");
    }
    present ? moiety::cuda::warm(static_cast<int>(*present), warming)
            : moiety::cuda::warm(moiety::named_profile(device), warming);
  });
}

moiety_status moiety_layer_prepare_backward(const moiety_layer* layer, int64_t max_tokens,
                                            moiety_dtype weights_dtype) {
  return api::guard(moiety::ops::Layer::kName, [&] {
    const api::BoundLayer& bound = api::required("layer", layer);
    const auto problems = bound.problems(max_tokens, {}, weights_dtype);
    const api::Device device = problems.front().device;
    if (device == api::Device::cpu) return;
    moiety::cuda::precompile(static_cast<int>(device), [&](const auto& /*card*/) {
      return api::training_plans(problems, bound.options());
    });
  });
}

moiety_status moiety_add_bundle(const char* path) {
  return api::guard("add_bundle", [&] { moiety::cuda::add_bundle(&api::required("path", path)); });
}
