#include "src/tune/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <sstream>
#include <thread>
#include <vector>

#include "src/support/error.h"
#include "src/support/excerpt.h"
#include "src/support/files.h"

namespace moiety::tune {
namespace {

namespace fs = std::filesystem;

// The first line, then "<key> tactic=<name> check=<checksum of all before it>" for each entry, then the last.
constexpr std::string_view kFirstLine = "moiety tuning, format 1";
constexpr std::string_view kAnyFormat = kFirstLine.substr(0, kFirstLine.rfind(' ') + 1);
constexpr std::string_view kTactic = " tactic=";
constexpr std::string_view kCheck = " check=";
constexpr std::string_view kLastLine = "end";
constexpr std::string_view kMarkBytes = "\xEF\xBB\xBF\xFE\xFF";  // of any byte order mark

// Some 150,000 entries. A path that names a model's weights by mistake must not have them read.
constexpr uintmax_t kMostBytes = 64 << 20;

// The lines that are not blank, with single spaces between their words. The text is ASCII, so UTF-16 is
// undone by dropping its zero bytes.
std::vector<std::string> tidy_lines(std::string text) {
  std::erase(text, '\0');
  text.erase(0, text.find_first_not_of(kMarkBytes));
  std::ranges::replace(text, '\r', '\n');
  std::vector<std::string> lines;
  std::istringstream rest(text);
  for (std::string raw; std::getline(rest, raw);) {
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
  const std::string first = lines.empty() ? "" : lines.front();
  const bool cut_in_first_line = lines.size() == 1 && kFirstLine.starts_with(first);
  if (first != kFirstLine && !cut_in_first_line) {
    return foreign(first.starts_with(kAnyFormat) ? "has a format that this release does not know"
                                                 : concat("does not start with '", kFirstLine, "'"));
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

// Keeps other processes from replacing a file between our reading and our replacing it. Where there are no
// locks, or one is held too long, we go on: at worst an entry is lost and has to be measured again.
class FolderLock {
 public:
  explicit FolderLock(const fs::path& folder) : descriptor_(open(folder.c_str(), O_RDONLY | O_CLOEXEC)) {
    constexpr int kPatienceMilliseconds = 2000;
    for (int waited = 0; waited < kPatienceMilliseconds; ++waited) {
      if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  ~FolderLock() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  int descriptor_;
};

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
  if (text.find_first_not_of(concat(kMarkBytes, " \t\r\n")) == std::string::npos) {
    return {.complaint = "is empty", .blank = true};
  }
  return parse(tidy_lines(text));
}

void add_to_tuning_file(const fs::path& path, const Winners& winners) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);  // if this fails, so does the writing
  const FolderLock lock(path.parent_path());
  FileContents contents = read_tuning_file(path);
  if (contents.foreign) fail(MOIETY_FAILED, "it ", contents.complaint);
  for (const auto& [key, tactic] : winners) contents.winners[key] = tactic;

  std::string text = concat(kFirstLine, '\n');
  for (const auto& [key, tactic] : contents.winners) text += line_of(key, tactic) + '\n';
  error = replace_file(path, concat(text, kLastLine, '\n'));
  if (error) fail(MOIETY_FAILED, error.message());
}

}  // namespace moiety::tune
