// What the tuner needs of a device. Any call may throw.
#pragma once

#include <string>
#include <vector>

#include "src/tune/problem.h"

namespace moiety::tune {

// How many different sets of group sizes a bench has for a problem.
constexpr int kDraws = 31;

class Bench {
 public:
  virtual ~Bench() = default;

  // Makes the operands of the problem that the other calls are about. It is not empty.
  virtual void set_up(const Problem& problem) = 0;
  // Returns at once, so that tactics compile side by side.
  virtual void start_compiling(const std::string& tactic) = 0;
  // Runs the tactic for the first time, and returns part of its output: the same part for every tactic, with
  // NaN for whatever it did not write.
  virtual std::vector<float> sample_output(const std::string& tactic) = 0;
  // Times one launch from a cold cache.
  virtual double seconds(const std::string& tactic, int draw) = 0;
};

}  // namespace moiety::tune
