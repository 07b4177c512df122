// What the plans of warp-specialised kernels need to know of device/channels.cuh.
#pragma once

namespace moiety {

constexpr int kWarpgroupThreads = 128;
constexpr int kQueueDepth = 16;  // entries of one vector, each with a barrier
constexpr int kBarrierBytes = 8;

}  // namespace moiety
