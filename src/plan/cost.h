// A model of the hardware that ranks tactics without running them.
#pragma once

#include "src/plan/family.h"

namespace moiety {

struct Estimate {
  double seconds;
  double waves;  // tiles for each resident cluster
};

Estimate estimate(const GemmProblem& problem, const GemmTactic& tactic, const DeviceProfile& device);
// `longest` is the most rows in a segment.
Estimate estimate(const WgradProblem& problem, const WgradTactic& tactic, i32 longest,
                  const DeviceProfile& device);

// How many groups the estimates take to have any of so many rows.
double groups_with_rows(double rows, double groups);

// The seconds in which all the SMs together do so many multiply-adds, and nothing else.
double estimate_products(double macs, const Pace& pace, const DeviceProfile& device);
// The seconds of a launch that only reads and writes so many bytes.
double estimate_pass(double bytes, const DeviceProfile& device);

}  // namespace moiety
