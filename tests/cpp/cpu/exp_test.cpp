#include "kernels/common/numbers/host_exp.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace moiety::cpu {
namespace {

TEST(OnePlusExp, IsWithinTwoUnitsInTheLastPlace) {
  for (int step = -300000; step <= 887000; ++step) {
    const float x = static_cast<float>(step) * 1e-4F;
    const double exact = 1 + std::exp(double{x});
    ASSERT_NEAR(one_plus_exp(x), exact, std::ldexp(2.0, std::ilogb(exact) - 23)) << x;
  }
}

TEST(OnePlusExp, SaturatesAndKeepsNan) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const float x : {88.8F, 1e30F, kInfinity}) {
    EXPECT_EQ(one_plus_exp(x), kInfinity);
    EXPECT_EQ(one_plus_exp(-x), 1);
  }
  EXPECT_EQ(one_plus_exp(0), 2);
  EXPECT_TRUE(std::isnan(one_plus_exp(std::numeric_limits<float>::quiet_NaN())));
}

}  // namespace
}  // namespace moiety::cpu
