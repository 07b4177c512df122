// Runs a target without libFuzzer: on each file that is named or lies in a folder that is, and with -runs=N
// on that many random inputs, which are the same every time.
#include <cstdio>
#include <random>
#include <vector>

#include "tests/fuzz/support/harness.h"

namespace {

namespace fs = std::filesystem;

// From memory of just its size, so that ASan sees a read past it.
void run(std::string_view input) {
  const std::vector<uint8_t> bytes(input.begin(), input.end());
  LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
}

void run_random(int count) {
  constexpr size_t kBytes = 512;
  std::mt19937 random;
  std::string input(kBytes, '\0');
  for (int done = 0; done < count; ++done) {
    for (char& byte : input) byte = static_cast<char>(random());
    run(input);
  }
}

int run_files(const fs::path& path) {
  if (!fs::is_directory(path)) {
    static_cast<void>(std::fprintf(stderr, "%s\n", path.c_str()));
    run(moiety::fuzz::contents(path));
    return 1;
  }
  int count = 0;
  for (const fs::path& entry : fs::directory_iterator(path)) count += run_files(entry);
  return count;
}

}  // namespace

int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape): that is a finding
  constexpr std::string_view kRuns = "-runs=";
  int inputs = 0;
  for (const std::string& argument : std::vector<std::string>(arguments + 1, arguments + count)) {
    if (argument.starts_with(kRuns)) {
      const int runs = std::stoi(argument.substr(kRuns.size()));
      run_random(runs);
      inputs += runs;
    } else {
      inputs += run_files(argument);
    }
  }
  std::printf("Ran %d inputs\n", inputs);
  return inputs > 0 ? 0 : 1;
}
