// The plans of a layer's training step, made only so that a back end hears of their kernels. The step itself
// is composed by the caller's autograd, as in python/moiety/_torch/layer.py, which this follows.
#pragma once

#include "src/ops/layer/layer.h"

namespace moiety::ops {

// `problem` is that of a call that does not save. Any of the layer's arrays may be frozen, and the experts'
// gradients may go to dense float32 buffers.
void plan_training(const Backend& backend, Layer::Problem problem, const Layer::Options& options);

}  // namespace moiety::ops
