// TMA: cp.async.bulk, of a tensor's box or of plain bytes.
#include <cstring>
#include <utility>

#include "tests/simulator/instructions/addressing.h"
#include "tests/simulator/machine/tensor_map.h"

namespace moiety::simulator {
namespace {

constexpr u32 kBoxAlignment = 128, kMapAlignment = 64, kGatheredRows = 4, kSpreadCodes = 128;

// What one lane's instruction names in global memory. Plain bytes are a box with one dimension.
class Region {
 public:
  Region(u64 address, u32 bytes)
      : map_{.rank = 1, .element_bytes = kVectorBytes, .swizzle_bytes = kVectorBytes, .base = address},
        corners_(1),
        alignment_(kVectorBytes) {
    require_aligned(address, kVectorBytes);
    require(bytes % kVectorBytes == 0 && bytes < 1 << 20, "a bulk copy must move whole vectors");
    map_.extents[0] = map_.box[0] = bytes / kVectorBytes;
  }

  Region(Warp& warp, u32 lane, const Address& operand, u32 rank, bool gathers) : alignment_(kBoxAlignment) {
    const u64 address = address_in(warp, operand, lane);
    require_aligned(address, kMapAlignment);
    std::array<u8, 2 * kMapAlignment> bytes{};
    for (u32 offset = 0; offset < bytes.size(); offset += kVectorBytes) {
      const u8* const from = locate(warp, lane, Space::generic, address + offset, kVectorBytes, Access::read);
      std::memcpy(&bytes[offset], from, kVectorBytes);
    }
    std::memcpy(static_cast<void*>(&map_), bytes.data(), sizeof map_);
    require(map_.seal == TensorMap::kSeal, "this is no tensor map");
    require(map_.rank == rank, "the tensor map has another rank");
    require(map_.swizzle_bytes == kVectorBytes ||
                map_.swizzle_bytes == map_.row_bytes() / filled_bytes() * kVectorBytes,
            "unknown layout: a box's rows are narrower than its swizzle");

    Coordinates given{};
    for (size_t axis = 0; axis < operand.coordinates.size(); ++axis)
      given[axis] = static_cast<i32>(warp[operand.coordinates[axis]][lane]);
    if (map_.spreads_fp4) {
      require(given[0] % i32{kSpreadCodes} == 0, "a box of 4-bit codes starts within a row of 128");
      given[0] /= 2;
    }
    require(given[0] * i64{map_.element_bytes} % kVectorBytes == 0, "a box starts within a 16-byte vector");
    if (!gathers) corners_.push_back(given);
    for (u32 row = 0; gathers && row < kGatheredRows; ++row) corners_.push_back({given[0], given[1 + row]});
    require(!gathers || map_.box[1] == 1, "a gathering box must have one row");
  }

  u32 bytes() const { return corners_.size() * map_.box_bytes(); }
  // Of each vector in shared memory.
  u32 filled_bytes() const { return map_.spreads_fp4 ? kVectorBytes / 2 : kVectorBytes; }

  // Where each of its vectors lies in shared memory.
  Vectors vectors_from(u32 start) const {
    require_aligned(start, alignment_);
    Vectors vectors(bytes() / filled_bytes());
    for (u32 i = 0; i < vectors.size(); ++i)
      vectors[i] = swizzled(start + i * kVectorBytes, map_.swizzle_bytes);
    return vectors;
  }

  void require_fenced(const Block& reader) const {
    for (const Coordinates& corner : corners_) {
      map_.for_each_run(reader.grid.environment.memory, corner,
                        [&](u64 address, u64 bytes) { reader.grid.require_fenced(address, bytes, reader); });
    }
  }

  std::vector<u8> read(GlobalMemory& memory) const {
    std::vector<u8> dense(bytes());
    for (size_t i = 0; i < corners_.size(); ++i)
      map_.read_box(memory, corners_[i], dense.data() + i * map_.box_bytes());
    return dense;
  }

  void write(GlobalMemory& memory, const std::vector<u8>& dense) const {
    require(std::ranges::min(corners_[0]) >= 0, "a store cannot start at a negative coordinate");
    map_.write_box(memory, corners_[0], dense.data());
  }

 private:
  TensorMap map_{};
  std::vector<Coordinates> corners_;
  u32 alignment_;  // in shared memory
};

enum class Direction : u8 { load, store, prefetch };

// The two addresses of a copy, and its size unless a tensor map gives that.
struct Operands {
  Address shared, global;
  std::optional<u32> rank;
  bool gathers = false;
  Value bytes;

  Operands(Statement& s, Direction direction) {
    if (s.take("tensor")) {
      rank = s.take_number("", "d");
      require(rank >= 1 && rank <= kMostDimensions, "unknown rank");
      s.ignore({"tile"});
      gathers = direction != Direction::store && rank == 2 && s.take("tile::gather4");
    }
    if (direction == Direction::load) shared = s.address();
    global = s.address();
    if (direction == Direction::store) shared = s.address();
    if (!rank) bytes = s.value();
    require(global.coordinates.size() == (gathers ? 1 + kGatheredRows : rank.value_or(0)),
            "the coordinates do not fit the rank");
  }

  Region region(Warp& warp, u32 lane) const {
    if (rank) return {warp, lane, global, *rank, gathers};
    return {address_in(warp, global, lane), static_cast<u32>(warp[bytes][lane])};
  }
};

// A late load poisons its destination when it is issued, and reads its source when it lands.
void start_load(const Warp& warp, const Region& region, u32 to, u32 barrier) {
  Cluster& cluster = warp.block.cluster;
  Vectors vectors = region.vectors_from(to);
  Block& owner = cluster.owner_of(to);
  for (const u32 vector : vectors) {
    if (owner.is_paired_with(warp.block)) {
      owner.shared.require_committed(vector, warp.clocks);
      owner.shared.require_loaded(vector, warp.clocks);
    }
    std::memset(owner.shared.write(vector, kVectorBytes), kPoison, kVectorBytes);
  }
  cluster.start_copy([=, &cluster, places = std::move(vectors)] {
    const std::vector<u8> dense = region.read(cluster.grid.environment.memory);
    SharedMemory& shared = cluster.owner_of(to).shared;
    const u32 filled = region.filled_bytes();
    for (size_t i = 0; i < places.size(); ++i)
      std::memcpy(shared.write(places[i], filled), &dense[i * filled], filled);
    mbarrier_at(cluster, barrier).count_bytes(dense.size());
  });
}

Action load(Statement& s) {
  s.expect({"global"});
  const Space space = take_space(s);
  const Operands operands(s, Direction::load);
  const Address counter = s.address();
  // In a pair, either block may count the bytes of both.
  const u32 pair_bit = s.take_any({"cta_group::1", "cta_group::2"}).value_or(0);
  const std::optional<Value> receivers =
      s.take("multicast::cluster") ? std::optional(s.value()) : std::nullopt;
  if (s.take("L2::cache_hint")) s.value();
  return [=](Warp& warp, Mask lanes) {
    for (const u32 lane : LanesOf{lanes}) {
      const Region region = operands.region(warp, lane);
      region.require_fenced(warp.block);
      if (region.filled_bytes() < kVectorBytes)
        warp.block.grid.environment.forms.insert("TMA: 16U4_ALIGN16B");
      const u32 to = address_in(warp, operands.shared, lane), barrier = address_in(warp, counter, lane);
      const u32 owner = block_at(warp, space, to).rank;
      const u32 counting = barrier >> kRankShift;
      require(((counting ^ owner) & ~pair_bit) == 0, "the mbarrier is in another block than the data");
      for (const u32 rank : LanesOf{receivers ? static_cast<u16>(warp[*receivers][lane]) : 1U << owner}) {
        start_load(warp, region, in_block(rank, to),
                   in_block((rank & ~pair_bit) | (counting & pair_bit), barrier));
      }
    }
  };
}

// A late store reaches global memory when its thread waits for that, or when its block ends.
Action store(Statement& s) {
  s.expect({"global", "shared::cta", "bulk_group"});
  const Operands operands(s, Direction::store);
  if (s.take("L2::cache_hint")) s.value();
  return [=](Warp& warp, Mask lanes) {
    Environment& environment = warp.block.grid.environment;
    for (const u32 lane : LanesOf{lanes}) {
      const Region region = operands.region(warp, lane);
      require(region.filled_bytes() == kVectorBytes, "spread 4-bit codes cannot be stored");
      const u32 from = address_in(warp, operands.shared, lane);
      SharedMemory& shared = block_at(warp, Space::own_shared, from).shared;
      BulkStore started{region.vectors_from(from)};
      shared.require_fenced(started.held, warp.clocks);
      shared.hold(started.held);
      std::vector<u8> dense(region.bytes());
      for (size_t i = 0; i < started.held.size(); ++i)
        std::memcpy(&dense[i * kVectorBytes], shared.read(started.held[i], kVectorBytes), kVectorBytes);
      started.write = [region, &environment, data = std::move(dense)] {
        region.write(environment.memory, data);
      };
      if (!environment.timing.copies_are_late()) std::exchange(started.write, nullptr)();
      warp.stores.add(lane, std::move(started));
    }
  };
}

Action wait_for_stores(Statement& s) {
  const bool only_reads = s.take("read");
  const u32 groups_left = s.number();
  return [=](Warp& warp, Mask lanes) {
    for (auto& entry : warp.stores.entries) {
      if (!warp.stores.is_due(entry, lanes, groups_left)) continue;
      warp.block.shared.release(std::exchange(entry.work.held, {}));
      if (!only_reads && entry.work.write) std::exchange(entry.work.write, nullptr)();
    }
    std::erase_if(warp.stores.entries,
                  [](const auto& entry) { return entry.work.held.empty() && !entry.work.write; });
  };
}

// It is only a hint, but a card still refuses one that is malformed.
Action prefetch(Statement& s) {
  s.expect({"L2", "global"});
  const Operands operands(s, Direction::prefetch);
  if (s.take("L2::cache_hint")) s.value();
  return [=](Warp& warp, Mask lanes) {
    for (const u32 lane : LanesOf{lanes}) operands.region(warp, lane);
  };
}

}  // namespace

Action decode_bulk_copy(Statement& s) {
  if (s.name() != "cp" || !s.take("bulk")) return {};
  s.expect({"async"});
  if (s.take("commit_group")) return [](Warp& warp, Mask lanes) { warp.stores.commit(lanes); };
  if (s.take("wait_group")) return wait_for_stores(s);
  if (s.take("prefetch")) return prefetch(s);
  return s.take("mbarrier::complete_tx::bytes") ? load(s) : store(s);
}

}  // namespace moiety::simulator
