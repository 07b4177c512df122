#include "tests/simulator/machine/shared_memory.h"

namespace moiety::simulator {
namespace {

constexpr u32 kMbarrierBytes = 8;

}  // namespace

void SharedMemory::require_fenced(const Vectors& vectors, const Clocks& reader) const {
  for (const u32 vector : vectors) {
    const u32 index = index_of(vector);
    if (const Stamp write = uses_[index].write; !reader.fenced.covers(write)) {
      fault("no proxy fence lies between the write of shared byte %u by %s and this read",
            index * kVectorBytes, write.who().c_str());
    }
  }
}

void SharedMemory::hold(const Vectors& vectors) {
  for (const u32 vector : vectors) ++uses_[index_of(vector)].readers;
  holds_ += vectors.size();
}

void SharedMemory::release(const Vectors& vectors) {
  for (const u32 vector : vectors) --uses_[index_of(vector)].readers;
  holds_ -= vectors.size();
}

void SharedMemory::read_until_commit(const Vectors& vectors, const Clocks& reader, Stamp stamp) {
  require_fenced(vectors, reader);
  for (const u32 vector : vectors) uses_[index_of(vector)].tensor_read = stamp;
}

void SharedMemory::require_committed(u32 address, const Clocks& writer) const {
  const u32 offset = offset_of(address, 1);
  const Stamp read = uses_[offset / kVectorBytes].tensor_read;
  if (!writer.reached[Milestone::committed].covers(read))
    fault("shared byte %u is written while a tcgen05.mma or cp of %s may read it", offset,
          read.who().c_str());
}

void SharedMemory::require_loaded(u32 vector, const Clocks& writer) const {
  const u32 index = index_of(vector);
  if (const Stamp load = uses_[index].load; !writer.fenced.covers(load)) {
    fault("no proxy fence lies between an unused load of shared byte %u by %s and this write",
          index * kVectorBytes, load.who().c_str());
  }
}

void SharedMemory::make_mbarrier(u32 address, u32 arrivals) {
  require(address % kMbarrierBytes == 0, "an mbarrier is misaligned");
  mbarriers_.insert_or_assign(offset_of(address, kMbarrierBytes), Mbarrier(arrivals));
}

void SharedMemory::end_mbarrier(u32 address) {
  mbarrier(address);
  mbarriers_.erase(offset_of(address, kMbarrierBytes));
}

Mbarrier& SharedMemory::mbarrier(u32 address) {
  const u32 offset = offset_of(address, kMbarrierBytes);
  const auto found = mbarriers_.find(offset);
  if (found == mbarriers_.end()) fault("no mbarrier has been initialised at shared byte %u", offset);
  return found->second;
}

}  // namespace moiety::simulator
