// Quantized weights through the C ABI and its wrapper. The Python suite holds the formats to their
// definitions.
#include <unistd.h>

#include <filesystem>
#include <string>

#include "tests/cpp/api/arrays.h"

namespace moiety::api_test {
namespace {

class Quantization : public ArraysTest {
 protected:
  // The fixture's floats are integers from -2 to 2, which MXFP4 holds exactly.
  static QuantizedWeights exactly(const moiety_tensor* w) {
    return QuantizedWeights::quantize({.w = w, .format = "mxfp4"});
  }

  std::vector<float> dequantized(const QuantizedWeights& w) {
    const moiety_quantized_info info = w.info();
    const moiety_dequantize_args args{.w = w, .out = floats({info.shape[0], info.shape[1], info.shape[2]})};
    return run(DequantizePlan(args), args);
  }
};

TEST_F(Quantization, ALayerGivesWhatItsPlainWeightsGive) {
  moiety_fused_moe_args args = layer();
  const std::vector<float> expected = run(args);
  const FusedMoePlan plain(args);
  const QuantizedWeights w1 = exactly(args.w1.stacked), w2 = exactly(args.w2.stacked);
  args.w1 = w1;
  args.w2 = w2;
  EXPECT_EQ(run(args), expected);
  EXPECT_MENTIONS(refusal([&] { run(plain, args); }), "w1's codes is float4_e2m1fn_x2, but was none");
}

// Counts the blocks that are out.
struct CountingAllocator {
  int live = 0;

  moiety_allocator callbacks() {
    return {this,
            [](void* self, moiety_device /*device*/, size_t bytes) {
              ++static_cast<CountingAllocator*>(self)->live;
              return ::operator new(bytes);
            },
            [](void* self, void* data) {
              --static_cast<CountingAllocator*>(self)->live;
              ::operator delete(data);
            }};
  }
};

TEST_F(Quantization, MemoryComesFromTheCallersAllocatorAndGoesBack) {
  CountingAllocator allocator;
  {
    const QuantizedWeights w = QuantizedWeights::quantize(
        {.w = floats({2, 4, 64}), .format = "mxfp4", .allocator = allocator.callbacks()});
    EXPECT_EQ(allocator.live, 2);
    const QuantizedWeights second =
        QuantizedWeights::concatenate(std::array{w, w}, 0, {.cpu = allocator.callbacks()}).view({2, 4});
    EXPECT_EQ(allocator.live, 4);
    EXPECT_EQ(dequantized(second), dequantized(w));
  }
  EXPECT_EQ(allocator.live, 0);
  const moiety_allocator empty{.allocate = [](void*, moiety_device, size_t) -> void* { return nullptr; }};
  EXPECT_THROW(QuantizedWeights::quantize({.w = floats({2, 4, 64}), .format = "mxfp4", .allocator = empty}),
               Error);
}

TEST_F(Quantization, WeightsOverTheCallersTensorsSeeACopy) {
  const QuantizedWeights w = exactly(floats({2, 4, 64})), other = exactly(floats({2, 4, 64}));
  const moiety_layout layout = w.layout();
  std::vector<moiety_tensor> tensors;
  for (void* const address : w.tensors()) {
    const moiety_layout_array& array = layout.arrays[tensors.size()];
    tensors.push_back(
        {.data = address, .device = {MOIETY_CPU, 0}, .ndim = 3, .dtype = array.dtype, .shape = array.shape});
  }
  const QuantizedWeights wrapped = QuantizedWeights::from_tensors(layout, tensors);
  ASSERT_NE(dequantized(wrapped), dequantized(other));
  w.copy_from(other);
  EXPECT_EQ(dequantized(wrapped), dequantized(other));
  tensors.pop_back();
  EXPECT_MENTIONS(refusal([&] { QuantizedWeights::from_tensors(layout, tensors); }),
                  "expected 2: codes, scales");
}

TEST_F(Quantization, ALayerObjectOutlivesItsWeightsHandles) {
  const moiety_fused_moe_args parts = layer();
  const MoE whole = [&] {
    const QuantizedWeights w1 = exactly(parts.w1.stacked), w2 = exactly(parts.w2.stacked);
    return MoE({.w1 = w1,
                .w2 = w2,
                .bias1 = parts.bias1,
                .bias2 = parts.bias2,
                .activation = parts.activation,
                .router = {.top_k = 2},
                .dtype = kFloat32});
  }();
  const std::vector<float> expected = run(parts);
  std::vector<std::byte> workspace(whole.prepare(10));
  const moiety_tensor* const out = floats({10, 8});
  whole.run({.x = parts.x, .ids = parts.ids, .weights = parts.weights, .out = out}, workspace);
  EXPECT_EQ(values(out), expected);
}

TEST_F(Quantization, ImportedWeightsAreCutJoinedSavedAndLoaded) {
  const std::vector<int8_t> q{1, 2, 3, -4, 5, 6};
  const QuantizedWeights whole = QuantizedWeights::from({.kind = "integers",
                                                         .weights = view(q.data(), kInt8, {2, 3}),
                                                         .scales = floats({2}, {1, 10}),
                                                         .bits = 4});
  const std::vector<int64_t> first{0}, second{1};
  const std::vector<QuantizedWeights> parts{whole.select(first, second, {1, 3}),
                                            whole.select(first, first, {0, 2})};
  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("moiety-" + std::to_string(getpid()));
  QuantizedWeights::concatenate(parts, 1).to("cpu").save(path.c_str());
  const QuantizedWeights loaded = QuantizedWeights::load(path.c_str());
  std::filesystem::remove(path);
  EXPECT_STREQ(loaded.info().format, "int4");
  EXPECT_EQ(dequantized(loaded), (std::vector<float>{50, 60, 1, 2}));
}

TEST_F(Quantization, RefusesNullsAndWhatAKindDoesNotHave) {
  const QuantizedWeights w = exactly(floats({2, 4, 8}));
  const auto import = [](const moiety_checkpoint& checkpoint) {
    return refusal([&] { QuantizedWeights::from(checkpoint); });
  };
  EXPECT_MENTIONS(import({}), "kind is null");
  EXPECT_MENTIONS(import({.kind = "gguf"}), "gptq_v2");
  EXPECT_MENTIONS(import({.kind = "awq"}), "qweight is missing");
  EXPECT_MENTIONS(import({.kind = "fp8", .zeros = floats({1})}), "zeros is given, but fp8 has none");
  EXPECT_MENTIONS(import({.kind = "fp8", .block_rows = 128}), "block_columns is not");
  EXPECT_MENTIONS(refusal([] { QuantizedWeights::quantize({.format = "int4"}); }), "w is null");
  EXPECT_MENTIONS(refusal([] { DequantizePlan({}); }), "w is null");
  EXPECT_MENTIONS(refusal([&] { w.select(std::vector<int64_t>{2}, {}, {0, 8}); }), "there are 2 experts");
  EXPECT_MENTIONS(refusal([&] { w.select({}, {}, {4, 9}); }), "within 0 to 8");

  moiety_quantized* made = nullptr;
  const moiety_quantized* const none = nullptr;
  EXPECT_EQ(moiety_quantized_concatenate(&none, 1, 0, &made), MOIETY_BAD_VALUE);
  EXPECT_EQ(moiety_quantized_select(w, {nullptr, 1}, {}, {}, &made), MOIETY_BAD_VALUE);
  EXPECT_EQ(moiety_quantized_to(nullptr, "cpu", &made), MOIETY_BAD_VALUE);
  EXPECT_EQ(moiety_quantized_load(nullptr, &made), MOIETY_BAD_VALUE);
  EXPECT_EQ(moiety_quantized_describe(w, nullptr), MOIETY_BAD_VALUE);
  EXPECT_EQ(made, nullptr);
}

}  // namespace
}  // namespace moiety::api_test
