// Loads a file of quantized weights, and uses them. An input that starts like one is tried as it is, and with
// its header's length set right. Any other is drawn into a file whose parts agree, whatever its layout.
#include <cstring>

#include "src/formats/file.h"
#include "tests/fuzz/support/harness.h"
#include "tests/fuzz/support/use_weights.h"

namespace moiety::fuzz {
namespace {

using enum DType;
using formats::Format;
using formats::kWhole;

constexpr size_t kLengthBytes = sizeof(u64);

std::string with_true_length(std::string file) {
  size_t end = kLengthBytes;
  for (int depth = 0; end < file.size() && (end == kLengthBytes || depth > 0); ++end)
    depth += file[end] == '{' ? 1 : file[end] == '}' ? -1 : 0;
  const u64 length = lesser(file.find_first_not_of(' ', end), file.size()) - kLengthBytes;
  std::memcpy(file.data(), &length, kLengthBytes);
  return file;
}

formats::Layout draw_layout(Draw& draw) {
  const auto extent = [&] {
    return static_cast<i32>(draw.byte() >= 240 ? lesser<i64>(draw.large(), kMaxExtent)
                            : draw.sometimes() ? draw.one_of({0, 64, 128, 129, 256})
                                               : draw.below(40));
  };
  const auto block = [&] { return draw.flag() ? draw.one_of({kWhole, 1, 16, 32, 128}) : extent(); };
  formats::Layout layout{static_cast<Format>(draw.below(std::ssize(formats::kFormatNames))),
                         static_cast<i32>(draw.rarely() ? kMaxExperts : draw.below(4)),
                         extent(),
                         extent(),
                         draw.one_of({e4m3, e5m2}),
                         draw.one_of({fp32, bf16, fp16})};
  if (layout.format == Format::int8 || layout.format == Format::int4) {
    layout.codes =
        layout.format == Format::int8 ? draw.one_of({int8, uint8}) : draw.one_of({int4x2, uint4x2});
    layout.zeros = draw.one_of({none, int16, fp32, bf16, fp16});
    if (draw.sometimes()) layout.group_rows = block();
  } else if (layout.format >= Format::mxfp8 || draw.sometimes()) {
    layout.scales = layout.format == Format::nvfp4 ? e4m3 : e8m0;
  }
  if (layout.format >= Format::mxfp4) layout.codes = e2m1x2;
  if (layout.format == Format::nvfp4) layout.global_rows = block();
  if (layout.group_rows > 0 || draw.rarely()) layout.groups = extent();
  layout.block_rows = greater(block(), 1);
  layout.block_columns = greater(block(), 1);
  layout.globals_divide = draw.flag();
  return layout;
}

bool write_drawn(Draw& draw, const std::filesystem::path& path) {
  constexpr double kMostElements = 1 << 16;
  const formats::Layout layout = draw_layout(draw);
  for (const Grid& array : formats::arrays_of(layout)) {
    if (1.0 * layout.experts * array.rows * array.columns > kMostElements) return false;
  }
  const formats::Quantized weights(layout, formats::host());
  u32 state = draw.byte();
  for (const Grid& array : weights.arrays()) {
    const u8 mask = draw.one_of<u8>({0x3f, 0xff, 0x01});  // the first makes floats finite
    const std::span bytes(static_cast<u8*>(array.data), formats::bytes_of(layout, array));
    for (u8& byte : bytes) byte = (state = state * 1664525 + 1013904223) >> 24 & mask;
    if (array.type != int32 || draw.rarely()) continue;
    for (u32& group : std::span(static_cast<u32*>(array.data), bytes.size() / sizeof(u32)))
      group %= greater(layout.groups, 1);
  }
  std::filesystem::remove(path);
  formats::save(weights, path);
  return true;
}

void load(const std::filesystem::path& path, Draw draw) {
  moiety_quantized* weights = nullptr;
  if (accepted(moiety_quantized_load(path.c_str(), &weights))) use_weights(weights, draw);
}

}  // namespace

void test_one(std::string_view input) {
  constexpr size_t kChoiceBytes = 24;
  const std::filesystem::path path = scratch_folder() / "weights";
  if (input.size() <= kLengthBytes || input[kLengthBytes] != '{') {
    Draw draw(input);
    if (write_drawn(draw, path)) load(path, draw);
    return;
  }
  const Draw choices(input.substr(input.size() - lesser(input.size(), kChoiceBytes)));
  overwrite(path, input);
  load(path, choices);
  if (const std::string sealed = with_true_length(std::string(input)); sealed != input) {
    overwrite(path, sealed);
    load(path, choices);
  }
}

}  // namespace moiety::fuzz
