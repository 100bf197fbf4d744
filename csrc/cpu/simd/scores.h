// The product of some queries with every row of a quantised table.
//
// A few rows at a time are dequantised into a panel that stays in the first level of cache. It is
// transposed, so that a vector holds one column of several rows, and no sum crosses lanes.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/row.h"

namespace fp {
namespace {

constexpr int kScoreLanes = kLanes<float>;
constexpr int kPanelVectors = kScoreLanes == 16 ? 4 : 2;  // times kQueries, they fill the registers
constexpr int kQueries = 6;
constexpr int kPanelWidth = kPanelVectors * kScoreLanes;
static_assert(kPanelRows % kPanelWidth == 0);

template <int L, class V>
FP_INLINE void transpose(V* all) {
  FP_UNROLL for (int round = 1; round < L; round *= 2) {
    V next[L];
    FP_UNROLL for (int i = 0; i < L / 2; ++i) {
      next[i] = halves<L, 1, 0>(all[2 * i], all[2 * i + 1]);
      next[L / 2 + i] = halves<L, 1, 1>(all[2 * i], all[2 * i + 1]);
    }
    FP_UNROLL for (int i = 0; i < L; ++i) all[i] = next[i];
  }
}

// Writes one vector of each of the panel's columns, from the rows that start at `first`. The
// table's last row stands in for any past it.
template <class In>
FP_INLINE void fill_panel(const Matrix& table, int64_t first, float* panel) {
  constexpr int L = kScoreLanes, kBits = 8 / Row<In>::kPerElement, kPerWord = 32 / kBits;
  using Words = Vec<uint32_t, L>;
  const int64_t bytes = (table.dim * kBits + 7) / 8;
  const auto* data = static_cast<const In*>(table.data);
  const In* const end = data + (table.rows - 1) * table.stride + bytes;
  const In* rows[L];
  float scales[L], offsets[L];
  FP_UNROLL for (int r = 0; r < L; ++r) {
    rows[r] = data + (first + r < table.rows ? first + r : table.rows - 1) * table.stride;
    const Row<In> row(rows[r], bytes);
    scales[r] = row.scale, offsets[r] = row.offset;
  }
  const auto scale = load<L>(scales), offset = load<L>(offsets);
  for (int64_t at = 0, column = 0; at < bytes; at += sizeof(Words)) {
    Words words[L];
    if (end - rows[L - 1] - at >= int64_t{sizeof(Words)}) {  // it may run on into the next row
      FP_UNROLL for (int r = 0; r < L; ++r) words[r] = load_raw<Words>(rows[r] + at);
    } else {
      const int64_t rest = bytes - at < int64_t{sizeof(Words)} ? bytes - at : sizeof(Words);
      for (int r = 0; r < L; ++r) __builtin_memcpy(&(words[r] = Words{}), rows[r] + at, rest);
    }
    transpose<L>(words);
    for (int w = 0; w < L && column < table.dim; ++w) {
      FP_UNROLL for (int i = 0; i < kPerWord; ++i, ++column) {
        const auto levels = (Vec<int32_t, L>)(words[w] >> i * kBits & ((1 << kBits) - 1));
        const auto values = scale * __builtin_convertvector(levels, Vec<float, L>) + offset;
        store<L>(panel + column * kPanelWidth, values);
      }
    }
  }
}

// Scores N queries from `query` on against the panel, whose first `count` rows are real.
template <int N>
void score_panel(const Scores& s, int64_t query, int64_t first, int64_t count) {
  constexpr int L = kScoreLanes;
  const int64_t dim = s.table.dim, stride = s.queries.stride;
  const float* x = static_cast<const float*>(s.queries.data) + query * stride;
  Vec<float, L> sums[N][kPanelVectors] = {};
  for (int64_t column = 0; column < dim; ++column) {
    FP_UNROLL for (int q = 0; q < N; ++q) {
      FP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[q][v] += x[q * stride + column] * load<L>(s.panel + column * kPanelWidth + v * L);
      }
    }
  }
  FP_UNROLL for (int q = 0; q < N; ++q) {
    float* out = static_cast<float*>(s.out.data) + (query + q) * s.out.stride + first;
    float last[kPanelWidth];
    float* to = count < kPanelWidth ? last : out;
    FP_UNROLL for (int v = 0; v < kPanelVectors; ++v) store<L>(to + v * L, sums[q][v]);
    if (count < kPanelWidth) __builtin_memcpy(out, last, count * sizeof(float));
  }
}

template <class In>
void scores_of(const Scores& s) {
  for (int64_t first = s.first, end = first + s.count; first < end; first += kPanelWidth) {
    for (int v = 0; v < kPanelVectors; ++v) {
      fill_panel<In>(s.table, first + v * kScoreLanes, s.panel + v * kScoreLanes);
    }
    const int64_t queries = s.queries.rows;
    int64_t q = 0;
    for (; q + kQueries <= queries; q += kQueries) score_panel<kQueries>(s, q, first, end - first);
    for (; q + 2 <= queries; q += 2) score_panel<2>(s, q, first, end - first);
    if (q < queries) score_panel<1>(s, q, first, end - first);
  }
}

void scores(const Scores& s) {
  s.table.dtype == Dtype::kUInt8 ? scores_of<Byte>(s) : scores_of<Nibbles>(s);
}

}  // namespace
}  // namespace fp
