#include "tests/simulator/instructions/addressing.h"

namespace moiety::simulator {
namespace {

u8* within(const u8* start, u64 size, u64 offset, u32 bytes, const char* what) {
  if (offset >= size || bytes > size - offset)
    fault("out of bounds: %u bytes at offset %ld of %lu bytes of %s", bytes, i64(offset), size, what);
  return const_cast<u8*>(start + offset);
}

u8* read_only(const std::vector<u8>& all, u64 offset, u32 bytes, Access access, const char* what) {
  if (access == Access::write) fault("%s cannot be written", what);
  return within(all.data(), all.size(), offset, bytes, what);
}

u8* in_window(Warp& warp, u32 lane, Space space, u64 address, u32 bytes, Access access) {
  const auto window = static_cast<Window>(address >> kWindowShift);
  const u64 offset = address - start_of(window);
  if (window == Window::module)
    return read_only(warp.block.grid.launch.kernel->module_bytes, offset, bytes, access,
                     "the module's variables");
  if (space == Space::generic) {
    if (window == Window::shared) return locate(warp, lane, Space::cluster_shared, offset, bytes, access);
    if (window == Window::local) return locate(warp, lane, Space::local, offset, bytes, access);
    if (window == Window::parameters) return locate(warp, lane, Space::parameters, offset, bytes, access);
  }
  fault("out of bounds: address %#lx is in no memory", address);
}

}  // namespace

Space take_space(Statement& s) {
  if (s.take_any({"global", "const"})) return Space::global;
  if (s.take_any({"shared", "shared::cta"})) return Space::own_shared;
  if (s.take("shared::cluster")) return Space::cluster_shared;
  if (s.take("local")) return Space::local;
  return s.take("param") ? Space::parameters : Space::generic;
}

Block& block_at(Warp& warp, Space space, u64 address) {
  if (static_cast<u32>(address) >> kRankShift == warp.block.rank) return warp.block;
  if (space == Space::own_shared)
    fault("out of bounds: shared address %#x is not this block's", u32(address));
  return warp.block.cluster.owner_of(address);
}

u8* locate(Warp& warp, u32 lane, Space space, u64 address, u32 bytes, Access access) {
  require_aligned(address, bytes);
  Grid& grid = warp.block.grid;
  switch (space) {
    case Space::own_shared:
    case Space::cluster_shared: {
      Block& block = block_at(warp, space, address);
      if (access == Access::read) {
        if (&block == &warp.block) warp.note_shared_load(address);
        return const_cast<u8*>(block.shared.read(address, bytes));
      }
      if (block.is_paired_with(warp.block)) block.shared.require_committed(address, warp.clocks);
      return block.shared.write(address, bytes, &block == &warp.block ? warp.now() : Stamp{});
    }
    case Space::local: {
      const size_t size = warp.local_memory.size() / kLanes;
      return within(warp.local_memory.data() + lane * size, size, address, bytes, "local memory");
    }
    case Space::parameters:
      return read_only(grid.launch.parameters, address, bytes, access, "the parameters");
    default:
      if (address >> kWindowShift != 0) return in_window(warp, lane, space, address, bytes, access);
      if (access == Access::write) grid.note_write(address, warp.block);
      return grid.environment.memory.at(address, bytes);
  }
}

}  // namespace moiety::simulator
