#pragma once

#include "src/backend/format_backend.h"
#include "src/cuda/device.h"

namespace moiety::cuda {

class CudaFormats final : public FormatBackend {
 public:
  explicit CudaFormats(const Device& device) : device_(device) {}

  TensorCores tensor_cores() const override { return device_.profile().tensor_cores(); }
  Memory allocate(size_t bytes) const override;
  void wait(Stream stream) const override;
  void read(std::span<std::byte> to, const std::byte* from, Stream stream) const override;
  void write(std::byte* to, std::span<const std::byte> from, Stream stream) const override;

  std::unique_ptr<Step<conversion::Params>> convert() const override;
  std::unique_ptr<Step<transfer::Params>> transfer() const override;
  std::unique_ptr<Step<swizzle::Params>> swizzle(const swizzle::Spec& spec) const override;
  std::unique_ptr<Step<mxfp8::Params>> mxfp8(const mxfp8::Spec& spec) const override;
  std::unique_ptr<Step<plain_rows::Params>> plain_rows(const plain_rows::Spec& spec,
                                                       int max_sms) const override;

 private:
  const Device& device_;
};

}  // namespace moiety::cuda
