// A block's shared memory. For each 16-byte vector it also knows the last ordinary write, and whether an
// instruction is still reading it.
#pragma once

#include <map>
#include <vector>

#include "tests/simulator/machine/barriers.h"

namespace moiety::simulator {

// As on the cards, an address has its block's rank in the top byte, and the driver keeps the first KiB.
constexpr u32 kRankShift = 24, kReservedShared = 1024;

constexpr u32 within_block(u32 address) { return field(address, 0, kRankShift); }
// The same place in another block.
constexpr u32 in_block(u32 rank, u32 address) { return rank << kRankShift | within_block(address); }

// Where a vector goes in a tile whose rows have `row_bytes`: 32, 64 or 128, or 16 for no swizzle.
constexpr u32 swizzled(u32 address, u32 row_bytes) { return address ^ (address >> 3 & (row_bytes - 16)); }

// The addresses of whole vectors.
using Vectors = std::vector<u32>;

// Every function ignores the rank in an address.
class SharedMemory {
 public:
  explicit SharedMemory(u32 bytes) : bytes_(bytes, kPoison), uses_(bytes / kVectorBytes + 1) {}

  const u8* read(u32 address, u32 bytes) const { return &bytes_[offset_of(address, bytes)]; }

  // Within one vector. Asynchronous writes have no stamp.
  u8* write(u32 address, u32 bytes, Stamp stamp = {}) {
    const u32 offset = offset_of(address, bytes);
    Use& use = uses_[offset / kVectorBytes];
    if (use.readers != 0) fault("shared byte %u is written while wgmma or a bulk store may read it", offset);
    use.write = stamp;
    return &bytes_[offset];
  }

  void restamp(u32 address, Stamp stamp) { uses_[offset_of(address, 1) / kVectorBytes].write = stamp; }
  void require_fenced(const Vectors& vectors, const Clocks& reader) const;
  // From the start of an asynchronous read until the wait for it.
  void hold(const Vectors& vectors);
  void release(const Vectors& vectors);
  bool is_held() const { return holds_ != 0; }
  // tcgen05.mma and tcgen05.cp read until a commit says otherwise, and only those who waited for it may
  // write.
  void read_until_commit(const Vectors& vectors, const Clocks& reader, Stamp stamp);
  void require_committed(u32 address, const Clocks& writer) const;
  // An ordinary load that may be in flight. TMA may write only after a proxy fence; see SharedLoads.
  void read_until_fence(u32 address, Stamp stamp) {
    uses_[offset_of(address, 1) / kVectorBytes].load = stamp;
  }
  void require_loaded(u32 vector, const Clocks& writer) const;

  void make_mbarrier(u32 address, u32 arrivals);
  void end_mbarrier(u32 address);
  Mbarrier& mbarrier(u32 address);

 private:
  struct Use {
    Stamp write, tensor_read, load;
    u32 readers = 0;
  };

  u32 offset_of(u32 address, u32 bytes) const {
    const u32 offset = within_block(address) - kReservedShared;
    if (u64{offset} + bytes > bytes_.size())
      fault("out of bounds: %u bytes at offset %d of %zu shared bytes", bytes, i32(offset), bytes_.size());
    return offset;
  }

  u32 index_of(u32 vector) const { return offset_of(vector, kVectorBytes) / kVectorBytes; }

  std::vector<u8> bytes_;
  std::vector<Use> uses_;
  size_t holds_ = 0;
  std::map<u32, Mbarrier> mbarriers_;
};

}  // namespace moiety::simulator
