// A model as the arguments of a layer, so that it is checked and planned as real tensors would be.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "moiety/layer.h"
#include "moiety/tools.h"
#include "src/api/quantized.h"

namespace moiety::api {

// Its tensors have an address, but no memory: they are good only for planning.
class ModelArguments {
 public:
  // `tokens_name` is what the caller calls `tokens`.
  ModelArguments(const moiety_model& model, ops::Device device, TensorCores cores, i64 tokens,
                 const char* tokens_name);
  ModelArguments(const ModelArguments&) = delete;
  ModelArguments& operator=(const ModelArguments&) = delete;

  const moiety_fused_moe_args& get() const { return args_; }
  // With a router.
  const moiety_layer_config& layer() const { return layer_; }
  // That layer with a shared expert, which is like the others, but gated, row-major and with no biases.
  // Beside quantized ones it may or may not be quantized itself.
  const std::vector<moiety_layer_config>& layers_with_shared() const { return layers_with_shared_; }

 private:
  struct Described {
    std::array<int64_t, 4> shape, strides;
    moiety_tensor tensor;
  };

  const moiety_tensor* describe(moiety_dtype dtype, std::initializer_list<int64_t> extents,
                                bool column_major = false);

  moiety_device device_;
  size_t count_ = 0;
  std::array<Described, 20> tensors_{};
  std::deque<moiety_quantized> quantized_;
  std::deque<moiety_projection> projections_;
  moiety_fused_moe_args args_{};
  moiety_layer_config layer_{};
  std::vector<moiety_layer_config> layers_with_shared_;
};

}  // namespace moiety::api
