#include "src/cuda/formats.h"

#include <algorithm>

#include "src/cuda/plain_step.h"

namespace moiety::cuda {
namespace {

// Threads that loop get this many blocks for each SM at most: a few waves, so that the last is short.
constexpr i64 kBlocksPerSm = 16;

class Convert final : public PlainStep<conversion::Params> {
 public:
  explicit Convert(const Device& device) : PlainStep(device, convert_source(), {}) {}

  void run(const conversion::Params& params, Stream stream) const override {
    using conversion::kThreads;
    launch({std::min(ceil_div<i64>(params.tasks(), kThreads), kBlocksPerSm * profile().sms), kThreads},
           &params, stream);
  }
};

class Transfer final : public PlainStep<transfer::Params> {
 public:
  explicit Transfer(const Device& device) : PlainStep(device, transfer_source(), {}) {}

  void run(const transfer::Params& params, Stream stream) const override {
    const i64 tiles = transfer::tiles_of(params) * params.window.experts;
    launch({std::min(tiles, kBlocksPerSm * profile().sms), transfer::kThreads}, &params, stream);
  }
};

class Swizzle final : public PlainStep<swizzle::Params> {
 public:
  Swizzle(const Device& device, const swizzle::Spec& spec)
      : PlainStep(device, swizzle_source(spec), {}, {swizzle::shared_bytes(kMaxExperts)}), spec_(spec) {}

  void run(const swizzle::Params& params, Stream stream) const override {
    using namespace swizzle;
    Arguments arguments{.params = params, .uniform = params.shapes_on_host && is_uniform(params)};
    if (!params.shapes_on_host) return launch_for(arguments, stream);

    // Each launch takes as many shapes as its arguments hold. The last one zeroes the rest of the output.
    Params rest = params;
    for (i32 first = 0; first == 0 || first < params.groups; first += kListedShapes) {
      const i32 listed = std::min(params.groups - first, kListedShapes);
      i32 plain = 0, swizzled = 0;
      for (i32 i = 0; i < listed; ++i) {
        auto& [rows, columns] = arguments.listed[i];
        rows = static_cast<i32>(params.shapes(first + i, 0));
        columns = static_cast<i32>(params.shapes(first + i, 1));
        const Shape shape = shape_of(spec_, params, rows, columns);
        plain += static_cast<i32>(plain_bytes_of(spec_, params, shape));
        swizzled += static_cast<i32>(shape.padded_bytes());
      }
      arguments.params = rest;
      if (arguments.uniform || listed == rest.groups) return launch_for(arguments, stream);
      arguments.params.groups = listed;
      arguments.params.plain_bytes = plain;
      arguments.params.swizzled_bytes = swizzled;
      launch_for(arguments, stream);
      rest.groups -= listed;
      rest.plain += plain, rest.plain_bytes -= plain;
      rest.swizzled += swizzled, rest.swizzled_bytes -= swizzled;
    }
  }

 private:
  static constexpr i64 kMostBlocksPerSm = 8;  // each starts by adding up all the shapes

  static bool is_uniform(const swizzle::Params& p) {
    for (i32 group = 1; group < p.groups; ++group) {
      if (p.shapes(group, 0) != p.shapes(0, 0) || p.shapes(group, 1) != p.shapes(0, 1)) return false;
    }
    return true;
  }

  void launch_for(const swizzle::Arguments& arguments, Stream stream) const {
    using namespace swizzle;
    const Params& p = arguments.params;
    const i64 blocks = ceil_div<i64>(std::max(p.plain_bytes, p.swizzled_bytes), i64{kThreads} * kVectorBytes);
    launch({std::min(blocks, kMostBlocksPerSm * profile().sms), kThreads, shared_bytes(p.groups)}, &arguments,
           stream);
  }

  swizzle::Spec spec_;
};

class Mxfp8 final : public PlainStep<mxfp8::Params> {
 public:
  Mxfp8(const Device& device, const mxfp8::Spec& spec)
      : PlainStep(device, mxfp8_source(spec), {}, {kSharedBytes}), spec_(spec) {}

  void run(const mxfp8::Params& params, Stream stream) const override {
    using namespace mxfp8;
    launch({params.bands() * band_bytes(spec_, params.columns) / kTileBytes, kThreads, kSharedBytes}, &params,
           stream);
  }

 private:
  static constexpr int kSharedBytes = sizeof(mxfp8::Shared);

  mxfp8::Spec spec_;
};

class PlainRows final : public PlainStep<plain_rows::Params> {
 public:
  PlainRows(const Device& device, const plain_rows::Spec& spec, int max_sms)
      : PlainStep(device, plain_rows_source(spec), {}),
        spec_(spec),
        most_blocks_(is_capped(max_sms, profile()) ? max_sms : kBlocksPerSm * profile().sms) {}

  void run(const plain_rows::Params& params, Stream stream) const override {
    using namespace plain_rows;
    const i64 tiles = most_bands(params.rows, params.groups, band_rows(spec_, params.scales)) *
                      ceil_div(params.columns, kTileColumns);
    launch({std::min(tiles, most_blocks_), kThreads}, &params, stream);
  }

 private:
  plain_rows::Spec spec_;
  i64 most_blocks_;
};

CUdeviceptr address(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

}  // namespace

Memory CudaFormats::allocate(size_t bytes) const {
  const Device::Scope scope(device_);
  const RelaxedCapture relaxed;
  CUdeviceptr allocated = 0;
  check(driver().cuMemAlloc(&allocated, std::max<size_t>(bytes, 1)),
        concat("allocate ", bytes, " bytes").c_str());
  return {reinterpret_cast<std::byte*>(allocated), [&device = device_](std::byte* data) noexcept {
            try {
              const Device::Scope current(device);
              const RelaxedCapture also_relaxed;
              driver().cuMemFree(address(data));
            } catch (...) {  // NOLINT(bugprone-empty-catch): the driver has shut down, and has freed it
            }
          }};
}

void CudaFormats::wait(Stream stream) const {
  const Device::Scope scope(device_);
  auto* const queue = static_cast<CUstream>(stream);
  CUstreamCaptureStatus capture{};
  check(driver().cuStreamIsCapturing(queue, &capture), "query the stream");
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
    fail(MOIETY_BAD_VALUE, "the stream is being captured; expected one that can be waited for");
  check(driver().cuStreamSynchronize(queue), "wait for the stream");
}

void CudaFormats::read(std::span<std::byte> to, const std::byte* from, Stream stream) const {
  const Device::Scope scope(device_);
  wait(stream);
  if (to.empty()) return;
  check(driver().cuMemcpyDtoHAsync(to.data(), address(from), to.size(), static_cast<CUstream>(stream)),
        "read from the GPU");
  wait(stream);
}

void CudaFormats::write(std::byte* to, std::span<const std::byte> from, Stream stream) const {
  const Device::Scope scope(device_);
  wait(stream);
  if (from.empty()) return;
  check(driver().cuMemcpyHtoDAsync(address(to), from.data(), from.size(), static_cast<CUstream>(stream)),
        "write to the GPU");
  wait(stream);
}

std::unique_ptr<Step<conversion::Params>> CudaFormats::convert() const {
  return std::make_unique<Convert>(device_);
}

std::unique_ptr<Step<transfer::Params>> CudaFormats::transfer() const {
  return std::make_unique<Transfer>(device_);
}

std::unique_ptr<Step<swizzle::Params>> CudaFormats::swizzle(const swizzle::Spec& spec) const {
  return std::make_unique<Swizzle>(device_, spec);
}

std::unique_ptr<Step<mxfp8::Params>> CudaFormats::mxfp8(const mxfp8::Spec& spec) const {
  return std::make_unique<Mxfp8>(device_, spec);
}

std::unique_ptr<Step<plain_rows::Params>> CudaFormats::plain_rows(const plain_rows::Spec& spec,
                                                                  int max_sms) const {
  return std::make_unique<PlainRows>(device_, spec, max_sms);
}

}  // namespace moiety::cuda
