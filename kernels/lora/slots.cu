// The adapters of a layer that is not sorted, for SM80 and later; see SlotLoraSpec. A block takes a slot.
//
// From SM90 on it starts beside the up GEMM, and has the up adapter's product ready when that ends. The down
// GEMM starts at once too, and fills its rings. So only the activation and the down adapter lie between the
// two. Both adapters take the same instructions, which the first brings into the SM.
#include "kernels/device/shared.cuh"
#include "kernels/lora/fragments.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::lora {

using small_batch::kLoraThreads;

constexpr int kSlotWarps = kLoraThreads / kWarpSize;
constexpr int kChunk = kRowLanes * kRunLength;  // of a's width, for two instructions
constexpr int kColumns = 2 * kHalfRows;         // of b's, for one

MOIETY_DEVICE small_batch::LoraSums& sums_of_block() {
  return *reinterpret_cast<small_batch::LoraSums*>(shared_memory);
}

struct Slot {
  i32 index, token, expert;
  float weight;  // of its input

  MOIETY_DEVICE Slot(const SlotLoraParams& p, i32 slot) : index(slot), token(slot / p.slots.top_k) {
    const i32 choice = slot - token * p.slots.top_k;
    expert = p.slots.expert(token, choice);
    weight = p.weight_on_input ? p.slots.weight(token, choice) : 1;
  }

  MOIETY_DEVICE float* row_of(const Matrix& floats) const {
    return static_cast<float*>(floats.data) + index * floats.row_stride;
  }
};

// Calls `body(type)` with a constant, and compiles it only for the types that some factor has.
template <class Body>
MOIETY_DEVICE void with_type(DType type, const Body& body) {
  const auto has = [](DType wanted) {
    const auto in = [&](const LoraSpec& spec) {
      return spec.factors[0] == wanted || spec.factors[1] == wanted;
    };
    return in(kLora.up_a) || in(kLora.up_b) || in(kLora.down_a) || in(kLora.down_b);
  };
  has(DType::fp32) && (type == DType::fp32 || !has(kShrunk)) ? body(DType::fp32) : body(kShrunk);
}

// One part of a factor, [rank, width].
struct Factor {
  Matrix matrix;
  i32 offset, rank, width;

  // The warp's share of one step of the shrunk row, in the first column of ptx::mma's sums. A GEMM has
  // checked that x can be read in runs.
  template <int kBatch>
  MOIETY_DEVICE void add_share(float (&sums)[4], DType type, Storage storage, i32 step,
                               const Matrix& x) const {
    const auto in_place = [](i32 column) { return column; };
#pragma unroll 1
    for (i32 start = warp_index() * kChunk; start < width; start += kBatch * kSlotWarps * kChunk) {
      RowRun ranks[kBatch][2], values[kBatch];
#pragma unroll
      for (int chunk = 0; chunk < kBatch; ++chunk) {
        const i32 first = start + chunk * kSlotWarps * kChunk + lane_index() % kRowLanes * kRunLength;
        values[chunk].load(kShrunk, Storage::row_major, x, 0, first, width, in_place);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const i32 own = step + half * kHalfRows + lane_index() / kRowLanes;
          ranks[chunk][half].load(type, storage, matrix, own, first, own < rank ? width : 0, in_place);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i)
        multiply(sums, ranks[i / 2][0].quad(i % 2), ranks[i / 2][1].quad(i % 2), values[i / 2].quad(i % 2));
    }
  }

  // Writes its columns of the shrunk row. Called by the whole block.
  MOIETY_DEVICE void shrink(DType type, float scale, const Matrix& x) const {
    auto& [shares, shrunk] = sums_of_block();
#pragma unroll 1
    for (i32 step = 0; step < rank; step += kRankStep) {
      float sums[4] = {};
      if (!has_runs(type, matrix, width, kRunLength)) {
        add_share<1>(sums, type, Storage::strided, step, x);
      } else if (type == DType::fp32) {
        add_share<2>(sums, type, Storage::row_major, step, x);
      } else {
        add_share<4>(sums, type, Storage::row_major, step, x);
      }
      float* const share = shares[warp_index()] + lane_index() / kRowLanes;
      if (lane_index() % kRowLanes == 0) share[0] = sums[0], share[kHalfRows] = sums[2];
      __syncthreads();
      if (const i32 own = static_cast<i32>(threadIdx.x); own < kRankStep) {
        float sum = 0;
#pragma unroll
        for (const auto& warp : shares) sum += warp[own];
        shrunk[offset + step + own] = step + own < rank ? pack(kShrunk, scale * sum, 0) : 0;
      }
      __syncthreads();
    }
  }

  // Calls `store(column, product)` once for each column.
  template <int kBatch, class Store>
  MOIETY_DEVICE void expand_by(DType type, bool adjacent, const Store& store) const {
    const int in_row = lane_index() % kRowLanes;
#pragma unroll 1
    for (i32 start = warp_index() * kBatch * kColumns; start < width;
         start += kSlotWarps * kBatch * kColumns) {
      const auto column_of = [&](int half) { return start + half * kHalfRows + lane_index() / kRowLanes; };
      float sums[kBatch / 2] = {};  // all four lanes of a row get its sum, so they take turns to keep it
#pragma unroll 1
      for (i32 first = 4 * in_row; first < round_up(rank, kRankStep); first += kRankStep) {
        Quad halves[2 * kBatch];
        const char* start_of_quad = matrix.address(type, first, column_of(0));
#pragma unroll
        for (int half = 0; half < 2 * kBatch; ++half) {
          halves[half] = load_ranks(type, adjacent, start_of_quad, matrix.row_stride,
                                    column_of(half) < width ? rank - first : 0);
          start_of_quad += kHalfRows * matrix.column_stride * bytes_of(type);
        }
        __syncwarp();  // or the compiler starts on the first products before it has asked for the last
        const uint2 words = *reinterpret_cast<const uint2*>(sums_of_block().shrunk + offset + first);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          float step[4] = {};
          multiply(step, halves[2 * i], halves[2 * i + 1], {{words.x, words.y}});
          if (in_row / 2 == i % 2) sums[i / 2] += in_row % 2 == 0 ? step[0] : step[2];
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch / 2; ++i) {
        if (const i32 column = column_of(kRowLanes * i + in_row); column < width) store(column, sums[i]);
      }
    }
  }

  template <class Store>
  MOIETY_DEVICE void expand(DType type, const Store& store) const {
    if (!has_adjacent_ranks(type, matrix, rank)) {
      expand_by<2>(type, false, store);
    } else if (type == DType::fp32) {
      expand_by<6>(type, true, store);
    } else {
      expand_by<12>(type, true, store);
    }
  }
};

// The up or the down adapter of a slot. The whole block makes each call.
class Adapter {
 public:
  MOIETY_DEVICE Adapter(const SlotLoraParams& p, const Slot& slot, bool down)
      : a_(down ? p.down_a : p.up_a), b_(down ? p.down_b : p.up_b), down_(down), expert_(slot.expert) {
    const i32 named = spec_of(false).present() ? a_.adapter_of(spec_of(false), slot.token) : -1;
    adapter_ = slot.expert >= 0 ? named : -1;
  }

  MOIETY_DEVICE bool present() const { return adapter_ >= 0; }

  MOIETY_DEVICE void prefetch() const {
#pragma unroll 1
    for (int i = 0; i < 2 * kLoraParts && present(); ++i) {
      const DType type = type_of(i >= kLoraParts, i % kLoraParts);
      if (type == DType::none) continue;
      const Factor own = factor(i >= kLoraParts, i % kLoraParts, type);
      prefetch_factor(type, own.matrix, own.rank, own.width, 0, own.rank);
    }
  }

  // Writes `weight` times its product with the first row of x.
  MOIETY_DEVICE void multiply(const Matrix& x, float weight, float* products) const {
    for_each_part(false, [&](int part, DType type) {
      factor(false, part, type).shrink(type, a_.factors[part].scale, x);
    });
    for_each_part(true, [&](int part, DType type) {
      factor(true, part, type).expand(type, [&](i32 column, float product) {
        products[down_ ? column : b_.place_of(kLora.up_b, part, column)] = weight * product;
      });
    });
    __syncthreads();
  }

 private:
  MOIETY_DEVICE LoraSpec spec_of(bool is_b) const {
    constexpr SlotLoraSpec kAll = kLora;
    if (down_) return is_b ? kAll.down_b : kAll.down_a;
    return is_b ? kAll.up_b : kAll.up_a;
  }
  MOIETY_DEVICE DType type_of(bool is_b, int part) const {
    return part == 0 ? spec_of(is_b).factors[0] : spec_of(is_b).factors[1];
  }
  MOIETY_DEVICE Factor factor(bool is_b, int part, DType type) const {
    const LoraParams& lora = is_b ? b_ : a_;
    const LoraFactor& own = lora.factors[part];
    return {own.matrix(type, adapter_, expert_), own.offset, own.rank, lora.width};
  }

  template <class Body>
  MOIETY_DEVICE void for_each_part(bool is_b, const Body& body) const {
#pragma unroll 1
    for (int part = 0; part < (kLora.up_a.has(1) ? kLoraParts : 1); ++part) {
      if (const DType type = type_of(is_b, part); type != DType::none)
        with_type(type, [&](DType constant) { body(part, constant); });
    }
  }

  const LoraParams &a_, &b_;
  bool down_;
  i32 expert_, adapter_;
};

// Called by the whole block. `adapted` says whether the slot's products are there.
MOIETY_DEVICE void activate_slot(const SlotLoraParams& p, const Slot& slot, bool adapted) {
  constexpr int kBatch = 4;  // of a thread's columns, whose loads are in flight together
  const float *const sums = slot.row_of(p.up.preactivation), *const products = slot.row_of(p.products);
  const auto input = [&](i32 place, int part) {
    return sums[place] + (adapted && (!kLora.up_b.split || kLora.up_b.has(part)) ? products[place] : 0);
  };
  u16* const out = reinterpret_cast<u16*>(p.up.out.address(kShrunk, slot.index, 0));
#pragma unroll 1
  for (i32 first = static_cast<i32>(threadIdx.x); first < p.up.columns; first += kBatch * kLoraThreads) {
    float values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const EpilogueColumn terms =
          load_column(kSpec, p.up, slot.expert, lesser(first + i * kLoraThreads, p.up.columns - 1));
      values[i] = finish(kSpec, p.up, terms, slot.index,
                         {input(terms.weight_rows.gate, 0), input(terms.weight_rows.up, 1)});
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const i32 column = first + i * kLoraThreads; column < p.up.columns)
        out[column] = pack(kShrunk, values[i], 0);
    }
  }
  __syncthreads();
}

// Before its wait it reads only what the up GEMM has waited for, and the slots; see SlotSource.
extern "C" __global__ void __launch_bounds__(kLoraThreads, 2)
    moiety_lora_slots(const __grid_constant__ SlotLoraParams p) {
  ptx::allow_next_kernel();
#pragma unroll 1
  for (int down = 0; down < 2; ++down) {
#pragma unroll 1
    for (u32 index = blockIdx.x; index < p.slots.tokens * p.slots.top_k; index += gridDim.x) {
      const Slot slot(p, static_cast<i32>(index));
      const Adapter own(p, slot, down != 0), other(p, slot, down == 0);
      if (down == 0) {
        // Beside a GEMM each trip to memory is long, so all the factors are asked for at once.
        own.prefetch(), other.prefetch();
      } else {
        ptx::wait_for_previous_kernel();
        if (kLora.up_a.present() && slot.expert >= 0) activate_slot(p, slot, other.present());
      }
      float* const products = slot.row_of(p.products);
      if (own.present()) {
        char* const row =
            down == 0 ? p.up.x.address(kShrunk, slot.token, 0) : p.up.out.address(kShrunk, slot.index, 0);
        own.multiply({row, 0, 1}, down == 0 ? slot.weight : 1, products);
      } else if (down != 0 && kLora.down_a.present()) {
#pragma unroll 1
        for (u32 column = threadIdx.x; column < p.down_b.width; column += kLoraThreads) products[column] = 0;
      }
    }
  }
  ptx::wait_for_previous_kernel();
}

}  // namespace moiety::lora
