// Imports a drawn checkpoint of any kind, or quantizes drawn weights, and uses the result.
#include "src/api/quantized.h"
#include "tests/fuzz/support/arguments.h"
#include "tests/fuzz/support/harness.h"
#include "tests/fuzz/support/use_weights.h"

namespace moiety::fuzz {
namespace {

using enum DType;

class Checkpoints {
 public:
  explicit Checkpoints(Arguments& a) : a_(a) {}

  moiety_checkpoint draw() {
    switch (a_.below(6)) {
      case 0: fp8(); break;
      case 1: fp4(); break;
      case 2: gptq(); break;
      case 3: awq(); break;
      case 4: packed_integers(); break;
      default: integers();
    }
    if (a_.rarely()) given_.kind = a_.one_of<const char*>({nullptr, "", "awq"});
    if (a_.rarely()) (a_.flag() ? given_.zeros : given_.global_scale) = a_.floats({});
    if (a_.rarely()) (a_.flag() ? given_.weights : given_.scales) = nullptr;
    given_.global_divides = a_.flag();
    given_.bits = a_.mostly(given_.bits);
    given_.block_rows = a_.mostly(given_.block_rows);
    given_.block_columns = a_.mostly(given_.block_columns);
    return given_;
  }

 private:
  const moiety_tensor* tensor(DType type, Sizes shape, const Tensors::Values& values = {}) {
    if (stacked_) shape.insert(shape.begin(), experts_);
    return a_.tensors.input(type, shape, values);
  }
  const moiety_tensor* row_values(DType type) {
    return a_.sometimes() ? a_.tensors.input(type, {}) : tensor(type, a_.one_of<Sizes>({{}, {1}, {2}, {n_}}));
  }
  const char* or_compressed(const char* kind) { return a_.sometimes() ? "compressed_tensors" : kind; }
  i64 words(i64 count) const { return ceil_div(count, 32 / bits_); }
  i64 groups() const { return ceil_div(k_, group_); }

  void name_settings() {
    if (a_.flag()) given_.bits = bits_;
    if (a_.flag()) given_.block_columns = group_ >= k_ ? -1 : group_;
  }

  void draw_groups() {
    if (!a_.flag()) return;
    const i64 step = a_.one_of<i64>({1, 7}), wrong = a_.byte() >= 240 ? a_.below(k_) : -1, odd = a_.hostile();
    given_.groups = tensor(a_.index_type(), {k_}, [=, this](i64 index) {
      return index == wrong ? odd : index * step % greater<i64>(k_, 1) / group_;
    });
  }

  void fp8() {
    const DType scales = a_.one_of({fp32, bf16, fp16, e8m0, uint8});
    const i64 rows = a_.one_of<i64>({128, 1, 16, 5}), columns = a_.flag() ? group_ : 128;
    given_.kind = or_compressed("fp8");
    given_.weights = tensor(a_.one_of({e4m3, e5m2}), {n_, k_});
    given_.scales =
        a_.sometimes() ? row_values(scales) : tensor(scales, {ceil_div(n_, rows), ceil_div(k_, columns)});
    if (a_.flag()) given_.block_rows = rows, given_.block_columns = columns;
  }

  void fp4() {
    const bool nvidia = a_.flag();
    given_.kind = or_compressed(nvidia ? "nvfp4" : "mxfp4");
    given_.weights = tensor(a_.one_of({uint8, int8, e2m1x2}), {n_, k_ / 2});
    given_.scales = tensor(a_.sometimes() ? uint8
                           : nvidia       ? e4m3
                                          : e8m0,
                           {n_, ceil_div<i64>(k_ / 2, nvidia ? 8 : 16)});
    if (nvidia) given_.global_scale = row_values(a_.float_type());
  }

  void gptq() {
    k_ = words(k_) * (32 / bits_);
    given_.kind = a_.one_of({"gptq", "gptq_v2"});
    given_.weights = tensor(int32, {words(k_), n_});
    given_.scales = tensor(a_.float_type(), {groups(), n_});
    given_.zeros = tensor(int32, {groups(), words(n_)});
    draw_groups();
    name_settings();
  }

  void awq() {
    bits_ = 4;
    given_.kind = "awq";
    given_.weights = tensor(int32, {k_, words(n_)});
    given_.scales = tensor(a_.float_type(), {groups(), 8 * words(n_)});
    given_.zeros = tensor(int32, {groups(), words(n_)});
    name_settings();
  }

  void packed_integers() {
    given_.kind = "compressed_tensors";
    given_.weights = a_.sometimes() ? bytes(int8) : tensor(int32, {n_, words(k_)});
    given_.scales = a_.sometimes() ? row_values(a_.float_type()) : tensor(a_.float_type(), {n_, groups()});
    if (a_.flag())
      given_.zeros = a_.flag() ? tensor(int8, {n_, groups()}) : tensor(int32, {words(n_), groups()});
    const i64 columns = a_.mostly(k_);
    given_.shape =
        tensor(a_.index_type(), {2}, [=, this](i64 index) { return index % 2 == 0 ? n_ : columns; });
    draw_groups();
    name_settings();
  }

  void integers() {
    const Sizes shape = a_.sometimes() ? Sizes{n_} : Sizes{n_, groups()};
    given_.kind = "integers";
    given_.weights = bytes(a_.one_of({int8, uint8}));
    given_.scales = tensor(a_.float_type(), shape);
    if (a_.flag()) given_.zeros = tensor(a_.float_type(), shape);
    name_settings();
  }

  const moiety_tensor* bytes(DType type) {
    return tensor(type, {n_, k_}, [end = a_.sometimes() ? 251 : 7](i64 index) { return index % end; });
  }

  Arguments& a_;
  moiety_checkpoint given_{.size = sizeof given_};
  bool stacked_ = a_.flag();
  i64 experts_ = a_.experts(), n_ = a_.width(), k_ = a_.width();
  i64 bits_ = a_.one_of<i64>({4, 8}), group_ = a_.one_of<i64>({32, 16, 128, 8, 1, 5, 1 << 20});
};

// Cuts that may be out of range.
void cut_anywhere(const moiety_quantized* weights, Arguments& a) {
  const i64 expert = a.mostly<i64>(0), row = a.mostly<i64>(0);
  moiety_quantized* cut = nullptr;
  accepted(moiety_quantized_select(weights, {a.rarely() ? nullptr : &expert, a.rarely() ? -1 : 1}, {&row, 1},
                                   {a.mostly<i64>(0), a.mostly(a.below(9))}, &cut));
  const std::array<const moiety_quantized*, 2> parts{
      weights, a.flag() ? cut : a.quantized(a.experts(), weights->layout().n, weights->layout().k)};
  a.keep(cut, moiety_quantized_destroy);
  moiety_quantized* joined = nullptr;
  accepted(moiety_quantized_concatenate(parts.data(), a.below(3), a.mostly(a.below(2)), &joined));
  a.keep(joined, moiety_quantized_destroy);
}

}  // namespace

void test_one(std::string_view input) {
  Arguments a(input, nullptr);
  moiety_quantized* weights = nullptr;
  if (a.sometimes()) {
    const i64 experts = a.experts(), n = a.width(), k = a.width();
    accepted(moiety_quantized_to(a.quantized(experts, n, k), a.rarely() ? "gpu" : "cpu", &weights));
  } else if (const moiety_checkpoint checkpoint = Checkpoints(a).draw(); a.tensors.usable()) {
    accepted(moiety_quantized_import(&checkpoint, &weights));
  }
  if (weights == nullptr) return;
  if (a.sometimes()) cut_anywhere(weights, a);
  use_weights(weights, a);
}

}  // namespace moiety::fuzz
