// Cuts a CSR matrix into tasks of about equal numbers of entries.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace fp {

// A longer segment is summed in pieces of this length, and the pieces are then summed in order.
// The cut depends on the segment alone, so no result depends on the number of threads.
constexpr int64_t kPiece = 2048;

// Whole segments, or one piece of a long one. Never more than kPiece segments or entries.
struct Task {
  int64_t first;  // segments
  int64_t count;
  int64_t begin;  // entries
  int64_t end;
  int64_t piece;  // its number among all the plan's pieces; -1 for whole segments
};

struct LongSegment {
  int64_t segment;
  int64_t first_piece;
  int64_t pieces;
};

struct Plan {
  Plan(const uint32_t* offsets, int64_t segments, int64_t row_bytes);

  std::vector<Task> tasks;
  std::vector<LongSegment> long_segments;
  int64_t pieces = 0;
};

// Combines the listed rows of `r.table`, which are the results of pieces, as one segment.
void reduce_pieces(Reducer reduce, Reduction r, std::vector<uint32_t> pieces);

}  // namespace fp
