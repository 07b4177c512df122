// One instruction as it is written. Its decoder takes each modifier and operand that it understands, and if
// any is left over the kernel is refused.
#pragma once

#include <initializer_list>
#include <string_view>

#include "tests/simulator/base/numbers.h"
#include "tests/simulator/ptx/kernel.h"

namespace moiety::simulator {

class Names;
class Tokens;

struct Address {
  Value base;
  u64 offset = 0;
  std::vector<Value> coordinates;  // in `[map, {x, y}]`
};

class Statement {
 public:
  // Reads the operands, and the semicolon.
  Statement(std::string_view opcode, Tokens& tokens, Names& names, Instruction& instruction);

  std::string_view name() const { return name_; }
  bool is_any(std::initializer_list<std::string_view> names) const;

  // ---- Modifiers, in any order ----

  bool has(std::string_view modifier) const;
  bool take(std::string_view modifier);
  void expect(std::initializer_list<std::string_view> modifiers);
  // For those that change nothing here, such as hints to a cache.
  void ignore(std::initializer_list<std::string_view> modifiers);
  // The place of the one that it has among `choices`, if any.
  std::optional<u32> take_any(std::initializer_list<std::string_view> choices);
  u32 take_one(std::initializer_list<std::string_view> choices);
  // The number in one such as `x4` or `3d`.
  std::optional<u32> take_number(std::string_view before, std::string_view after = "");
  bool has_float_type() const;
  // The first that is left.
  Type take_type();

  // ---- Operands, from left to right ----

  size_t operands_left() const { return operands_.size() - next_; }
  bool has_operand() const { return operands_left() > 0; }
  bool is_at_list() const;
  bool is_at_address() const;
  Value result();
  // `a|b`, or `a` and the sink.
  std::array<Value, 2> results_with_predicate();
  // In braces, or a single one.
  std::vector<Value> results();
  std::vector<Value> results(size_t count);
  std::vector<Value> list();
  std::vector<Value> list(size_t count);
  Value value();
  u64 number();
  Address address();
  Value constant(u64 bits);

  // ---- What the scheduler must know ----

  void needs_lanes(Value members) { instruction_.members = members; }
  void needs_whole_warp() { needs_lanes(constant(kAllLanes)); }
  void set_kind(Instruction::Kind kind) { instruction_.kind = kind; }

  void expect_nothing_left() const;

 private:
  struct Operand {
    enum class Form : u8 { single, pair, list, address };

    Form form;
    std::vector<Value> values;
    u64 offset = 0;
    std::optional<u64> number;
  };

  Value read_value(Tokens& tokens);
  void read_list(Tokens& tokens, std::vector<Value>& values);
  Operand read_operand(Tokens& tokens);
  const Operand& take_operand(std::initializer_list<Operand::Form> forms);
  void count_results(const std::vector<Value>& values);

  Names& names_;
  Instruction& instruction_;
  std::string_view name_;
  std::vector<std::string_view> modifiers_;
  std::vector<Operand> operands_;
  size_t next_ = 0;
};

}  // namespace moiety::simulator
