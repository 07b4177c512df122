// The gradient of the routing weights in the logits. The choice of experts is held fixed.
#pragma once

#include "kernels/common/steps/route.h"

namespace moiety {

// One of a token's choices. One whose id is not an expert's takes no part.
struct RouteChoice {
  i32 id = -1;
  float score = 0;
  float slope = 0;  // of the score in its logit, with softmax's sum held fixed
  float d_weight = 0;
};

// Over a token's choices.
struct RouteTotals {
  float divisor;  // of the scores
  float mean;     // of d_weight, weighted by score / divisor
};

// As in RouteParams, nothing is compiled in. The router's groups do not matter.
struct RouteGradientParams {
  Matrix d_weights, logits;
  IndexMatrix ids;
  Matrix d_logits;  // in the logits' type
  DType d_weights_type, logits_type;
  i32 tokens;
  Router router;

  MOIETY_INLINE float logit(i64 token, i32 expert) const { return logits.load(logits_type, token, expert); }

  MOIETY_INLINE RouteChoice choice(const Softmax& softmax, i64 token, i32 index) const {
    const i64 id = index < router.top_k ? ids(token, index) : -1;
    if (id < 0 || id >= router.experts) return {};
    const float value = logit(token, static_cast<i32>(id));
    const float score = score_of(router.score, softmax, value);
    float slope = score;
    if (router.score == Score::sigmoid) slope = score * sigmoid(-value);
    if (router.score == Score::sqrt_softplus && score != 0) slope = sigmoid(value) / (2 * score);
    return {static_cast<i32>(id), score, slope, d_weights.load(d_weights_type, token, index)};
  }

  // What a choice adds to the gradient of its own logit.
  MOIETY_INLINE float own_part(const RouteChoice& chosen, RouteTotals totals) const {
    const float centred = router.renormalize ? chosen.d_weight - totals.mean : chosen.d_weight;
    return router.scale * centred * (chosen.slope / totals.divisor);
  }

  // What every logit gets through softmax's sum. Renormalizing cancels all of it but the epsilon's share.
  MOIETY_INLINE float shared_part(const Softmax& softmax, RouteTotals totals, i64 token, i32 expert) const {
    if (router.score != Score::softmax) return 0;
    const float left = router.renormalize ? Router::kKeepsZeroFinite / totals.divisor : 1;
    return -router.scale * totals.mean * left * softmax.term(logit(token, expert)) * softmax.inverse_sum;
  }
};

}  // namespace moiety
