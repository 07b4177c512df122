// Whatever form a card keeps weights in, they hold the same values and give back the same bytes.
#include "src/formats/arrange.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "src/cpu/formats.h"
#include "src/formats/assemble.h"
#include "src/formats/fields.h"
#include "src/formats/quantize.h"
#include "src/support/error.h"
#include "src/tune/numbers.h"

namespace moiety::formats {
namespace {

using enum DType;

struct Size {
  i32 n, k;
};
// Whole units; partial ones; odd; and less than one.
constexpr std::array kSizes{Size{32, 256}, Size{140, 400}, Size{19, 301}, Size{1, 1}};

Layout usual(Format format, Size size = {256, 512}, i64 group_size = 0, bool zero_points = false) {
  return layout_for({.type = bf16, .experts = 2, .n = size.n, .k = size.k},
                    {format, group_size, zero_points});
}

std::string text_of(const Layout& l) {
  using ops::describe;
  return concat(formats::describe(l.format), " ", l.n, "x", l.k, ": ", describe(l.codes), ", scales ",
                describe(l.scales), " for ", l.block_rows, "x", l.block_columns, ", zeros ",
                describe(l.zeros), ", global rows ", l.global_rows);
}

constexpr std::array kCards{TensorCores::half, TensorCores::fp8, TensorCores::fp4};

// The CPU, arranging weights as a card with such tensor cores does.
Place card(TensorCores cores = TensorCores::half) { return {ops::Device::cpu, host().backend, cores}; }

bool same_arrays(const Quantized& a, const Quantized& b) {
  return a.layout() == b.layout() && a.form() == b.form() &&
         std::ranges::equal(a.arrays(), b.arrays(), [&](const Grid& one, const Grid& other) {
           return std::ranges::equal(a.memory_of(one), b.memory_of(other));
         });
}

// The codes are any bytes, NaN included.
Quantized random_weights(const Layout& layout) {
  std::mt19937 random(layout.n + layout.k);
  const Quantized w(layout, host());
  const auto fill = [&](const Grid& array, const tune::Draw& draw) {
    if (!array.present()) return;
    const std::span<std::byte> to = w.memory_of(array);
    std::ranges::copy(tune::numbers(array.type, to.size() / bytes_of(array.type), draw), to.begin());
  };
  const std::span codes = w.memory_of(w.arrays()[kCodes]);
  std::ranges::generate(codes, [&] { return static_cast<std::byte>(random()); });
  const size_t row_bytes = w.arrays()[kCodes].columns;
  for (size_t end = row_bytes; is_paired(layout.codes) && layout.k % 2 == 1 && end <= codes.size();
       end += row_bytes)
    codes[end - 1] &= std::byte{15};
  const WeightScales scales = w.scales();
  fill(scales.scales, [&] { return std::exp2(std::uniform_real_distribution<float>(-5, 5)(random)); });
  fill(scales.zeros, tune::normal(random, 5));
  fill(scales.globals, tune::near(random, 3));
  for (i32 row = 0; row < layout.experts * scales.groups.rows; ++row) {
    const std::span named(static_cast<i32*>(scales.groups.data) + i64{row} * layout.k, layout.k);
    for (i32 column = 0; column < layout.k; ++column)
      named[column] = layout.block_columns == kUneven ? static_cast<i32>(random() % layout.groups)
                                                      : column / layout.block_columns;
    std::ranges::shuffle(named, random);
  }
  return w;
}

std::vector<u32> decoded_bits(const Quantized& w) {
  const Layout& layout = w.layout();
  std::vector<u32> bits(static_cast<size_t>(layout.experts) * layout.n * layout.k, 0xdeadbeef);
  const Experts values{{bits.data(), layout.k, 1}, i64{layout.n} * layout.k};
  cpu::dequantize_weights(w.dequantizing(fp32, values));
  return bits;
}

void expect_no_change(const Layout& layout) {
  SCOPED_TRACE(text_of(layout));
  const Quantized plain = random_weights(layout);
  const std::vector<u32> expected = decoded_bits(plain);
  for (const TensorCores cores : kCards) {
    const Quantized kept = moved(plain, card(cores));
    EXPECT_TRUE(kept.form() == form_for(layout, cores)) << ops::describe(kept.form());
    EXPECT_TRUE(decoded_bits(kept) == expected);
    EXPECT_TRUE(same_arrays(moved(kept, host()), plain));
    const KeptLayout parsed = parse_layout(formats::text_of(kept.kept_layout()));
    EXPECT_TRUE(parsed.layout == layout && parsed.packed == kept.form().is_packed());
    EXPECT_TRUE(!parsed.packed || parsed.form() == kept.form());
    EXPECT_TRUE(same_arrays(moved(kept, card()), moved(plain, card())));
  }
}

TEST(Arranging, ChangesNoBitOfAnyFormat) {
  for (const Size size : kSizes) {
    for (const std::string_view name : kFormatNames) expect_no_change(usual(parse_format(name), size));
  }
}

TEST(Arranging, ChangesNoBitOfIntegersInAnyGroupsWithAnyZeros) {
  for (const Size size : kSizes) {
    for (const DType codes : {int8, uint8, int4x2, uint4x2}) {
      const Format format = is_paired(codes) ? Format::int4 : Format::int8;
      for (const auto& [scales, zeros] :
           {std::pair(bf16, none), {fp32, none}, {fp16, int16}, {fp16, fp16}, {bf16, fp32}}) {
        for (const i32 group : {16, 32, 48, 64, 128, 192, 256, kWhole})
          expect_no_change({format, 2, size.n, size.k, codes, scales, zeros, 1, group});
      }
    }
  }
}

TEST(Arranging, ChangesNoBitOfBlocksThatSpanRows) {
  for (const Size size : kSizes) {
    for (const i32 rows : {2, 3, 16, 64, 128, kWhole}) {
      for (const i32 columns : {64, 128, 256, kWhole}) {
        for (const DType scales : {fp32, bf16, e8m0})
          expect_no_change({Format::fp8_block, 2, size.n, size.k, e4m3, scales, none, rows, columns});
        expect_no_change({Format::fp8_block, 2, size.n, size.k, e5m2, fp32, none, rows, columns});
        expect_no_change({Format::int4, 2, size.n, size.k, uint4x2, fp16, int16, rows, columns});
      }
    }
  }
}

TEST(Arranging, ChangesNoBitBesideGlobalScales) {
  for (const Size size : kSizes) {
    for (const i32 rows : {1, 10, kWhole}) {
      for (const bool divide : {false, true})
        expect_no_change({Format::nvfp4, 2, size.n, size.k, e2m1x2, e4m3, none, 1, 16, rows, divide});
    }
  }
}

TEST(Arranging, ChangesNoBitWithAnActOrder) {
  for (const Size size : kSizes) {
    for (const DType codes : {uint8, int4x2}) {
      for (const i32 group : {kUneven, 24, 32, 256}) {
        Layout layout{
            is_paired(codes) ? Format::int4 : Format::int8, 2, size.n, size.k, codes, fp16, int16, 1, group};
        layout.group_rows = kWhole;
        layout.groups = group == kUneven ? 50 : blocks_in(size.k, group);
        expect_no_change(layout);
      }
    }
  }
}

TEST(Arranging, PadsUnitsWithZeros) {
  const Layout layout{Format::int8, 2, 3, 20, uint8, fp32, fp32, 1, 32};
  const Quantized kept = moved(random_weights(layout), card());
  const Matrix units = kept.experts().matrix(uint8, 1);
  for (i32 row = 0; row < packed::kRows; ++row) {
    for (i32 column = row < layout.n ? layout.k : 0; column < packed::kDepth; ++column)
      EXPECT_EQ((packed::Unit{uint8, kept.form()}.code_at(packed::unit_at(units, row, 0), row, column)), 0);
  }
}

TEST(InOrder, UnitsHoldTheirRowsAsAFileDoes) {
  for (const Format format : {Format::mxfp8, Format::mxfp4, Format::nvfp4}) {
    const Quantized plain = random_weights(usual(format, {16, 256})),
                    kept = moved(plain, card(TensorCores::fp4));
    const packed::Unit unit{plain.layout().codes, kept.form()};
    const char* const last = packed::unit_at(kept.experts().matrix(uint8, 1), 8, 128);
    for (const auto& [part, offset] : {std::pair(kCodes, 0), {kScales, unit.scales()}}) {
      const Grid& grid = plain.arrays()[part];
      const i64 bytes = grid.columns / 2;
      for (i32 row = 0; row < packed::kRows; ++row) {
        const char* const stored = static_cast<const char*>(grid.data) + grid.start_of(1, 8 + row) + bytes;
        EXPECT_TRUE(std::equal(stored, stored + bytes, last + offset + row * bytes))
            << kPartNames[part] << row;
      }
    }
  }
}

TEST(InOrder, NegativeScalesOfNvfp4GiveTheirSignsToTheCodes) {
  const Quantized plain = random_weights(usual(Format::nvfp4, {19, 301}));
  const std::span scales = plain.memory_of(plain.arrays()[kScales]);
  for (size_t index = 0; index < scales.size(); index += 3) scales[index] |= std::byte{0x80};
  const Quantized kept = moved(plain, card(TensorCores::fp4)), back = moved(kept, host());
  EXPECT_TRUE(decoded_bits(kept) == decoded_bits(plain) && decoded_bits(back) == decoded_bits(plain));
  EXPECT_LT(std::ranges::max(back.memory_of(back.arrays()[kScales])), std::byte{0x80});
}

TEST(InOrder, UnitsAreAlignedWhateverTheAllocatorGives) {
  constexpr std::align_val_t kAlignment{packed::kInOrderAlignment};
  const moiety_allocator least_aligned{
      .allocate = [](void*, moiety_device, size_t bytes) -> void* {
        return static_cast<char*>(operator new(bytes + kVectorBytes, kAlignment)) + kVectorBytes;
      },
      .release = [](void*,
                    void* data) { operator delete(static_cast<char*>(data) - kVectorBytes, kAlignment); }};
  const Quantized plain = random_weights(usual(Format::mxfp4));
  const Quantized kept = moved(plain, card(TensorCores::fp4), {.cpu = least_aligned});
  EXPECT_EQ(reinterpret_cast<uintptr_t>(kept.arrays()[kUnits].data) % packed::kInOrderAlignment, 0);
  EXPECT_TRUE(same_arrays(moved(kept, host()), plain));
}

TEST(InOrder, ArraysAreWrappedOnlyWhereTheyCanBeRead) {
  const auto wrap = [](const Quantized& weights, TensorCores cores, int shift = 0) {
    Quantized::Addresses addresses{};
    std::ranges::transform(weights.arrays(), addresses.begin(), &Grid::data);
    addresses[kUnits] = static_cast<char*>(addresses[kUnits]) + shift;
    return Quantized::over(parse_layout(formats::text_of(weights.kept_layout())), card(cores), addresses);
  };
  const Quantized older = moved(random_weights(usual(Format::nvfp4)), card());
  const Quantized newer = moved(older, card(TensorCores::fp4));
  EXPECT_TRUE(same_arrays(wrap(newer, TensorCores::fp4), newer));
  EXPECT_TRUE(same_arrays(wrap(older, TensorCores::fp4), older));
  EXPECT_THROW(wrap(newer, TensorCores::fp8), Failure);
  EXPECT_THROW(wrap(newer, TensorCores::fp4, kVectorBytes), Failure);
}

// A copy into memory that held other weights leaves no byte of them.
TEST(Arranging, WritesEveryByte) {
  for (const std::string_view name : kFormatNames) {
    for (const Layout& layout : {usual(parse_format(name), {19, 301}),
                                 Layout{Format::fp8_block, 2, 19, 301, e4m3, e8m0, none, 128, 128}}) {
      for (const TensorCores cores : {TensorCores::half, TensorCores::fp4}) {
        const Quantized packed = moved(random_weights(layout), card(cores));
        const Quantized dirty(layout, card(cores));
        for (const Grid& array : dirty.arrays()) std::ranges::fill(dirty.memory_of(array), std::byte{0xff});
        copy(dirty, packed);
        EXPECT_TRUE(same_arrays(dirty, packed)) << text_of(layout);
      }
    }
  }
}

TEST(Arranging, CutsAndJoinsPackedWeightsAsPlainOnes) {
  std::vector<Layout> layouts{usual(Format::int4, {140, 400}, 32, true),
                              usual(Format::int8, {140, 400}, 256)};
  for (const std::string_view name : kFormatNames) layouts.push_back(usual(parse_format(name), {140, 400}));
  std::vector<i64> rows(131);
  std::iota(rows.begin(), rows.end(), 5);
  const std::vector<i64> experts{1, 0, 1};
  for (const Layout& layout : layouts) {
    SCOPED_TRACE(text_of(layout));
    const Quantized plain = random_weights(layout);
    for (const TensorCores cores : kCards) {
      const Quantized kept = moved(plain, card(cores));
      const auto expect_alike = [&](const auto& make) {
        EXPECT_TRUE(same_arrays(make(kept), moved(make(plain), card(cores))));
      };
      for (const i32 first : {0, 3, 8, 64, 96, 128})
        expect_alike([&](const Quantized& w) { return select(w, {experts, rows, first, 267}, {}); });
      for (const int axis : {0, 1}) {
        expect_alike([&](const Quantized& w) {
          const Quantized cut = select(w, {std::span(experts).first(2), rows, 0, 400}, {});
          return concatenate(std::array{cut, axis == 0 ? cut.view(1, 1) : w, cut}, axis, {});
        });
      }
    }
  }
}

TEST(Arranging, JoinsPackedWeightsWithThoseThatHaveAnActOrder) {
  const Layout layout = usual(Format::int4, {16, 512}, 256);
  Layout ordered = layout;
  ordered.block_columns = ordered.group_rows = kWhole;
  ordered.groups = 3;
  const Quantized other = random_weights(ordered), plain = random_weights(layout);
  std::ranges::fill(other.memory_of(other.arrays()[kGroups]), std::byte{});
  EXPECT_TRUE(same_arrays(concatenate(std::array{moved(plain, card()), other}, 1, {}),
                          concatenate(std::array{plain, other}, 1, {})));
}

TEST(Bounds, BelongToEachExpertAndSkipScalesThatAreNotFinite) {
  const Quantized plain = random_weights({Format::int4, 3, 8, 256, int4x2, fp32, none, 1, 64});
  const std::span scales(static_cast<float*>(plain.arrays()[kScales].data), 96);
  std::ranges::fill(scales, 0.3F);
  scales[5] = std::numeric_limits<float>::quiet_NaN();
  scales[6] = std::numeric_limits<float>::infinity();
  scales[40] = -1e9F;
  scales[95] = 4;
  const Quantized kept = moved(plain, card());
  const auto unit = [&](i32 expert) { return float_of(kept.scales().bounds.of(expert)[Bounds::kUnit]); };
  EXPECT_EQ((std::array{unit(0), unit(1), unit(2)}), (std::array{0.5F, 0x1p30F, 4.0F}));
}

TEST(Bounds, MarkExactlyTheRowsWhoseCodeOrScaleIsNotFinite) {
  for (const DType codes : {e4m3, e5m2}) {
    // Row r of expert 0 has the code r, and that of expert 1 has the scale r. Expert 2 has neither.
    const Quantized plain({Format::mxfp8, 3, 256, 64, codes, e8m0, none, 1, 32}, host());
    const std::span code = plain.memory_of(plain.arrays()[kCodes]),
                    scale = plain.memory_of(plain.arrays()[kScales]);
    std::ranges::fill(code, std::byte{0xf3});
    std::ranges::fill(scale, std::byte{127});
    for (size_t row = 0; row < 256; ++row)
      code[row * 64 + row % 64] = scale[(256 + row) * 2 + row % 2] = static_cast<std::byte>(row);
    const Quantized kept = moved(plain, card());
    const Bounds bounds = kept.scales().bounds;
    for (i32 row = 0; row < 256; ++row) {
      EXPECT_EQ(bounds.has_nan(0, row), !std::isfinite(decode(codes, row))) << row;
      EXPECT_EQ(bounds.has_nan(1, row), !(decode(e8m0, row) <= Bounds::kMostUnit)) << row;
    }
    EXPECT_FALSE(bounds.has_nan(2));
  }
}

std::string form_of(const Layout& layout, TensorCores cores = TensorCores::fp8) {
  return ops::describe(form_for(layout, cores));
}

TEST(Forms, OfEachFormatOnEachKindOfCard) {
  struct Expected {
    Format format;
    const char *half, *fp8;
  };
  for (const auto& [format, half, fp8] :
       std::initializer_list<Expected>{{Format::fp8, "packed+rows", "fp8_rows+rows"},
                                       {Format::fp8_channel, "packed+rows", "fp8_rows+rows"},
                                       {Format::fp8_block, "packed+float32/128", "fp8_blocks+square"},
                                       {Format::int8, "packed+rows"},
                                       {Format::int4, "packed+bfloat16/128"},
                                       {Format::mxfp8, "packed+float8_e8m0fnu/32"},
                                       {Format::mxfp4, "packed+float8_e8m0fnu/32"},
                                       {Format::nvfp4, "packed+float8_e4m3fn/16+rows"}}) {
    EXPECT_EQ(form_of(usual(format), TensorCores::none), "plain");
    EXPECT_EQ(form_of(usual(format), TensorCores::half), half);
    EXPECT_EQ(form_of(usual(format)), fp8 != nullptr ? fp8 : half);
  }
}

TEST(Forms, AreInOrderOnlyForWhatBlockScaledMmaTakes) {
  constexpr TensorCores kBlackwell = TensorCores::fp4;
  EXPECT_EQ(form_of(usual(Format::mxfp8), kBlackwell), "packed+float8_e8m0fnu/32+in_order");
  EXPECT_EQ(form_of(usual(Format::mxfp4), kBlackwell), "packed+float8_e8m0fnu/32+in_order");
  EXPECT_EQ(form_of(usual(Format::nvfp4), kBlackwell), "packed+float8_e4m3fn/16+in_order+rows");
  Layout cut = usual(Format::mxfp4);
  cut.block_columns = 16;
  for (const Layout& other : {cut, usual(Format::fp8), usual(Format::fp8_block), usual(Format::int4)})
    EXPECT_EQ(form_of(other, kBlackwell), form_of(other));
}

TEST(Forms, OfUnusualLayouts) {
  constexpr Size kSize{256, 512};
  EXPECT_EQ(form_of(usual(Format::int4, kSize, 48)), "packed+bfloat16/16");
  EXPECT_EQ(form_of(usual(Format::int4, kSize, 256)), "packed+bfloat16/128");
  EXPECT_EQ(form_of(usual(Format::int4, kSize, -1)), "packed+rows");
  EXPECT_EQ(form_of(usual(Format::int8, kSize, -1, true)), "packed+float32/128+int16");
  EXPECT_EQ(form_of(usual(Format::int4, kSize, 24)), "plain");
  EXPECT_EQ(form_of(usual(Format::fp8_block, {256, 520})), "packed+float32/128");
  EXPECT_EQ(form_of(usual(Format::int4, {256, 0})), "plain");

  Layout cut = usual(Format::fp8_block);
  cut.block_columns = 64;
  EXPECT_EQ(form_of(cut), "packed+float32/64");
  Layout act_order = usual(Format::int4);
  act_order.group_rows = kWhole;
  act_order.groups = 4;
  EXPECT_EQ(form_of(act_order), "packed+bfloat16/128+sorted");
  act_order.block_columns = kUneven;
  EXPECT_EQ(form_of(act_order), "packed+bfloat16/16+sorted");
  act_order.group_rows = act_order.n / 2;
  EXPECT_EQ(form_of(act_order), "plain");
}

}  // namespace
}  // namespace moiety::formats
