// A layer of Qwen3-30B-A3B's widths, in training.
#pragma once

#include "src/ops/moe/fused_moe_backward.h"

namespace moiety::ops {

constexpr FusedMoe::Problem usual_layer(i32 tokens, i32 experts) {
  return {.device = Device::first_gpu,
          .tokens = tokens,
          .top_k = 8,
          .experts = experts,
          .hidden = 2048,
          .w1_rows = 1536,
          .input = DType::fp16,
          .output = DType::fp16,
          .weights = DType::fp32,
          .activation = Activation::swiglu,
          .saves = true};
}

constexpr FusedMoeBackward::Problem backward_of(const FusedMoe::Problem& layer) {
  using enum DType;
  return {.device = layer.device, .layer = layer, .dout = fp16, .gradients = {fp16, fp16, fp16, fp32}};
}

}  // namespace moiety::ops
