#include "src/cpu/formats.h"

#include <algorithm>

#include "kernels/common/formats/conversion_tasks.h"
#include "src/cpu/dispatch.h"
#include "src/cpu/function_step.h"
#include "src/cpu/plain_rows.h"
#include "src/cpu/threads.h"

namespace moiety::cpu {
namespace {

// Calls `body(task)` for each of `count` tasks, which touch about `elements` each.
template <class Body>
void for_each_task(i64 count, i64 elements, const Body& body) {
  for (i64 first = 0; first < count; first += kMaxExtent) {
    for_each_row(static_cast<i32>(lesser<i64>(count - first, kMaxExtent)), elements,
                 [&](i32 task) { body(first + task); });
  }
}

void run_pass(const conversion::Params& p) {
  const i32 rows = p.task_rows();
  if (rows == 0) return;
  for_each_task(i64{p.experts} * rows, ceil_div<i64>(i64{p.n} * p.k, rows), [&](i64 line) {
    conversion::Task task{static_cast<i32>(line / rows), static_cast<i32>(line % rows), 0};
    for (const i32 columns = p.task_columns(); task.column < columns; ++task.column) conversion::run(p, task);
  });
}

// A thread takes a band of a GPU's tiles, and goes through it tile by tile.
void run_transfer(const transfer::Params& p) {
  using namespace transfer;
  const i32 rows = p.task_rows(), columns = p.task_columns();
  const i32 bands = ceil_div(rows, kTileRows);
  for_each_task(
      i64{p.window.experts} * bands, i64{lesser(rows, kTileRows)} * columns * kSegment, [&](i64 band) {
        const auto expert = static_cast<i32>(band / bands), top = static_cast<i32>(band % bands) * kTileRows;
        for (i32 left = 0; left < columns; left += kTileColumns) {
          for (i32 row = top; row < lesser(top + kTileRows, rows); ++row) {
            for (i32 column = left; column < lesser(left + kTileColumns, columns); ++column)
              run(p, {expert, row, column});
          }
        }
      });
}

template <DType kCodes, DType kOutput>
void dequantize_row(const dequantize::Params& p, i32 expert, i32 row) {
  using namespace dequantize;
  const Matrix codes = p.codes.matrix(kCodes, expert);
  const Matrix out = p.out.matrix(kOutput, expert - p.first_expert);
  const RowScales scales(p.scales, expert, row);
  if (!has_words(p, codes)) {
    return scales.for_each_run(0, p.k, [&](i32 from, i32 to, Affine affine) {
      for (i32 column = from; column < to; ++column)
        out.store(kOutput, row, column, affine(load_code(kCodes, codes, row, column)));
    });
  }
  i32 column = 0;
  for (; !p.form.sorted && column + kRun <= p.k; column += kRun) {
    Words words;
    words.load(p, codes, row, column);
    const Run run = words.decoded<kCodes>(scales.at(p.unit(), codes, row, column));
    for (i32 i = 0; i < kRun; ++i) out.store(kOutput, row, column + i, run.values[i]);
  }
  by_elements(p, codes, expert, row, column, p.k);
}

// The caller has checked that the shapes fit.
void move_scales(const swizzle::Spec& spec, const swizzle::Params& p) {
  using namespace swizzle;
  Group group{{}, p.plain, p.swizzled, is_ragged(spec, p)};
  for (i32 index = 0; index < p.groups; ++index) {
    group.shape = shape_of(spec, p, p.shapes(index, 0), p.shapes(index, 1));
    for_each_task(group.shape.padded_bytes() / kTileBytes, kTileBytes, [&](i64 tile) {
      for (i64 quad = 0; quad < kRowsApart; ++quad)
        move_quad(spec, p.compact, group, tile * kRowsApart + quad);
    });
    group.plain += plain_bytes_of(spec, p, group.shape);
    group.swizzled += group.shape.padded_bytes();
  }
  if (spec.inverse) {
    std::fill(group.plain, p.plain + p.plain_bytes, 0);
  } else {
    std::fill(group.swizzled, p.swizzled + p.swizzled_bytes, 0);
  }
}

void quantize_rows(const mxfp8::Spec& spec, const mxfp8::Params& p) {
  using namespace mxfp8;
  const auto band_of = [&](i32 number) {
    const Groups groups = p.grouping();
    for (i32 group = 0, before = 0, first = 0; group <= groups.count; ++group) {
      const auto [begin, end] = groups.after(before, group, groups.entry_or_rest(group));
      if (number - first < ceil_div(end - begin, kTileRows))
        return Band::of(group, begin, end, first, number);
      first += ceil_div(end - begin, kTileRows);
      before = end;
    }
    return Band::spare(number);
  };
  for_each_task(p.bands(), i64{kTileRows} * p.columns, [&](i64 number) {
    const Band band = band_of(static_cast<i32>(number));
    for (i64 task = 0; task < band_bytes(spec, p.columns); ++task)
      quantize(spec, p, block_of(spec, p, band, task));
  });
}

class CpuFormats final : public FormatBackend {
 public:
  Memory allocate(size_t bytes) const override {
    static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ >= kVectorBytes);
    return {new std::byte[bytes], std::default_delete<std::byte[]>()};
  }
  void wait(Stream /*stream*/) const override {}
  void read(std::span<std::byte> to, const std::byte* from, Stream /*stream*/) const override {
    std::copy_n(from, to.size(), to.begin());
  }
  void write(std::byte* to, std::span<const std::byte> from, Stream /*stream*/) const override {
    std::ranges::copy(from, to);
  }

  std::unique_ptr<Step<conversion::Params>> convert() const override {
    return make_step<conversion::Params>(run_pass);
  }
  std::unique_ptr<Step<transfer::Params>> transfer() const override {
    return make_step<transfer::Params>(run_transfer);
  }
  std::unique_ptr<Step<swizzle::Params>> swizzle(const swizzle::Spec& spec) const override {
    return make_step<swizzle::Params>([spec](const swizzle::Params& params) { move_scales(spec, params); });
  }
  std::unique_ptr<Step<mxfp8::Params>> mxfp8(const mxfp8::Spec& spec) const override {
    return make_step<mxfp8::Params>([spec](const mxfp8::Params& params) { quantize_rows(spec, params); });
  }
  std::unique_ptr<Step<plain_rows::Params>> plain_rows(const plain_rows::Spec& spec,
                                                       int /*max_sms*/) const override {
    return make_step<plain_rows::Params>(
        [spec](const plain_rows::Params& params) { decode_rows(spec, params); });
  }
};

}  // namespace

const FormatBackend& formats() {
  static const CpuFormats instance;
  return instance;
}

void dequantize_weights(const dequantize::Params& p) {
  for_each_task(i64{p.experts} * p.n, p.k, [&](i64 line) {
    with_constant<DType::e4m3, DType::uint4x2>(p.codes_type, [&]<DType kCodes>() {
      with_float_type(p.output, [&]<DType kOutput>() {
        dequantize_row<kCodes, kOutput>(p, p.first_expert + static_cast<i32>(line / p.n),
                                        static_cast<i32>(line % p.n));
      });
    });
  });
}

}  // namespace moiety::cpu
