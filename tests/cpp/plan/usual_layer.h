// A layer of Qwen3-30B-A3B's widths, in training.
#pragma once

#include "src/ops/moe/backward.h"
#include "src/ops/moe/fused_moe.h"

namespace moiety::ops {

constexpr MoeProblem usual_layer(i32 tokens, i32 experts) {
  return {.device = Device::first_gpu,
          .tokens = tokens,
          .top_k = 8,
          .experts = {.up = {experts, 1536, 2048},
                      .down = {experts, 2048, 768},
                      .activation = Activation::swiglu},
          .input = DType::fp16,
          .output = DType::fp16,
          .weights = DType::fp32,
          .saves = true};
}

constexpr FusedMoeBackward::Problem backward_of(const MoeProblem& layer) {
  using enum DType;
  return {.device = layer.device, .layer = layer, .dout = fp16, .gradients = {fp16, fp16, fp16, fp32}};
}

}  // namespace moiety::ops
