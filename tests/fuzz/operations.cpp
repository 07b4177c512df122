// Plans and runs a drawn call of any operation on the CPU, then offers the plan a call that differs. Or plans
// it, often with huge shapes, for a card that is not there.
#include <array>

#include "src/api/check.h"
#include "src/api/check_backward.h"
#include "src/api/check_batched.h"
#include "src/api/check_formats.h"
#include "src/api/check_gradients.h"
#include "src/api/fp8_copy.h"
#include "src/api/guard.h"
#include "src/api/layer.h"
#include "src/backend/profile_backend.h"
#include "src/plan/profiles.h"
#include "tests/fuzz/support/calls.h"
#include "tests/fuzz/support/harness.h"

namespace moiety::fuzz {
namespace {

template <class Args>
Args sized(Args args, Draw& draw) {
  args.size = draw.rarely() ? draw.one_of<size_t>({0, sizeof args - 1, SIZE_MAX}) : sizeof args;
  return args;
}

template <class Args>
void plan_on_card(const Args& args, const DeviceProfile& card, const std::string& tactic, i32 max_sms) {
  const auto plan = [&]<class Operation>(api::Call<Operation> call) {
    call.problem.device = ops::Device::first_gpu;
    typename Operation::Options options{};
    if constexpr (requires { options.max_sms; }) options.max_sms = api::read_max_sms(max_sms);
    if constexpr (requires { options.tactic; }) options.tactic = tactic;
    if constexpr (std::same_as<Args, moiety_fused_moe_args>) {
      options = {args.max_workspace_bytes, tactic, tactic, options.max_sms, args.batch_invariant != 0};
    }
    if constexpr (std::same_as<Args, moiety_batched_moe_args>) {
      options = {api::read_expected_rows(args.expected_rows), tactic, tactic, options.max_sms,
                 args.batch_invariant != 0};
    }
    if constexpr (requires { args.layer; }) options = args.layer->options();
    const ops::ProfileBackend backend(card);
    const Operation planned(backend, call.problem, options);
    require(planned.explanation().find("\": -") == std::string::npos, "no count is negative",
            planned.explanation());
  };
  if constexpr (!std::same_as<Args, moiety_swizzle_args>)
    accepted(api::guard("plan", [&] { plan(api::check(args, api::Phase::plan())); }));
}

template <class Args>
void run_on_cpu(const moiety_plan* plan, const Args& args, Arguments& held,
                moiety_status (*run)(const moiety_plan*, const Args*, moiety_launch)) {
  constexpr size_t kMostWorkspace = 4 << 20;
  const size_t needed = moiety_plan_workspace_bytes(plan);
  if (!held.tensors.usable() || needed > kMostWorkspace) return;
  const size_t skipped = held.below(3), bytes = held.rarely() ? needed / 2 : needed;
  std::vector<std::byte> workspace(skipped + bytes, held.one_of({std::byte{0x7f}, std::byte{0xff}}));
  const u64 before = held.tensors.digest();
  accepted(run(plan, &args, {nullptr, held.rarely() ? nullptr : workspace.data() + skipped, bytes}));
  require(held.tensors.digest() == before, "a run leaves its inputs alone");
}

template <auto kDraw, auto kPlan, auto kRun>
void try_operation(Draw draw) {
  if (draw.sometimes()) {
    const DeviceProfile& card = named_profiles()[draw.below(std::ssize(named_profiles()))];
    Arguments held(draw.rest(), &card);
    const auto args = kDraw(held);
    const char* const tactic = held.tactic();
    return plan_on_card(args, card, tactic == nullptr ? "" : tactic, held.max_sms());
  }

  const i64 fewer_rows = draw.below(12), changed = draw.below(160), change = draw.byte();
  Arguments held(draw.rest(), nullptr);
  const auto args = sized(kDraw(held), held);
  moiety_plan* plan = nullptr;
  const bool planned = accepted(kPlan(&args, &plan));
  require(planned == (held.keep(plan, moiety_plan_destroy) != nullptr), "only success gives a plan");
  if (!planned) return;
  if (held.rarely()) require(moiety_plan_explain(plan) != nullptr, "a plan explains itself");
  moiety_output output;
  accepted(moiety_plan_output(plan, held.mostly(0), &output));
  run_on_cpu(plan, args, held, kRun);

  std::string bytes(draw.rest());
  if (fewer_rows < 4 && changed < std::ssize(bytes)) bytes[changed] = static_cast<char>(change);
  Arguments other(bytes, nullptr, fewer_rows);
  run_on_cpu(plan, sized(kDraw(other), other), other, kRun);
}

#define OPERATION(name) try_operation<name, moiety_##name##_plan, moiety_##name##_run>

constexpr std::array kOperations{OPERATION(grouped_gemm),   OPERATION(fused_moe),
                                 OPERATION(layer),          OPERATION(fused_moe_backward),
                                 OPERATION(grouped_dglu),   OPERATION(grouped_wgrad),
                                 OPERATION(route),          OPERATION(route_backward),
                                 OPERATION(permute),        OPERATION(combine),
                                 OPERATION(grouped_sum),    OPERATION(dequantize),
                                 OPERATION(swizzle_scales), OPERATION(unswizzle_scales),
                                 OPERATION(quantize_mxfp8), OPERATION(batched_moe),
                                 OPERATION(fp8_copy)};

}  // namespace

void test_one(std::string_view input) {
  Draw draw(input);
  const auto operation = kOperations[draw.below(std::ssize(kOperations))];
  operation(draw);
}

}  // namespace moiety::fuzz
