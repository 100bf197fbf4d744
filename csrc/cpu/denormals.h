#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fp {

// The moments of an idle row decay to denormal numbers and stay there, and many x86 processors
// take a hundred times as long over those.
class FlushingDenormals {
#if defined(__x86_64__)
 public:
  explicit FlushingDenormals(bool is_on) {
    if (is_on) _mm_setcsr(before_ | kFlushResults | kFlushInputs);
  }
  ~FlushingDenormals() { _mm_setcsr(before_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushInputs = 0x40;
  const unsigned before_ = _mm_getcsr();
#else
 public:
  explicit FlushingDenormals(bool) {}
#endif
};

}  // namespace fp
