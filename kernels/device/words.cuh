// Operations on a whole struct that the hardware has only for a register.
#pragma once

#include "kernels/common/base.h"

namespace moiety {

template <class T, class Change>
MOIETY_DEVICE T by_words(T value, Change change) {
  static_assert(sizeof(T) % sizeof(u32) == 0);
  u32 words[sizeof(T) / sizeof(u32)];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (u32& word : words) change(word);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Called by a whole warp.
template <class T>
MOIETY_DEVICE T of_lane(T value, u32 lane) {
  return by_words(value, [&](u32& word) { word = __shfl_sync(kAllLanes, word, static_cast<int>(lane)); });
}

// The compiler would otherwise put off computing it until it is used, and hold each field in a register.
template <class T>
MOIETY_DEVICE T computed_here(T value) {
  return by_words(value, [](u32& word) { asm volatile("" : "+r"(word)); });
}

}  // namespace moiety
