#include "src/formats/safetensors.h"

#include <bit>
#include <charconv>

#include "src/support/error.h"
#include "src/support/json.h"

namespace moiety::safetensors {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr const char* kMetadata = "__metadata__";
constexpr i64 kLengthBytes = sizeof(u64);
constexpr u64 kLongestHeader = 100'000'000;  // the format's own limit

// Of the JSON that a header is: objects, strings, and arrays of counts, nested no deeper than the format is.
class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Header header() {
    Header header;
    members([&](const std::string& name) {
      if (name == kMetadata) {
        members([&](const std::string& key) { header.metadata[key] = string(); });
      } else {
        header.tensors[name] = entry();
      }
    });
    if (peek() != kEnd) refuse("the end");
    return header;
  }

 private:
  static constexpr int kEnd = -1;

  Entry entry() {
    Entry entry;
    members([&](const std::string& field) {
      if (field == "dtype") {
        entry.dtype = string();
      } else if (field == "shape") {
        entry.shape = counts();
      } else {
        const std::vector<i64> offsets = field == "data_offsets" ? counts() : std::vector<i64>();
        if (offsets.size() != 2) refuse("a dtype, a shape or two data_offsets");
        entry.begin = offsets[0], entry.end = offsets[1];
      }
    });
    return entry;
  }

  void members(const auto& read) {
    sequence('{', '}', [&] {
      const std::string name = string();
      expect(':');
      read(name);
    });
  }

  std::vector<i64> counts() {
    std::vector<i64> values;
    sequence('[', ']', [&] {
      peek();
      const auto [end, error] =
          std::from_chars(text_.data() + at_, text_.data() + text_.size(), values.emplace_back());
      if (error != std::errc() || values.back() < 0) refuse("a count");
      at_ = end - text_.data();
    });
    return values;
  }

  void sequence(char open, char close, const auto& read) {
    expect(open);
    for (bool first = true; peek() != close; first = false) {
      if (!first) expect(',');
      read();
    }
    ++at_;
  }

  // Escapes are kept as they are: no name or value that means something here has one.
  std::string string() {
    expect('"');
    const size_t begin = at_;
    while (at_ < text_.size() && text_[at_] != '"') at_ += text_[at_] == '\\' ? 2 : 1;
    if (at_ >= text_.size()) refuse("the end of a string");
    return std::string(text_.substr(begin, at_++ - begin));
  }

  int peek() {
    at_ = lesser(text_.find_first_not_of(" \t\r\n", at_), text_.size());
    return at_ < text_.size() ? static_cast<u8>(text_[at_]) : kEnd;
  }

  void expect(char character) {
    if (peek() != character) refuse(concat("'", character, "'"));
    ++at_;
  }

  [[noreturn]] void refuse(const std::string& expected) const {
    fail(MOIETY_BAD_VALUE, "has a damaged header; expected ", expected, " at byte ", kLengthBytes + at_);
  }

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace

std::string encode(const Header& header) {
  const auto number = [](i64 value) { return std::to_string(value); };
  const auto pair = [](const auto& item) {
    return json::string(item.first) + ": " + json::string(item.second);
  };
  std::string text = concat("{", json::string(kMetadata), ": {", join(header.metadata, pair), "}");
  for (const auto& [name, entry] : header.tensors) {
    text += concat(", ", json::string(name), ": ",
                   json::object({{"dtype", json::string(entry.dtype)},
                                 {"shape", json::array(entry.shape, number)},
                                 {"data_offsets", json::array(std::array{entry.begin, entry.end}, number)}}));
  }
  text += '}';
  text.resize(round_up<size_t>(text.size(), kLengthBytes), ' ');  // so that the tensors are aligned
  const u64 length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

Header read_header(std::istream& file, i64 file_bytes) {
  u64 length = 0;
  if (!file.read(reinterpret_cast<char*>(&length), kLengthBytes) ||
      (file_bytes > kLengthBytes && file.peek() != '{')) {
    fail(MOIETY_BAD_VALUE, "is not a safetensors file");
  }
  if (length > kLongestHeader) {
    fail(MOIETY_BAD_VALUE, "is not a safetensors file: it claims a header of ", length,
         " bytes; expected at most ", kLongestHeader);
  }
  const i64 left = file_bytes - kLengthBytes;
  std::string text(lesser<u64>(length, left), '\0');
  if (text.size() < length || !file.read(text.data(), std::ssize(text)))
    fail(MOIETY_BAD_VALUE, "is cut short: it has ", left, " bytes of its header; expected ", length);
  return Parser(text).header();
}

}  // namespace moiety::safetensors
