// A whole layer, made of other plans. For each chunk of tokens: the logits, and then the block, which routes
// and runs the routed and the shared experts together.
//
// This is the only place where the layer is composed. For a backward pass it also saves what passes between
// its parts, and then takes all its tokens at once.
#pragma once

#include <optional>
#include <string_view>

#include "src/ops/layer/linear.h"
#include "src/ops/moe/fused_moe.h"

namespace moiety::ops {

// What a call leaves to the layer: the logits and the routing, the routing, or neither.
enum class RoutingSource : u8 { router_weight, logits, ids };

inline std::string_view describe(RoutingSource source) {
  constexpr auto kNames = std::to_array<std::string_view>({"router_weight", "logits", "ids"});
  return kNames[static_cast<size_t>(source)];
}

inline constexpr ProjectionNames kRouterWeight{"router_weight", "router_bias", "scale"};

class Layer final : public Plan {
 public:
  static constexpr const char* kName = "MoE";

  struct Problem {
    Device device;
    MoeProblem block;
    RoutingSource source;
    Linear::Weight router;
    Storage logits_storage;  // if they are saved

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the routing's source", p.source...);
      MoeProblem::properties(visit, p.block...);
      MoeProblem::layer_properties(visit, p.block...);
      Linear::Weight::properties(kRouterWeight, visit, p.router...);
      visit("saved_logits", p.logits_storage...);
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
    MoeOperands block;
    Projection::Operands router;
    Matrix saved_logits;  // null unless the call saves
  };

  Layer(const Backend& backend, const Problem& problem, const Options& options);

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  // The plans for one chunk. They run one after another, so they share the end of the workspace.
  struct Parts {
    Parts(const Backend& backend, const Problem& problem, const Options& options, i32 chunk_tokens);

    i32 tokens;
    WorkspaceLayout layout;
    Part<float> logits;
    Part<u32> tickets;
    FusedMoe block;
    std::optional<Linear> router;
    Part<std::byte> rest;
    size_t bytes = 0;
  };

  static i32 tokens_at_once(const Backend& backend, const Problem& problem, const Options& options);
  void run_chunk(const Operands& operands, i32 first, std::byte* workspace, const moiety_launch& rest) const;

  Problem problem_;
  Parts parts_;
};

}  // namespace moiety::ops
