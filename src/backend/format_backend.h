// What a device offers for quantized formats: memory of the library's own, and the steps that convert.
#pragma once

#include <span>

#include "kernels/common/formats/conversion.h"
#include "kernels/common/formats/mxfp8.h"
#include "kernels/common/formats/plain_rows.h"
#include "kernels/common/formats/swizzle.h"
#include "kernels/common/formats/transfer.h"
#include "src/backend/backend.h"
#include "src/plan/device.h"

namespace moiety {

using Memory = std::shared_ptr<std::byte>;

class FormatBackend {
 public:
  virtual ~FormatBackend() = default;

  virtual TensorCores tensor_cores() const { return TensorCores::none; }

  // At least 16-byte aligned, and never null. Freeing it waits for the work that uses it.
  virtual Memory allocate(size_t bytes) const = 0;
  // A stream that is being captured is refused, and left intact.
  virtual void wait(Stream stream) const = 0;
  // Both wait for the stream, and for the copy.
  virtual void read(std::span<std::byte> to, const std::byte* from, Stream stream) const = 0;
  virtual void write(std::byte* to, std::span<const std::byte> from, Stream stream) const = 0;

  virtual std::unique_ptr<Step<conversion::Params>> convert() const = 0;
  virtual std::unique_ptr<Step<transfer::Params>> transfer() const = 0;
  virtual std::unique_ptr<Step<swizzle::Params>> swizzle(const swizzle::Spec& spec) const = 0;
  virtual std::unique_ptr<Step<mxfp8::Params>> mxfp8(const mxfp8::Spec& spec) const = 0;
  virtual std::unique_ptr<Step<plain_rows::Params>> plain_rows(const plain_rows::Spec& spec,
                                                               int max_sms) const = 0;
};

}  // namespace moiety
