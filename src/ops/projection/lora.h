// A projection's low-rank adapter; see kernels/common/steps/lora.h.
#pragma once

#include <array>

#include "src/backend/backend.h"
#include "src/ops/core/problem.h"

namespace moiety::ops {

enum class Side : u8 { a, b };

template <class T>
struct Sides {
  T a, b;

  const T& operator[](Side side) const { return side == Side::a ? a : b; }
  bool operator==(const Sides&) const = default;
};

// One of something for each of an adapter's factors, by part.
template <class T>
using ForFactors = std::array<Sides<T>, kLoraParts>;

// What messages call an adapter and its factors. Only a projection with gates has the last two.
struct LoraNames {
  const char* name;
  Sides<const char*> whole, gate, up;
};

// The rows that a step reads.
struct LoraInput {
  Storage storage;
  i32 rows;
  int max_sms;
};

// What a plan knows of it.
struct Lora {
  struct Factor {
    DType type;       // `none` if its part is left out
    Storage storage;  // as [rank, width]
    bool shared;      // by all experts

    bool operator==(const Factor&) const = default;
  };

  DType shrunk;  // x's dtype; `none` if there is no adapter
  ForFactors<Factor> factors;
  std::array<i32, kLoraParts> ranks;
  Sides<i32> widths;
  i32 experts, count;
  bool stacked;  // the factors have an axis of adapters
  bool by_row, split;
  GateLayout layout;

  using Operands = ForFactors<LoraFactor>;

  bool present() const { return shrunk != DType::none; }
  // Of a part's columns in the shrunk rows.
  i32 offset(int part) const { return part == 0 ? 0 : round_up(ranks[0], kRankStep); }
  i32 columns() const { return offset(1) + round_up(ranks[1], kRankStep); }
  size_t bytes(size_t rows) const { return rows * columns() * bytes_of(shrunk); }

  // Of a product with that factor.
  LoraSpec spec(Side side) const;
  LoraProblem shrinking(Side side, const LoraInput& x) const;
  // `gradients` are `none` where they are not wanted.
  LoraProblem differentiating(Side side, const LoraInput& x, const ForFactors<DType>& gradients) const;

  // As the caller has it.
  std::vector<i64> shape(int part, Side side) const;

  bool operator==(const Lora&) const = default;

  static void properties(const char* name, auto visit, const auto&... p) {
    visit(Phrase{"whether ", name, " is given"}, p.present()...);
    if (!(p.present() && ...)) return;
    visit(Phrase{"whether ", name, " is a pair"}, p.split...);
    visit(Phrase{"the number of adapters in ", name, ""}, p.count...);
    visit("whether adapters is given", p.by_row...);
    for (int part = 0; part < kLoraParts; ++part) {
      visit(Phrase{"a rank of ", name, ""}, p.ranks[part]...);
      for (const Side side : {Side::a, Side::b}) {
        visit(Phrase{"the dtype of a factor of ", name, ""}, p.factors[part][side].type...);
        visit(Phrase{"a factor of ", name, ""}, p.factors[part][side].storage...);
        visit(Phrase{"whether the experts share a factor of ", name, ""}, p.factors[part][side].shared...);
      }
    }
  }
};

using LoraStep = Step<LoraStepParams>;

// An adapter in one call. Its steps may be null, and then do nothing.
struct LoraRun {
  const Lora& lora;
  const Lora::Operands& factors;
  IndexVector adapters;
  const i32* token_of_row;
  GroupSource offsets;
  i32 rows;
  std::byte* room;  // for the shrunk rows
  Stream stream;

  // Returns what a GEMM needs to expand the result by the other factor.
  LoraParams shrink(const LoraStep* step, Side side, const Matrix& x, const i32* gather = nullptr,
                    bool only_x_pending = false) const;
  // From the rows that were last shrunk, by the other factor.
  void differentiate(const LoraStep* step, Side side, const Lora::Operands& gradients, const Matrix& x,
                     const i32* gather = nullptr) const;

  // Of a product with that side of `operands`.
  LoraParams params(Side side, const Lora::Operands& operands) const;
};

}  // namespace moiety::ops
