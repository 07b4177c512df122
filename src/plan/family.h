// A family is one way to multiply on a GPU, such as by wgmma. Its kernels are in kernels/gemm/<family>, and
// all that the host knows of them is in src/plan/families/<family>. The rest of the library sees only this
// header.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kernels/common/tiles/tiling.h"
#include "kernels/wgrad/plan.h"
#include "src/plan/device.h"
#include "src/plan/problem.h"
#include "src/plan/source.h"
#include "src/plan/tensor_layout.h"
#include "src/support/error.h"

namespace moiety {

// One launch, whose kernel, grid and stream are settled. It lacks only the argument.
class Launcher {
 public:
  virtual const DeviceProfile& device() const = 0;
  virtual void encode(TensorMap& map, const tma::Layout& layout) const = 0;
  virtual void launch(const void* argument) const = 0;

 protected:
  ~Launcher() = default;
};

// A tactic's kernel, for the spec that it was fitted to.
template <class Params>
class FamilyKernel {
 public:
  virtual ~FamilyKernel() = default;

  virtual KernelSource source() const = 0;
  // A kernel that takes more than the parameters builds its argument here. That must not allocate.
  virtual void launch(const Params& params, const Launcher& launcher) const { launcher.launch(&params); }
};

constexpr double kIdleTiles = 0.7;  // measured on an H100

// What one block can do, with an SM to itself. It is all that the cost model asks of a family.
struct Pace {
  double macs_per_cycle;
  double gap_cycles;    // lost in each step of the depth
  double store_cycles;  // for each row of a tile
  double memory_stall;  // the share of memory time lost for want of loads in flight
  // For how many tile times the average SM has finished before the last. More, where blocks share an SM.
  double idle_tiles = kIdleTiles;
  // An SM's blocks arrive together as the kernel before leaves it, and may all get a tile while others get
  // none.
  double least_waves = 1;
};

// What the tactics of a GEMM and of a wgrad have in common.
template <class Params>
struct BasicTactic {
  std::shared_ptr<const FamilyKernel<Params>> kernel;
  TacticReport report;  // the planner adds the family and the estimate
  Pace pace;
  int threads;
  int cluster = 1;
  int registers = 0;  // that each thread must be compiled with; 0 for any number

  bool refused() const { return !report.refused.empty(); }
};

struct GemmTactic : BasicTactic<GemmParams> {
  TileShape tile;     // of one cluster
  int weight_rows;    // of that tile
  int fewest_tokens;  // a narrower tile takes as long as one this wide
  i32 row_sum_parts;  // see GemmParams::row_sums
  // 1, or `cluster` if that splits K and not the tokens. In a batch-invariant problem, the tactics of a
  // family that agree on it must give the same bits, wherever a row lies in its tile.
  int k_parts = 1;
  bool draws_tiles = true;  // from GemmParams::tile_counter, if there is one

  // The planner sets these.
  int resident_blocks = 0;  // on the whole device, or within the problem's SM cap
  int most_blocks = 0;      // of a launch
};

// A cluster's blocks lie side by side along m, and share b.
struct WgradTactic : BasicTactic<wgrad::Arguments> {
  int tile_m, tile_n, depth;  // of one block

  // The planner sets these.
  i64 tiles = 0;     // of one group, each for a whole cluster
  int clusters = 0;  // that can be resident
};

// The extents along `a` and along `b`.
inline std::pair<i32, i32> extents_of(const WgradProblem& problem) {
  return wgrad::swaps(problem.spec) ? std::pair(problem.k, problem.n) : std::pair(problem.n, problem.k);
}

// The part of a tactic that follows from its family's wgrad_plan.h.
template <class Shape>
WgradTactic tiled_as(const Shape& shape, const char* family, int cluster = 1) {
  WgradTactic tactic{};
  tactic.report = {.name = concat(family, "_", Shape::kTileM, "x", Shape::kTileN, cluster > 1 ? "_pair" : ""),
                   .shared_bytes = shape.shared_bytes(),
                   .blocks_per_sm = Shape::kBlocksPerSm};
  tactic.threads = Shape::kThreads;
  tactic.cluster = cluster;
  tactic.tile_m = Shape::kTileM;
  tactic.tile_n = Shape::kTileN;
  tactic.depth = Shape::kDepth;
  return tactic;
}

struct Family {
  const char* name;
  bool uses_tensor_cores;
  bool uses_tma;
  // Why the card lacks the family's instructions. Like every reason it completes "it ...", and is empty if
  // there is none.
  std::string (*why_absent)(const DeviceProfile&);
  // Every tactic, fitted to the problem and the card. One that cannot take the problem says why. The planner
  // checks shared memory and the SM cap.
  std::vector<GemmTactic> (*gemm_tactics)(const GemmProblem&, const DeviceProfile&);
  std::vector<WgradTactic> (*wgrad_tactics)(const WgradProblem&, const DeviceProfile&);
  bool needs_specific_target = false;  // see Target::is_specific
  // A card has shown that its sums have the bits of mma.sync's, which the kernels for a few tokens use.
  bool adds_like_mma = false;
  // It has never run on a card. Until a machine has enabled it, only a caller who names a tactic gets it.
  bool unproven = false;
  bool takes_transposed = false;  // see GemmSpec::transposed
};

// The fastest first. The last takes any problem on any card.
std::span<const Family> families();

}  // namespace moiety
