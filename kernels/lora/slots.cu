// The adapters of a layer that is not sorted, for SM80 and later; see SlotLoraSpec.
//
// A block takes a slot, so every product is of one row, and CUDA cores keep up with the loads. From SM90 on
// it starts beside the up GEMM, and has the up adapter's product ready when that ends. The down GEMM starts
// at once too, and fills its rings. So only the activation and the down adapter lie between the two.
#include "configuration.h"  // generated: kSpec, with the up GEMM's activation, and kLora
#include "kernels/device/elements.cuh"
#include "kernels/device/reduce.cuh"
#include "kernels/device/shared.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/cache.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::small_batch {

constexpr int kRunLength = 8;
constexpr int kBatch = 4;  // of a thread's loads that are in flight together

struct Slot {
  i32 index, token, expert;
  i32 up_adapter, down_adapter;  // -1 for none, as in a slot with no expert
  float weight;                  // of its input

  MOIETY_DEVICE Slot(const SlotLoraParams& p, i32 slot) : index(slot), token(slot / p.slots.top_k) {
    const i32 choice = slot - token * p.slots.top_k;
    expert = p.slots.expert(token, choice);
    weight = p.weight_on_input ? p.slots.weight(token, choice) : 1;
    up_adapter = kLora.up_a.present() ? p.up_a.adapter_of(kLora.up_a, token) : -1;
    down_adapter = kLora.down_a.present() ? p.down_a.adapter_of(kLora.down_a, token) : -1;
    if (expert < 0) up_adapter = down_adapter = -1;
  }
};

// Whether the matrix's rows can be read in runs, up to `length`.
MOIETY_DEVICE bool has_runs(DType type, const Matrix& matrix, i32 length) {
  const u64 row_bytes = matrix.row_stride * bytes_of(type);
  return matrix.column_stride == 1 && length % kRunLength == 0 &&
         (reinterpret_cast<u64>(matrix.data) | row_bytes) % kVectorBytes == 0;
}

MOIETY_DEVICE ShrunkRow& shrunk() { return *reinterpret_cast<ShrunkRow*>(shared_memory); }

// One part of one factor, as a slot sees it. The whole block makes each call. A part that is left out does
// nothing.
template <DType kType>
class Factor {
 public:
  MOIETY_DEVICE Factor(const LoraParams& lora, int part, i32 adapter, i32 expert)
      : factor_(lora.factors[part]), matrix_(factor_.matrix(kType, adapter, expert)), width_(lora.width) {}

  // Beside a GEMM each trip to memory is long, so a dense factor is asked for all at once.
  MOIETY_DEVICE void prefetch() const {
    if constexpr (kType != DType::none) {
      constexpr int kSectorBytes = 32;
      if (matrix_.index(factor_.rank - 1, width_ - 1) + 1 != i64{factor_.rank} * width_) return;
      const i64 bytes = i64{factor_.rank} * width_ * bytes_of(kType);
#pragma unroll 1
      for (i64 byte = i64{threadIdx.x} * kSectorBytes; byte < bytes; byte += kLoraThreads * kSectorBytes)
        ptx::prefetch_line(static_cast<const char*>(matrix_.data) + byte);
    }
  }

  // Writes its columns of the shrunk row, a warp for each. A GEMM has checked that x can be read in runs.
  MOIETY_DEVICE void shrink(const Matrix& x, i32 row) const {
    if constexpr (kType != DType::none) {
      const bool in_runs = has_runs(kType, matrix_, width_);
#pragma unroll 1
      for (i32 rank = warp_index(); rank < round_up(factor_.rank, kRankStep); rank += kRankStep) {
        const float share = rank >= factor_.rank ? 0
                            : in_runs            ? dot<kRunLength>(rank, x, row)
                                                 : dot<1>(rank, x, row);
        const u16 rounded = pack(kSpec.input, factor_.scale * sum_of_lanes(share), 0);
        if (lane_index() == 0)
          shrunk()[factor_.offset + rank] =
              kSpec.input == DType::bf16 ? bf16_to_float(rounded) : fp16_to_float(rounded);
      }
    }
  }

  // Calls `store(column, product)`, a thread for each column.
  template <class Store>
  MOIETY_DEVICE void expand(const Store& store) const {
    if constexpr (kType != DType::none) {
      const Matrix by_column{matrix_.data, matrix_.column_stride, matrix_.row_stride};
      const bool in_runs = has_runs(kType, by_column, factor_.rank);
#pragma unroll 1
      for (i32 first = static_cast<i32>(threadIdx.x); first < width_; first += kLoads * kLoraThreads) {
        float sums[kLoads] = {};
        in_runs ? add_columns<kRunLength>(sums, by_column, first) : add_columns<1>(sums, by_column, first);
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (const i32 column = first + i * kLoraThreads; column < width_) store(column, sums[i]);
        }
      }
    }
  }

 private:
  static constexpr int kLoads = kType == DType::fp32 ? kBatch / 2 : kBatch;

  // The lane's share.
  template <int kLength>
  MOIETY_DEVICE float dot(i32 rank, const Matrix& x, i32 row) const {
    constexpr int kStep = kWarpSize * kLength;
    float sum = 0;
#pragma unroll 1
    for (i32 first = lane_index() * kLength; first < width_; first += kLoads * kStep) {
      Elements<kType, kLength> weights[kLoads];
      Elements<kSpec.input, kLength> values[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * kStep >= width_) continue;
        weights[i].load(matrix_, rank, first + i * kStep);
        values[i].load(x, row, first + i * kStep);
      }
#pragma unroll
      for (int i = 0; i < kLoads * kLength; ++i)
        sum += weights[i / kLength][i % kLength] * values[i / kLength][i % kLength];
    }
    return sum;
  }

  // Two runs at a time, which fill a sector. Columns past the last repeat it.
  template <int kLength>
  MOIETY_DEVICE void add_columns(float (&sums)[kLoads], const Matrix& by_column, i32 first) const {
#pragma unroll 1
    for (i32 rank = 0; rank < factor_.rank; rank += 2 * kLength) {
      Elements<kType, kLength> weights[kLoads][2];
#pragma unroll
      for (int i = 0; i < 2 * kLoads; ++i) {
        if (const i32 own = rank + i % 2 * kLength; own < factor_.rank)
          weights[i / 2][i % 2].load(by_column, lesser(first + i / 2 * kLoraThreads, width_ - 1), own);
      }
#pragma unroll
      for (int k = 0; k < 2 * kLength; ++k) {
        const float value = shrunk()[factor_.offset + rank + k];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) sums[i] += weights[i][k / kLength][k % kLength] * value;
      }
    }
  }

  const LoraFactor& factor_;
  Matrix matrix_;
  i32 width_;
};

// An adapter's factors, as a slot sees them.
template <LoraSpec kA, LoraSpec kB>
class Adapter {
 public:
  MOIETY_DEVICE Adapter(const LoraParams& a, const LoraParams& b, i32 adapter, i32 expert)
      : b_(b),
        first_a_(a, 0, adapter, expert),
        second_a_(a, 1, adapter, expert),
        first_b_(b, 0, adapter, expert),
        second_b_(b, 1, adapter, expert) {}

  MOIETY_DEVICE void prefetch() const {
    first_a_.prefetch(), second_a_.prefetch();
    first_b_.prefetch(), second_b_.prefetch();
  }

  // Writes `weight` times its product with a row of x.
  MOIETY_DEVICE void multiply(const Matrix& x, i32 row, float weight, float* products) const {
    const auto store = [&](int part, i32 column, float product) {
      constexpr LoraSpec kProduct = kB;
      products[b_.place_of(kProduct, part, column)] = weight * product;
    };
    first_a_.shrink(x, row), second_a_.shrink(x, row);
    __syncthreads();
    first_b_.expand([&](i32 column, float product) { store(0, column, product); });
    second_b_.expand([&](i32 column, float product) { store(1, column, product); });
    __syncthreads();
  }

 private:
  const LoraParams& b_;
  Factor<kA.factors[0]> first_a_;
  Factor<kA.factors[1]> second_a_;
  Factor<kB.factors[0]> first_b_;
  Factor<kB.factors[1]> second_b_;
};

using UpAdapter = Adapter<kLora.up_a, kLora.up_b>;
using DownAdapter = Adapter<kLora.down_a, kLora.down_b>;

MOIETY_DEVICE float* products_of(const SlotLoraParams& p, const Slot& slot) {
  return reinterpret_cast<float*>(p.products.address(DType::fp32, slot.index, 0));
}

MOIETY_DEVICE float activation_of(const SlotLoraParams& p, const Slot& slot, i32 column) {
  const EpilogueColumn terms = load_column(kSpec, p.up, slot.expert, column);
  const auto input = [&](i32 place, int part) {
    const bool adapted = slot.up_adapter >= 0 && (!kLora.up_b.split || kLora.up_b.has(part));
    return p.up.preactivation.load(DType::fp32, slot.index, place) +
           (adapted ? products_of(p, slot)[place] : 0);
  };
  return finish(kSpec, p.up, terms, slot.index,
                {input(terms.weight_rows.gate, 0), input(terms.weight_rows.up, 1)});
}

MOIETY_DEVICE void activate_slot(const SlotLoraParams& p, const Slot& slot) {
  const i32 columns = p.up.columns;
#pragma unroll 1
  for (i32 first = static_cast<i32>(threadIdx.x); first < columns; first += kBatch * kLoraThreads) {
    float values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      values[i] = activation_of(p, slot, lesser(first + i * kLoraThreads, columns - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const i32 column = first + i * kLoraThreads; column < columns)
        p.up.out.store(kSpec.input, slot.index, column, values[i]);
    }
  }
  __syncthreads();
}

// Before its wait it reads only what the up GEMM has waited for, and the slots; see SlotSource.
extern "C" __global__ void __launch_bounds__(kLoraThreads, 2)
    moiety_lora_slots(const __grid_constant__ SlotLoraParams p) {
  ptx::allow_next_kernel();
  const u32 slots = p.slots.tokens * p.slots.top_k;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < slots; index += gridDim.x) {
    const Slot slot(p, static_cast<i32>(index));
    const UpAdapter up(p.up_a, p.up_b, slot.up_adapter, slot.expert);
    if (slot.up_adapter >= 0) up.prefetch();
    if (slot.down_adapter >= 0) DownAdapter(p.down_a, p.down_b, slot.down_adapter, slot.expert).prefetch();
    if (slot.up_adapter >= 0) up.multiply(p.up.x, slot.token, slot.weight, products_of(p, slot));
  }
#pragma unroll 1
  for (u32 index = blockIdx.x; index < slots; index += gridDim.x) {
    const Slot slot(p, static_cast<i32>(index));
    ptx::wait_for_previous_kernel();
    if (kLora.up_a.present() && slot.expert >= 0) activate_slot(p, slot);
    if (slot.down_adapter >= 0) {
      DownAdapter(p.down_a, p.down_b, slot.down_adapter, slot.expert)
          .multiply(p.up.out, slot.index, 1, products_of(p, slot));
    } else if (kLora.down_a.present()) {
      for (u32 column = threadIdx.x; column < p.down_b.width; column += kLoraThreads)
        products_of(p, slot)[column] = 0;
    }
  }
  ptx::wait_for_previous_kernel();
}

}  // namespace moiety::small_batch
