#pragma once

#include "src/tune/operands.h"

namespace moiety::tune {

class WgradWorkload final : public Operands {
 public:
  // The problem must not be empty. The same problem gives the same bytes.
  explicit WgradWorkload(const WgradProblem& problem);

  // There is no scratch memory.
  WgradParams params(std::byte* base, int draw) const;

  Span output() const override { return out_.span; }
  std::vector<float> sample(const Reader& read) const override;

 private:
  WgradProblem problem_;
  Array dy_{}, x_{}, out_{};
  size_t offsets_ = 0, gather_ = 0;
};

}  // namespace moiety::tune
