// Turns a fuzzer's bytes into choices. A zero, which is also what follows the last byte, is the plain choice.
#pragma once

#include <initializer_list>
#include <limits>
#include <string_view>

#include "kernels/common/base.h"

namespace moiety::fuzz {

class Draw {
 public:
  explicit Draw(std::string_view bytes) : bytes_(bytes) {}

  std::string_view rest() const { return bytes_; }

  int byte() {
    if (bytes_.empty()) return 0;
    const int value = static_cast<u8>(bytes_.front());
    bytes_.remove_prefix(1);
    return value;
  }

  i64 below(i64 end) { return end <= 1 ? 0 : (end <= 256 ? byte() : byte() * 257) % end; }
  bool flag() { return byte() % 2 == 1; }
  bool sometimes() { return byte() % 4 == 3; }
  // So seldom that most calls of random bytes have no fault among their dozens of arguments.
  bool rarely() { return byte() >= 252; }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return std::data(choices)[below(std::ssize(choices))];
  }

  // At or beside a limit. Two of them can be multiplied.
  i64 large() {
    return one_of<i64>({kMaxExtent, kMaxExtent - 1, kMaxExtent + 1, kMaxExtent / 2, kMaxExtent / 2 + 1,
                        kMaxExtent / kMaxTopK, 1 << 30, 1 << 24, 1 << 20, 81920, 65536, 46341, kMaxExperts,
                        kMaxExperts + 1, kMaxTopK, kMaxTopK + 1});
  }

  template <class T = i64>
  T hostile() {
    constexpr T kLeast = std::numeric_limits<T>::min(), kMost = std::numeric_limits<T>::max();
    if (flag()) return static_cast<T>(large());
    return one_of<T>({0, -1, -2, kLeast, kLeast + 1, kMost, kMost - 1, kMost / 2 + 1, kLeast / 2,
                      static_cast<T>(i64{1} << 31), static_cast<T>(i64{1} << 32),
                      static_cast<T>(i64{1} << 40), static_cast<T>(i64{1} << 54),
                      static_cast<T>(-(i64{1} << 54))});
  }

  // `usual`, but for a rare hostile value.
  template <class T>
  T mostly(T usual) {
    return rarely() ? hostile<T>() : usual;
  }

  float real() {
    using Limits = std::numeric_limits<float>;
    return one_of<float>(
        {1, 0.5F, 7, -1, 0, Limits::max(), Limits::denorm_min(), Limits::infinity(), Limits::quiet_NaN()});
  }

 private:
  std::string_view bytes_;
};

}  // namespace moiety::fuzz
