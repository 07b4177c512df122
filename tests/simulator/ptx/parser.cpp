#include "tests/simulator/ptx/parser.h"

#include <algorithm>
#include <cstring>

#include "tests/simulator/ptx/names.h"
#include "tests/simulator/ptx/tokens.h"

namespace moiety::simulator {
namespace {

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

struct Declaration {
  std::string_view name;
  u32 alignment = 1, element_bytes = 0, count = 1;  // the count is 0 for `name[]`

  // At the end of a state space of `size` bytes, which it makes larger.
  Variable place(u32& size) const {
    const Variable variable{round_up(size, std::max(alignment, element_bytes)), element_bytes * count};
    size = variable.offset + variable.bytes;
    return variable;
  }
};

class Parser {
 public:
  Parser(std::string_view ptx, Decoder decode, Kernel& kernel)
      : tokens_(ptx), decode_(decode), kernel_(kernel), names_(kernel) {}

  void read_module() {
    try {
      while (!read_up_to_entry()) tokens_.skip_braces();
      read_signature();
      read_body();
      link();
    } catch (const Fault& cause) {
      const bool is_between = opcode_.empty();
      fault("%s is refused at line %u of its PTX%s%s: %s", kernel_.name.c_str(),
            is_between ? tokens_.line() : kernel_.instructions.back().line, is_between ? "" : ", ",
            std::string(opcode_).c_str(), cause.what());
    }
  }

 private:
  struct Branch {
    size_t instruction;
    std::string_view label;
    u32 scope;
  };

  // Whether that entry is the wanted one.
  bool read_up_to_entry() {
    while (!tokens_.take_if(".entry")) {
      require(!tokens_.peek().empty(), "there is no such entry");
      if (is_one_of(tokens_.peek(), {".visible", ".extern", ".weak"})) {
        tokens_.take();
      } else if (tokens_.take_if(".section")) {
        tokens_.skip_braces();
      } else {
        read_directive();
      }
    }
    return tokens_.take() == kernel_.name;
  }

  Declaration read_declaration() {
    Declaration declaration;
    for (bool is_pointer = false; tokens_.peek().starts_with('.');) {
      const std::string_view word = tokens_.take();
      if (word == ".align") {
        const u32 alignment = tokens_.take_number();
        if (!is_pointer) declaration.alignment = alignment;  // or else it is that of what it points at
      } else if (is_one_of(word, {".ptr", ".global"})) {
        is_pointer = true;
      } else if (const Type* type = type_named(word == ".f64" ? "b64" : word.substr(1))) {
        declaration.element_bytes = type->bytes();
      } else {
        fault("unknown attribute %s", std::string(word).c_str());
      }
    }
    declaration.name = tokens_.take();
    if (tokens_.take_if("[")) {
      declaration.count = tokens_.is_at_number() ? tokens_.take_number() : 0;
      tokens_.expect("]");
    }
    return declaration;
  }

  void read_module_variable() {
    const Declaration declaration = read_declaration();
    u32 size = kernel_.module_bytes.size();
    const Variable variable = declaration.place(size);
    kernel_.module_bytes.resize(size);
    names_.define(declaration.name, names_.constant(start_of(Window::module) + variable.offset));
    if (!tokens_.take_if("=")) return;
    const bool is_list = tokens_.take_if("{");
    u32 offset = variable.offset;
    do {
      const u64 bits = tokens_.take_number();
      require(offset < size, "a variable has too many values");
      std::memcpy(&kernel_.module_bytes[offset], &bits, declaration.element_bytes);
      offset += declaration.element_bytes;
    } while (tokens_.take_if(","));
    if (is_list) tokens_.expect("}");
  }

  void read_shared_variable() {
    const Declaration declaration = read_declaration();
    const Value address = names_.new_register();
    names_.define(declaration.name, address);
    if (declaration.count == 0) {
      dynamic_symbols_.push_back(address.index);
      dynamic_alignment_ = std::max(dynamic_alignment_, declaration.alignment);
    } else {
      kernel_.shared_symbols.push_back(
          {address.index, declaration.place(kernel_.static_shared_bytes).offset});
    }
  }

  // Any register has room for any type.
  void read_registers(std::string_view type) {
    const bool are_predicates = type == ".pred";
    do {
      const std::string_view name = tokens_.take();
      if (tokens_.take_if("<")) {
        names_.define_registers(name, tokens_.take_number(), are_predicates);
        tokens_.expect(">");
      } else {
        names_.define(name, names_.new_register(are_predicates));
      }
    } while (tokens_.take_if(","));
  }

  void read_directive() {
    if (is_one_of(tokens_.peek(), {".version", ".target", ".address_size", ".file", ".loc"}))
      return tokens_.skip_line();
    const std::string_view word = tokens_.take();
    if (word == ".reg" || word.starts_with(".reg.")) {
      read_registers(word == ".reg" ? tokens_.take() : word.substr(word.rfind('.')));
    } else if (word == ".global" || word == ".const") {
      read_module_variable();
    } else if (word == ".shared") {
      read_shared_variable();
    } else if (word == ".local") {
      const Declaration declaration = read_declaration();
      names_.define(declaration.name, names_.constant(declaration.place(kernel_.local_bytes).offset));
    } else if (word == ".pragma") {
      tokens_.take();
    } else {
      fault("unknown directive %s", std::string(word).c_str());
    }
    tokens_.expect(";");
  }

  void read_signature() {
    tokens_.expect("(");
    while (tokens_.take_if(".param")) {
      const Declaration declaration = read_declaration();
      kernel_.parameters.push_back(declaration.place(kernel_.parameter_bytes));
      names_.define(declaration.name, names_.constant(kernel_.parameters.back().offset));
      tokens_.take_if(",");
    }
    tokens_.expect(")");
    while (tokens_.peek() != "{") {
      const std::string_view word = tokens_.take();
      if (word == ".explicitcluster") continue;
      if (!is_one_of(word, {".maxntid", ".reqntid", ".reqnctapercluster", ".minnctapersm", ".maxnreg"}))
        fault("unknown directive %s", std::string(word).c_str());
      u32 product = tokens_.take_number();
      while (tokens_.take_if(",")) product *= tokens_.take_number();
      if (word.ends_with("ntid")) kernel_.most_threads = product;
      if (word == ".reqntid") kernel_.least_threads = product;
      if (word == ".reqnctapercluster") kernel_.cluster = product;
    }
  }

  void read_body() {
    do {
      if (tokens_.take_if("{")) {
        names_.open_scope();
      } else if (tokens_.take_if("}")) {
        names_.close_scope();
      } else if (tokens_.peek().starts_with('.')) {
        read_directive();
      } else if (!tokens_.take_if(";")) {
        read_label_or_instruction();
      }
    } while (names_.scope() != 0);
    kernel_.instructions.push_back(
        {.kind = Instruction::Kind::exit, .opcode = "ret", .line = tokens_.line()});
  }

  void read_after_label(std::string_view label) {
    if (!tokens_.take_if(".branchtargets")) return names_.define_label(label, kernel_.instructions.size());
    do {
      tables_[label].push_back(tokens_.take());
    } while (tokens_.take_if(","));
  }

  void read_branch(Instruction& instruction, bool is_indexed) {
    instruction.kind = Instruction::Kind::branch;
    if (is_indexed) {
      const Value index = names_.value(tokens_.take());
      require(!index.is_constant, "the index must be a register");
      instruction.registers.push_back(index.index);
      tokens_.expect(",");
    }
    const std::string_view name = tokens_.take();
    for (const std::string_view label : is_indexed ? tables_[name] : std::vector{name})
      branches_.push_back({kernel_.instructions.size() - 1, label, names_.scope()});
    tokens_.expect(";");
  }

  void read_label_or_instruction() {
    Instruction read{.line = tokens_.line()};
    if (tokens_.take_if("@")) {
      read.guard_is_negated = tokens_.take_if("!");
      read.guard = names_.value(tokens_.take());
    }
    const std::string_view word = tokens_.take();
    if (tokens_.take_if(":")) return read_after_label(word);

    read.opcode = opcode_ = word;
    kernel_.has_mbarriers |= word.starts_with("mbarrier");
    Instruction& instruction = kernel_.instructions.emplace_back(std::move(read));
    if (is_one_of(word, {"bra", "bra.uni", "brx.idx", "brx.idx.uni"})) {
      read_branch(instruction, word.starts_with("brx"));
    } else if (word == "ret" || word == "exit") {
      instruction.kind = Instruction::Kind::exit;
      tokens_.expect(";");
    } else {
      Statement statement(word, tokens_, names_, instruction);
      instruction.action = decode_(statement);
      statement.expect_nothing_left();
    }
    opcode_ = {};
  }

  void link() {
    for (const auto& [instruction, label, scope] : branches_)
      kernel_.instructions[instruction].targets.push_back(names_.label(label, scope));
    kernel_.static_shared_bytes = round_up(kernel_.static_shared_bytes, dynamic_alignment_);
    for (const u32 index : dynamic_symbols_)
      kernel_.shared_symbols.push_back({index, kernel_.static_shared_bytes});
  }

  Tokens tokens_;
  Decoder decode_;
  Kernel& kernel_;
  Names names_;
  std::string_view opcode_;  // while an instruction is being read
  std::vector<Branch> branches_;
  std::unordered_map<std::string_view, std::vector<std::string_view>> tables_;  // of labels
  std::vector<u32> dynamic_symbols_;
  u32 dynamic_alignment_ = kVectorBytes;
};

}  // namespace

Kernel parse(std::string_view ptx, std::string_view entry, Decoder decode) {
  Kernel kernel{.name = std::string(entry)};
  Parser(ptx, decode, kernel).read_module();
  return kernel;
}

}  // namespace moiety::simulator
