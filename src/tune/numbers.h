// Random, finite numbers in any dtype: values, codes, scales and zero points.
#pragma once

#include <cstddef>
#include <functional>
#include <random>
#include <vector>

#include "kernels/common/numbers/narrow.h"

namespace moiety::tune {

// Gives the next number. It refers to the engine that it was made from.
using Draw = std::function<float()>;

Draw normal(std::mt19937& random, float deviation);
// From half of `typical` to one and a half times it.
Draw near(std::mt19937& random, float typical);
// They fill the type's range, and lie around its middle, as the zero points do.
Draw codes(std::mt19937& random, DType type);
Draw zero_points(std::mt19937& random, DType type);

// The root mean square of those codes, less their middle if they are `centred`.
float code_magnitude(DType type, bool centred);

// Rounded to `type`. An element of a paired type holds two numbers.
std::vector<std::byte> numbers(DType type, size_t elements, const Draw& draw);

}  // namespace moiety::tune
