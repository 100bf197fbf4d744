#include "cpu/tasks.h"

#include <algorithm>

#include "cpu/threads.h"

namespace fp {
namespace {

constexpr int64_t kLeastTaskBytes = int64_t{96} << 10, kMostTaskBytes = int64_t{1} << 20;

}  // namespace

Plan::Plan(const uint32_t* offsets, int64_t segments, int64_t row_bytes) {
  // A small batch is cut evenly among the threads, into as many shares as are worth waking one for.
  const int64_t work = std::max<int64_t>(offsets[segments], segments);
  const int64_t least = std::max<int64_t>(kLeastTaskBytes / (row_bytes + 64), 1);
  const int64_t most = std::clamp<int64_t>(kMostTaskBytes / row_bytes, 32, kPiece);
  const int64_t threads = work < 2 * least ? 1 : std::min<int64_t>(work / least, thread_count());
  const int64_t shares =
      std::max<int64_t>((work + threads * most - 1) / (threads * most), 1) * threads;
  const int64_t budget = std::min(work / shares * 17 / 16 + 1, most);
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
