#include "tests/simulator/ptx/statement.h"

#include <algorithm>
#include <charconv>

#include "tests/simulator/ptx/names.h"
#include "tests/simulator/ptx/tokens.h"

namespace moiety::simulator {

Statement::Statement(std::string_view opcode, Tokens& tokens, Names& names, Instruction& instruction)
    : names_(names), instruction_(instruction), name_(opcode.substr(0, opcode.find('.'))) {
  for (size_t dot = name_.size(); dot < opcode.size(); dot += 1 + modifiers_.back().size())
    modifiers_.push_back(opcode.substr(dot + 1, opcode.find('.', dot + 1) - dot - 1));
  if (tokens.take_if(";")) return;
  do {
    operands_.push_back(read_operand(tokens));
  } while (tokens.take_if(","));
  tokens.expect(";");
}

Value Statement::read_value(Tokens& tokens) {
  const Value value = tokens.is_at_number() ? constant(tokens.take_number()) : names_.value(tokens.take());
  if (!value.is_constant) instruction_.registers.push_back(value.index);
  return value;
}

void Statement::read_list(Tokens& tokens, std::vector<Value>& values) {
  tokens.expect("{");
  do {
    values.push_back(read_value(tokens));
  } while (tokens.take_if(","));
  tokens.expect("}");
}

Statement::Operand Statement::read_operand(Tokens& tokens) {
  using Form = Operand::Form;
  if (tokens.is_at_number()) {
    const u64 bits = tokens.take_number();
    return {.form = Form::single, .values = {constant(bits)}, .number = bits};
  }
  if (tokens.peek() == "{") {
    Operand operand{Form::list};
    read_list(tokens, operand.values);
    return operand;
  }
  if (tokens.take_if("[")) {
    Operand operand{Form::address, {read_value(tokens)}};
    if (tokens.take_if("+")) operand.offset = tokens.take_number();
    if (tokens.take_if(",")) read_list(tokens, operand.values);
    tokens.expect("]");
    return operand;
  }
  const Value first = read_value(tokens);
  return tokens.take_if("|") ? Operand{Form::pair, {first, read_value(tokens)}}
                             : Operand{Form::single, {first}};
}

bool Statement::is_any(std::initializer_list<std::string_view> names) const {
  return std::ranges::count(names, name_) > 0;
}

bool Statement::has(std::string_view modifier) const { return std::ranges::count(modifiers_, modifier) > 0; }

bool Statement::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

void Statement::expect(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) take_one({modifier});
}

void Statement::ignore(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) take(modifier);
}

std::optional<u32> Statement::take_any(std::initializer_list<std::string_view> choices) {
  for (const std::string_view& choice : choices) {
    if (take(choice)) return &choice - choices.begin();
  }
  return {};
}

u32 Statement::take_one(std::initializer_list<std::string_view> choices) {
  if (const std::optional<u32> place = take_any(choices)) return *place;
  std::string known;
  for (const std::string_view choice : choices) known.append(known.empty() ? "." : " or .").append(choice);
  fault("unknown form; expected %s", known.c_str());
}

std::optional<u32> Statement::take_number(std::string_view before, std::string_view after) {
  for (const std::string_view modifier : modifiers_) {
    if (!modifier.starts_with(before)) continue;
    u32 number = 0;
    const auto [end, error] = std::from_chars(modifier.begin() + before.size(), modifier.end(), number);
    if (error == std::errc() && std::string_view(end, modifier.end()) == after && take(modifier))
      return number;
  }
  return {};
}

bool Statement::has_float_type() const {
  return std::ranges::any_of(modifiers_, [](std::string_view modifier) {
    const Type* const type = type_named(modifier);
    return type != nullptr && type->is_float();
  });
}

Type Statement::take_type() {
  for (const std::string_view modifier : modifiers_) {
    if (const Type* type = type_named(modifier); type != nullptr && take(modifier)) return *type;
  }
  fault("unknown type");
}

bool Statement::is_at_list() const { return has_operand() && operands_[next_].form == Operand::Form::list; }

bool Statement::is_at_address() const {
  return has_operand() && operands_[next_].form == Operand::Form::address;
}

const Statement::Operand& Statement::take_operand(std::initializer_list<Operand::Form> forms) {
  require(has_operand(), "an operand is missing");
  if (std::ranges::count(forms, operands_[next_].form) == 0) fault("unknown form of operand %zu", next_ + 1);
  return operands_[next_++];
}

void Statement::count_results(const std::vector<Value>& values) {
  for (const Value value : values) {
    require(!value.is_constant && (value.index == kSink || value.index >= kSpecials),
            "a result must be a register");
  }
  instruction_.results += values.size();
}

Value Statement::result() { return results(1)[0]; }

std::array<Value, 2> Statement::results_with_predicate() {
  const std::vector<Value>& values = take_operand({Operand::Form::single, Operand::Form::pair}).values;
  count_results(values);
  return {values[0], values.size() == 2 ? values[1] : Value{kSink}};
}

std::vector<Value> Statement::results() {
  std::vector<Value> values = list();
  count_results(values);
  return values;
}

std::vector<Value> Statement::results(size_t count) {
  std::vector<Value> values = list(count);
  count_results(values);
  return values;
}

std::vector<Value> Statement::list() {
  return take_operand({Operand::Form::single, Operand::Form::list}).values;
}

std::vector<Value> Statement::list(size_t count) {
  std::vector<Value> values = list();
  if (values.size() != count) fault("operand %zu has %zu values; expected %zu", next_, values.size(), count);
  return values;
}

Value Statement::value() { return take_operand({Operand::Form::single}).values[0]; }

u64 Statement::number() {
  if (const std::optional<u64> number = take_operand({Operand::Form::single}).number) return *number;
  fault("operand %zu must be a number", next_);
}

Address Statement::address() {
  const Operand& operand = take_operand({Operand::Form::address});
  return {operand.values[0], operand.offset, {operand.values.begin() + 1, operand.values.end()}};
}

Value Statement::constant(u64 bits) { return names_.constant(bits); }

void Statement::expect_nothing_left() const {
  if (!modifiers_.empty()) fault("unknown modifier .%s", std::string(modifiers_[0]).c_str());
  if (has_operand()) fault("unknown operand %zu", next_ + 1);
}

}  // namespace moiety::simulator
