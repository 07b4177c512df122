#include <cuda.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <span>
#include <stdexcept>
#include <utility>

#include "tests/driver/hardware.h"
#include "tests/driver/mock.h"

// cuda.h declares these three and leaves them to the driver.
// NOLINTBEGIN(readability-identifier-naming)
struct CUctx_st {
  CUdevice index;
  moiety::DeviceProfile card;
  int largest_cluster;
  moiety::mock::Holdings held;
};

struct CUkern_st {
  CUlibrary library;
  std::string entry;
  unsigned most_shared_bytes = 48 << 10;
};

struct CUlib_st {
  CUcontext context;
  std::string image;
  std::map<std::string, CUkern_st> kernels;
};
// NOLINTEND(readability-identifier-naming)

namespace moiety::mock {
namespace {

struct Machine {
  std::mutex mutex;
  std::deque<CUctx_st> gpus, green_contexts;
  std::deque<CUlib_st> libraries;
  std::map<CUdeviceptr, std::pair<CUcontext, size_t>> allocations;
  Hardware* hardware = nullptr;
} machine;  // NOLINT(bugprone-throwing-static-initialization): a test may end so

thread_local struct {
  std::vector<CUcontext> contexts;
  std::vector<std::string> calls;
  int calls_before_failure = -1;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::string refusal;
} this_thread;

struct Refusal : std::exception {
  explicit Refusal(const char* why) : reason(why) {}

  const char* reason;
};

void require(bool holds, const char* reason) {
  if (!holds) throw Refusal{reason};
}

template <class Body>
CUresult call(const char* name, const Body& body) {
  this_thread.calls.emplace_back(name);
  const int before_failure = this_thread.calls_before_failure;
  if (before_failure >= 0) --this_thread.calls_before_failure;
  if (before_failure == 0) return CUDA_ERROR_OUT_OF_MEMORY;
  try {
    const std::scoped_lock lock(machine.mutex);
    body();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    this_thread.refusal = refusal.reason;
    return CUDA_ERROR_INVALID_VALUE;
  } catch (const std::runtime_error& fault) {
    this_thread.refusal = fault.what();
    return CUDA_ERROR_LAUNCH_FAILED;
  }
}

CUctx_st& current() {
  require(!this_thread.contexts.empty(), "no context is current");
  return *this_thread.contexts.back();
}

bool is_capturing(CUstream stream) {
  if (stream == nullptr) return machine.hardware != nullptr && machine.hardware->is_capturing();
  return reinterpret_cast<Stream*>(stream)->capturing;
}

CUctx_st& context_of(CUstream stream) {
  void* const green = stream != nullptr ? reinterpret_cast<Stream*>(stream)->green_context : nullptr;
  return green != nullptr ? *static_cast<CUcontext>(green) : current();
}

unsigned cluster_of(const CUlaunchConfig& config) {
  const std::span attributes(config.attrs, config.numAttrs);
  const auto found =
      std::ranges::find(attributes, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &CUlaunchAttribute::id);
  return found != attributes.end() ? found->value.clusterDim.x : 1;
}

int attribute_of(const DeviceProfile& card, CUdevice_attribute attribute) {
  constexpr int kBusBits = 4000;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return card.architecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return card.architecture % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return card.sms;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return card.shared_per_block;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return card.shared_per_sm;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return card.l2_bytes;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return static_cast<int>(card.clock_hz / 1e3);
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return kBusBits;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return static_cast<int>(card.memory_bytes_per_second * 8 / kBusBits /
                              (card.architecture == 121 ? 1e3 : 2e3));
    default: throw Refusal{"the mock lacks this attribute"};
  }
}

void check_launch(const CUlaunchConfig& config, const CUkern_st& kernel) {
  const CUctx_st& gpu = current();
  require(kernel.library->context->index == gpu.index, "the kernel was loaded for another GPU");
  require(config.gridDimX >= 1 && config.gridDimX <= INT32_MAX, "the grid is out of range");
  require(config.blockDimX >= 1 && config.blockDimX <= 1024, "the block is out of range");
  require(config.sharedMemBytes <= kernel.most_shared_bytes, "the shared memory was not reserved");
  require(config.numAttrs == 0 || gpu.card.architecture >= 90,
          "clusters and dependent launch need compute capability 9.0");
  require(config.gridDimX % cluster_of(config) == 0, "the grid is no multiple of the cluster");
  require(std::cmp_less_equal(cluster_of(config), context_of(config.hStream).largest_cluster),
          "the context has no room for the cluster");
}

// Machine code runs on its own architecture, and plain PTX on any later one too.
bool runs_on(const std::string& image, const DeviceProfile& card) {
  const std::string target = image.substr(0, image.find('\n')), portable = "compute_";
  if (!target.starts_with(portable)) return target == card.target().name();
  const int architecture = std::stoi(target.substr(portable.size()));
  return target.ends_with('a') ? architecture == card.architecture : architecture <= card.architecture;
}

bool is_aligned(const void* address, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B, which the headers before CUDA 12.8 lack.
constexpr auto kSpreadFp4 = static_cast<CUtensorMapDataType>(14);

// In shared memory.
unsigned bytes_of(CUtensorMapDataType type) {
  if (type == kSpreadFp4) return 1;
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32: return 4;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64: return 8;
    default: throw Refusal{"the mock lacks this data type"};
  }
}

void check_spread_fp4(const TensorLayout& layout) {
  require(current().card.architecture >= 100, "4-bit tensor maps need compute capability 10.0");
  require(is_aligned(layout.base, 32) &&
              std::ranges::all_of(layout.strides, [](cuuint64_t stride) { return stride % 32 == 0; }),
          "4-bit codes are not aligned to 32 bytes");
  require(layout.extents[0] % 128 == 0 && layout.box[0] == 128, "4-bit codes do not come in rows of 128");
  require(layout.swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || layout.swizzle == CU_TENSOR_MAP_SWIZZLE_128B,
          "4-bit codes cannot have this swizzle");
}

void require_allocated(CUdeviceptr address, size_t bytes) {
  if (machine.hardware != nullptr) return machine.hardware->prepare(address, bytes);
  auto after = machine.allocations.upper_bound(address);
  require(after != machine.allocations.begin(), "the address is not the driver's");
  const auto& [start, allocation] = *--after;
  require(address + bytes <= start + allocation.second, "the copy leaves its allocation");
}

}  // namespace

void attach(Hardware& hardware) { machine.hardware = &hardware; }

int add_gpu(const DeviceProfile& card, int largest_cluster) {
  const std::scoped_lock lock(machine.mutex);
  return machine.gpus
      .emplace_back(CUctx_st{static_cast<CUdevice>(machine.gpus.size()), card, largest_cluster})
      .index;
}

void* add_green_context(int gpu, int largest_cluster) {
  const std::scoped_lock lock(machine.mutex);
  return &machine.green_contexts.emplace_back(CUctx_st{gpu, machine.gpus.at(gpu).card, largest_cluster});
}

Holdings holdings(int gpu) {
  const std::scoped_lock lock(machine.mutex);
  return machine.gpus.at(gpu).held;
}

std::vector<std::string> take_calls() { return std::exchange(this_thread.calls, {}); }
void run_out_of_memory_after(int count) { this_thread.calls_before_failure = count; }
size_t pushed_contexts() { return this_thread.contexts.size(); }

}  // namespace moiety::mock

using namespace moiety::mock;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

// ---- Calls that never fail, and are not recorded ----

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = result == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : this_thread.refusal.c_str();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (this_thread.contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *device = current().index;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = &current();
  this_thread.contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  this_thread.contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, this_thread.capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = &context_of(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  delete reinterpret_cast<Stream*>(stream);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent /*event*/) { return CUDA_SUCCESS; }

CUresult cuMemFree(CUdeviceptr address) {
  const std::scoped_lock lock(machine.mutex);
  const auto [context, bytes] = machine.allocations.at(address);
  context->held.bytes -= bytes;
  machine.allocations.erase(address);
  void* const memory = reinterpret_cast<void*>(address);
  machine.hardware != nullptr ? machine.hardware->free(memory) : std::free(memory);
  return CUDA_SUCCESS;
}

// ---- Devices ----

CUresult cuDriverGetVersion(int* version) {
  return call(__func__, [&] { *version = CUDA_VERSION; });
}

CUresult cuDeviceGetCount(int* count) {
  return call(__func__, [&] { *count = static_cast<int>(machine.gpus.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return call(__func__, [&] { *device = machine.gpus.at(index).index; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return call(__func__, [&] { name[machine.gpus.at(device).card.name.copy(name, length - 1)] = '\0'; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call(__func__, [&] { *value = attribute_of(machine.gpus.at(device).card, attribute); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call(__func__, [&] { *context = &machine.gpus.at(device); });
}

// ---- Kernels ----

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  return call(__func__, [&] {
    const std::string text = static_cast<const char*>(image);
    require(machine.hardware != nullptr || runs_on(text, current().card), "the image is for another target");
    *library = &machine.libraries.emplace_back(CUlib_st{&current(), text});
    ++current().held.libraries;
  });
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* entry) {
  return call(__func__, [&] {
    *kernel = &library->kernels.try_emplace(entry, CUkern_st{library, entry}).first->second;
  });
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  return call(__func__, [&] { *function = reinterpret_cast<CUfunction>(kernel); });
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
  return call(__func__, [&] {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
    require(value >= 0 && value <= machine.gpus.at(device).card.shared_per_block,
            "the card has less shared memory");
    kernel->most_shared_bytes = value;
  });
}

CUresult cuOccupancyMaxPotentialClusterSize(int* largest, CUfunction function, const CUlaunchConfig* config) {
  return call(__func__, [&] {
    require(current().card.architecture >= 90, "clusters need compute capability 9.0");
    check_launch(*config, *reinterpret_cast<CUkernel>(function));
    *largest = context_of(config->hStream).largest_cluster;
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  return call(__func__, [&] {
    const CUkern_st& kernel = *reinterpret_cast<CUkernel>(function);
    check_launch(*config, kernel);
    if (machine.hardware != nullptr)
      machine.hardware->launch(kernel.library->image, kernel.entry, *config, arguments);
    if (config->hStream == nullptr) return;
    reinterpret_cast<Stream*>(config->hStream)
        ->launches.push_back({kernel.entry, &kernel.library->image, config->gridDimX, config->blockDimX,
                              config->sharedMemBytes, cluster_of(*config)});
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* /*steps*/, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return call(__func__, [&] {
    require(current().card.architecture >= 90, "tensor maps need compute capability 9.0");
    require(is_aligned(map, 64) && base != nullptr && is_aligned(base, 16), "an address is misaligned");
    require(rank >= 1 && rank <= 5, "the rank is out of range");
    for (cuuint32_t i = 0; i < rank; ++i) {
      require(extents[i] >= 1 && extents[i] <= 1ULL << 32, "an extent is out of range");
      require(box[i] >= 1 && box[i] <= 256, "a box is out of range");
      require(i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ULL << 40),
              "a stride is out of range");
    }
    const unsigned row_bytes = box[0] * bytes_of(type);
    require(row_bytes % 16 == 0, "a box's rows are no multiple of 16 bytes");
    require(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row_bytes <= 16U << swizzle,
            "a box's rows are wider than its swizzle");
    const TensorLayout layout{base,        bytes_of(type), {extents, rank},   {strides, rank - 1},
                              {box, rank}, swizzle,        type == kSpreadFp4};
    if (layout.spreads_fp4) check_spread_fp4(layout);
    if (machine.hardware != nullptr) machine.hardware->encode(*map, layout);
  });
}

// ---- Memory and streams ----

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return call(__func__, [&] {
    require(bytes > 0, "the allocation is empty");
    current().held.bytes += bytes;
    *address = reinterpret_cast<CUdeviceptr>(machine.hardware != nullptr ? machine.hardware->allocate(bytes)
                                                                         : std::calloc(bytes, 1));
    machine.allocations[*address] = {&current(), bytes};
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream /*stream*/) {
  return call(__func__, [&] {
    require_allocated(to, bytes);
    std::memcpy(reinterpret_cast<void*>(to), from, bytes);
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream /*stream*/) {
  return call(__func__, [&] {
    require_allocated(from, bytes);
    std::memcpy(to, reinterpret_cast<const void*>(from), bytes);
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream /*stream*/) {
  return call(__func__, [&] {
    require_allocated(to, bytes);
    require_allocated(from, bytes);
    std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), bytes);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream /*stream*/) {
  return call(__func__, [&] {
    require_allocated(to, bytes);
    std::memset(reinterpret_cast<void*>(to), value, bytes);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return call(__func__, [&] { *stream = reinterpret_cast<CUstream>(new Stream); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return call(__func__, [&] { *event = nullptr; });
}

CUresult cuEventRecord(CUevent /*event*/, CUstream /*stream*/) {
  return call(__func__, [] {});
}

// Everything takes a millisecond. Moiety asks for the function by its first name.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent /*start*/, CUevent /*stop*/) {
  return call(__func__, [&] { *milliseconds = 1; });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return call(__func__, [&] {
    *status = is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call(__func__, [&] {
    require(!is_capturing(stream), "the stream is being captured");
    if (machine.hardware != nullptr) machine.hardware->synchronize();
  });
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
