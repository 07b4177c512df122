#include "src/formats/quantized.h"

#include <algorithm>

#include "src/cpu/formats.h"
#include "src/formats/arrange.h"
#include "src/support/join.h"

namespace moiety::formats {

Format parse_format(std::string_view name) {
  const auto* const found = std::ranges::find(kFormatNames, name);
  if (found == kFormatNames.end())
    fail(MOIETY_BAD_VALUE, "format is '", name, "'; expected ", alternatives(kFormatNames));
  return static_cast<Format>(found - kFormatNames.begin());
}

Place host() { return {ops::Device::cpu, &cpu::formats()}; }

Quantized::Arrays Quantized::arrays_of(const Layout& layout) {
  const auto grid = [&](DType type, i32 block_rows, i32 block_columns) {
    if (type == DType::none || block_rows == 0) return Grid{};
    return Grid{nullptr,
                blocks_in(layout.n, block_rows),
                blocks_in(layout.k, block_columns),
                block_rows,
                block_columns,
                type};
  };
  const auto by_group = [&](DType type) {
    Grid array = grid(type, layout.block_rows, layout.block_columns);
    if (array.present() && layout.group_rows > 0) array.columns = layout.groups;
    return array;
  };
  Grid globals = grid(DType::fp32, layout.global_rows, kWhole);
  if (globals.present()) globals.columns = 1;
  return {grid(layout.codes, 1, is_paired(layout.codes) ? 2 : 1), by_group(layout.scales),
          by_group(layout.zeros), globals, grid(DType::int32, layout.group_rows, 1)};
}

size_t Quantized::bytes_of(const Layout& layout, const Grid& array) {
  const double bytes = 1.0 * layout.experts * array.rows * array.columns * moiety::bytes_of(array.type);
  if (bytes > 0x1p52) {
    fail(MOIETY_BAD_VALUE, "the weights have shape [", layout.experts, ", ", layout.n, ", ", layout.k,
         "]; expected some that fit in memory, with at most 2^52 bytes in an array");
  }
  return static_cast<size_t>(bytes);
}

Quantized::Quantized(const Layout& layout, Place place)
    : layout_(layout), place_(place), arrays_(arrays_of(layout)) {
  if (layout.experts > kMaxExperts)
    fail(MOIETY_BAD_VALUE, "there are ", layout.experts, " experts; expected at most ", kMaxExperts);
  allocate_missing();
}

size_t Quantized::bytes_of(size_t part) const {
  if (part == kUnits) return form_.is_packed() ? layout_.experts * experts().expert_stride : 0;
  if (part == kWideScales) {
    const bool widens = form_.arrangement == Arrangement::fp8_blocks && layout_.scales != DType::fp32;
    return widens ? bytes_of(layout_, arrays_[1]) / moiety::bytes_of(layout_.scales) * sizeof(float) : 0;
  }
  const bool in_units = part == 0 ? form_.is_packed() : part <= 2 && form_.scales != DType::none;
  return in_units ? 0 : bytes_of(layout_, arrays_[part]);
}

size_t Quantized::bytes() const {
  size_t sum = 0;
  for (size_t part = 0; part < parts_.size(); ++part) sum += bytes_of(part);
  return sum;
}

// Codes have an address even if there are none.
void Quantized::allocate_missing() {
  for (size_t part = 0; part < parts_.size(); ++part) {
    const size_t bytes = bytes_of(part);
    if (bytes == 0 && (part > 0 || form_.is_packed())) {
      parts_[part] = nullptr;
    } else if (parts_[part] == nullptr) {
      parts_[part] = place_.backend->allocate(bytes);
    }
    if (part < arrays_.size()) arrays_[part].data = parts_[part].get();
  }
}

WeightScales Quantized::scales() const {
  WeightScales scales{arrays_[1], arrays_[2], arrays_[3], arrays_[4], layout_.globals_divide, unit_};
  if (form_.scales != DType::none) scales.scales = scales.zeros = {};
  if (parts_[kWideScales] != nullptr) {
    scales.scales.data = parts_[kWideScales].get();
    scales.scales.type = DType::fp32;
  }
  return scales;
}

Experts Quantized::experts() const {
  if (form_.is_packed()) {
    const i64 unit = packed::Unit{layout_.codes, form_}.bytes();
    const i64 strip = unit * blocks_in(layout_.k, packed::kDepth);
    return {.first = {parts_[kUnits].get(), strip, unit},
            .expert_stride = strip * blocks_in(layout_.n, packed::kRows)};
  }
  const Grid& array = codes();
  return {.first = {array.data, array.columns, 1}, .expert_stride = i64{array.rows} * array.columns};
}

Quantized Quantized::in_form(WeightForm form, float unit) const {
  Quantized result = *this;
  result.form_ = form;
  result.unit_ = unit;
  result.allocate_missing();
  return result;
}

// Packing and unpacking are done on the host, so that a GPU never holds both forms.
Quantized Quantized::to(Place place) const {
  if (place.device == place_.device) return *this;
  const bool from_host = place_.device == ops::Device::cpu;
  if (!from_host && place.device != ops::Device::cpu) return to(host()).to(place);

  const Quantized source = from_host ? arranged(*this, place.backend->tensor_cores(), nullptr) : *this;
  Quantized copy = source;
  copy.place_ = place;
  copy.parts_ = {};
  copy.allocate_missing();
  for (size_t part = 0; part < parts_.size(); ++part) {
    const size_t bytes = source.bytes_of(part);
    if (from_host) {
      place.backend->write(copy.parts_[part].get(), {source.parts_[part].get(), bytes}, nullptr);
    } else {
      place_.backend->read({copy.parts_[part].get(), bytes}, source.parts_[part].get(), nullptr);
    }
  }
  return from_host ? copy : made_plain(copy);
}

conversion::Params Quantized::params(conversion::Pass pass, DType type, const Experts& values) const {
  return {pass,    type,     values,  layout_.experts, layout_.n, layout_.k,
          codes(), scales(), nullptr, form_,           experts()};
}

dequantize::Params Quantized::dequantizing(DType type, const Experts& out) const {
  return {experts(), layout_.codes, form_, scales(), 0, out, type, layout_.experts, layout_.n, layout_.k};
}

}  // namespace moiety::formats
