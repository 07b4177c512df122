// Working memory for a team of threads.
#pragma once

#include <memory>

namespace moiety::cpu {

// One T for each thread. The calling thread keeps them all, so nothing is allocated inside a parallel region.
template <class T>
T* memory_for(int threads) {
  thread_local std::unique_ptr<T[]> memory;
  thread_local int capacity = 0;
  if (capacity < threads) {
    memory = std::make_unique_for_overwrite<T[]>(threads);
    capacity = threads;
  }
  return memory.get();
}

}  // namespace moiety::cpu
