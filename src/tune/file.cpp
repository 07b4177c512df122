#include "src/tune/file.h"

#include <algorithm>
#include <sstream>
#include <vector>

#include "src/support/error.h"
#include "src/support/excerpt.h"
#include "src/support/files.h"
#include "src/support/folder_lock.h"

namespace moiety::tune {
namespace {

namespace fs = std::filesystem;

// The first line, then "<key> tactic=<name> check=<checksum of all before it>" for each entry, then the last.
constexpr std::string_view kFirstLine = "moiety tuning, format 1";
constexpr std::string_view kAnyFormat = kFirstLine.substr(0, kFirstLine.rfind(' ') + 1);
constexpr std::string_view kTactic = " tactic=";
constexpr std::string_view kCheck = " check=";
constexpr std::string_view kLastLine = "end";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";  // of UTF-8

// Some 150,000 entries. A path that names a model's weights by mistake must not have them read.
constexpr uintmax_t kMostBytes = 64 << 20;

// The lines that are not blank, with single spaces between their words.
std::vector<std::string> tidy_lines(std::string text) {
  std::ranges::replace(text, '\r', '\n');
  std::vector<std::string> lines;
  std::istringstream rest(text);
  for (std::string raw; std::getline(rest, raw);) {
    if (raw.starts_with(kByteOrderMark)) raw.erase(0, kByteOrderMark.size());
    std::string line;
    std::istringstream words(raw);
    for (std::string word; words >> word;) line += (line.empty() ? "" : " ") + word;
    if (!line.empty()) lines.push_back(std::move(line));
  }
  return lines;
}

std::string line_of(std::string_view key, std::string_view tactic) {
  const std::string entry = concat(key, kTactic, tactic);
  return concat(entry, kCheck, checksum(entry));
}

bool add_entry(const std::string& line, Winners& winners) {
  const std::string_view entry = std::string_view(line).substr(0, line.rfind(kCheck));
  const size_t key_size = entry.rfind(kTactic);
  if (key_size == std::string_view::npos) return false;
  const std::string key(entry.substr(0, key_size));
  const std::string tactic(entry.substr(key_size + kTactic.size()));
  if (line != line_of(key, tactic) || tactic != excerpt(tactic)) return false;
  winners[key] = tactic;
  return true;
}

FileContents foreign(std::string complaint) { return {.complaint = std::move(complaint), .foreign = true}; }

FileContents parse(const std::vector<std::string>& lines) {
  if (lines.empty()) return {.complaint = "is empty", .blank = true};
  const std::string& first = lines.front();
  const bool cut_in_first_line = lines.size() == 1 && kFirstLine.starts_with(first);
  if (first != kFirstLine && !cut_in_first_line) {
    return foreign(first.starts_with(kAnyFormat)
                       ? "has a format that this release does not know"
                       : concat("does not start with '", kFirstLine, "' in ASCII or UTF-8"));
  }

  FileContents contents;
  int damaged = 0;
  for (const std::string& line : lines) {
    // These two may come anywhere, so that files can be joined end to end.
    if (line != kFirstLine && line != kLastLine && !add_entry(line, contents.winners)) ++damaged;
  }
  if (lines.back() != kLastLine) {
    contents.complaint = "is cut short";
  } else if (damaged > 0) {
    contents.complaint = concat("has ", damaged, " damaged or edited ", damaged == 1 ? "line" : "lines");
  }
  return contents;
}

}  // namespace

FileContents read_tuning_file(const fs::path& path) {
  std::error_code error;
  if (fs::status(path, error).type() == fs::file_type::not_found) {
    return {.complaint = "does not exist", .blank = true};
  }
  const uintmax_t bytes = fs::file_size(path, error);  // fails on anything but a regular file
  if (!error && bytes > kMostBytes)
    return foreign(concat("is too large to be one, at over ", kMostBytes >> 20, " MiB"));
  const std::string text = error ? "" : read_file(path, error);
  if (error) return foreign(concat("cannot be read (", error.message(), ")"));
  return parse(tidy_lines(text));
}

void add_to_tuning_file(const fs::path& path, const Winners& winners) {
  const FolderLock lock(path);
  FileContents contents = read_tuning_file(path);
  if (contents.foreign) fail(MOIETY_FAILED, "it ", contents.complaint);
  for (const auto& [key, tactic] : winners) contents.winners[key] = tactic;

  std::string text = concat(kFirstLine, '\n');
  for (const auto& [key, tactic] : contents.winners) text += line_of(key, tactic) + '\n';
  const std::error_code error = replace_file(path, concat(text, kLastLine, '\n'));
  if (error) fail(MOIETY_FAILED, error.message());
}

}  // namespace moiety::tune
