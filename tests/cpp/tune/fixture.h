// A made-up card and bench, and a scratch folder.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <sstream>

#include "src/plan/planner.h"
#include "src/tune/bench.h"

namespace moiety::tune {

inline DeviceProfile card() {
  return {"Some H100", 90, 132, 232448, 233472, 50 << 20, 1.98e9, 3.35e12, 1024};
}

// The up GEMM of a layer with H = I = 256.
inline GemmProblem up_gemm(i32 tokens = 16, i32 experts = 8, i32 top_k = 2) {
  return {
      .spec = {.input = DType::bf16, .output = DType::bf16, .activation = Activation::swiglu, .gather = true},
      .rows = tokens * top_k,
      .groups = experts,
      .n = 512,
      .k = 256};
}

// The gradient of its weights.
inline WgradProblem up_wgrad() { return {{DType::bf16, DType::bf16, Gathered::x}, 4096, 8, 512, 256}; }

inline std::string default_for(const GemmProblem& problem) {
  return choose_tactic(problem, card(), {}).tactic.report.name;
}

// The tactic that the cost model puts second.
inline std::string rival_for(const GemmProblem& problem) {
  std::vector<TacticReport> tactics = choose_tactic(problem, card(), {}).alternatives;
  std::erase_if(tactics, [&](const TacticReport& tactic) {
    return !tactic.refused.empty() || tactic.name == default_for(problem);
  });
  return std::ranges::min(tactics, {}, &TacticReport::estimated_seconds).name;
}

// What a FakeBench is to do, and what it was asked. It outlives the bench.
struct Script {
  static constexpr double kUsualSeconds = 10e-6;

  std::map<std::string, std::function<double(int draw)>> seconds;
  std::map<std::string, std::vector<float>> outputs;
  std::function<void(std::string_view call, const std::string& tactic)> before = [](auto, const auto&) {};

  std::vector<Problem> problems;
  int benches = 0;  // that exist now

  void takes(const std::string& tactic, double share_of_usual) {
    seconds[tactic] = [=](int) { return share_of_usual * kUsualSeconds; };
  }
};

class FakeBench final : public Bench {
 public:
  explicit FakeBench(Script& script) : script_(script) { ++script_.benches; }
  ~FakeBench() override { --script_.benches; }

  void set_up(const Problem& problem) override {
    script_.problems.push_back(problem);
    script_.before("set_up", {});
  }
  void start_compiling(const std::string& tactic) override { script_.before("start_compiling", tactic); }
  std::vector<float> sample_output(const std::string& tactic) override {
    script_.before("sample_output", tactic);
    return script_.outputs.contains(tactic) ? script_.outputs[tactic] : std::vector<float>{1, -2, 0};
  }
  double seconds(const std::string& tactic, int draw) override {
    script_.before("seconds", tactic);
    return script_.seconds.contains(tactic) ? script_.seconds[tactic](draw) : Script::kUsualSeconds;
  }

 private:
  Script& script_;
};

// What the action prints on stderr.
template <class Action>
std::string log_of(Action action) {
  testing::internal::CaptureStderr();
  EXPECT_NO_THROW(action());
  return testing::internal::GetCapturedStderr();
}

inline testing::AssertionResult is_one_warning(const std::string& log, std::string_view part) {
  if (log.starts_with("moiety: warning: ") && std::ranges::count(log, '\n') == 1 &&
      log.find(part) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "expected one warning with '" << part << "', not: " << log;
}

inline std::string text_of(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

inline void put(const std::filesystem::path& path, const std::string& text) {
  std::ofstream(path, std::ios::binary) << text;
}

class WithFolder : public testing::Test {
 protected:
  ~WithFolder() override { std::filesystem::remove_all(folder); }

  std::filesystem::path folder = mkdtemp((testing::TempDir() + "moiety-XXXXXX").data());
  std::filesystem::path path = folder / "tuning.txt";
};

}  // namespace moiety::tune
