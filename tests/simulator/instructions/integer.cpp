// Integers, bits and predicates. One function serves every width, by working in 64 bits.
#include "tests/simulator/instructions/decoders.h"

namespace moiety::simulator {
namespace {

Type take_scalar(Statement& s) {
  const Type type = s.take_type();
  require(!type.is_float() && type.count == 1, "unknown type");
  return type;
}

u64 high_half(Type type, u64 a, u64 b) {
  const auto wide = [&](u64 word) { return type.is_signed() ? __int128{i64(word)} : __int128{word}; };
  return static_cast<unsigned __int128>(wide(type.extend(a))) * wide(type.extend(b)) >> type.bits;
}

// The low half of a product is also that of the wide one.
Action multiply(Statement& s) {
  const Type type = take_scalar(s);
  const bool adds = s.name() == "mad";
  if (s.take("hi")) {
    if (adds) return lanewise<3>(s, [=](u64 a, u64 b, u64 c) { return high_half(type, a, b) + c; });
    return lanewise<2>(s, [=](u64 a, u64 b) { return high_half(type, a, b); });
  }
  s.take_one({"lo", "wide"});
  if (adds) return lanewise<3>(s, [=](u64 a, u64 b, u64 c) { return type.extend(a) * type.extend(b) + c; });
  return lanewise<2>(s, [=](u64 a, u64 b) { return type.extend(a) * type.extend(b); });
}

// A card does not trap, and compilers divide ahead of the branch that guards a division.
u64 quotient(Type type, u64 a, u64 b) {
  a = type.extend(a), b = type.extend(b);
  if (b == 0) return ~u64{0};
  if (!type.is_signed()) return a / b;
  return i64(b) == -1 ? -a : i64(a) / i64(b);
}

Action divide(Statement& s) {
  const Type type = take_scalar(s);
  if (s.name() == "div") return lanewise<2>(s, [=](u64 a, u64 b) { return quotient(type, a, b); });
  return lanewise<2>(s, [=](u64 a, u64 b) { return a - quotient(type, a, b) * b; });
}

Action extreme(Statement& s) {
  const Type type = s.take_type();
  const bool least = s.name() == "min";
  const auto one = [=](u64 a, u64 b) { return (type.rank(a) < type.rank(b)) == least ? a : b; };
  if (type.count == 1) return lanewise<2>(s, one);
  return lanewise<2>(s, [=](u64 a, u64 b) { return (one(a, b) & 0xffff) | one(a >> 16, b >> 16) << 16; });
}

Action compare(Statement& s) {
  const Type type = take_scalar(s);
  // A bit for each outcome that makes it true: less, equal and greater.
  const u64 holds = 1 + s.take_one({"lt", "eq", "le", "gt", "ne", "ge"});
  return lanewise<2>(s, [=](u64 a, u64 b) {
    return holds >> (u64{type.rank(a) >= type.rank(b)} + u64{type.rank(a) > type.rank(b)}) & 1;
  });
}

u64 shift_right(Type type, u64 word, u64 places) {
  const u64 value = type.extend(word), fill = type.is_signed() ? -(value >> 63) : 0;
  return places >= 64 ? fill : (value ^ fill) >> places ^ fill;
}

u64 extract_field(Type type, u64 word, u8 first, u8 count) {
  if (count == 0) return 0;
  return Type{type.kind, std::min<u32>(count, 64)}.extend(shift_right(type, word, first));
}

u64 insert_field(u64 bits, u64 into, u8 first, u8 count) {
  return first >= 64 ? into : into ^ ((into ^ bits << first) & low_bits(count) << first);
}

u64 look_up(u64 a, u64 b, u64 c, u64 table) {
  const auto choose = [](u64 by, u64 one, u64 zero) { return (by & one) | (~by & zero); };
  const auto by_c = [&](u64 row) { return choose(c, -(table >> (row + 1) & 1), -(table >> row & 1)); };
  return choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)));
}

u64 reversed(u64 word, u32 bits) {
  u64 result = 0;
  for (u32 bit = 0; bit < bits; ++bit) result = result << 1 | (word >> bit & 1);
  return result;
}

Action find_top_bit(Statement& s) {
  const bool gives_shift = s.take("shiftamt");
  const Type type = take_scalar(s);
  return lanewise<1>(s, [=](u64 a) {
    const u64 value = type.extend(a);
    const u32 width = std::bit_width(type.is_signed() && i64(value) < 0 ? ~value : value);
    return gives_shift && width != 0 ? type.bits - width : width - 1;
  });
}

// Of four unsigned bytes.
Action bytewise(Statement& s) {
  const bool multiplies = s.name() == "dp4a";
  for (int operand = 0; operand < (multiplies ? 2 : 3); ++operand) s.expect({"u32"});
  return lanewise<3>(s, [=](u64 a, u64 b, u64 sum) {
    u64 result = multiplies ? sum : 0;
    for (u32 bit = 0; bit < 32; bit += 8) {
      const u64 left = u8(a >> bit), right = u8(b >> bit);
      result += multiplies ? left * right : (std::max(left, right) - std::min(left, right)) << bit;
    }
    return result;
  });
}

Action simple(Statement& s, std::string_view name, Type type) {
  const u64 all = low_bits(type.bits);
  if (name == "add") return lanewise<2>(s, std::plus<u64>());
  if (name == "sub") return lanewise<2>(s, std::minus<u64>());
  if (name == "neg") return lanewise<1>(s, std::negate<u64>());
  if (name == "and") return lanewise<2>(s, std::bit_and<u64>());
  if (name == "or") return lanewise<2>(s, std::bit_or<u64>());
  if (name == "xor") return lanewise<2>(s, std::bit_xor<u64>());
  if (name == "not") return lanewise<1>(s, std::bit_not<u64>());
  if (name == "abs") return lanewise<1>(s, [=](u64 a) { return i64(type.extend(a)) < 0 ? -a : a; });
  if (name == "shl") return lanewise<2>(s, [](u64 a, u64 b) { return u32(b) >= 64 ? 0 : a << (b & 63); });
  if (name == "shr") return lanewise<2>(s, [=](u64 a, u64 b) { return shift_right(type, a, b & ~0U); });
  if (name == "popc") return lanewise<1>(s, [=](u64 a) { return std::popcount(a & all); });
  if (name == "clz") return lanewise<1>(s, [=](u64 a) { return type.bits - std::bit_width(a & all); });
  if (name == "brev") return lanewise<1>(s, [=](u64 a) { return reversed(a, type.bits); });
  if (name == "bfe") return lanewise<3>(s, [=](auto... words) { return extract_field(type, words...); });
  if (name == "bfi") return lanewise<4>(s, [](auto... words) { return insert_field(words...); });
  return lanewise<4>(s, [](auto... words) { return look_up(words...); });
}

}  // namespace

Action decode_integer(Statement& s) {
  if (s.is_any({"mul", "mad"})) return multiply(s);
  if (s.is_any({"div", "rem"})) return divide(s);
  if (s.is_any({"min", "max"})) return extreme(s);
  if (s.name() == "setp") return compare(s);
  if (s.is_any({"dp4a", "vabsdiff4"})) return bytewise(s);
  if (s.name() == "bfind") return find_top_bit(s);
  if (s.is_any({"add", "sub", "neg", "and", "or", "xor", "not", "abs", "shl", "shr", "popc", "clz", "brev",
                "bfe", "bfi", "lop3"}))
    return simple(s, s.name(), take_scalar(s));
  return {};
}

}  // namespace moiety::simulator
