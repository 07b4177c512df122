// A whole layer, made of other plans. For each chunk of tokens: the shared expert with its gate, the logits,
// the routing, and then the experts, which add the shared expert's output to their sums.
//
// This is the only place where the layer is composed. For a backward pass it also saves what passes between
// its parts, and then takes all its tokens at once.
#pragma once

#include <optional>
#include <string_view>

#include "src/ops/layer/chooser.h"
#include "src/ops/moe/fused_moe.h"

namespace moiety::ops {

// What a call leaves to the layer: the logits and the routing, the routing, or neither.
enum class RoutingSource : u8 { router_weight, logits, ids };

inline std::string_view describe(RoutingSource source) {
  constexpr auto kNames = std::to_array<std::string_view>({"router_weight", "logits", "ids"});
  return kNames[static_cast<size_t>(source)];
}

inline constexpr ProjectionNames kRouterWeight{"router_weight", "router_bias", "scale"};
inline constexpr ProjectionNames kSharedGate{"shared.gate", "shared.gate's bias", "scale"};

class Layer final : public Plan {
 public:
  static constexpr const char* kName = "MoE";

  struct Problem {
    Device device;
    MoeProblem routed;  // with no addend
    RoutingSource source;
    i32 all_experts;
    Linear::Weight router, gate;
    FeedForward shared;  // of one expert, or of none
    // Of what is saved.
    Storage logits_storage, shared_preactivation_storage;

    bool has_shared() const { return shared.count() > 0; }
    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the routing's source", p.source...);
      MoeProblem::properties(visit, p.routed...);
      visit("num_experts", p.all_experts...);
      Linear::Weight::properties(kRouterWeight, visit, p.router...);
      visit("whether there is a shared expert", p.has_shared()...);
      FeedForward::properties(kSharedExpert, visit, p.shared...);
      Linear::Weight::properties(kSharedGate, visit, p.gate...);
      visit("saved_logits", p.logits_storage...);
      visit("shared_preactivation", p.shared_preactivation_storage...);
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
    MoeOperands routed;
    FeedForward::Operands shared;
    RouteParams route;
    Projection::Operands router, gate;
    // Null unless the call saves.
    Choices saved_routing;
    Matrix saved_gate, shared_preactivation;
  };

  Layer(const Backend& backend, const Problem& problem, const Options& options);

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  // The plans for one chunk. They run one after another, so they share the end of the workspace.
  struct Parts {
    Parts(const Backend& backend, const Problem& problem, const Options& options, i32 chunk_tokens);

    // Calls `visit(name, plan)` for each, in launch order.
    void each(const auto& visit) const;

    i32 tokens;
    std::optional<Chooser> gate, router;
    std::optional<FusedMoe> shared;
    FusedMoe routed;
    Part<std::byte> shared_out, rest;
    size_t bytes = 0;
  };

  static i32 tokens_at_once(const Problem& problem, const Options& options);
  void run_chunk(const Operands& operands, i32 first, std::byte* workspace, const moiety_launch& rest) const;

  Problem problem_;
  Parts parts_;
};

}  // namespace moiety::ops
