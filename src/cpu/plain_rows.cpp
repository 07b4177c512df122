#include "src/cpu/plain_rows.h"

#include "src/cpu/dispatch.h"
#include "src/cpu/threads.h"

namespace moiety::cpu {
namespace {

using namespace plain_rows;

template <DType kCodes>
void decode_group(bool columnwise, const Params& p, const Group& group) {
  for_each_row(ceil_div(group.end - group.begin, kPatchRows), i64{kPatchRows} * p.columns, [&](i32 down) {
    for (i32 across = 0; across < ceil_div(p.columns, kPatchColumns); ++across) {
      rewrite_patch({kCodes, DType::bf16, columnwise, false}, p, group, group.begin + down * kPatchRows,
                    across * kPatchColumns);
    }
  });
}

}  // namespace

void decode_rows(const Spec& spec, const Params& p) {
  Group group{};
  for (i32 index = 0; index < p.groups; ++index) {
    const auto [begin, end] = p.grouping().after(group.end, index);
    group = {begin, end, group.bands_before + ceil_div(group.end - group.begin, band_rows(spec, p.scales))};
    with_constant<DType::e4m3, DType::e2m1x2>(
        spec.input, [&]<DType kCodes>() { decode_group<kCodes>(spec.columnwise, p, group); });
  }
}

}  // namespace moiety::cpu
