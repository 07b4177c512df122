#include <array>

#include "src/plan/families/mma/family.h"
#include "src/plan/families/simt/family.h"
#include "src/plan/families/wgmma/family.h"

namespace moiety {

std::span<const Family> families() {
  static constexpr std::array kFamilies = {wgmma::kFamily, mma::kFamily, simt::kFamily};
  return kFamilies;
}

}  // namespace moiety
