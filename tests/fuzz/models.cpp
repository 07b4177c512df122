// The functions that take sizes and no tensors: a model's plan, and a shard's ranges.
#include "moiety/tools.h"
#include "src/plan/profiles.h"
#include "tests/fuzz/support/arguments.h"
#include "tests/fuzz/support/harness.h"

namespace moiety::fuzz {
namespace {

void plan_model(Arguments& a, const char* device) {
  bool gated = false;
  moiety_model model{.size = sizeof model,
                     .experts = a.mostly(a.experts()),
                     .top_k = a.mostly(a.top_k()),
                     .hidden = a.mostly(a.width()),
                     .intermediate = a.mostly(a.width()),
                     .dtype = a.setting(a.float_type()),
                     .activation = a.activation(gated, true),
                     .column_major = a.sometimes(),
                     .biases = a.flag(),
                     .routing_dtype = a.setting(a.float_type()),
                     .max_sms = a.max_sms(),
                     .weight_on_input = a.sometimes(),
                     .format = a.flag() ? a.format() : nullptr,
                     .fast_accumulation = a.flag()};
  if (a.sometimes()) model.group_size = a.flag() ? a.width() : a.hostile(), model.zero_points = a.flag();
  moiety_plan* plan = nullptr;
  if (!accepted(moiety_model_plan(&model, device, a.mostly(a.rows()), &plan))) return;
  const std::string_view json = moiety_plan_explain(a.keep(plan, moiety_plan_destroy));
  require(json.find("\": -") == std::string_view::npos, "no count is negative", json);
}

void slice(Arguments& a) {
  const i64 total = a.mostly(a.width());
  const moiety_rank rank{a.mostly(a.below(4)), a.mostly(a.experts())};
  const auto require_inside = [](moiety_range range, i64 end) {
    require(0 <= range.first && range.first <= range.end && range.end <= end, "a share lies in the whole");
  };
  if (moiety_range range; accepted(moiety_slice_experts(total, rank, &range))) require_inside(range, total);
  bool gated = false;
  const moiety_activation activation = a.activation(gated, true);
  moiety_width_slice share;
  if (!accepted(moiety_slice_width(total, &activation, rank, a.mostly(a.width()), &share))) return;
  require_inside(share.columns, total);
  for (const moiety_range rows : share.rows) require_inside(rows, gated ? 2 * total : total);
}

}  // namespace

void test_one(std::string_view input) {
  Draw draw(input);
  const DeviceProfile& card = named_profiles()[draw.below(std::ssize(named_profiles()))];
  const char* const device =
      draw.sometimes() ? draw.one_of({"cpu", "cpu", "cuda:", "cuda:-1", ""}) : card.name.c_str();
  Arguments held(draw.rest(), &card);
  plan_model(held, device);
  slice(held);
}

}  // namespace moiety::fuzz
