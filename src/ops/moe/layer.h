// A whole layer, made of other plans. For each chunk of tokens: the shared expert with its gate, the logits,
// the routing, and then the experts, which add the shared expert's output to their sums.
#pragma once

#include <optional>
#include <string_view>

#include "src/ops/moe/fused_moe.h"
#include "src/ops/routing/linear.h"
#include "src/ops/routing/route.h"

namespace moiety::ops {

// What a call leaves to the layer: the logits and the routing, the routing, or neither.
enum class RoutingSource : u8 { router_weight, logits, ids };

inline std::string_view describe(RoutingSource source) {
  constexpr auto kNames = std::to_array<std::string_view>({"router_weight", "logits", "ids"});
  return kNames[static_cast<size_t>(source)];
}

class Layer final : public Plan {
 public:
  static constexpr const char* kName = "MoE";

  struct SharedExpert {
    bool present, gated;
    i32 w1_rows;
    DType bias1, bias2;
    Storage w1_storage, w2_storage, gate_storage;
    DType w1_codes, w2_codes;
    WeightForm w1_form, w2_form;

    bool operator==(const SharedExpert&) const = default;
  };

  struct Problem {
    Device device;
    FusedMoe::Problem experts;  // with no addend
    RoutingSource source;
    i32 all_experts;
    Storage router_storage;
    DType router_bias;
    SharedExpert shared;

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the routing's source", p.source...);
      FusedMoe::Problem::properties(visit, p.experts...);
      visit("num_experts", p.all_experts...);
      visit("router_weight", p.router_storage...);
      visit("router_bias's dtype", p.router_bias...);
      visit("whether there is a shared expert", p.shared.present...);
      visit("whether it has a gate", p.shared.gated...);
      visit("the number of shared.w1's rows", p.shared.w1_rows...);
      visit("shared.bias1's dtype", p.shared.bias1...);
      visit("shared.bias2's dtype", p.shared.bias2...);
      visit("the dtype of shared.w1's codes", p.shared.w1_codes...);
      visit("the dtype of shared.w2's codes", p.shared.w2_codes...);
      visit("the form of shared.w1's codes", p.shared.w1_form...);
      visit("the form of shared.w2's codes", p.shared.w2_form...);
      visit("shared.w1", p.shared.w1_storage...);
      visit("shared.w2", p.shared.w2_storage...);
      visit("shared.gate", p.shared.gate_storage...);
    }
  };

  struct Options {
    size_t max_workspace_bytes = 0;  // 0 for no cap
    int max_sms = 0;
    bool batch_invariant = false;

    bool operator==(const Options&) const = default;
  };

  // What passes between the parts is left out, for the plan to fill in.
  struct Operands {
    FusedMoe::Operands experts, shared;
    RouteParams route;
    Matrix router_weight, gate;
    Vector router_bias;
  };

  Layer(const Backend& backend, const Problem& problem, const Options& options);

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  // From x or from logits to ids and weights. A shared expert's gate is a router with one expert.
  class Chooser {
   public:
    Chooser(const Backend& backend, const Route::Problem& route, const std::optional<Linear::Problem>& linear,
            const Options& options, WorkspaceLayout& layout);

    // `linear` is unused if there is none. Returns `route` with its ids and weights.
    RouteParams run(Linear::Operands linear, RouteParams route, std::byte* workspace,
                    const moiety_launch& launch) const;

    const std::optional<Linear>& linear() const { return linear_; }
    const Route& route() const { return route_; }

   private:
    std::optional<Linear> linear_;
    Route route_;
    Part<float> logits_, weights_;
    Part<i32> ids_;
  };

  // The plans for one chunk. They run one after another, so they share the end of the workspace.
  struct Parts {
    Parts(const Backend& backend, const Problem& problem, const Options& options, i32 chunk_tokens);

    // Calls `visit(name, plan)` for each, in launch order.
    void each(const auto& visit) const;

    i32 tokens;
    std::optional<Chooser> gate, router;
    std::optional<FusedMoe> shared;
    FusedMoe experts;
    Part<std::byte> shared_out, rest;
    size_t bytes = 0;
  };

  static i32 chunk_tokens(const Problem& problem, const Options& options);
  void run_chunk(const Operands& operands, i32 first, std::byte* workspace, const moiety_launch& rest) const;

  Problem problem_;
  Parts parts_;
};

}  // namespace moiety::ops
