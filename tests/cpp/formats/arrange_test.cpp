// Whatever form a card keeps weights in, they hold the same values and give back the same bytes.
#include "src/formats/arrange.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "src/cpu/formats.h"
#include "src/formats/quantize.h"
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

std::span<std::byte> bytes_in(const Quantized& w, const Grid& array) {
  return {static_cast<std::byte*>(array.data), Quantized::bytes_of(w.layout(), array)};
}

// The codes are any bytes, NaN included.
Quantized random_weights(const Layout& layout) {
  std::mt19937 random(layout.n + layout.k);
  const Quantized w(layout, host());
  const auto fill = [&](const Grid& array, const tune::Draw& draw) {
    if (!array.present()) return;
    const std::span<std::byte> to = bytes_in(w, array);
    std::ranges::copy(tune::numbers(array.type, to.size() / bytes_of(array.type), draw), to.begin());
  };
  std::ranges::generate(bytes_in(w, w.codes()), [&] { return static_cast<std::byte>(random()); });
  const WeightScales scales = w.scales();
  fill(scales.scales, [&] { return std::exp2(std::uniform_real_distribution<float>(-5, 5)(random)); });
  fill(scales.zeros, tune::normal(random, 5));
  fill(scales.globals, tune::near(random, 3));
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
  for (const TensorCores cores : {TensorCores::half, TensorCores::fp8}) {
    const Quantized kept = arranged(plain, cores, nullptr);
    EXPECT_TRUE(kept.form() == form_for(layout, cores)) << ops::describe(kept.form());
    EXPECT_TRUE(decoded_bits(kept) == expected);
    const Quantized back = made_plain(kept);
    EXPECT_TRUE(back.form() == WeightForm{});
    for (size_t i = 0; i < Quantized::kArrayNames.size(); ++i) {
      EXPECT_TRUE(std::ranges::equal(bytes_in(back, back.arrays()[i]), bytes_in(plain, plain.arrays()[i])))
          << Quantized::kArrayNames[i];
    }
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

TEST(Arranging, PadsUnitsWithZeros) {
  const Layout layout{Format::int8, 2, 3, 20, uint8, fp32, fp32, 1, 32};
  const Quantized kept = arranged(random_weights(layout), TensorCores::half, nullptr);
  const Matrix units = kept.experts().matrix(uint8, 1);
  for (i32 row = 0; row < packed::kRows; ++row) {
    for (i32 column = row < layout.n ? layout.k : 0; column < packed::kDepth; ++column)
      EXPECT_EQ((packed::Unit{uint8, kept.form()}.code_at(packed::unit_at(units, row, 0), row, column)), 0);
  }
}

TEST(Arranging, LeavesPlainWhatTheTensorCoresCannotDecodeExactly) {
  const auto stays_plain = [](DType zeros, Grid WeightScales::*array, float value) {
    const Quantized plain = random_weights({Format::int4, 2, 8, 256, int4x2, fp32, zeros, 1, 64});
    const Grid grid = plain.scales().*array;
    const std::vector<std::byte> element = tune::numbers(grid.type, 1, [=] { return value; });
    std::ranges::copy(element, bytes_in(plain, grid).last(element.size()).begin());
    return arranged(plain, TensorCores::fp8, nullptr).form() == WeightForm{};
  };
  using Limits = std::numeric_limits<float>;
  for (const float value : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), 1e10F, -1e10F}) {
    EXPECT_TRUE(stays_plain(none, &WeightScales::scales, value)) << value;
    EXPECT_TRUE(stays_plain(fp32, &WeightScales::zeros, value)) << value;
  }
  for (const float value : {0.0F, -1.0F, Limits::denorm_min(), 1e9F})
    EXPECT_FALSE(stays_plain(none, &WeightScales::scales, value)) << value;
  EXPECT_TRUE(stays_plain(int16, &WeightScales::zeros, 300));
  EXPECT_FALSE(stays_plain(int16, &WeightScales::zeros, -128));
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
  EXPECT_EQ(form_of(act_order), "plain");
}

}  // namespace
}  // namespace moiety::formats
