#include "src/api/fp8_copy.h"

#include "src/api/devices.h"

namespace moiety::api {
namespace {

using ops::Fp8Image;

// Sets the recipe of `w`, and returns the rows of its copy.
i32 plan_copy(const Tensor& stack, ops::Projection& w) {
  w.fp8_copy = Fp8Image::recipe_for(w, backend_of(stack.device));
  const i64 rows = Fp8Image::copy_rows(w, w.fp8_copy);
  if (rows > kMaxExtent)
    fail(MOIETY_BAD_VALUE, has_shape(stack), "; expected weights whose FP8 copy fits in memory");
  return static_cast<i32>(rows);
}

std::byte* memory_of(const Tensor& copy) {
  require_dense(copy);
  if (reinterpret_cast<uintptr_t>(copy.data) % packed::kInOrderAlignment != 0)
    fail(MOIETY_BAD_VALUE, copy.name, " is not aligned; expected it on a boundary of ",
         packed::kInOrderAlignment, " bytes");
  return reinterpret_cast<std::byte*>(copy.data);
}

}  // namespace

Call<ops::Fp8Copy> check(const moiety_fp8_copy_args& args, Phase phase) {
  Arguments read(phase);
  const CheckedWeights given = read.weights("w", args.w, nullptr, {{"E", "N", "K"}});
  const Tensor& stack = given.stack;
  Types{DType::bf16, DType::fp16}.check("w", public_dtype(stack.type));
  const auto [experts, n, k] = stack.shape;
  ops::Projection w{
      .experts = experts, .n = n, .k = k, .storage = given.storage, .separate = given.separate()};
  const i32 rows = plan_copy(stack, w);
  if (rows > 0 && w.storage == Storage::strided)
    fail(MOIETY_BAD_VALUE, "w is strided; expected contiguous rows or columns on 16-byte boundaries");
  const Tensor& out =
      read.output("out", args.out, {DType::uint8}, DType::uint8, {{rows, Fp8Image::kCopyColumns}, {&stack}});
  return {{stack.device, stack.type, w}, {.weights = given.weights, .fp8_copy = memory_of(out)}};
}

std::byte* read_fp8_copy(Arguments& read, const char* name, const moiety_tensor* given, const Tensor& stack,
                         ops::Projection& w) {
  if (!w.may_quantize) {
    fail(MOIETY_BAD_VALUE, name, " is given, and ", stack.name, " holds ", describe(stack.type),
         "; expected it only with bfloat16 or float16 weights, and the precision 'fp8'");
  }
  return memory_of(
      read.input(name, given, {DType::uint8}, {{plan_copy(stack, w), Fp8Image::kCopyColumns}, {&stack}}));
}

}  // namespace moiety::api
