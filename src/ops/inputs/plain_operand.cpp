#include "src/ops/inputs/plain_operand.h"

#include "src/ops/inputs/offsets.h"

namespace moiety::ops {

PlainOperand::PlainOperand(Device device, RowsForm given, i32 columns, bool stays_quantized)
    : given_(given),
      columns_(columns),
      needed_(is_narrow(given.type) ? !stays_quantized
                                    : device != Device::cpu && given.type != DType::fp32 &&
                                          given.storage != Storage::row_major) {}

size_t PlainOperand::bytes(i32 rows) const {
  return needed_ ? static_cast<size_t>(rows) * stride() * bytes_of(given_.plain_type()) : 0;
}

std::unique_ptr<Step<plain_rows::Params>> PlainOperand::make_step(const Backend& backend, int max_sms) const {
  const bool vectorized = is_narrow(given_.type) && given_.storage == Storage::row_major;
  return backend.plain_rows({given_.type, given_.plain_type(), given_.columnwise, vectorized}, max_sms);
}

void PlainOperand::check(const char* scale_name, const ScaledRows& rows, std::span<const i64> ends) const {
  if (given_.columnwise || rows.scales.swizzled_bytes > 0)
    check_flat_scales(scale_name, rows.scales, given_.columnwise, columns_, ends);
}

Matrix PlainOperand::of(const ScaledRows& rows, const Groups& groups, std::byte* room, Stream stream) const {
  if (!needed_) return rows.values;
  const Matrix out{room, stride(), 1};
  step_->run(
      {rows.values, rows.scales, rows.swizzled, groups.source, out, groups.rows, columns_, groups.count},
      stream);
  return out;
}

}  // namespace moiety::ops
