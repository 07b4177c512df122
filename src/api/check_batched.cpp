#include "src/api/check_batched.h"

#include <utility>

#include "src/api/check_moe.h"

namespace moiety::api {
namespace {

using enum DType;

// The stride of a lone row means nothing, so it becomes that of the experts.
Experts rows_of(const Tensor& tensor) {
  Experts rows = tensor.experts();
  if (tensor.shape[1] == 1) rows.first.row_stride = rows.expert_stride;
  return rows;
}

Storage storage_as_matrix(const Tensor& tensor) {
  const Experts rows = rows_of(tensor);
  const bool continuous =
      tensor.empty() || tensor.shape[0] == 1 || rows.expert_stride == tensor.shape[1] * rows.first.row_stride;
  return continuous ? row_storage_of(tensor) : Storage::strided;
}

// Of an FP8 x, for its rows or their blocks.
StackedScales read_stacked_scales(Arguments& read, const moiety_tensor& given, const Tensor& x) {
  const Tensor& scales = read.input_of_any_rank("x_scale", given, {fp32, bf16, fp16, e8m0, uint8, int32});
  const auto [experts, capacity, columns] = x.shape;
  const i32 blocks = ceil_div(columns, kFp8Block), words = ceil_div(blocks, bytes_of(int32));
  const bool floats = !is_narrow(scales.type) && scales.type != int32;
  const bool by_row = floats && (scales.rank == 2 || (scales.rank == 3 && scales.shape[2] == 1));
  const bool by_block = scales.rank == 3 && scales.shape[2] == (scales.type == int32 ? words : blocks);
  if (!(by_row || by_block) || scales.shape[0] != experts || scales.shape[1] != capacity) {
    const std::string rows = concat('[', experts, ", ", capacity);
    fail(MOIETY_BAD_VALUE, has_shape(scales), ", but ", has_shape(x), "; expected one value, floats ", rows,
         "] for rows, floats or e8m0 ", rows, ", ", blocks, "] for blocks of ", kFp8Block, ", or int32 ",
         rows, ", ", words, "] with four e8m0 in each");
  }
  return {{.values = {scales.data, scales.strides[1], by_row ? 0 : scales.strides[2]},
           .block_columns = by_row ? kMaxExtent : kFp8Block,
           .type = scales.type == uint8 ? e8m0 : scales.type},
          scales.strides[0]};
}

}  // namespace

Call<ops::BatchedMoe> check(const moiety_batched_moe_args& args, Phase phase) {
  Arguments read(phase);
  const Tensor& x = read.input("x", args.x, or_fp8(kFloats, args.x), {{"E", "C", "H"}});
  const auto [count, capacity, hidden] = x.shape;
  if (i64{count} * capacity > kMaxExtent)
    fail(MOIETY_BAD_VALUE, has_shape(x), "; expected at most ", kMaxExtent, " rows in all");
  const Input input{x, x.type, count * capacity, hidden};

  const int32_t fast = args.fast_accumulation;
  GivenExperts given{
      .up = either_form(
          "up", args.up,
          {.w = args.w1, .bias = args.bias1, .input_scale = args.x_scale, .fast_accumulation = fast}),
      .down = either_form(
          "down", args.down,
          {.w = args.w2, .bias = args.bias2, .input_scale = args.hidden_scale, .fast_accumulation = fast}),
      .activation = args.activation,
      .expert_activation = args.expert_activation};
  if (has_lora(given.up) || has_lora(given.down))
    fail(MOIETY_BAD_VALUE,
         "a projection has an adapter, which only fused_moe and grouped_gemm take; expected none");
  if (given.up.fp8_copy != nullptr || given.down.fp8_copy != nullptr)
    fail(MOIETY_BAD_VALUE,
         "a projection has an FP8 copy, which is for training; expected none, or FP8 weights");
  const bool stacks_scales =
      input.quantized() && given.up.input_scale != nullptr && !is_single(*given.up.input_scale);
  const moiety_tensor* const x_scale = stacks_scales ? std::exchange(given.up.input_scale, nullptr) : nullptr;
  const auto [layer, layer_operands] = read_experts(read, given, input.model(), &input).call;
  ops::FeedForward experts = layer.experts;
  if (experts.count() != count)
    fail(MOIETY_BAD_VALUE, has_shape(x), ", but w1 has ", experts.count(), " experts; expected [",
         experts.count(), ", C, H]");

  ops::FeedForward::Operands operands = layer_operands.experts;
  const StackedScales scales =
      stacks_scales ? read_stacked_scales(read, *x_scale, x) : StackedScales{operands.up.input_scales};
  operands.up.input_scales = scales.first;
  // That of the float32 scales which the first pass makes of them.
  if (input.quantized())
    experts.up.input_scales = scales.first.block_columns == kFp8Block ? ScaleSpan::block : ScaleSpan::row;

  const Tensor& counts = read.input("counts", args.counts, kIndices, {{count}, {&x}});
  const Tensor& out =
      read.output("out", args.out, kFloats, input.usual_output(), {{count, capacity, hidden}, {&x}}, &x);
  const DType usual_activations = out.type == fp32 ? bf16 : out.type;
  return {{.device = x.device,
           .capacity = capacity,
           .experts = experts,
           .x = x.type,
           .activations = layer.input != none ? layer.input : usual_activations,
           .output = out.type,
           .x_storage = storage_as_matrix(x),
           .out_storage = storage_as_matrix(out),
           .zeroes_unfilled = args.zero_unfilled != 0},
          {.capacity = capacity,
           .x = rows_of(x),
           .out = rows_of(out),
           .experts = operands,
           .x_scale_stride = scales.expert_stride,
           .counts = counts.index_vector()}};
}

i32 read_expected_rows(i64 given) {
  if (given < 0) fail(MOIETY_BAD_VALUE, "expected_rows is ", given, "; expected 0 or more");
  return static_cast<i32>(lesser<i64>(given, kMaxExtent));
}

}  // namespace moiety::api
