#include "tests/simulator/card.h"

#include <cstring>

#include "tests/simulator/instructions/decoders.h"
#include "tests/simulator/machine/tensor_map.h"
#include "tests/simulator/ptx/parser.h"

namespace moiety::simulator {
namespace {

constexpr std::align_val_t kAllocationAlignment{256};

Launch launch_of(std::shared_ptr<const Kernel> kernel, const CUlaunchConfig& config, void** arguments) {
  require(config.gridDimY * config.gridDimZ * config.blockDimY * config.blockDimZ == 1,
          "grids and blocks must have one dimension");
  std::vector<u8> parameters(kernel->parameter_bytes, kPoison);
  for (const auto [offset, bytes] : kernel->parameters) std::memcpy(&parameters[offset], *arguments++, bytes);
  Launch launch{std::move(kernel), std::move(parameters), config.gridDimX, config.blockDimX,
                config.sharedMemBytes};
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      launch.cluster = attribute.value.clusterDim.x;
    } else {
      require(attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
              "unknown launch attribute");
      launch.is_dependent = attribute.value.programmaticStreamSerializationAllowed != 0;
    }
  }
  return launch;
}

}  // namespace

void* Card::allocate(size_t bytes) {
  void* const address = std::memset(operator new(bytes, kAllocationAlignment), kPoison, bytes);
  adopt(reinterpret_cast<u64>(address), bytes);
  return address;
}

void Card::free(void* address) noexcept {
  give_up(reinterpret_cast<u64>(address));
  operator delete(address, kAllocationAlignment);
}

void Card::prepare(CUdeviceptr address, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  synchronize();
  environment_.memory.at(address, bytes);
}

void Card::encode(CUtensorMap& map, const mock::TensorLayout& layout) {
  require(layout.swizzle <= CU_TENSOR_MAP_SWIZZLE_128B, "unknown swizzle");
  TensorMap encoded{.rank = static_cast<u32>(layout.extents.size()),
                    .element_bytes = layout.element_bytes,
                    .swizzle_bytes = kVectorBytes << layout.swizzle,
                    .base = reinterpret_cast<u64>(layout.base),
                    .spreads_fp4 = layout.spreads_fp4};
  std::ranges::copy(layout.extents, encoded.extents.begin());
  std::ranges::copy(layout.strides, encoded.strides.begin() + 1);
  std::ranges::copy(layout.box, encoded.box.begin());
  if (layout.spreads_fp4) encoded.extents[0] /= 2, encoded.box[0] /= 2;
  static_assert(sizeof encoded <= sizeof map);
  std::memcpy(&map, &encoded, sizeof encoded);
}

void Card::launch(const std::string& image, const std::string& entry, const CUlaunchConfig& config,
                  void** arguments) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const Kernel>& kernel = kernels_[{&image, entry}];
  if (!kernel) {
    kernel = std::make_shared<Kernel>(parse(edit_ ? edit_(image.c_str()) : image.c_str(), entry, decode));
    for (const Instruction& instruction : kernel->instructions) environment_.forms.insert(instruction.opcode);
  }
  Launch launch = launch_of(kernel, config, arguments);
  if (is_capturing_ && config.hStream == nullptr) return captured_.back().push_back(std::move(launch));
  stream_.add(std::move(launch));
}

size_t Card::take_captured() {
  const std::scoped_lock lock(mutex_);
  captured_.emplace_back();
  return captured_.size() - 2;
}

void Card::replay(size_t number) {
  const std::scoped_lock lock(mutex_);
  for (const Launch& launch : captured_[number]) stream_.add(launch);
}

void Card::drain() {
  try {
    stream_.drain();
  } catch (const Fault& fault) {
    if (fault_.empty()) fault_ = fault.what();
  }
}

void Card::synchronize() {
  const std::scoped_lock lock(mutex_);
  drain();
  if (!fault_.empty()) throw Fault(std::exchange(fault_, {}));
}

void Card::adopt(u64 address, u64 bytes) {
  const std::scoped_lock lock(mutex_);
  environment_.memory.add(address, bytes);
}

void Card::give_up(u64 address) {
  const std::scoped_lock lock(mutex_);
  drain();
  environment_.memory.remove(address);
}

void Card::set_timing(Timing timing) {
  const std::scoped_lock lock(mutex_);
  drain();
  environment_.timing = timing;
}

u64 Card::set_most_steps(u64 steps) {
  const std::scoped_lock lock(mutex_);
  return std::exchange(environment_.most_steps, steps);
}

void Card::set_edit(Edit edit) {
  const std::scoped_lock lock(mutex_);
  edit_ = edit;
  kernels_.clear();
}

void Card::set_rules(Rules rules) {
  const std::scoped_lock lock(mutex_);
  drain();
  environment_.rules = rules;
}

std::string Card::take_forms() {
  const std::scoped_lock lock(mutex_);
  std::string lines;
  for (const std::string& form : std::exchange(environment_.forms, {})) lines += form + '\n';
  return lines;
}

}  // namespace moiety::simulator
