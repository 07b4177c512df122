// Measures on a GPU, with operands and a stream of its own.
#pragma once

#include <memory>

#include "src/cuda/device.h"
#include "src/tune/bench.h"

namespace moiety::cuda {

// It keeps its memory from one problem to the next.
std::unique_ptr<tune::Bench> make_gpu_bench(const Device& device);

}  // namespace moiety::cuda
