#include "src/tune/numbers.h"

#include <cmath>
#include <numbers>

namespace moiety::tune {
namespace {

DType signed_type(DType type) {
  return type == DType::uint8 ? DType::int8 : type == DType::uint4x2 ? DType::int4x2 : type;
}

float middle_of(DType type) { return type == signed_type(type) ? 0 : largest_of(signed_type(type)) + 1; }

// Few codes saturate. The whole range of e5m2 would need scales too small for float16.
float deviation_of(DType type) { return lesser(largest_of(signed_type(type)), largest_of(DType::e4m3)) / 3; }

u32 code_of(DType type, float value) {
  if (type == DType::e8m0) return bits_of(value * std::numbers::sqrt2_v<float>) >> 23;  // the exponent
  const float middle = middle_of(type);
  return encode(signed_type(type), value - middle) ^ static_cast<u32>(middle);
}

}  // namespace

Draw normal(std::mt19937& random, float deviation) {
  return [&random, draw = std::normal_distribution<float>(0, deviation)]() mutable { return draw(random); };
}

Draw near(std::mt19937& random, float typical) {
  return [&random, typical] { return typical * std::uniform_real_distribution<float>(0.5, 1.5)(random); };
}

Draw codes(std::mt19937& random, DType type) {
  return [offset = normal(random, deviation_of(type)), type] { return middle_of(type) + offset(); };
}

Draw zero_points(std::mt19937& random, DType type) {
  return [&random, type] {
    return middle_of(type) + static_cast<float>(std::uniform_int_distribution(-1, 1)(random));
  };
}

float code_magnitude(DType type, bool centred) {
  return std::hypot(deviation_of(type), centred ? 0 : middle_of(type));
}

std::vector<std::byte> numbers(DType type, size_t elements, const Draw& draw) {
  std::vector<std::byte> bytes(elements * bytes_of(type));
  for (size_t i = 0; i < elements; ++i) {
    if (is_narrow(type)) {
      bytes[i] = static_cast<std::byte>(code_of(type, draw()));
      if (is_paired(type)) bytes[i] |= static_cast<std::byte>(code_of(type, draw()) << 4);
    } else if (type == DType::int16) {
      reinterpret_cast<short*>(bytes.data())[i] = static_cast<short>(draw());
    } else {
      store_float(type, bytes.data(), static_cast<i64>(i), draw());
    }
  }
  return bytes;
}

}  // namespace moiety::tune
