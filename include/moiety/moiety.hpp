// A C++20 wrapper of the C ABI: failures throw, and handles free themselves. The argument structs are
// moiety.h's own, with `size` filled in for you.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "moiety/backward.h"
#include "moiety/layer.h"
#include "moiety/moiety.h"
#include "moiety/quantized.h"
#include "moiety/training.h"

namespace moiety {
inline namespace v0 {

class Error : public std::runtime_error {
 public:
  Error(moiety_status status, const char* message) : std::runtime_error(message), status_(status) {}
  moiety_status status() const { return status_; }

 private:
  moiety_status status_;
};

// Throws unless a call to the C ABI succeeded.
inline void check(moiety_status status) {
  if (status != MOIETY_OK) throw Error(status, moiety_last_error());
}

inline constexpr moiety_dtype kBFloat16{MOIETY_BFLOAT, 16, 1};
inline constexpr moiety_dtype kFloat16{MOIETY_FLOAT, 16, 1};
inline constexpr moiety_dtype kFloat32{MOIETY_FLOAT, 32, 1};
inline constexpr moiety_dtype kInt32{MOIETY_INT, 32, 1};
inline constexpr moiety_dtype kInt64{MOIETY_INT, 64, 1};
inline constexpr moiety_dtype kInt8{MOIETY_INT, 8, 1};
inline constexpr moiety_dtype kUInt8{MOIETY_UINT, 8, 1};
inline constexpr moiety_dtype kFloat8E4M3{MOIETY_FLOAT8_E4M3, 8, 1};
inline constexpr moiety_dtype kFloat8E5M2{MOIETY_FLOAT8_E5M2, 8, 1};

inline constexpr moiety_device kCpu{MOIETY_CPU, 0};
constexpr moiety_device gpu(int32_t index = 0) { return {MOIETY_CUDA, index}; }

// A view of your memory. It owns its shape and strides, and must outlive the argument structs that name it.
class Tensor {
 public:
  // No strides mean row-major and dense.
  Tensor(const void* data, moiety_dtype dtype, std::vector<int64_t> shape, moiety_device device = kCpu,
         std::vector<int64_t> strides = {}) {
    if (!strides.empty() && strides.size() != shape.size()) {
      throw Error(MOIETY_BAD_VALUE,
                  "Tensor: strides and shape differ in length; expected a stride for each extent");
    }
    auto view = std::make_shared<View>(View{std::move(shape), std::move(strides), {}});
    view->tensor = {.data = const_cast<void*>(data),
                    .device = device,
                    .ndim = static_cast<int32_t>(view->shape.size()),
                    .dtype = dtype,
                    .shape = view->shape.data(),
                    .strides = view->strides.empty() ? nullptr : view->strides.data(),
                    .byte_offset = 0};
    view_ = std::move(view);
  }

  const moiety_tensor& get() const { return view_->tensor; }

  // Implicit, for the fields of an argument struct. A temporary would leave them dangling.
  operator const moiety_tensor*() const& { return &get(); }
  operator const moiety_tensor*() const&& = delete;
  operator moiety_weights() const& { return {&get(), nullptr, nullptr}; }
  operator moiety_weights() const&& = delete;

 private:
  struct View {
    std::vector<int64_t> shape, strides;
    moiety_tensor tensor;
  };

  std::shared_ptr<const View> view_;  // shared, since `tensor` points into it
};

// Separate [N,K] matrices as the weights of an operation. It keeps their addresses, not the Tensors.
class Experts {
 public:
  explicit Experts(std::span<const Tensor> matrices) {
    std::vector<moiety_tensor> tensors;
    tensors.reserve(matrices.size());
    for (const Tensor& matrix : matrices) tensors.push_back(matrix.get());
    moiety_experts* experts = nullptr;
    check(moiety_experts_from_tensors(tensors.data(), static_cast<int32_t>(tensors.size()), &experts));
    experts_.reset(experts, moiety_experts_destroy);
  }

  // `like` gives the shape, strides, dtype and device of every matrix.
  Experts(const Tensor& like, std::span<void* const> pointers) {
    moiety_experts* experts = nullptr;
    check(
        moiety_experts_from_pointers(like, pointers.data(), static_cast<int32_t>(pointers.size()), &experts));
    experts_.reset(experts, moiety_experts_destroy);
  }

  operator const moiety_experts*() const& { return experts_.get(); }
  operator const moiety_experts*() const&& = delete;
  operator moiety_weights() const& { return {nullptr, experts_.get(), nullptr}; }
  operator moiety_weights() const&& = delete;

 private:
  std::shared_ptr<moiety_experts> experts_;
};

// Immutable. Copies share their memory.
class QuantizedWeights {
 public:
  static QuantizedWeights quantize(moiety_quantize_args args) {
    args.size = sizeof args;
    return made_by(moiety_quantize, &args);
  }
  static QuantizedWeights from(moiety_checkpoint checkpoint) {
    checkpoint.size = sizeof checkpoint;
    return made_by(moiety_quantized_import, &checkpoint);
  }
  static QuantizedWeights load(const char* path, moiety_context context = {}) {
    return made_by(moiety_quantized_load_with, path, sized(context));
  }
  static QuantizedWeights concatenate(std::span<const QuantizedWeights> parts, int64_t axis,
                                      moiety_context context = {}) {
    const std::vector<const moiety_quantized*> handles(parts.begin(), parts.end());
    return made_by(moiety_quantized_concatenate_with, handles.data(), std::ssize(handles), axis,
                   sized(context));
  }
  // Over the caller's tensors, which are in the layout's order and must outlive the weights.
  static QuantizedWeights from_tensors(const moiety_layout& layout, std::span<const moiety_tensor> tensors) {
    return made_by(moiety_quantized_from_tensors, &layout.text[0], tensors.data(), std::ssize(tensors));
  }

  void save(const char* path) const { check(moiety_quantized_save(*this, path)); }
  QuantizedWeights to(const char* device, moiety_context context = {}) const {
    return made_by(moiety_quantized_to_with, handle_.get(), device, sized(context));
  }
  QuantizedWeights select(std::span<const int64_t> experts, std::span<const int64_t> rows,
                          moiety_range columns, moiety_context context = {}) const {
    return made_by(moiety_quantized_select_with, handle_.get(),
                   moiety_indices{experts.data(), std::ssize(experts)},
                   moiety_indices{rows.data(), std::ssize(rows)}, columns, sized(context));
  }
  QuantizedWeights view(moiety_range experts) const {
    return made_by(moiety_quantized_view, handle_.get(), experts);
  }

  void copy_from(const QuantizedWeights& source, moiety_context context = {}) const {
    check(moiety_quantized_copy(*this, source, sized(context)));
  }
  void copy_from(const moiety_tensor* floats, moiety_context context = {}) const {
    check(moiety_quantize_into(*this, floats, sized(context)));
  }

  moiety_layout layout() const {
    moiety_layout described{};
    check(moiety_quantized_layout(*this, &described));
    return described;
  }
  // The address of each of the layout's arrays.
  std::vector<void*> tensors() const {
    std::vector<void*> addresses(MOIETY_LAYOUT_ARRAYS);
    check(moiety_quantized_tensors(*this, addresses.data()));
    addresses.resize(static_cast<size_t>(layout().count));
    return addresses;
  }

  moiety_quantized_info info() const {
    moiety_quantized_info described{};
    check(moiety_quantized_describe(*this, &described));
    return described;
  }

  operator const moiety_quantized*() const& { return handle_.get(); }
  operator const moiety_quantized*() const&& = delete;
  operator moiety_weights() const& { return {nullptr, nullptr, handle_.get()}; }
  operator moiety_weights() const&& = delete;

 private:
  explicit QuantizedWeights(moiety_quantized* made) : handle_(made, moiety_quantized_destroy) {}

  static const moiety_context* sized(moiety_context& context) {
    context.size = sizeof context;
    return &context;
  }

  template <class Function, class... Arguments>
  static QuantizedWeights made_by(Function function, Arguments... arguments) {
    moiety_quantized* made = nullptr;
    check(function(arguments..., &made));
    return QuantizedWeights(made);
  }

  std::shared_ptr<moiety_quantized> handle_;
};

struct ActivationOptions {
  std::optional<float> alpha = {}, beta = {}, limit = {};
  const char* layout = "gate_up";
};

// Such as activation("swiglu", {.limit = 7}).
inline moiety_activation activation(const char* kind, const ActivationOptions& options = {}) {
  const auto field = [](std::optional<float> value) {
    return moiety_optional_float{value ? 1 : 0, value.value_or(0)};
  };
  moiety_activation parsed{0, 0, field(options.alpha), field(options.beta), field(options.limit)};
  check(moiety_activation_parse(kind, options.layout, &parsed));
  return parsed;
}

template <class Args, auto kPlan, auto kRun>
class Plan {
 public:
  explicit Plan(Args args) {
    args.size = sizeof args;
    moiety_plan* plan = nullptr;
    check(kPlan(&args, &plan));
    plan_.reset(plan, moiety_plan_destroy);
  }

  size_t workspace_bytes() const { return moiety_plan_workspace_bytes(plan_.get()); }

  moiety_output output(int32_t index = 0) const {
    moiety_output described{};
    check(moiety_plan_output(plan_.get(), index, &described));
    return described;
  }

  // JSON, valid as long as the plan.
  std::string_view explain() const {
    const char* const json = moiety_plan_explain(plan_.get());
    if (json == nullptr) check(MOIETY_FAILED);
    return json;
  }

  // The workspace is memory on the tensors' device.
  void run(Args args, std::span<std::byte> workspace = {}, void* stream = nullptr) const {
    args.size = sizeof args;
    check(kRun(plan_.get(), &args, moiety_launch{stream, workspace.data(), workspace.size()}));
  }

 private:
  std::shared_ptr<moiety_plan> plan_;
};

using GroupedGemmPlan = Plan<moiety_grouped_gemm_args, moiety_grouped_gemm_plan, moiety_grouped_gemm_run>;
using GroupedDgluPlan = Plan<moiety_grouped_dglu_args, moiety_grouped_dglu_plan, moiety_grouped_dglu_run>;
using Fp8CopyPlan = Plan<moiety_fp8_copy_args, moiety_fp8_copy_plan, moiety_fp8_copy_run>;
using GroupedWgradPlan = Plan<moiety_grouped_wgrad_args, moiety_grouped_wgrad_plan, moiety_grouped_wgrad_run>;
using RoutePlan = Plan<moiety_route_args, moiety_route_plan, moiety_route_run>;
using FusedMoePlan = Plan<moiety_fused_moe_args, moiety_fused_moe_plan, moiety_fused_moe_run>;
using BatchedMoePlan = Plan<moiety_batched_moe_args, moiety_batched_moe_plan, moiety_batched_moe_run>;
using FusedMoeBackwardPlan =
    Plan<moiety_fused_moe_backward_args, moiety_fused_moe_backward_plan, moiety_fused_moe_backward_run>;
using RouteBackwardPlan =
    Plan<moiety_route_backward_args, moiety_route_backward_plan, moiety_route_backward_run>;
using GroupedSumPlan = Plan<moiety_grouped_sum_args, moiety_grouped_sum_plan, moiety_grouped_sum_run>;
using PermutePlan = Plan<moiety_permute_args, moiety_permute_plan, moiety_permute_run>;
using CombinePlan = Plan<moiety_combine_args, moiety_combine_plan, moiety_combine_run>;
using LayerPlan = Plan<moiety_layer_args, moiety_layer_plan, moiety_layer_run>;
using DequantizePlan = Plan<moiety_dequantize_args, moiety_dequantize_plan, moiety_dequantize_run>;
using SwizzlePlan = Plan<moiety_swizzle_args, moiety_swizzle_scales_plan, moiety_swizzle_scales_run>;
using UnswizzlePlan = Plan<moiety_swizzle_args, moiety_unswizzle_scales_plan, moiety_unswizzle_scales_run>;
using QuantizeMxfp8Plan = Plan<moiety_mxfp8_args, moiety_quantize_mxfp8_plan, moiety_quantize_mxfp8_run>;

// A whole layer. It keeps the addresses of its weights, not the Tensors and Experts that describe them.
class MoE {
 public:
  explicit MoE(moiety_layer_config config) {
    config.size = sizeof config;
    moiety_layer* layer = nullptr;
    check(moiety_layer_create(&config, &layer));
    layer_.reset(layer, moiety_layer_destroy);
  }

  // Returns the most workspace that a call takes.
  size_t prepare(int64_t max_tokens, moiety_dtype out_dtype = {}, moiety_dtype weights_dtype = {}) const {
    size_t workspace_bytes = 0;
    check(moiety_layer_prepare(layer_.get(), max_tokens, out_dtype, weights_dtype, &workspace_bytes));
    return workspace_bytes;
  }
  void prepare_backward(int64_t max_tokens, moiety_dtype weights_dtype = {}) const {
    check(moiety_layer_prepare_backward(layer_.get(), max_tokens, weights_dtype));
  }

  // Both fill in `args.layer`.
  LayerPlan plan(const moiety_layer_args& args) const { return LayerPlan(bound(args)); }
  void run(const moiety_layer_args& args, std::span<std::byte> workspace, void* stream = nullptr) const {
    plan(args).run(bound(args), workspace, stream);
  }

 private:
  moiety_layer_args bound(moiety_layer_args args) const {
    args.layer = layer_.get();
    return args;
  }

  std::shared_ptr<moiety_layer> layer_;
};

inline moiety_range slice_experts(int64_t experts, moiety_rank rank) {
  moiety_range range{};
  check(moiety_slice_experts(experts, rank, &range));
  return range;
}

inline moiety_width_slice slice_width(int64_t width, moiety_rank rank,
                                      const moiety_activation& activation = {}, int64_t multiple = 0) {
  moiety_width_slice slice{};
  check(moiety_slice_width(width, &activation, rank, multiple, &slice));
  return slice;
}

}  // namespace v0
}  // namespace moiety
