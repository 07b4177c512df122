#include "src/backend/format_backend.h"

namespace moiety {

std::unique_ptr<Step<plain_rows::Params>> Backend::plain_rows(const plain_rows::Spec& spec,
                                                              int max_sms) const {
  return formats().plain_rows(spec, max_sms);
}

}  // namespace moiety
