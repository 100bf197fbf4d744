#include "cpu/tasks.h"

#include <algorithm>

namespace fp {

Plan::Plan(const uint32_t* offsets, int64_t segments, int64_t row_bytes) {
  // Wide rows make for shorter tasks, so that even a small batch reaches every thread.
  const int64_t budget = std::clamp<int64_t>((int64_t{1} << 20) / row_bytes, 32, kPiece);
  for (int64_t first = 0; first < segments;) {
    const int64_t begin = offsets[first], end = offsets[first + 1];
    if (end - begin > kPiece) {
      const int64_t first_piece = pieces;
      for (int64_t at = begin; at < end; at += kPiece) {
        tasks.push_back({first, 1, at, std::min(at + kPiece, end), pieces++});
      }
      long_segments.push_back({first++, first_piece, pieces - first_piece});
      continue;
    }
    const uint32_t* limit = offsets + std::min(first + budget, segments) + 1;
    const int64_t last = std::upper_bound(offsets + first + 2, limit, begin + budget) - offsets - 1;
    tasks.push_back({first, last - first, begin, offsets[last], -1});
    first = last;
  }
}

void reduce_pieces(Reducer reduce, Reduction r, std::vector<uint32_t> pieces) {
  const uint32_t offsets[] = {0, static_cast<uint32_t>(pieces.size())};
  pieces.resize(pieces.size() + kLookahead);
  r.segments = {1, offsets, pieces.data(), nullptr, reinterpret_cast<int32_t*>(pieces.data())};
  reduce(r);
}

}  // namespace fp
