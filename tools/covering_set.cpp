#include "tools/covering_set.h"

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <utility>

#include "kernels/common/steps/moe_launch.h"
#include "src/plan/families/small_batch.h"
#include "src/plan/logits.h"
#include "src/support/error.h"
#include "tools/covering_blackwell.h"
#include "tools/covering_tactics.h"

namespace moiety::tools {
namespace {

struct Card {
  const char* profile;
  int variants;  // of each tactic: more where the kernels take paths that no other target has
  const char* sibling = nullptr;  // a card whose target differs in little but its name
};

constexpr auto kCards = std::to_array<Card>({{"V100", 2},
                                             {"T4", 2},
                                             {"A100", 2},
                                             {"A10", 1},
                                             {"L40S", 1},
                                             {"H100", 2},
                                             {"B200", 1, "B300"},
                                             {"RTX 5090", 1, "GB10"}});

void add_gemms(std::vector<Job>& jobs, const Card& card, std::map<std::string, size_t>& turn_of_family) {
  const DeviceProfile& device = named_profile(card.profile);
  const std::vector<GemmTactic> listed =
      tactics_of(aligned({.input = fp16, .output = fp16}, Storage::row_major), device);
  for (size_t index = 0; index < listed.size(); ++index) {
    if (listed[index].refused()) continue;
    const TacticReport& report = listed[index].report;
    for (int count = 0; count < card.variants; ++count) {
      auto [name, spec] = kVariants[turn_of_family[report.family]++ % kVariants.size()];
      if (tactics_of(spec, device)[index].refused()) spec.input = fp16;
      if (GemmSpec wide = spec; spec.output == fp32) {  // few families take it
        wide.input = fp32;
        if (!tactics_of(wide, device)[index].refused()) spec = wide;
      }
      const GemmTactic tactic = tactics_of(spec, device)[index];
      if (tactic.refused())
        fail(MOIETY_FAILED, report.name, " refuses '", name, "': it ", tactic.report.refused);
      jobs.push_back(job_of(concat(report.name, ", ", name), tactic, device));
    }
  }
}

// Each card takes the next of each list.
void add_small_batch(std::vector<Job>& jobs, const DeviceProfile& device, size_t turn) {
  constexpr auto kUp = std::to_array<GemmSpec>({up(bf16, Activation::swiglu, GateLayout::gate_up),
                                                up(fp16, Activation::situ, GateLayout::interleaved32, fp32),
                                                up(bf16, Activation::relu2, GateLayout::gate_up, bf16)});
  constexpr auto kDown = std::to_array<GemmSpec>(
      {{.input = fp16, .output = fp32, .bias = fp16}, {.input = bf16, .output = bf16}});
  if (!device.has_async_copy()) return;
  jobs.push_back({"small_batch, up", device.target(), small_batch_source({{kUp[turn % kUp.size()]}})});
  jobs.push_back({"small_batch, down", device.target(), small_batch_source({{kDown[turn % kDown.size()]}})});
}

void add_training(std::vector<Job>& jobs, const DeviceProfile& device, size_t turn) {
  const DType type = device.has_bf16_mma() ? bf16 : fp16;
  const auto variants = training_variants(type);
  for (size_t index = 0; index < tactics_of(variants[0].spec, device).size(); ++index) {
    const auto& [name, spec] = variants[(turn + index + 1) % variants.size()];
    if (const GemmTactic tactic = tactics_of(spec, device)[index]; !tactic.refused())
      jobs.push_back(job_of(concat(tactic.report.name, ", ", name), tactic, device));
  }

  const auto specs = wgrad_specs(type);
  for (size_t index = 0; index < (has_wgmma(device) ? specs.size() : 1); ++index) {
    const WgradSpec& spec = specs[(turn + index) % specs.size()];
    for (const WgradTactic& tactic : tactics_of(sized(spec), device)) {
      if (!tactic.refused()) jobs.push_back(job_of("wgrad, " + tactic.report.name, tactic, device));
    }
  }
  jobs.push_back({"wgrad, segments", device.target(), cuda::wgrad_segments_source(specs[0])});
  jobs.push_back({"wgrad, sum", device.target(), cuda::wgrad_sum_source(specs[turn % specs.size()])});
}

void add_fp8_training(std::vector<Job>& jobs, const DeviceProfile& device,
                      std::span<const squares::Spec> images) {
  for (const squares::Spec& spec : images)
    jobs.push_back({"squares", device.target(), cuda::squares_source(spec)});
  const std::string_view family = has_wgmma(device) ? "wgmma" : "mma";
  for (const WgradSpec& spec : kWgradsInBands) {
    for (const WgradTactic& tactic : tactics_of(sized(spec), device)) {
      if (tactic.report.family == family && (spec.accumulate || tactic.cluster > 1 || family == "mma"))
        jobs.push_back(job_of("wgrad, " + tactic.report.name + ", in bands", tactic, device));
    }
  }
  const auto variants = training_variants(bf16);
  const squares::DgluSpec dglu{!has_wgmma(device),
                               has_wgmma(device) ? squares::Scaling::line : squares::Scaling::absent};
  jobs.push_back({"dglu and squares", device.target(), cuda::dglu_squares_source(variants[0].spec, dglu)});
  for (const auto& [name, variant] : std::span(variants).first(has_wgmma(device) ? 2 : 0)) {
    GemmSpec spec = kFp8Formats[0].in(variant);
    spec.requantizes = !spec.gradient.present;
    spec.bias = none;
    for (const GemmTactic& tactic : tactics_of(spec, device)) {
      if (tactic.report.name == "wgmma_256x128_pair")
        jobs.push_back(job_of(concat(tactic.report.name, ", fp8_block, ", name), tactic, device));
    }
  }
}

void add_small_kernels(std::vector<Job>& jobs, const Target& target, size_t turn) {
  constexpr std::array kTypes = {bf16, fp16, fp32};
  const DType type = kTypes[turn % kTypes.size()];
  const bool even = turn % 2 == 0;
  jobs.push_back({"route", target, cuda::route_source(kWarpSize << turn % 7)});
  jobs.push_back({"route, most experts", target, cuda::route_source(kMaxExperts)});
  jobs.push_back({"sort", target, cuda::sort_source()});
  jobs.push_back({"reorder", target, cuda::reorder_source()});
  jobs.push_back({"spread", target, cuda::spread_source({type, even})});
  jobs.push_back(
      {"combine by vectors", target, cuda::combine_source({type, fp32, type, true, even ? none : fp32})});
  jobs.push_back({"combine by elements", target, cuda::combine_source({type, type, fp32, false})});
  jobs.push_back({"column_sums", target, cuda::column_sums_source({type, even})});
  jobs.push_back({"row_sums", target, cuda::row_sums_source({})});
  jobs.push_back(
      {"row_sums with a dot product", target, cuda::row_sums_source({type, turn < 4 ? type : fp32, !even})});
  jobs.push_back({"route_gradient", target, cuda::route_gradient_source()});
  jobs.push_back({"upload", target, cuda::upload_source(even ? kFewUploadWords : kMostUploadWords)});
}

// Each of the three kernels that recode takes another format.
void add_micro_recodings(std::vector<Job>& jobs, Target target, size_t turn) {
  constexpr auto kRecodings = std::to_array<recode::Spec>({{bf16, e2m1x2, ScaleSpan::micro, true, e4m3},
                                                           {bf16, e2m1x2, ScaleSpan::micro, true, e8m0},
                                                           {fp16, e4m3, ScaleSpan::micro, false, e8m0},
                                                           {e2m1x2, e2m1x2, ScaleSpan::micro, false, e4m3}});
  const auto recoding = [&](size_t place) { return kRecodings[(turn + place) % kRecodings.size()]; };
  jobs.push_back({"recode to microscales", target, cuda::recode_source(recoding(0))});
  jobs.push_back({"recode to microscales and sort", target,
                  cuda::sort_source({.recoding = RecodeProblem{recoding(1)}})});
  jobs.push_back({"batched, recode to microscales", target, cuda::filled_rows_source({recoding(2)})});
}

// Each tactic that the card offers, with the next format and the next variant that it takes. It requantizes
// if it can.
void add_quantized_gemms(std::vector<Job>& jobs, const DeviceProfile& device, std::span<const Format> formats,
                         size_t& turn) {
  const size_t count = tactics_of(formats[0].in(kVariants[0].spec), device).size();
  for (size_t index = 0; index < count; ++index) {
    for (size_t attempt = 0; attempt < formats.size(); ++attempt, ++turn) {
      const Format& format = formats[turn % formats.size()];
      const Variant& variant = kVariants[(turn + turn / formats.size()) % kVariants.size()];
      GemmSpec spec = format.in(variant.spec);
      if (spec.input == bf16 && !device.has_bf16_mma()) spec.input = fp16;
      spec.requantizes = spec.form.is_fp8();
      if (tactics_of(spec, device)[index].refused()) spec.requantizes = false;
      const GemmTactic tactic = tactics_of(spec, device)[index];
      if (tactic.refused()) continue;
      jobs.push_back(
          job_of(concat(tactic.report.name, ", ", format.name, ", ", variant.name), tactic, device));
      ++turn;
      break;
    }
  }
}

// The kernels with the fewest registers to spare: packed weights at a few tokens, and in the widest tile.
void add_decoding(std::vector<Job>& jobs, const DeviceProfile& device) {
  const Format with_zero_points{"uint4 with zero points", bf16, uint4x2, packed_form(fp16, 128, int16)};
  for (const Format& format : {kPackedFormats[0], kPackedFormats[1], with_zero_points}) {
    for (const Variant& variant : std::span(kVariants).first(3)) {
      const GemmSpec spec = format.in(variant.spec);
      const std::string name = concat(", ", format.name, ", ", variant.name);
      jobs.push_back({"small_batch" + name, device.target(), small_batch_source({{spec}})});
      for (const GemmTactic& tactic : tactics_of(spec, device)) {
        const bool is_tight =
            tactic.report.blocks_per_sm > 1 || (spec.gather && tactic.report.name == "wgmma_256x64");
        if (!tactic.refused() && tactic.registers > 0 && is_tight)
          jobs.push_back(job_of(tactic.report.name + name, tactic, device));
      }
    }
  }
  for (const auto& [format, variant] :
       {std::pair{kPackedFormats[0], kVariants[0]}, {kPackedFormats[4], kVariants[1]}}) {
    for (const GemmTactic& tactic : tactics_of(format.in(variant.spec), device)) {
      if (tactic.report.name == "wgmma_256x160")
        jobs.push_back(
            job_of(concat(tactic.report.name, ", ", format.name, ", ", variant.name), tactic, device));
    }
  }
}

// 4-bit weights that are decoded to FP8. The widest tiles have the fewest registers to spare.
void add_fp8_decoding(std::vector<Job>& jobs, const DeviceProfile& device) {
  size_t turn = 0;
  for (const Format& format : kFp8DecodedFormats) {
    const Variant& variant = kVariants[turn++ % 3];
    GemmProblem problem = sized(format.in(variant.spec));
    problem.spec.x_zipped = true;
    problem.k *= 4;  // several chains
    std::vector<GemmTactic> tactics = tactics_of(problem, device);
    std::erase_if(tactics, [](const GemmTactic& tactic) { return tactic.refused(); });
    const GemmTactic& widest = tactics.back();
    jobs.push_back(job_of(concat(widest.report.name, ", ", format.name, ", ", variant.name), widest, device));
  }
  jobs.push_back(
      {"recode to zipped rows and sort", device.target(),
       cuda::sort_source({.recoding = RecodeProblem{{bf16, e4m3, ScaleSpan::row, true, none, false, true}},
                          .router_experts = 256})});
}

// A layer with its router and a shared expert: of the routed experts' format, of 16 bits beside it, or in
// order.
void add_small_block(std::vector<Job>& jobs, const DeviceProfile& device, size_t turn) {
  const auto packed = packed_formats(device);
  const Format formats[] = {packed[0], kFp8Formats[0], {"bf16", bf16}, packed[1], packed[3]};
  const Format& format = formats[turn % std::size(formats)];
  for (const Variant& variant : std::span(kVariants).first(2)) {
    GemmSpec spec = format.in(variant.spec);
    spec.input = bf16, spec.x_scales = ScaleSpan::none;
    SmallBatchProblem problem{.gemm = {.spec = spec, .batch_invariant = turn % 3 == 2 && !spec.form.is_fp8()},
                              .shared = GemmProblem{turn % 2 == 0 ? spec : variant.spec},
                              .router_experts = 512 >> turn % 5};
    if (spec.gather) problem.gate = {bf16, turn % 4 == 3 ? fp32 : bf16, true};
    jobs.push_back({concat("small_batch block, ", format.name, ", ", variant.name), device.target(),
                    small_batch_source(problem)});
  }
}

// Weights with an act-order: the routed experts', the shared one's, or both.
void add_sorted_small_batch(std::vector<Job>& jobs, const DeviceProfile& device, size_t turn) {
  const GemmSpec spec = packed_formats(device)[0].in(kVariants[0].spec);
  SmallBatchProblem problem{.gemm = {spec}, .sorted_up = {turn % 3 != 2, turn % 3 != 0}};
  problem.sorted_down = problem.sorted_up;
  if (problem.sorted_up.shared) problem.shared = GemmProblem{spec};
  jobs.push_back({"small_batch, act-order", device.target(), small_batch_source(problem)});
}

void add_joined_gemms(std::vector<Job>& jobs, const DeviceProfile& device, const Format& format,
                      size_t turn) {
  for (size_t index = 0; index < tactics_of(format.in(kVariants[0].spec), device).size(); ++index) {
    GemmSpec spec = format.in(kVariants[(turn + index) % 2].spec);
    spec.requantizes = spec.form.is_fp8() && spec.gather && has_wgmma(device);
    const GemmTactic tactic = tactics_of(joined(spec), device)[index];
    if (!tactic.refused())
      jobs.push_back(
          job_of(concat(tactic.report.name, ", joined, ", format.name, spec.gather ? ", up" : ", down"),
                 tactic, device));
  }
}

void add_block(std::vector<Job>& jobs, const DeviceProfile& device, size_t turn) {
  const DType type = device.has_bf16_mma() ? bf16 : fp16;
  const SortProblem sort{.router_experts = kWarpSize << turn % 6,
                         .gate = {type, turn % 2 == 0 ? type : fp32, turn % 4 < 3}};
  jobs.push_back({"route and sort", device.target(), cuda::sort_source(sort)});
  if (!device.has_mma()) return;
  const GemmProblem router{
      .spec = {.input = turn % 3 == 0 ? fp32 : type, .bias = turn % 2 == 0 ? type : none},
      .batch_invariant = turn % 3 == 1};
  jobs.push_back({"logits", device.target(), logits_source({router, type})});
  if (device.has_async_copy()) add_small_block(jobs, device, turn);
  if (device.has_async_copy()) add_sorted_small_batch(jobs, device, turn);
  const Format formats[] = {{"fp16", fp16}, kPackedFormats[3], kFp8Formats[0]};
  if (device.architecture <= 90) add_joined_gemms(jobs, device, formats[turn % std::size(formats)], turn);
}

void add_quantized(std::vector<Job>& jobs, const DeviceProfile& device, size_t turn) {
  size_t next = 3 * turn;
  const auto packed = packed_formats(device);
  add_quantized_gemms(jobs, device, packed, next);
  if (device.has_fp8()) add_quantized_gemms(jobs, device, kFp8Formats, next);

  const Format plain{"plain", turn % 2 == 0 ? e2m1x2 : fp32, turn % 4 < 2 ? int4x2 : e4m3};
  const GemmSpec general = plain.in(kVariants[turn % kVariants.size()].spec);
  const GemmTactic last = tactics_of(general, device).back();
  jobs.push_back(job_of(last.report.family + ", plain codes", last, device));
  for (const Format& format : {packed[turn % packed.size()], kFp8Formats[turn % kFp8Formats.size()]}) {
    GemmSpec spec = format.in(kVariants[(turn + int{format.form.is_fp8()}) % 3].spec);
    spec.input = format.form.is_fp8() ? bf16 : spec.input, spec.x_scales = ScaleSpan::none;
    if (device.has_async_copy())
      jobs.push_back({concat("small_batch, ", format.name), device.target(), small_batch_source({{spec}})});
  }
  constexpr auto kRecodings = std::to_array<recode::Spec>({{bf16, e4m3, ScaleSpan::block, true},
                                                           {fp16, e4m3, ScaleSpan::row, false},
                                                           {e5m2, e5m2, ScaleSpan::block, false}});
  if (device.has_fp8()) {
    jobs.push_back(
        {"recode to FP8", device.target(), cuda::recode_source(kRecodings[turn % kRecodings.size()])});
    const RecodeProblem recoding{kRecodings[(turn + 1) % kRecodings.size()]};
    jobs.push_back({"recode and sort", device.target(), cuda::sort_source({.recoding = recoding})});
  }
  if (device.tensor_cores() == TensorCores::fp4) add_micro_recodings(jobs, device.target(), turn);
  const DType rounded = turn % 2 == 0 ? fp16 : fp32;
  jobs.push_back({"round by a static scale", device.target(),
                  cuda::recode_source({rounded, rounded, ScaleSpan::none, turn % 4 < 2})});
  jobs.push_back({"recode to 16 bits", device.target(),
                  cuda::recode_source({turn % 2 == 0 ? e4m3 : e2m1x2, bf16, ScaleSpan::none, turn % 4 < 2})});
  const auto bit = [turn](size_t place) { return (turn >> place & 1) != 0; };
  constexpr auto kPlainRows = std::to_array<plain_rows::Spec>({{e4m3, bf16, true, true},
                                                               {e2m1x2, bf16, false, true},
                                                               {fp16, fp16},
                                                               {e2m1x2, bf16, true},
                                                               {e5m2, bf16}});
  jobs.push_back(
      {"plain rows", device.target(), cuda::plain_rows_source(kPlainRows[turn % kPlainRows.size()])});
  jobs.push_back({"convert", device.target(), cuda::convert_source()});
  jobs.push_back({"transfer", device.target(), cuda::transfer_source()});
  jobs.push_back({"dequantize", device.target(), cuda::dequantize_source()});
  jobs.push_back({"swizzle", device.target(), cuda::swizzle_source({bit(0), bit(1), bit(2)})});
  jobs.push_back({"mxfp8", device.target(),
                  cuda::mxfp8_source({bit(2) ? bf16 : fp32, bit(1), bit(0), !bit(1) && turn != 0})});
}

// Of the older families, only wgmma has other code for an up GEMM that reads counts. Each of its tactics
// takes one format.
void add_batched(std::vector<Job>& jobs, const DeviceProfile& device, size_t turn) {
  constexpr auto kRecodings = std::to_array<recode::Spec>({{bf16, e4m3, ScaleSpan::block, true},
                                                           {e4m3, e4m3, ScaleSpan::block, true},
                                                           {fp16, e4m3, ScaleSpan::row, false},
                                                           {e5m2, bf16, ScaleSpan::none, false},
                                                           {fp32, fp32, ScaleSpan::none, true}});
  recode::Spec recoding = kRecodings[turn % kRecodings.size()];
  if (recoding.quantizes() && !device.has_fp8()) recoding = {e4m3, fp16, ScaleSpan::none, true};
  jobs.push_back({"batched, recode", device.target(), cuda::filled_rows_source({recoding})});
  jobs.push_back({"batched, copy", device.target(), cuda::filled_rows_source()});

  const GemmSpec plain = up_from_counts();
  GemmSpec requantizing = kFp8Formats[0].in(plain);
  requantizing.requantizes = true;
  for (const auto& [name, spec] : {Variant{"bfloat16", plain}, Variant{"fp8_block", requantizing},
                                   Variant{"int4", kPackedFormats[0].in(plain)}}) {
    for (const GemmTactic& tactic : tactics_of(spec, device)) {
      if (!tactic.refused() && tactic.report.family == "wgmma")
        jobs.push_back(job_of(concat("batched, ", tactic.report.name, ", ", name), tactic, device));
    }
  }
}

// Serving several adapters, training, and beside each kind of quantized weights.
std::array<Variant, 5> adapted_variants(const DeviceProfile& device) {
  return {{{"by row, up", adapted(kVariants[0].spec, bf16, false, true)},
           {"gradient", adapted(training_variants(bf16)[0].spec, fp32, false, false)},
           {"pair, int4, keeping",
            adapted(keeping(packed_formats(device)[0].in(kVariants[0].spec)), fp32, true, false)},
           {"by row, pair, int4", adapted(packed_formats(device)[0].in(kVariants[0].spec), bf16, true, true)},
           {"by row, fp8_block, down", adapted(kFp8Formats[0].in(kVariants[1].spec), bf16, false, true)}}};
}

// The sums leave an adapter few registers, so the family's largest tactic takes it.
void add_adapted_gemms(std::vector<Job>& jobs, const DeviceProfile& device, std::string_view family) {
  const auto area = [](const GemmTactic& tactic) { return tactic.tile.max_rows * tactic.tile.columns; };
  for (const auto& [name, spec] : adapted_variants(device)) {
    std::vector<GemmTactic> tactics = list_tactics(sized(spec), device);
    std::erase_if(tactics, [&](const GemmTactic& tactic) {
      return tactic.refused() || tactic.report.family != family;
    });
    if (tactics.empty()) fail(MOIETY_FAILED, family, " has no tactic for '", name, "'");
    const GemmTactic& largest = *std::ranges::max_element(tactics, {}, area);
    jobs.push_back(job_of(concat("adapter, ", largest.report.name, ", ", name), largest, device));
  }
}

void add_lora_steps(std::vector<Job>& jobs, const Target& target, size_t turn) {
  constexpr std::array kTypes = {bf16, fp16, fp32};
  const auto bit = [turn](size_t place) { return (turn >> place & 1) != 0; };
  const auto storage = [](bool aligned) { return aligned ? Storage::row_major : Storage::strided; };
  const DType type = kTypes[(turn + 1) % kTypes.size()];
  const GemmSpec rows{.input = type, .x_storage = storage(turn != 3), .w_storage = storage(bit(0))};
  const GemmSpec spec = adapted(rows, bit(2) ? fp32 : type, bit(1), bit(0));
  jobs.push_back({"adapter, shrink", target, cuda::lora_source({LoraProduct::shrink, spec})});
  jobs.push_back({"adapter's gradient", target, cuda::lora_source({LoraProduct::gradient, spec})});
}

// The adapters of a small batch, and its GEMMs beside them.
void add_slot_lora(std::vector<Job>& jobs, const DeviceProfile& device, size_t turn) {
  if (!device.has_async_copy()) return;
  const GemmSpec up = kVariants[2 * (turn % 2)].spec;
  const LoraSpec whole = adapted(up, turn % 3 == 0 ? fp32 : bf16, false, turn % 2 == 1).lora;
  const LoraSpec gates = adapted(up, whole.factors[0], turn > 4, whole.by_row).lora;
  jobs.push_back(
      {"small_batch, adapters", device.target(), slot_lora_source({up, {gates, gates, whole, whole}})});
  const GemmSpec gemm =
      adapted(packed_formats(device)[turn % 3].in(kVariants[turn % 2].spec), bf16, false, true);
  jobs.push_back({"small_batch beside an adapter", device.target(), small_batch_source({{gemm}})});
}

// The backward pass through quantized weights. Each tactic of the card's first family that takes them gets
// the next format, and either product.
void add_transposed_gemms(std::vector<Job>& jobs, const DeviceProfile& device, size_t turn) {
  const auto packed = packed_formats(device);
  std::vector<Format> formats(packed.begin(), packed.end());
  if (device.has_fp8()) formats.insert(formats.end(), {kFp8Formats[0], kFp8Formats.back()});
  const GemmSpec products[] = {training_variants(bf16)[0].spec, kVariants[1].spec};
  const auto tactics = [&](size_t index) {
    GemmSpec spec = formats[(turn + index) % formats.size()].in(products[(turn + index) % 2]);
    spec.input = spec.output = device.has_bf16_mma() && index % 3 != 1 ? bf16 : fp16;
    if (spec.gradient.present) spec.preactivation = spec.input;
    spec.x_scales = ScaleSpan::none, spec.transposed = true;
    return tactics_of(adapted(spec, fp32, false, false), device);
  };
  for (size_t index = 0; index < tactics(0).size(); ++index) {
    const GemmTactic tactic = tactics(index)[index];
    if (tactic.refused() || has_wgmma(device) != (tactic.report.family == "wgmma")) continue;
    const char* const format = formats[(turn + index) % formats.size()].name;
    jobs.push_back(job_of(concat("transposed, ", tactic.report.name, ", ", format), tactic, device));
  }
}

// The older families' kernels are the same code on both targets, so the sibling takes some of them over.
void share_with(const DeviceProfile& sibling, std::span<Job> jobs) {
  constexpr size_t kOneIn = 5;
  for (size_t index = 0; index < jobs.size(); index += kOneIn) jobs[index].target = sibling.target();
}

}  // namespace

std::vector<Job> covering_set() {
  std::vector<Job> jobs;
  std::map<std::string, size_t> turn_of_family;
  for (size_t turn = 0; turn < kCards.size(); ++turn) {
    const Card& card = kCards[turn];
    const DeviceProfile& device = named_profile(card.profile);
    const size_t first = jobs.size();
    add_gemms(jobs, card, turn_of_family);
    add_small_batch(jobs, device, turn);
    add_training(jobs, device, turn);
    add_quantized(jobs, device, turn);
    add_batched(jobs, device, turn);
    add_block(jobs, device, turn);
    add_small_kernels(jobs, device.target(), turn);
    add_lora_steps(jobs, device.target(), turn);
    add_slot_lora(jobs, device, turn);
    if (card.sibling == nullptr) continue;
    share_with(named_profile(card.sibling), std::span(jobs).subspan(first));
    add_blackwell(jobs, device);
    add_sibling(jobs, named_profile(card.sibling));
  }
  for (const auto& [card, family] : {std::pair{"H100", "wgmma"},
                                     {"L40S", "mma"},
                                     {"V100", "simt"},
                                     {"B200", "tcgen05"},
                                     {"RTX 5090", "scaled_mma"}})
    add_adapted_gemms(jobs, named_profile(card), family);
  for (const auto& [card, turn] :
       {std::pair{"H100", 0}, {"H100", 7}, {"T4", 0}, {"L40S", 1}, {"RTX 5090", 0}})
    add_transposed_gemms(jobs, named_profile(card), turn);
  add_fp8_training(jobs, named_profile("H100"), std::span(kImages).first(4));
  add_fp8_training(jobs, named_profile("L40S"), std::span(kImages).subspan(4, 1));
  add_fp8_training(jobs, named_profile("RTX 5090"), std::span(kImages).subspan(5));
  add_decoding(jobs, named_profile("H100"));
  add_fp8_decoding(jobs, named_profile("H100"));
  for (const size_t turn : {3, 15}) add_small_block(jobs, named_profile("H100"), turn);  // 4 bits beside 16
  return jobs;
}

}  // namespace moiety::tools
