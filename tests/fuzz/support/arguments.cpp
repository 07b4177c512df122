#include "tests/fuzz/support/arguments.h"

#include <algorithm>

#include "src/api/quantized.h"
#include "src/api/tensor.h"
#include "src/formats/arrange.h"
#include "src/formats/quantize.h"
#include "tests/fuzz/support/harness.h"

namespace moiety::fuzz {

using enum DType;

i64 Arguments::width() {
  if (huge()) return large();
  return sometimes() ? one_of<i64>({64, 128, 96, 127, 129, 136, 256, 260, 530}) : (8 + below(41)) % 41;
}

i64 Arguments::rows() {
  const i64 rows = huge()        ? large()
                   : sometimes() ? one_of<i64>({16, 33, 65, 129, 300})
                                 : (4 + below(10)) % 10;
  return greater<i64>(rows - fewer_rows_, 0);
}

i64 Arguments::experts() { return huge() ? large() : one_of<i64>({2, 1, 3, 4, 2, 3, 8, 0, 5, 33}); }

i64 Arguments::top_k() { return rarely() ? one_of<i64>({0, kMaxTopK, kMaxTopK + 1, 1 << 20}) : 1 + below(3); }

moiety_dtype Arguments::setting(DType type) {
  if (!sometimes()) return {};
  return api::public_dtype(rarely() ? static_cast<DType>(below(15)) : type);
}

const char* Arguments::tactic() {
  if (rarely()) return one_of({"", "none", "cpu_amx", "cpu_avx512_bf16", "small_batch", "simt_128x16"});
  if (card_ == nullptr) return one_of<const char*>({nullptr, nullptr, "cpu_generic", "cpu_avx2"});
  if (byte() < 224) return nullptr;
  return one_of({"small_batch", "simt_128x64", "mma_128x32", "wgmma_128x64", "wgmma_256x160_pair"});
}

const char* Arguments::format() {
  if (rarely()) return one_of<const char*>({nullptr, "", "int3"});
  return one_of({"int8", "int4", "fp8", "fp8_channel", "fp8_block", "mxfp8", "mxfp4", "nvfp4"});
}

size_t Arguments::max_workspace_bytes() {
  return static_cast<size_t>(mostly<i64>(sometimes() ? i64{4096} << below(card_ != nullptr ? 30 : 6) : 0));
}

moiety_activation Arguments::activation(bool& gated, bool gated_by_default) {
  moiety_activation drawn{.kind = mostly(static_cast<i32>(below(MOIETY_REGLU + 1)))};
  gated = drawn.kind == MOIETY_ACTIVATION_DEFAULT ? gated_by_default : drawn.kind >= MOIETY_SWIGLU;
  drawn.layout = mostly(gated ? static_cast<i32>(below(MOIETY_INTERLEAVED32 + 1)) : 0);
  for (moiety_optional_float* parameter : {&drawn.alpha, &drawn.beta, &drawn.limit}) {
    if (drawn.kind == MOIETY_SWIGLU ? sometimes() : byte() == 255) *parameter = {1, real()};
  }
  return drawn;
}

moiety_router Arguments::router(i64 experts) {
  const i64 groups = sometimes() ? one_of<i64>({2, 4, experts}) : 0;
  return {.top_k = mostly(lesser(top_k(), experts)),
          .score = mostly(static_cast<i32>(below(3))),
          .unnormalized = flag(),
          .groups = mostly(groups),
          .top_groups = mostly(below(groups + 1)),
          .scale = {sometimes(), real()}};
}

const moiety_tensor* Arguments::optional_scalars(i64 experts) {
  if (!sometimes()) return nullptr;
  return floats(one_of<Sizes>({{}, {1}, {experts}, {experts, 1}, {1, 2, experts / 2}}));
}

const moiety_tensor* Arguments::indices(const Sizes& shape, i64 end) {
  const i64 step = byte(), every = sometimes() ? 1 + below(5) : 0, odd = hostile();
  return tensors.input(index_type(), shape, [=](i64 index) {
    return every > 0 && index % every == 0 ? odd : index * step / 3 % greater<i64>(end, 1);
  });
}

const moiety_tensor* Arguments::offsets(i64 groups, i64 rows) {
  const i64 used = sometimes() ? below(rows + 1) : rows, skew = below(4);
  const i64 wrong = byte() >= 240 ? below(groups) : -1, odd = flag() ? below(rows + 3) : hostile();
  return tensors.input(index_type(), {groups}, [=](i64 group) {
    return group == wrong ? odd : lesser(used * (group | skew) / greater<i64>(groups - 1, 1), used);
  });
}

Arguments::Rows Arguments::quantized_rows(i64 rows, i64 columns, i64 groups) {
  const DType type = one_of({e4m3, e5m2, e4m3, e2m1x2, uint8});
  const moiety_tensor* const values = tensors.input(type, {rows, is_fp8(type) ? columns : columns / 2});
  const i64 block = one_of<i64>({32, 16});
  const DType bytes = sometimes() ? uint8 : block == 32 ? e8m0 : e4m3;
  // Enough for the padding of every group, or only for that of one.
  const i64 bands = lesser<i64>(ceil_div<i64>(rows, 128) + (sometimes() ? 0 : groups), 1 << 20);
  switch (below(9)) {
    case 0: return {values, nullptr};
    case 1: return {values, floats({})};
    case 2: return {values, floats({rows})};
    case 3: return {values, floats({rows, ceil_div<i64>(columns, 128)})};
    case 4: return {values, tensors.input(e8m0, {rows, ceil_div<i64>(columns, 128)})};
    case 5:
    case 6: return {values, tensors.input(bytes, {rows, ceil_div(columns, block)})};
    case 7: return {values, tensors.input(bytes, {bands * 128 * round_up<i64>(ceil_div(columns, block), 4)})};
    default: return {values, tensors.input(bytes, {bands * (128 / block) * round_up<i64>(columns, 128)})};
  }
}

const moiety_tensor* Arguments::static_scale() {
  constexpr i64 kOne = 0x3f800000;
  if (byte() < 240) return nullptr;
  return flag() ? floats({1}) : tensors.input(fp32, {}, [](i64) { return kOne; });
}

moiety_weights Arguments::weights(DType type, i64 experts, i64 n, i64 k, bool quantized_codes) {
  if (quantized_codes && !sometimes()) return {.quantized = quantized(experts, n, k)};
  if (quantized_codes) type = one_of({e4m3, e5m2});
  moiety_weights drawn{};
  const bool separated = sometimes(), both = rarely();
  if (separated || both) drawn.separate = separate(type, experts, n, k, false);
  if (!separated || both) drawn.stacked = tensors.input(type, {experts, n, k});
  return drawn;
}

const moiety_experts* Arguments::separate(DType type, i64 experts, i64 n, i64 k, bool written) {
  constexpr i64 kMostDistinct = 8;
  const auto matrix = [&] {
    const moiety_tensor* const drawn = written ? tensors.output(type, {n, k}) : tensors.input(type, {n, k});
    return drawn != nullptr ? *drawn : moiety_tensor{};
  };
  // Past the limit, the count is refused before an element is read.
  const auto count = static_cast<i32>(experts);
  std::vector<moiety_tensor> matrices(experts > kMaxExperts ? 1 : experts);
  for (i64 expert = 0; expert < std::ssize(matrices); ++expert)
    matrices[expert] = expert < kMostDistinct ? matrix() : matrices[expert % kMostDistinct];
  moiety_experts* handle = nullptr;
  if (flag()) {
    accepted(moiety_experts_from_tensors(matrices.data(), count, &handle));
  } else {
    const moiety_tensor like = matrices.empty() ? matrix() : matrices[0];
    std::vector<void*> pointers(
        matrices.size(), like.data == nullptr ? nullptr : static_cast<char*>(like.data) + like.byte_offset);
    if (rarely() && !pointers.empty()) pointers.back() = nullptr;
    accepted(moiety_experts_from_pointers(&like, pointers.data(), count, &handle));
  }
  return keep(handle, moiety_experts_destroy);
}

const moiety_quantized* Arguments::quantized(i64 experts, i64 n, i64 k) {
  moiety_quantize_args args{.size = sizeof args, .format = format()};
  const bool integers = args.format != nullptr && std::string_view(args.format).starts_with("int");
  args.group_size = mostly(integers ? one_of<i64>({0, -1, 16, 32, 7, 1, 48}) : 0);
  args.zero_points = integers ? flag() : rarely();
  if (card_ == nullptr) {
    args.w = experts == 1 && flag() ? floats({n, k}) : floats({experts, n, k});
    moiety_quantized* handle = nullptr;
    if (tensors.usable()) accepted(moiety_quantize(&args, &handle));
    return keep(handle, moiety_quantized_destroy);
  }
  if (experts > kMaxExperts || greater(n, k) > kMaxExtent || args.format == nullptr) return nullptr;
  try {
    const formats::Layout layout =
        formats::layout_for({.type = bf16,
                             .experts = static_cast<i32>(experts),
                             .n = static_cast<i32>(n),
                             .k = static_cast<i32>(k)},
                            {formats::parse_format(args.format), args.group_size, args.zero_points != 0});
    const WeightForm form = formats::form_for(layout, card_->tensor_cores());
    return keep(new moiety_quantized{formats::Quantized::described(layout, ops::Device::cpu, form)},
                moiety_quantized_destroy);
  } catch (const Failure&) {
    return nullptr;
  }
}

}  // namespace moiety::fuzz
