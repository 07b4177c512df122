// Reads one call's tensors, and checks them against each other.
#pragma once

#include <array>
#include <span>

#include "src/api/experts.h"
#include "src/api/tensor.h"

namespace moiety::api {

// Outputs may be null only while planning. In a run, no tensor may overlap what the plan uses of the
// workspace.
struct Phase {
  bool runs = false;
  std::span<std::byte> workspace;  // whole multiples of ops::kWorkspaceAlignment

  static Phase plan() { return {}; }
  static Phase run(std::span<std::byte> used = {}) { return {true, used}; }
};

struct CheckedWeights {
  const Tensor& stack;  // [E,N,K]
  Storage storage;
  ops::Weights weights;
  DType codes = DType::none;  // if they are quantized
  WeightForm form{};
  bool takes_fp8 = false;  // a card with FP8 could quantize x for them

  bool separate() const { return !weights.table.empty(); }
};

// The first tensor read sets the device. Read every input before the outputs, which must overlap nothing read
// before them. The tensors returned live as long as this object.
class Arguments {
 public:
  static constexpr Tensor kAbsent{};

  explicit Arguments(Phase phase) : phase_(phase) {}
  // Goes on from tensors that were read earlier.
  Arguments(const Arguments& held, Phase phase);

  const Tensor& first() const { return entries_[0].tensor; }

  const Tensor& input(const char* name, const moiety_tensor* given, const Types& types, const Shape& shape);
  const Tensor& optional_input(const char* name, const moiety_tensor* given, const Types& types,
                               const Shape& shape);
  // Floats of any rank, as a vector. They may be on the host whatever the device.
  const Tensor& optional_scalars(const char* name, const moiety_tensor* given);
  const Tensor& input_of_any_rank(const char* name, const moiety_tensor& given, const Types& types);
  const Tensor& input_or_host(const char* name, const moiety_tensor* given, const Types& types,
                              const Shape& shape);
  // Quantized, or in the dtype of `model`, or with no model in any.
  CheckedWeights weights(const char* name, const moiety_weights& given, const Tensor* model,
                         const Shape& shape);
  // Likewise for one expert, with a `shape` of two extents: a matrix, or quantized weights.
  CheckedWeights one_expert(const char* name, const moiety_weights& given, const Tensor& model,
                            const Shape& shape);

  // `usual` is the dtype if `given` is null. The output may be exactly `may_be`.
  const Tensor& output(const char* name, const moiety_tensor* given, const Types& types, DType usual,
                       const Shape& shape, const Tensor* may_be = nullptr);
  // As if stacked. No input may be separate.
  const Tensor& separate_output(const char* name, const SeparateExperts& given, const Types& types,
                                const Shape& shape);

 private:
  struct Entry {
    Tensor tensor;
    const SeparateExperts* separate;    // which then has the tensor's memory
    const moiety_quantized* quantized;  // likewise

    bool overlaps(const Tensor& other) const;
  };
  static constexpr size_t kMaxTensors = 40;  // a layer object's, with those of its call

  const Tensor& keep(const Tensor& tensor, const SeparateExperts* separate = nullptr,
                     const moiety_quantized* quantized = nullptr);
  const Tensor& keep_on_device(const Tensor& tensor, const SeparateExperts* separate = nullptr);
  const Tensor& keep_on_device_or_host(const Tensor& tensor);
  CheckedWeights quantized(const char* name, const moiety_quantized& given, const Shape& shape);

  void require_outside_workspace(const Entry& entry) const;

  Phase phase_;
  size_t count_ = 0;
  std::array<Entry, kMaxTensors> entries_;
};

// A [T,k] tensor must be within the limits on k and T * k.
void require_slots(const Tensor& slots);

// A gated activation needs pairs of rows in [E,N,K] or [N,K] weights.
void require_pairs(const Tensor& stack, Activation kind);

}  // namespace moiety::api
