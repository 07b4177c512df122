// Barriers, fences and clusters (SM90). Shared memory is named by its 32-bit address throughout.
#pragma once

#include "kernels/common/base.h"

namespace moiety::ptx {

// True in one lane of a converged warp. The compiler knows it, and keeps what follows in uniform registers.
MOIETY_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// A phase of an mbarrier completes when all its arrivals and all the bytes it was told to expect are in.
struct Barrier {
  u32 address;

  MOIETY_DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  MOIETY_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  MOIETY_DEVICE void arrive_and_expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Returns once the latest phase of this parity is complete. A new barrier counts as having completed an odd
  // one.
  MOIETY_DEVICE void wait(u32 parity) const {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "again;}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// The same place in the shared memory of block `rank` of this cluster.
MOIETY_DEVICE u32 in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

MOIETY_DEVICE void arrive_in_block(Barrier barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier.address, rank))
               : "memory");
}

// Writes 16 bytes in block `rank`, and makes one arrival on its `barrier` that counts once they have landed.
MOIETY_DEVICE void send_to_block(u32 to, uint4 value, Barrier barrier, u32 rank) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%1], 16;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          in_block(to, rank)),
      "r"(in_block(barrier.address, rank)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

// The same with no arrival: the receiver expects the bytes. Sums must stay floats here; see shuffle_sum.
MOIETY_DEVICE void store_in_block(u32 to, float4 value, Barrier barrier, u32 rank) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          in_block(to, rank)),
      "r"(in_block(barrier.address, rank)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

MOIETY_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Barrier 0 is __syncthreads'.
MOIETY_DEVICE void sync_threads(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// TMA and wgmma reach shared memory through a path of their own. This orders them after ordinary accesses.
MOIETY_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for what TMA reads from global memory.
MOIETY_DEVICE void fence_async_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace moiety::ptx
