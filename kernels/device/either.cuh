#pragma once

namespace moiety {

template <bool kCondition, class Then, class Else>
struct Choice {
  using Type = Then;
};

template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};

// std::conditional_t, which NVRTC lacks.
template <bool kCondition, class Then, class Else>
using Either = typename Choice<kCondition, Then, Else>::Type;

}  // namespace moiety
