// The experts on rows that are already grouped, with room for the same number in each group: a pass over the
// filled rows of x, the up GEMM and the down GEMM. The GEMMs read the counts, so nothing is sorted or
// combined.
//
// They see [E,C,H] as one matrix of E * C aligned rows. The first pass copies an x that is not one, or
// recodes it; see RecodedInput. Otherwise it only zeroes the GEMMs' counters. Such an out takes a last pass.
// Sorted weights add a pass before their GEMM; see OrderedInput.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/core/workspace.h"
#include "src/ops/moe/expert_gemms.h"

namespace moiety::ops {

class BatchedMoe final : public Plan {
 public:
  static constexpr const char* kName = "batched_moe";

  struct Problem {
    Device device;
    i32 capacity;
    FeedForward experts;
    DType x, activations, output;
    Storage x_storage, out_storage;  // `row_major` only if each expert's rows go on from the previous one's
    bool zeroes_unfilled;

    i32 rows() const { return experts.count() * capacity; }
    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of an expert's rows", UpTo{p.capacity}...);
      visit("the number of x's columns", p.experts.hidden()...);
      visit("x's dtype", p.x...);
      FeedForward::properties(kRoutedExperts, visit, p.experts...);
      visit("out's dtype", p.output...);
      visit("the activations' dtype", p.activations...);
      visit("x", p.x_storage...);
      visit("out", p.out_storage...);
      visit("zero_unfilled", p.zeroes_unfilled...);
    }
  };

  struct Options {
    i32 expected_rows;  // of one expert; 0 if unknown
    std::string up_tactic, down_tactic;
    int max_sms = 0;
    bool batch_invariant = false;

    bool operator==(const Options&) const = default;
  };

  struct Operands {
    i32 capacity;
    Experts x, out;
    FeedForward::Operands experts;
    i64 x_scale_stride;  // from one expert's to the next's; `experts.up` has the first's
    IndexVector counts;
  };

  BatchedMoe(const Backend& backend, const Problem& problem, const Options& options);

  const Problem& problem() const { return problem_; }
  void run(Operands operands, const moiety_launch& launch) const;

 private:
  using Pass = Step<FilledRowsParams>;

  void add_steps(const Options& options);
  size_t divide_workspace();
  size_t table_bytes() const {
    return problem_.experts.up.table_bytes() + problem_.experts.down.table_bytes();
  }
  bool copies_x() const { return problem_.x_storage != Storage::row_major && !x_.needed(); }
  bool copies_out() const { return problem_.out_storage != Storage::row_major; }

  void upload_tables(FeedForward::Operands& experts, std::byte* workspace, Stream stream) const;
  // Points `up` at the rows that it is to read.
  void prepare(const Operands& operands, GemmParams& up, std::byte* workspace, Stream stream) const;
  void finish(const Operands& operands, const GemmParams& down, Stream stream) const;

  Problem problem_;
  RecodedInput x_, hidden_;
  OrderedInput ordered_x_, ordered_hidden_;
  bool up_requantizes_ = false;  // its epilogue does what `hidden_` would
  bool overlaps_gemms_ = false;
  const Step<UploadParams>* upload_ = nullptr;
  const Pass *prepare_ = nullptr, *requantize_ = nullptr, *finish_ = nullptr;
  const GemmStep *up_ = nullptr, *down_ = nullptr;
  Part<u32> counters_;
  Part<std::byte> tables_, x_room_, ordered_x_room_, hidden_room_, recoded_hidden_room_, out_room_;
};

}  // namespace moiety::ops
