// The parts that the C ABI's argument structs share, drawn so that they mostly agree with each other.
#pragma once

#include <memory>

#include "moiety/quantized.h"
#include "src/plan/device.h"
#include "tests/fuzz/support/tensors.h"

namespace moiety::fuzz {

// Owns all that one call's arguments point at.
class Arguments : public Draw {
 public:
  // With a card, shapes are often huge, and quantized weights have its form and no memory. The same bytes
  // with `fewer_rows` give a call that a plan for the first should serve.
  Arguments(std::string_view bytes, const DeviceProfile* card, i64 fewer_rows = 0)
      : Draw(bytes), tensors(*this), card_(card), fewer_rows_(fewer_rows) {}

  i64 width();
  i64 rows();
  i64 experts();
  i64 top_k();

  DType float_type() { return one_of({DType::bf16, DType::fp32, DType::fp16}); }
  DType index_type() { return one_of({DType::int32, DType::int64}); }
  // All zeros, or else mostly `type`.
  moiety_dtype setting(DType type);
  const char* tactic();
  const char* format();
  i32 max_sms() { return mostly<i32>(sometimes() ? one_of({1, 2, 7, 131}) : 0); }
  size_t max_workspace_bytes();
  moiety_activation activation(bool& gated, bool gated_by_default);
  moiety_router router(i64 experts);

  const moiety_tensor* floats(const Sizes& shape) { return tensors.input(float_type(), shape); }
  const moiety_tensor* optional_floats(const Sizes& shape) { return sometimes() ? floats(shape) : nullptr; }
  const moiety_tensor* optional_scalars(i64 experts);
  // Mostly from 0 to below `end`.
  const moiety_tensor* indices(const Sizes& shape, i64 end);
  const moiety_tensor* offsets(i64 groups, i64 rows);

  struct Rows {
    const moiety_tensor *values, *scales;
  };
  Rows quantized_rows(i64 rows, i64 columns, i64 groups);
  const moiety_tensor* static_scale();

  moiety_weights weights(DType type, i64 experts, i64 n, i64 k, bool quantized);
  const moiety_experts* separate(DType type, i64 experts, i64 n, i64 k, bool written);
  const moiety_quantized* quantized(i64 experts, i64 n, i64 k);

  template <class Handle>
  Handle* keep(Handle* handle, void (*destroy)(Handle*)) {
    handles_.emplace_back(handle, destroy);
    return handle;
  }

  Tensors tensors;

 private:
  bool huge() { return card_ != nullptr ? sometimes() : rarely(); }

  const DeviceProfile* card_;
  i64 fewer_rows_;
  std::vector<std::shared_ptr<const void>> handles_;
};

}  // namespace moiety::fuzz
