// A step that is one function.
#pragma once

#include <utility>

#include "src/backend/backend.h"

namespace moiety::cpu {

constexpr const char* kFamily = "cpu";

template <class Params, class Function>
class FunctionStep final : public Step<Params> {
 public:
  explicit FunctionStep(Function function) : function_(std::move(function)) {}
  StepReport report() const override { return {.family = kFamily}; }
  void run(const Params& params, Stream /*stream*/) const override { function_(params); }

 private:
  Function function_;
};

template <class Params, class Function>
std::unique_ptr<Step<Params>> make_step(Function function) {
  return std::make_unique<FunctionStep<Params, Function>>(std::move(function));
}

}  // namespace moiety::cpu
