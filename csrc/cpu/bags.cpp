#include "cpu/bags.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/errors.h"
#include "cpu/matrix.h"

namespace fp {
namespace {

using Bounds = BagsInput::Bounds;

// Its top bit is set if `value` lies outside [0, most]. Unlike a comparison, SSE2 vectorises it.
uint64_t outside(int64_t value, int64_t most) {
  return static_cast<uint64_t>(value) |
         (static_cast<uint64_t>(most) - static_cast<uint64_t>(value));
}

template <class T>
void gather_weights(const void* from, const int32_t* positions, int64_t count, T* to) {
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<const T*>(from)[positions[i]];
}

template <class T>
void sum_weights(const Segments& segments, bool squared, double* out) {
  const T* weights = static_cast<const T*>(segments.weights);
  for (int64_t s = 0; s < segments.count; ++s) {
    double total = 0;
    for (int64_t e = segments.offsets[s]; e < segments.offsets[s + 1]; ++e) {
      const double w = weights[e];
      total += squared ? w * w : w;
    }
    out[s] = total;
  }
}

}  // namespace

Bags::Bags(const BagsInput& input) : in_(input) {
  require(in_.table_rows >= 0 && in_.table_rows <= kMaxRows, "the table has too many rows");
  require(in_.ids.size <= kMaxIds && in_.bounds.size <= kMaxIds + 1, "too many ids or bags");
  if (!in_.is_matrix) in_.lines = in_.ids.size;

  if (in_.kind == Bounds::kOffsets || in_.kind == Bounds::kStarts) {
    if (in_.is_matrix) slots_ = in_.width;
    in_.is_matrix = false;
    const int64_t groups = in_.bounds.size - (in_.kind == Bounds::kOffsets);
    require(groups >= 0 && slots_ <= kMaxIds && (slots_ > 0 || in_.lines <= kMaxIds),
            "offsets are empty, or the ids are too many");
    count_ = groups * slots_;
  } else if (in_.is_matrix) {
    require(in_.kind == Bounds::kNone || in_.bounds.size == in_.lines, "one length a row is due");
    count_ = in_.lines;
  } else {
    require(in_.kind == Bounds::kLengths, "1-D ids need offsets or lengths");
    count_ = in_.bounds.size;
  }
  require(count_ <= kMaxIds, "too many bags");
  consecutive_ = in_.padding < 0 && slots_ == 1 && !(in_.is_matrix && in_.kind == Bounds::kLengths);

  offsets_ = Array<uint32_t>(count_ + 1);
  offsets_[0] = 0;
  if (in_.kind == Bounds::kNone) {
    for (int64_t b = 1; b <= count_; ++b) offsets_[b] = static_cast<uint32_t>(b * in_.width);
  } else if (in_.bounds.is_64) {
    read_bounds(static_cast<const int64_t*>(in_.bounds.data));
  } else {
    read_bounds(static_cast<const int32_t*>(in_.bounds.data));
  }
}

template <class T>
void Bags::read_bounds(const T* bounds) {
  uint32_t* offsets = offsets_.data();
  const int64_t size = in_.bounds.size, lines = in_.lines;
  int64_t total = 0;
  if (in_.kind == Bounds::kLengths) {
    for (int64_t b = 0; b < size; ++b) {
      const int64_t length = bounds[b];
      require(length >= 0 && length <= (in_.is_matrix ? in_.width : lines - total), "bad lengths");
      offsets[b + 1] = static_cast<uint32_t>(total += length);
    }
    return require(in_.is_matrix || total == lines, "lengths do not add up to the number of ids");
  }

  // Copied and then checked, in loops without branches.
  const int64_t groups = size - (in_.kind == Bounds::kOffsets);
  const Array<uint32_t> apart(slots_ == 1 ? 0 : groups + 1);
  uint32_t* ends = slots_ == 1 ? offsets : apart.data();
  uint64_t bad = 0;
  for (int64_t i = 0; i < size; ++i) {
    const int64_t offset = bounds[i];
    bad |= outside(offset, lines);
    ends[i] = static_cast<uint32_t>(offset);
  }
  if (in_.kind == Bounds::kStarts) ends[size] = static_cast<uint32_t>(lines);
  uint32_t falls = 0;
  for (int64_t g = 0; g < groups; ++g) falls |= ends[g + 1] - ends[g];
  require(bad >> 63 == 0 && falls >> 31 == 0 && ends[0] == 0 && ends[groups] == lines,
          "offsets must rise from 0 to the number of ids");
  if (slots_ == 1) return;
  for (int64_t g = 0; g < groups; ++g) {
    for (int64_t k = 0; k < slots_; ++k, ++offsets) offsets[1] = offsets[0] + ends[g + 1] - ends[g];
  }
}

template <class T>
void Bags::read_ids(const T* ids, const Task& task, bool with_positions, Chunk& chunk) const {
  const uint32_t* offsets = offsets_.data() + task.first;
  const int64_t padding = in_.padding, step = slots_;
  const int64_t last_row = in_.table_rows - (padding != in_.table_rows);
  uint64_t bad = 0;
  int64_t n = 0;

  if (consecutive_) {
    n = task.end - task.begin;
    for (int64_t i = 0; i < n; ++i) {
      const int64_t id = ids[task.begin + i];
      bad |= outside(id, last_row);
      chunk.rows[i] = static_cast<uint32_t>(id);
    }
    const auto begin = static_cast<uint32_t>(task.begin);
    for (int64_t s = 1; s < task.count; ++s) chunk.offsets[s] = offsets[s] - begin;
    if (with_positions) {
      for (int64_t i = 0; i < n; ++i) chunk.positions[i] = static_cast<int32_t>(begin + i);
    }
  } else {
    for (int64_t s = 0; s < task.count; ++s) {
      const int64_t start = this->start(task.first + s);
      const int64_t from = std::max<int64_t>(task.begin, offsets[s]) - offsets[s];
      const int64_t to = std::min<int64_t>(task.end, offsets[s + 1]) - offsets[s];
      chunk.offsets[s] = static_cast<uint32_t>(n);
      for (int64_t at = start + from * step; at < start + to * step; at += step) {
        const int64_t id = ids[at];
        bad |= outside(id, last_row);
        chunk.rows[n] = static_cast<uint32_t>(id);
        chunk.positions[n] = static_cast<int32_t>(at);
        n += id != padding;
      }
    }
  }
  if (bad >> 63) throw_bad_id();

  chunk.offsets[0] = 0;
  chunk.offsets[task.count] = static_cast<uint32_t>(n);
  std::fill_n(chunk.rows + n, kLookahead, n ? chunk.rows[n - 1] : 0);
  chunk.segments = {task.count, chunk.offsets, chunk.rows, nullptr, chunk.positions};
  if (!weighted()) return;
  if (consecutive_) {
    const int64_t skipped = task.begin * size_of(in_.weight_type);
    chunk.segments.weights = static_cast<const char*>(in_.weights) + skipped;
  } else if (in_.weight_type == Dtype::kFloat64) {
    chunk.segments.weights = chunk.weights64;
    gather_weights(in_.weights, chunk.positions, n, chunk.weights64);
  } else {
    chunk.segments.weights = chunk.weights32;
    gather_weights(in_.weights, chunk.positions, n, chunk.weights32);
  }
}

void Bags::read(const Task& task, bool with_positions, Chunk& chunk) const {
  if (in_.ids.is_64) {
    read_ids(static_cast<const int64_t*>(in_.ids.data), task, with_positions, chunk);
  } else {
    read_ids(static_cast<const int32_t*>(in_.ids.data), task, with_positions, chunk);
  }
}

void Bags::read_unchecked(const Task& task, Chunk& chunk) const {
  if (!consecutive_ || task.end + kLookahead > in_.ids.size || in_.table_rows == 0 ||
      std::endian::native != std::endian::little) {
    return read(task, false, chunk);
  }
  chunk.offsets[0] = static_cast<uint32_t>(task.begin);
  chunk.offsets[1] = static_cast<uint32_t>(task.end);
  // Read as unsigned, a negative int32 is past INT32_MAX.
  const int64_t last_row = std::min(in_.table_rows - 1, in_.ids.is_64 ? kMaxRows : kMaxIds);
  chunk.segments = {.count = task.count,
                    .offsets = task.piece < 0 ? &offsets_[task.first] : chunk.offsets,
                    .rows = static_cast<const uint32_t*>(in_.ids.data),
                    .weights = in_.weights,
                    .step = in_.ids.is_64 ? 2 : 1,
                    .last_row = static_cast<uint32_t>(last_row)};
}

void throw_bad_id() { throw IndexError("an id is outside the table"); }

void Bags::weight_sums(const Chunk& chunk, Mode mode, double* out) const {
  if (!weighted()) {
    const uint32_t* offsets = chunk.segments.offsets;
    for (int64_t s = 0; s < chunk.segments.count; ++s) {
      out[s] = static_cast<int32_t>(offsets[s + 1] - offsets[s]);
    }
  } else if (in_.weight_type == Dtype::kFloat64) {
    sum_weights<double>(chunk.segments, mode == Mode::kSqrtn, out);
  } else {
    sum_weights<float>(chunk.segments, mode == Mode::kSqrtn, out);
  }
}

void weight_sums_to_divisors(Mode mode, double* weight_sums, int64_t count) {
  if (mode != Mode::kSqrtn) return;
  for (int64_t i = 0; i < count; ++i) weight_sums[i] = std::sqrt(weight_sums[i]);
}

}  // namespace fp
