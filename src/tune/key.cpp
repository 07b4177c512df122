#include "src/tune/key.h"

#include <algorithm>
#include <array>
#include <bit>

#include "src/backend/names.h"
#include "src/plan/standing.h"
#include "src/support/error.h"

namespace moiety::tune {
namespace {

using ops::describe;

// Enough of a digest to tell releases apart.
constexpr size_t kDigestDigits = 16;

std::string one_word(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char character) { return character <= ' ' || character > '~'; }, '_');
  return text;
}

std::string_view word_for(Storage storage) {
  constexpr auto kWords = std::to_array<std::string_view>({"row_major", "column_major", "strided"});
  return kWords.at(static_cast<size_t>(storage));
}

std::string word_if_present(const char* name, DType type) {
  return type == DType::none ? "" : concat(" ", name, "=", describe(type));
}

std::string words_for(const GradientSpec& spec) {
  const auto& [present, activation, layout, beta, keeps_activation, sums_rows] = spec;
  if (!present) return "";
  return concat(" gradient=", describe(activation), " gradient_layout=", describe(layout),
                word_if_present("beta", beta), " keeps_activation=", describe(keeps_activation),
                " sums_rows=", describe(sums_rows));
}

// The structured bindings here and below stop compiling when their struct gains a field.
std::string words_for(const GemmSpec& spec) {
  const auto& [input, output, alpha, bias, row_bias, row_scale, activation, layout, gather, accumulate, x, w,
               out, x_scale, expert_activation, codes, form, x_scales, fast_accumulation, requantizes,
               preactivation, gradient, up_from_counts, joins_shared, lora, transposed, x_zipped] =
      spec;  // only the plain part of a GEMM is tuned
  return concat(
      "input=", describe(input), " output=", describe(output), " alpha=", describe(alpha),
      " bias=", describe(bias), " row_bias=", describe(row_bias), " row_scale=", describe(row_scale),
      " activation=", describe(activation), " layout=", describe(layout), " gather=", describe(gather),
      " accumulate=", describe(accumulate), " x=", word_for(x), " w=", word_for(w), " out=", word_for(out),
      word_if_present("x_scale", x_scale), word_if_present("expert_activation", expert_activation),
      word_if_present("preactivation", preactivation), words_for(gradient),
      up_from_counts ? " up_from_counts=true" : "", word_if_present("codes", codes),
      codes == DType::none
          ? ""
          : concat(" form=", describe(form), " x_scales=", describe(x_scales),
                   " fast_accumulation=", describe(fast_accumulation), " requantizes=", describe(requantizes),
                   transposed ? " transposed=true" : "", x_zipped ? " x_zipped=true" : ""));
}

std::string words_for(const GemmProblem& problem) {
  const auto& [spec, rows, groups, n, k, max_sms, batch_invariant, expected_rows, shared] = problem;
  return concat("max_sms=", max_sms, batch_invariant ? " batch_invariant=true " : " ", words_for(spec));
}

std::string words_for(const WgradProblem& problem) {
  constexpr auto kGathered = std::to_array<std::string_view>({"neither", "dy", "x"});
  const auto& [spec, rows, groups, n, k, max_sms] = problem;
  const auto& [input, output, gathered, accumulate, dy, x, out, x_codes, in_bands] =
      spec;  // quantized ones are not tuned
  return concat("max_sms=", max_sms, " operation=wgrad input=", describe(input), " output=", describe(output),
                " gathered=", kGathered.at(static_cast<size_t>(gathered)),
                " accumulate=", describe(accumulate), " dy=", word_for(dy), " x=", word_for(x),
                " out=", word_for(out));
}

// A winner among other families than a new machine has says nothing of those.
std::string words_for(Work work, const DeviceProfile& device) {
  std::string words;
  for (const Family& family : families()) {
    const bool enabled = standing_of(family, work, device) == Standing::enabled;
    if (enabled == family.unproven && why_unavailable(family, device).empty())
      words += concat(enabled ? " with=" : " without=", family.name);
  }
  return words;
}

}  // namespace

i32 bucket_of(i32 rows) {
  const i64 power = std::bit_ceil(static_cast<u32>(rows));
  const i64 between = power / 4 * 3;
  return static_cast<i32>(std::min<i64>(rows <= between ? between : power, kMaxExtent));
}

std::string key_of(const Problem& problem, const DeviceProfile& device, std::string_view sources) {
  const auto [rows, groups, n, k] = extents_of(problem);
  return concat(
      "device=", one_word(device.name), " architecture=", device.architecture, " sms=", device.sms, " ",
      std::visit([&](const auto& p) { return words_for(p) + words_for(work_of(p), device); }, problem),
      " groups=", groups, " n=", n, " k=", k, " rows=", bucket_of(rows),
      " sources=", sources.substr(0, kDigestDigits));
}

std::string_view without_sources(std::string_view key) { return key.substr(0, key.rfind('=') + 1); }

}  // namespace moiety::tune
