#include "src/cpu/route.h"

#include <algorithm>
#include <functional>
#include <span>

#include "src/cpu/threads.h"

namespace moiety::cpu {
namespace {

// An expert or a group. The better of two is the greater: by rank, and then by the lower index.
class Entry {
 public:
  Entry() = default;
  Entry(Rank rank, i32 index) : bits_(u64{rank} << 32 | ~static_cast<u32>(index)) {}

  Rank rank() const { return static_cast<Rank>(bits_ >> 32); }
  i32 index() const { return static_cast<i32>(~static_cast<u32>(bits_)); }
  bool operator>(const Entry& other) const { return bits_ > other.bits_; }

 private:
  u64 bits_;
};

Softmax softmax_of(std::span<const float> logits) {
  Rank highest = kNoRank;
  for (const float logit : logits) highest = greater(highest, rank_of(logit));
  Softmax softmax{value_of(highest)};
  double sum = 0;
  for (const float logit : logits) sum += softmax.term(logit);
  softmax.inverse_sum = static_cast<float>(1 / sum);
  return softmax;
}

void exclude_groups(const Router& router, bool biased, std::span<Entry> experts) {
  const auto members = [&](i32 group) {
    return experts.subspan(static_cast<size_t>(group) * router.group_size, router.group_size);
  };
  Entry groups[kMaxExperts];
  for (i32 group = 0; group < router.groups; ++group) {
    BestTwo best;
    for (const Entry expert : members(group)) best.add(expert.rank());
    groups[group] = {best.group_rank(biased), group};
  }
  std::nth_element(groups, groups + router.top_groups, groups + router.groups, std::greater());
  for (i32 place = router.top_groups; place < router.groups; ++place) {
    for (Entry& expert : members(groups[place].index())) expert = {kNoRank, expert.index()};
  }
}

void route_token(const RouteParams& p, i32 token) {
  const Router& router = p.router;
  float logits[kMaxExperts];
  for (i32 e = 0; e < router.experts; ++e) logits[e] = p.logits.load(p.logits_type, token, e);
  const Softmax softmax =
      router.score == Score::softmax ? softmax_of(std::span(logits, router.experts)) : Softmax{};
  const auto score = [&](i32 e) { return score_of(router.score, softmax, logits[e]); };

  Entry experts[kMaxExperts];
  for (i32 e = 0; e < router.experts; ++e) {
    experts[e] = {rank_of(p.biased() ? score(e) + p.bias.load(p.bias_type, e) : logits[e]), e};
  }
  if (router.excludes_groups()) exclude_groups(router, p.biased(), std::span(experts, router.experts));
  std::partial_sort(experts, experts + router.top_k, experts + router.experts, std::greater());

  float scores[kMaxTopK];
  float total = 0;
  for (i32 choice = 0; choice < router.top_k; ++choice) {
    scores[choice] = score(experts[choice].index());
    total += scores[choice];
  }
  for (i32 choice = 0; choice < router.top_k; ++choice) {
    p.store(token, choice, experts[choice].index(), router.weight(scores[choice], total));
  }
}

void differentiate_token(const RouteGradientParams& p, i32 token) {
  const Router& router = p.router;
  float values[kMaxExperts];  // the logits, and then their gradients
  for (i32 e = 0; e < router.experts; ++e) values[e] = p.logit(token, e);
  const Softmax softmax =
      router.score == Score::softmax ? softmax_of(std::span(values, router.experts)) : Softmax{};

  RouteChoice all[kMaxTopK];
  const std::span<RouteChoice> choices(all, router.top_k);
  float total = 0;
  for (i32 index = 0; index < router.top_k; ++index) {
    choices[index] = p.choice(softmax, token, index);
    total += choices[index].score;
  }
  RouteTotals totals{router.divisor(total)};
  for (const RouteChoice& choice : choices) totals.mean += choice.d_weight * (choice.score / totals.divisor);

  for (i32 e = 0; e < router.experts; ++e) values[e] = p.shared_part(softmax, totals, token, e);
  for (const RouteChoice& choice : choices) {
    if (choice.id >= 0) values[choice.id] += p.own_part(choice, totals);
  }
  for (i32 e = 0; e < router.experts; ++e) p.d_logits.store(p.logits_type, token, e, values[e]);
}

constexpr i64 kCopiesPerScore = 16;  // what scoring and ranking an expert cost, in copied elements

}  // namespace

void route_tokens(const RouteParams& p) {
  for_each_row(p.tokens, kCopiesPerScore * p.router.experts, [&](i32 token) { route_token(p, token); });
}

void differentiate_routes(const RouteGradientParams& p) {
  for_each_row(p.tokens, kCopiesPerScore * p.router.experts,
               [&](i32 token) { differentiate_token(p, token); });
}

}  // namespace moiety::cpu
