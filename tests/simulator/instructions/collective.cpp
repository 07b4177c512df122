// Instructions by which the lanes of a warp share their registers.
#include "tests/simulator/instructions/decoders.h"

namespace moiety::simulator {
namespace {

Value take_members(Statement& s) {
  s.expect({"sync"});
  const Value members = s.value();
  s.needs_lanes(members);
  return members;
}

enum class Shuffle : u8 { up, down, butterfly, index };

// `limits` has the last lane of a segment, and above that the bits that tell segments apart.
std::optional<u32> source_of(Shuffle mode, i32 lane, i32 distance, u64 limits) {
  const i32 segment = field(limits, 8, 5), bound = (lane & segment) | (field(limits, 0, 5) & ~segment);
  const i32 source = mode == Shuffle::up          ? lane - distance
                     : mode == Shuffle::down      ? lane + distance
                     : mode == Shuffle::butterfly ? lane ^ distance
                                                  : (lane & segment) | (distance & ~segment);
  if (mode == Shuffle::up ? source < bound : source > bound) return {};
  return source;
}

Action shuffle(Statement& s) {
  s.expect({"b32"});
  const auto mode = static_cast<Shuffle>(s.take_one({"up", "down", "bfly", "idx"}));
  const std::array<Value, 2> results = s.results_with_predicate();
  const Value value = s.value(), distance = s.value(), limits = s.value(), members = take_members(s);
  return [=](Warp& warp, Mask lanes) {
    Lanes values, in_range;
    for (u32 lane = 0; lane < kLanes; ++lane) {
      const auto found = source_of(mode, lane, field(warp[distance][lane], 0, 5), warp[limits][lane]);
      const u32 source = found.value_or(lane);
      values[lane] = has_lane(lanes & warp[members][lane], source) ? warp[value][source] : ~u64{0};
      in_range[lane] = u64{found.has_value()};
    }
    warp.write(results[0], lanes, values);
    warp.write(results[1], lanes, in_range);
  };
}

// `d, a, members`, where a lane's d is `function(every a, its members, the lane)`.
template <class Function>
Action across_members(Statement& s, Function function) {
  const Value result = s.result(), source = s.value(), members = take_members(s);
  return [=](Warp& warp, Mask lanes) {
    const Lanes values = warp[source];
    for (const u32 lane : LanesOf{lanes})
      warp.at(result, lane) = function(values, static_cast<Mask>(lanes & warp[members][lane]), lane);
  };
}

Mask lanes_equal(const Lanes& values, u64 wanted, u32 bits) {
  u64 equal = 0;
  for (u64 lane = 0; lane < kLanes; ++lane)
    equal |= u64{((values[lane] ^ wanted) & low_bits(bits)) == 0} << lane;
  return equal;
}

Action vote(Statement& s) {
  const u32 mode = s.take_one({"ballot", "any", "all", "uni"});
  s.expect({mode == 0 ? "b32" : "pred"});
  return across_members(s, [=](const Lanes& votes, Mask members, u32) -> u32 {
    const Mask ayes = lanes_equal(votes, 1, 1) & members;
    return std::array<u32, 4>{ayes, ayes != 0, ayes == members, ayes == 0 || ayes == members}[mode];
  });
}

Action match(Statement& s) {
  s.expect({"any"});
  const u32 bits = s.take_type().bits;
  return across_members(s, [=](const Lanes& values, Mask members, u32 lane) {
    return lanes_equal(values, values[lane], bits) & members;
  });
}

Action reduce(Statement& s) {
  const u32 mode = s.take_one({"add", "min", "max", "and", "or", "xor"});
  const Type type = s.take_type();
  require(!type.is_float(), "unknown type");
  return across_members(s, [=](const Lanes& values, Mask members, u32) {
    u64 a = values[first_lane(members)];
    for (const u32 lane : LanesOf{members & (members - 1)}) {
      const u64 b = values[lane];
      const bool less = type.rank(a) < type.rank(b);
      a = std::array{a + b, less ? a : b, less ? b : a, a & b, a | b, a ^ b}[mode];
    }
    return a;
  });
}

// Lane l holds two adjacent elements of row l / 4.
Action transpose(Statement& s) {
  s.expect({"sync", "aligned", "m8n8", "trans", "b16"});
  s.needs_whole_warp();
  const Value result = s.result(), source = s.value();
  return [=](Warp& warp, Mask lanes) {
    const Lanes pairs = warp[source];
    const auto element = [&](u32 row, u32 column) {
      return field(pairs[row * 4 + column / 2], column % 2 * 16, 16);
    };
    for (const u32 lane : LanesOf{lanes})
      warp.at(result, lane) = element(lane % 4 * 2, lane / 4) | u64{element(lane % 4 * 2 + 1, lane / 4)}
                                                                    << 16;
  };
}

Action elect(Statement& s) {
  const std::array<Value, 2> results = s.results_with_predicate();
  const Value members = take_members(s);
  return [=](Warp& warp, Mask lanes) {
    for (const u32 lane : LanesOf{lanes}) {
      const u32 leader = first_lane(lanes & warp[members][lane]);
      warp.at(results[0], lane) = leader;
      warp.at(results[1], lane) = u64{lane == leader};
    }
  };
}

}  // namespace

Action decode_collective(Statement& s) {
  if (s.name() == "shfl") return shuffle(s);
  if (s.name() == "vote") return vote(s);
  if (s.name() == "match") return match(s);
  if (s.name() == "redux") return reduce(s);
  if (s.name() == "movmatrix") return transpose(s);
  if (s.name() == "elect") return elect(s);
  if (s.name() != "bar" || !s.take("warp")) return {};
  take_members(s);
  return no_effect();
}

}  // namespace moiety::simulator
