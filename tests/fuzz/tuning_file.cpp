// Reads a tuning file as it is, and with each line's checksum set right. In that one, "$" stands for the key
// of a problem, whose tactic is then looked up.
#include <sstream>

#include "src/plan/planner.h"
#include "src/plan/profiles.h"
#include "src/support/error.h"
#include "src/support/files.h"
#include "src/tune/key.h"
#include "src/tune/tuner.h"
#include "tests/fuzz/support/harness.h"

namespace moiety::fuzz {
namespace {

constexpr GemmProblem kProblem{{.input = DType::bf16, .output = DType::bf16}, 48, 8, 512, 256};
constexpr std::string_view kSources = "0123456789abcdef";

const DeviceProfile& card() { return named_profile("A100"); }

std::string sealed(std::string_view input) {
  static const std::string key = tune::key_of(kProblem, card(), kSources);
  std::string file;
  std::istringstream lines{std::string(input)};
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('$')) line.replace(0, 1, key);
    if (line.find(" tactic=") != std::string::npos) {
      line = line.substr(0, line.rfind(" check="));
      line += " check=" + checksum(line);
    }
    file += line + '\n';
  }
  return file;
}

void try_file(std::string_view text) {
  const std::filesystem::path path = scratch_folder() / "tuning";
  overwrite(path, text);
  tune::FileContents read = tune::read_tuning_file(path);
  if (!read.complaint.empty()) require_readable(read.complaint);
  if (read.foreign) return require(read.winners.empty(), "a foreign file gives nothing");
  // A warning may quote one.
  for (const auto& [key, tactic] : read.winners) require_readable("tactic " + tactic);

  tune::Tuner tuner;
  tuner.end(tuner.begin(path, false));
  const std::string tactic = tuner.tactic_for(kProblem, {card(), kSources});
  if (!tactic.empty()) require(!choose_tactic(kProblem, card(), tactic).tactic.refused(), "a winner can run");

  tune::add_to_tuning_file(path, {{"key", "new"}});
  read.winners["key"] = "new";
  const tune::FileContents again = tune::read_tuning_file(path);
  require(again.complaint.empty() && again.winners == read.winners, "adding keeps every intact entry",
          again.complaint);
}

}  // namespace

void test_one(std::string_view input) {
  try_file(input);
  if (const std::string file = sealed(input); file != input) try_file(file);
}

}  // namespace moiety::fuzz
