// A problem is what a call's arguments say apart from their addresses and data. Each kind of problem lists
// its properties once, in `Problem::properties(visit, problems...)`, which calls `visit(name, values...)` for
// each. Hashing, and deciding whether a plan serves a call, follow from that list.
#pragma once

#include <ostream>
#include <string>
#include <type_traits>

#include "src/backend/device.h"
#include "src/backend/names.h"
#include "src/support/error.h"

namespace moiety::ops {

// A property's name in three parts, which are joined only for a message.
struct Phrase {
  const char *before, *name, *after;

  friend std::ostream& operator<<(std::ostream& text, const Phrase& phrase) {
    return text << phrase.before << phrase.name << phrase.after;
  }
};

// A count that may be lower in a call than in its plan.
enum class UpTo : i32 {};

inline std::string describe(UpTo count) { return describe(static_cast<i32>(count)); }

template <class Value>
bool serves(Value planned, Value given) {
  return planned == given;
}
inline bool serves(UpTo planned, UpTo given) { return given <= planned; }
inline bool serves(Storage planned, Storage given) { return planned == given || planned == Storage::strided; }

// The scales of no rows are empty, and show no span. A problem lists its rows before their scales.
template <class Problem>
void require_served(const Problem& planned, const Problem& given) {
  bool has_rows = true;
  const auto compare = [&]<class Value>(auto name, Value planned_value, Value given_value) {
    if constexpr (std::is_same_v<Value, UpTo>) has_rows = given_value != UpTo{};
    if (!serves(planned_value, given_value) && (has_rows || !std::is_same_v<Value, ScaleSpan>)) {
      fail(MOIETY_BAD_VALUE, name, " is ", describe(given_value), ", but was ", describe(planned_value),
           " when planning; expected the planned arguments, with other data or fewer rows");
    }
  };
  Problem::properties(compare, planned, given);
}

template <class Value>
u64 number_of(Value value) {
  return static_cast<u64>(value);
}
inline u64 number_of(const WeightForm& form) {
  return number_of(form.arrangement) << 16 | number_of(form.scales) << 8 | form.group;
}

template <class Problem>
size_t hash_of(const Problem& problem) {
  constexpr u64 kGoldenRatio = 0x9e3779b97f4a7c15;
  u64 hash = 0;
  const auto mix = [&](auto /*name*/, auto value) { hash = (hash + number_of(value)) * kGoldenRatio; };
  Problem::properties(mix, problem);
  return hash;
}

struct TacticOptions {
  std::string tactic;  // empty leaves the choice to the back end
  int max_sms = 0;

  bool operator==(const TacticOptions&) const = default;
};

// For an operation that leaves its caller only the SM cap to choose when planning.
struct CapOption {
  int max_sms = 0;

  bool operator==(const CapOption&) const = default;
};

}  // namespace moiety::ops
