#include "src/ops/inputs/offsets.h"

#include <cstdlib>

namespace moiety::ops {
namespace {

bool checks_indices(Device device) {
  if (device == Device::cpu) return true;
  const char* const value = std::getenv("MOIETY_CHECK");
  const std::string_view setting = value != nullptr ? value : "";
  if (!setting.empty() && setting != "0" && setting != "1")
    fail(MOIETY_BAD_VALUE, "MOIETY_CHECK is '", setting, "'; expected 0 or 1");
  return setting == "1";
}

}  // namespace

std::vector<i64> check_offsets(const Backend& backend, Device device, const IndexVector& offsets, i32 groups,
                               i32 rows, Stream stream) {
  if (!checks_indices(device)) return {};
  std::vector<i64> ends = backend.read(offsets, groups, stream);
  for (size_t group = 0; group < ends.size(); ++group) {
    if (ends[group] < 0 || ends[group] > rows) {
      fail(MOIETY_BAD_VALUE, "offsets[", group, "] is ", ends[group], ", but x has ", rows,
           " rows; expected a row end from 0 to ", rows);
    }
    if (group > 0 && ends[group] < ends[group - 1]) {
      fail(MOIETY_BAD_VALUE, "offsets[", group, "] is ", ends[group], ", but offsets[", group - 1, "] is ",
           ends[group - 1], "; expected cumulative row ends, which never decrease");
    }
  }
  return ends;
}

void check_flat_scales(const char* name, const InputScales& scales, bool columnwise, i32 columns,
                       std::span<const i64> ends) {
  using namespace scale_layout;
  i64 bytes = 0, begin = 0;
  for (const i64 end : ends) {
    bytes +=
        Shape::of(static_cast<i32>(end - begin), columns, scales.block_columns, columnwise).padded_bytes();
    begin = end;
  }
  if (scales.swizzled_bytes < bytes) {
    fail(MOIETY_BAD_VALUE, name, " has shape [", scales.swizzled_bytes, "]; expected at least [", bytes,
         "], with the rows of each group padded to a multiple of ",
         columnwise ? kTileBlocks * scales.block_columns : kTileRows);
  }
}

}  // namespace moiety::ops
