// The 16-bit formats, against their definitions in arithmetic.
#include "kernels/common/numbers/number.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <ostream>

namespace moiety {
namespace {

constexpr u16 kSign = 0x8000;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Format {
  DType type;
  int fraction_bits, bias;

  u16 infinity() const { return (2 * bias + 1) << fraction_bits; }

  // Of a code with no sign. Infinity's is the power of two that would follow the largest number.
  double value(u16 code) const {
    const int exponent = code >> fraction_bits;
    const double fraction = std::ldexp(code % (1 << fraction_bits), -fraction_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  }
};

void PrintTo(const Format& format, std::ostream* out) {
  *out << (format.type == DType::bf16 ? "bf16" : "fp16");
}

class Number : public ::testing::TestWithParam<Format> {
 protected:
  float widen(u16 code) const { return load_float(format.type, &code, 0); }

  u16 narrow(float value) const {
    u16 code = 0;
    store_float(format.type, &code, 0, value);
    return code;
  }

  ::testing::AssertionResult rounds_to(float value, u16 code) const {
    if (narrow(value) == code && narrow(-value) == (code | kSign)) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure()
           << "the float of bits " << bits_of(value) << " gives " << narrow(value) << " and, negated, "
           << narrow(-value) << "; expected " << code;
  }

  const Format format = GetParam();
};

TEST_P(Number, EveryCodeWidensExactly) {
  for (u16 code = 0; code <= format.infinity(); ++code) {
    const double expected = code == format.infinity() ? kInfinity : format.value(code);
    const float positive = widen(code);
    const float negative = widen(code | kSign);
    ASSERT_TRUE(positive == expected && negative == -expected) << code;
    ASSERT_TRUE(!std::signbit(positive) && std::signbit(negative)) << code;
  }
}

// Both ends of the range of floats that each code stands for.
TEST_P(Number, NarrowingRoundsToNearestAndTiesToEven) {
  for (u16 code = 0; code < format.infinity(); ++code) {
    const auto exact = static_cast<float>(format.value(code));
    const auto tie = static_cast<float>((format.value(code) + format.value(code + 1)) / 2);
    for (const float value : {std::nextafter(exact, 0.0F), exact, std::nextafter(exact, kInfinity)})
      ASSERT_TRUE(rounds_to(value, code));
    ASSERT_TRUE(rounds_to(std::nextafter(tie, 0.0F), code));
    ASSERT_TRUE(rounds_to(tie, code + code % 2));
    ASSERT_TRUE(rounds_to(std::nextafter(tie, kInfinity), code + 1));
  }
}

TEST_P(Number, WhatIsTooLargeBecomesInfinity) {
  for (int exponent = format.bias + 1; exponent <= 128; ++exponent)
    ASSERT_TRUE(rounds_to(std::ldexp(1.0F, exponent), format.infinity()));
  EXPECT_TRUE(rounds_to(std::numeric_limits<float>::max(), format.infinity()));
}

TEST_P(Number, NanStaysNanWhateverItsPayload) {
  for (u16 code = format.infinity() + 1; code < kSign; ++code)
    ASSERT_TRUE(std::isnan(widen(code)) && std::isnan(widen(code | kSign))) << code;
  for (const u32 infinity : {0x7f800000U, 0xff800000U}) {
    for (int bit = 0; bit < 23; ++bit) {
      for (const u32 payload : {1U << bit, (2U << bit) - 1})
        ASSERT_GT(narrow(float_of(infinity | payload)) & ~kSign, format.infinity()) << payload;
    }
  }
}

TEST_P(Number, APackedWordHoldsTheLowValueFirstInMemory) {
  const auto halves = std::bit_cast<std::array<u16, 2>>(pack(format.type, -1.5F, 3));
  EXPECT_EQ(load_float(format.type, halves.data(), 0), -1.5F);
  EXPECT_EQ(load_float(format.type, halves.data(), 1), 3);
}

INSTANTIATE_TEST_SUITE_P(Formats, Number,
                         ::testing::Values(Format{DType::bf16, 7, 127}, Format{DType::fp16, 10, 15}));

}  // namespace
}  // namespace moiety
