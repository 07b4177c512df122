#include "tests/simulator/machine/warp.h"

#include <utility>

#include "tests/simulator/machine/grid.h"

namespace moiety::simulator {
namespace {

// PTX has thousands of registers, and fresh memory for each warp would cost more than running it. So as on a
// card, they start with what an earlier warp left.
std::vector<std::vector<Lanes>>& spare_registers() {
  static auto& spare = *new std::vector<std::vector<Lanes>>;
  return spare;
}

std::vector<Lanes> take_registers(u32 count) {
  std::vector<Lanes> registers;
  if (!spare_registers().empty()) {
    registers = std::move(spare_registers().back());
    spare_registers().pop_back();
  }
  Lanes poison;
  poison.fill(~u64{0});
  if (registers.size() < count) registers.resize(count, poison);
  return registers;
}

}  // namespace

Warp::Warp(Block& parent, u32 number)
    : block(parent),
      index(number),
      seat(parent.rank % 2 * kMostWarps + number),
      tensor_order(clocks, seat, parent.grid.environment.rules),
      kernel_(*parent.grid.launch.kernel),
      constants_(kernel_.constants.data()),
      registers_(take_registers(kernel_.registers)),
      alive_(low_bits(std::min(kLanes, parent.grid.launch.threads - number * kLanes))),
      steps_left_(parent.grid.environment.most_steps) {
  const Launch& launch = block.grid.launch;
  paths_.push_back({0, alive_});
  clocks.seen[seat] = 1;
  local_memory.assign(kLanes * kernel_.local_bytes, kPoison);
  compute({kLane}, kAllLanes, [](u32 lane) { return lane; });
  compute({kThread}, kAllLanes, [&](u32 lane) { return index * kLanes + lane; });
  registers_[kWarp].fill(index);
  registers_[kThreads].fill(launch.threads);
  registers_[kBlock].fill(block.index);
  registers_[kBlocks].fill(launch.blocks);
  registers_[kRank].fill(block.rank);
  registers_[kRanks].fill(launch.cluster);
  for (const SharedSymbol& symbol : kernel_.shared_symbols)
    registers_[symbol.index].fill((block.rank << kRankShift) + kReservedShared + symbol.offset);
}

Warp::~Warp() { spare_registers().push_back(std::move(registers_)); }

void Warp::write(Value result, Mask lanes, const Lanes& values) {
  Lanes& to = registers_[result.index];
  if (lanes == kAllLanes) {
    to = values;
  } else {
    for (const u32 lane : LanesOf{lanes}) to[lane] = values[lane];
  }
}

Mask Warp::lanes_where(Value predicate) const {
  const Lanes& values = (*this)[predicate];
  u64 lanes = 0;
  for (u64 lane = 0; lane < kLanes; ++lane) lanes |= (values[lane] & 1) << lane;
  return lanes;
}

u64 Warp::uniform(Value value, Mask lanes, u32 bits) const {
  const Lanes& values = (*this)[value];
  const u64 first = values[first_lane(lanes)];
  u64 differences = 0;
  for (const u32 lane : LanesOf{value.is_constant ? 0 : lanes}) differences |= values[lane] ^ first;
  require((differences & low_bits(bits)) == 0, "an operand differs between lanes");
  return first & low_bits(bits);
}

void Warp::poll(u64 seen) {
  if (std::exchange(last_poll_, seen) == seen) outcome_ = Outcome::spinning;
}

Clocks Warp::release() {
  const Clocks known = clocks;
  ++clocks.seen[seat];
  return known;
}

void Warp::note_shared_load(u32 address) {
  if (kernel_.has_mbarriers && block.grid.environment.rules == Rules::isa) loads.add(address);
}

void Warp::leave_loads_in_flight() {
  if (!loads.any()) return;
  for (const u32 address : loads.take_unused(kernel_.registers))
    block.shared.read_until_fence(address, now());
}

bool Warp::lacks_members(const Instruction& instruction, Mask lanes) const {
  if (!instruction.members) return false;
  const Lanes& members = (*this)[*instruction.members];
  Mask wanted = 0;
  for (const u32 lane : LanesOf{lanes}) {
    require(has_lane(members[lane], lane), "a lane is not in its own mask of members");
    wanted |= members[lane];
  }
  return (wanted & alive_ & ~lanes) != 0;
}

void Warp::branch(size_t path, const Instruction& instruction, Mask lanes) {
  const Path untaken{paths_[path].next + 1, paths_[path].lanes & ~lanes};
  if (instruction.registers.empty()) {
    paths_[path] = {instruction.targets[0], lanes};
    if (untaken.lanes != 0) paths_.push_back(untaken);
    return;
  }
  for (const u32 lane : LanesOf{lanes}) {
    const u32 choice = registers_[instruction.registers[0]][lane];
    require(choice < instruction.targets.size(), "a branch's index is out of range");
    paths_.push_back({instruction.targets[choice], 1U << lane});
  }
  paths_[path] = untaken;
}

void Warp::step(size_t path) {
  const auto [next, present] = paths_[path];
  const Instruction& instruction = kernel_.instructions[next];
  Mask lanes = present;
  if (instruction.guard) lanes &= lanes_where(*instruction.guard) ^ (instruction.guard_is_negated ? ~0U : 0);
  outcome_ = Outcome::done;

  if (lanes == 0) {
    ++paths_[path].next;
  } else if (instruction.kind == Instruction::Kind::exit) {
    alive_ &= ~lanes;
    paths_[path] = {next + 1, present & ~lanes};
    return merge_paths();
  } else if (instruction.kind == Instruction::Kind::branch) {
    branch(path, instruction, lanes);
  } else {
    if (lacks_members(instruction, lanes)) return stall();
    if (awaited.any()) awaited.check(instruction);
    instruction.action(*this, lanes);
    if (outcome_ == Outcome::stalled) return;
    ++paths_[path].next;
  }
  if (loads.any()) loads.follow(instruction, lanes == alive_);
  if (paths_.size() > 1) merge_paths();
}

void Warp::merge_paths() {
  std::sort(paths_.begin(), paths_.end(), [](Path a, Path b) { return a.next < b.next; });
  for (size_t path = 1; path < paths_.size(); ++path) {
    if (paths_[path].next == paths_[path - 1].next)
      paths_[path].lanes |= std::exchange(paths_[path - 1].lanes, 0);
  }
  std::erase_if(paths_, [](Path path) { return path.lanes == 0; });
}

// The lanes that are furthest behind go first, so they catch up where the paths join.
bool Warp::run() {
  bool moved = false;
  size_t path = 0;
  try {
    while (path < paths_.size()) {
      require(steps_left_ != 0, "the warp has run for so long that its loop must be endless");
      step(path);
      steps_left_ -= u64{outcome_ != Outcome::stalled};
      if (outcome_ == Outcome::spinning) return false;
      moved |= outcome_ == Outcome::done;
      path = outcome_ == Outcome::done ? 0 : path + 1;
    }
  } catch (const Fault& cause) {
    fault("%s: %s", place_of(paths_[path].next).c_str(), cause.what());
  }
  return moved;
}

std::string Warp::place_of(u32 instruction) const {
  const Instruction& at = kernel_.instructions[instruction];
  return format("%s, block %u, warp %u, line %u of its PTX, %s", kernel_.name.c_str(), block.index, index,
                at.line, at.opcode.c_str());
}

std::string Warp::whereabouts() const {
  std::string lines;
  for (const auto& [next, lanes] : paths_) {
    lines += format("\n  %s, lanes %08x", place_of(next).c_str(), lanes);
    if (awaited_mbarrier_ != nullptr && next == paths_.back().next)
      lines += ", " + awaited_mbarrier_->state();
  }
  return lines;
}

}  // namespace moiety::simulator
