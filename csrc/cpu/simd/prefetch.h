// Prefetches the rows of a reduction's later entries.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/row.h"

namespace fp {
namespace {

// Whether far rows come sooner by way of the second level of cache. They do on AMD's processors
// with AVX-512. Its earlier ones take every prefetch to the first level, and a Xeon was slower.
FP_INLINE bool gains_from_stages() {
#if FP_VECTOR_BYTES != 64
  return false;
#elif defined(FP_EMULATE_AVX512)
  return true;  // so that the sanitizers see it on any processor
#else
  return __builtin_cpu_is("amd");
#endif
}

// Whether the rows are probably in the core's own caches: the table is small, or a sample of the
// entries lies in a small part of it.
__attribute__((noinline)) bool are_rows_near(const Reduction& r, uint64_t row_bytes) {
  constexpr uint64_t kNearBytes = 2 << 20;
  if (r.table.rows * row_bytes <= kNearBytes) return true;
  const Segments& s = r.segments;
  const int64_t first = s.offsets[0], gap = (s.offsets[s.count] - first) / 8;
  uint32_t least = UINT32_MAX, most = 0;
  for (int64_t i = 0; i < 8; ++i) {
    const auto row = load_raw<uint32_t>(s.rows + (first + i * gap) * s.step);
    least = row < least ? row : least;
    most = row > most ? row : most;
  }
  return (most - least) * row_bytes <= kNearBytes / 2;
}

// For a loop that reads at most kBytes of a row at a time, in vectors of L lanes.
template <class In, int L, int64_t kBytes>
class Prefetcher {
 public:
  // `last_byte` is the furthest that it reads from where it starts in a row.
  FP_INLINE Prefetcher(const Reduction& r, int64_t last_byte)
      : id_step_(r.segments.step * sizeof(uint32_t)),
        row_step_(r.table.stride * sizeof(In)),
        last_byte_(last_byte) {
    const bool is_aligned = (reinterpret_cast<uintptr_t>(r.table.data) | row_step_) % 64 == 0;
    // On rows of a few numbers, even a test costs too much.
    constexpr bool kIsShort = L == 1 && !kIsQuantised<In>;
    may_straddle_ = kIsQuantised<In> || (!kIsShort && !is_aligned);
    is_vast_ = kBytes > 256 && r.table.rows * row_step_ > 128u << 20;
    has_stages_ = !kIsShort && gains_from_stages() && !are_rows_near(r, row_step_);
  }

  FP_INLINE void start(const void* table, const char* id) const {
    for (int64_t i = 0; i < (has_stages_ ? kOuterAhead : kAhead); ++i) {
      has_stages_ ? fetch_outer(address(table, id, i)) : fetch(address(table, id, i));
    }
  }
  FP_INLINE void at_segment(const char* id) const {
    prefetch_line(reinterpret_cast<uintptr_t>(id) + 2048);
  }
  FP_INLINE void at_entry(const void* columns, const char* id) const {
    if (!has_stages_) return fetch(address(columns, id, kAhead));
    prefetch_line(reinterpret_cast<uintptr_t>(id) + 1024);
    fetch_outer(address(columns, id, kOuterAhead));
    // The processor follows a row on from its start. Without this, a call at times runs as if
    // nothing were prefetched.
    const uintptr_t row = address(columns, id, kInnerAhead);
    FP_UNROLL for (int64_t i = 0; i < kBytes && i < 128; i += 64) prefetch_line(row + i);
  }

 private:
  // In entries: with one stage, and with two.
  static constexpr int64_t kAhead = kBytes > 256 ? 20 : 28, kInnerAhead = 16, kOuterAhead = 48;
  static_assert(kOuterAhead <= kLookahead);

  // As an integer, because the id is still unchecked.
  FP_INLINE uintptr_t address(const void* columns, const char* id, int64_t ahead) const {
    return reinterpret_cast<uintptr_t>(columns) +
           load_raw<uint32_t>(id + ahead * id_step_) * row_step_;
  }
  FP_INLINE void fetch(uintptr_t row) const {
    FP_UNROLL for (int64_t i = 0; i < kBytes && i < 256; i += 64) prefetch_line(row + i);
    if (is_vast_) return;
    FP_UNROLL for (int64_t i = 256; i < kBytes; i += 64) prefetch_outer_line(row + i);
    if (may_straddle_) prefetch_line(row + last_byte_);
  }
  FP_INLINE void fetch_outer(uintptr_t row) const {
    FP_UNROLL for (int64_t i = 0; i < kBytes; i += 64) prefetch_outer_line(row + i);
    prefetch_outer_line(row + last_byte_);
  }

  int64_t id_step_;
  uint64_t row_step_;
  int64_t last_byte_;
  bool may_straddle_;  // the prefetches from a row's start can miss its last line
  bool is_vast_;       // then the processor follows a row past its fourth line faster by itself
  bool has_stages_;
};

}  // namespace
}  // namespace fp
