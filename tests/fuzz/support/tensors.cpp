#include "tests/fuzz/support/tensors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>

#include "src/api/tensor.h"

namespace moiety::fuzz {
namespace {

constexpr double kMostBytes = 1 << 20, kMostElements = 1 << 17;
// No machine has it, so a tensor that claims to be there is refused.
constexpr i32 kAbsentGpu = 1000;

double count_of(const Sizes& shape) {
  double count = 1;
  for (const i64 extent : shape) count *= static_cast<double>(greater<i64>(extent, 0));
  return count;
}

// Dense ones saturate, since such a tensor is refused whatever its strides.
i64 product(i64 a, i64 b) {
  i64 result = 0;
  return __builtin_mul_overflow(a, b, &result) ? std::numeric_limits<i64>::max() : result;
}

}  // namespace

const moiety_tensor* Tensors::input(DType type, const Sizes& shape, const Values& values) {
  return &make(type, shape, false, values).tensor;
}

const moiety_tensor* Tensors::dense_input(DType type, const Sizes& shape) {
  return &make(type, shape, !draw_.rarely(), {}).tensor;
}

const moiety_tensor* Tensors::output(DType type, const Sizes& shape, bool dense) {
  Held& held = make(type, shape, dense && !draw_.rarely(), {});
  held.written = true;
  if (!draw_.rarely()) return &held.tensor;
  // In the memory of an earlier tensor.
  Held& other = held_[draw_.below(std::ssize(held_))];
  if (held.memory.empty() || other.memory.size() < held.memory.size()) return nullptr;
  const i64 shift = draw_.below(static_cast<i64>(other.memory.size() - held.memory.size()) + 1);
  if (held.tensor.data != nullptr)
    held.tensor.data =
        other.memory.data() + shift + (static_cast<std::byte*>(held.tensor.data) - held.memory.data());
  other.written = true;
  return &held.tensor;
}

const moiety_tensor* Tensors::also_output(const moiety_tensor* input) {
  for (Held& held : held_) held.written = held.written || &held.tensor == input;
  return input;
}

u64 Tensors::digest() const {
  u64 digest = 0;
  for (const Held& held : held_) {
    const std::string_view bytes(reinterpret_cast<const char*>(held.memory.data()), held.memory.size());
    if (!held.written) digest += std::hash<std::string_view>()(bytes);
  }
  return digest;
}

Tensors::Held& Tensors::make(DType type, const Sizes& shape, bool dense, const Values& values) {
  Held& held = held_.emplace_back(Held{.shape = shape});
  const int fault = draw_.rarely() ? 1 + static_cast<int>(draw_.below(6)) : 0;
  const auto any_of = [&](Sizes& sizes) -> i64& { return sizes[draw_.below(std::ssize(sizes))]; };
  if (fault == 1 && !shape.empty()) any_of(held.shape) = draw_.flag() ? draw_.below(40) : draw_.hostile();
  if (fault == 2) held.shape.resize(draw_.below(6), draw_.below(3));
  if (fault == 3) type = static_cast<DType>(1 + draw_.below(static_cast<i64>(DType::e8m0)));
  held.shape.shrink_to_fit();
  held.tensor = {.device = {MOIETY_CPU, 0},
                 .ndim = static_cast<i32>(held.shape.size()),
                 .dtype = api::public_dtype(type),
                 .shape = held.shape.data()};
  choose_strides(held, dense);
  if (fault == 4 && !held.shape.empty()) {
    any_of(held.strides) = draw_.flag() ? draw_.below(9) - 4 : draw_.hostile();
    held.tensor.strides = held.strides.data();
  }
  give_memory(held, type, values);
  if (fault >= 5) damage(held);
  return held;
}

void Tensors::choose_strides(Held& held, bool dense) {
  const size_t rank = held.shape.size();
  const int kind = dense ? 0 : draw_.byte() % 16;
  const bool transposed = (kind == 9 || kind == 10) && rank >= 2;
  const i64 padding = kind == 10 || kind == 11 ? kVectorBytes : 1;
  held.strides.resize(rank);
  i64 stride = kind == 12 ? 3 : 1;
  for (size_t place = 0; place < rank; ++place) {
    const size_t axis = rank - 1 - (transposed && place < 2 ? 1 - place : place);
    held.strides[axis] = stride;
    stride = product(stride,
                     round_up(std::clamp<i64>(held.shape[axis], 1, i64{1} << 32), place == 0 ? padding : 1));
  }
  if (kind == 13 && rank > 0) held.strides[draw_.below(static_cast<i64>(rank))] *= -1;
  if (kind == 14 && rank > 0 && draw_.sometimes()) held.strides[draw_.below(static_cast<i64>(rank))] = 0;
  for (size_t axis = 0; kind == 15 && axis < rank; ++axis) {
    if (held.shape[axis] == 1 || count_of(held.shape) == 0) held.strides[axis] = draw_.hostile();
  }
  if (kind >= 8) held.tensor.strides = held.strides.data();
}

void Tensors::give_memory(Held& held, DType type, const Values& values) {
  const i64 element = bytes_of(type);
  const double count = count_of(held.shape);
  const i64 skipped = draw_.byte() % 16 == 15 ? element : 0;  // so that it is not aligned to a vector
  if (count == 0) return;
  double below = 0, bytes = static_cast<double>(element + skipped);
  for (size_t axis = 0; axis < held.shape.size(); ++axis) {
    const double reach = static_cast<double>(held.shape[axis] - 1) * static_cast<double>(held.strides[axis]) *
                         static_cast<double>(element);
    bytes += std::abs(reach);
    below -= std::min(reach, 0.0);
  }
  held.tensor.byte_offset = skipped;
  if (bytes > kMostBytes || count > kMostElements) {
    held.tensor.data = reinterpret_cast<void*>((held_.size() % 48 + 4) << 57);
    return forbid_use();
  }
  held.memory.resize(static_cast<size_t>(bytes));
  held.tensor.data = held.memory.data() + static_cast<i64>(below);
  fill(held, type);
  for (i64 index = 0; values && index < static_cast<i64>(count); ++index) {
    i64 offset = 0, rest = index;
    for (size_t axis = held.shape.size(); axis-- > 0; rest /= held.shape[axis])
      offset += rest % held.shape[axis] * held.strides[axis];
    const i64 value = values(index);
    std::memcpy(static_cast<std::byte*>(held.tensor.data) + skipped + offset * element, &value, element);
  }
}

// A run of random values, repeated. Most floats are finite.
void Tensors::fill(Held& held, DType type) {
  constexpr size_t kRunBytes = 4 * 61;
  const int seed = draw_.byte();
  const bool finite = api::kFloats.find(held.tensor.dtype) != DType::none && seed < 224;
  std::array<u32, kRunBytes / sizeof(u32)> run{};
  u32 state = seed;
  for (u32& word : run) word = state = (state ^ state >> 15) * 1664525 + 1013904223;
  if (finite) {
    for (u32& word : run) word &= type == DType::fp16 || seed < 192 ? 0xbfffbfff : 0xfefffeff;
  }
  if (seed % 32 == 31) run.fill(seed == 255 ? ~0U : 0);
  for (size_t done = 0; done < held.memory.size(); done += kRunBytes)
    std::memcpy(held.memory.data() + done, run.data(), lesser(kRunBytes, held.memory.size() - done));
}

// None of these lies about the memory that there is.
void Tensors::damage(Held& held) {
  moiety_tensor& tensor = held.tensor;
  switch (draw_.below(7)) {
    case 0: tensor.data = nullptr; break;
    case 1: tensor.shape = nullptr; break;
    case 2: tensor.ndim = draw_.one_of({-1, std::numeric_limits<i32>::min()}); break;
    case 3: tensor.byte_offset += tensor.dtype.bits > 8 ? 1 : 0; break;
    case 4:
      tensor.dtype = {static_cast<u8>(draw_.byte()), tensor.dtype.bits, draw_.one_of<u16>({1, 0, 4})};
      break;
    case 5: tensor.device = {draw_.one_of<i32>({MOIETY_CUDA_HOST, 0, -1, 7}), draw_.hostile<i32>()}; break;
    default:
      tensor.device = {draw_.one_of<i32>({MOIETY_CUDA, MOIETY_CUDA_MANAGED}), draw_.one_of({kAbsentGpu, -1})};
  }
}

}  // namespace moiety::fuzz
