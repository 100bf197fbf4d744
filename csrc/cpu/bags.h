// Reads every input form, and hands the kernels checked CSR entries with the padding left out.
//
// Each id and offset is read once and checked as the copy that is then used, so memory stays safe
// even if the caller's arrays change meanwhile. The messages here are brief: Python finds the
// culprit and words the error that users see.
#pragma once

#include "cpu/memory.h"
#include "cpu/tasks.h"

namespace fp {

struct Indices {
  const void* data = nullptr;
  int64_t size = 0;
  bool is_64 = true;
};

struct BagsInput {
  enum class Bounds { kNone, kOffsets, kStarts, kLengths };  // kStarts: offsets without the last

  Indices ids;
  Indices bounds;
  Bounds kind = Bounds::kNone;
  bool is_matrix = false;  // ids are [lines, width]: slots with offsets, else padded rows
  int64_t lines = 0;
  int64_t width = 0;
  const void* weights = nullptr;  // laid out like the ids
  Dtype weight_type = Dtype::kFloat32;
  int64_t table_rows = 0;
  int64_t padding = -1;  // may be table_rows, which is then allowed as an id
};

// One task's entries.
struct Chunk {
  Segments segments;
  uint32_t offsets[kPiece + 1];
  uint32_t rows[kPiece + kLookahead];
  int32_t positions[kPiece];
  union {
    float weights32[kPiece];
    double weights64[kPiece];
  };
};

class Bags {
 public:
  explicit Bags(const BagsInput& input);

  int64_t count() const { return count_; }
  int64_t table_rows() const { return in_.table_rows; }
  bool weighted() const { return in_.weights != nullptr; }
  // Bag b has offsets()[b + 1] - offsets()[b] ids, padding included.
  const uint32_t* offsets() const { return offsets_.data(); }

  // The caller's ids, unchecked. If they are in order, a bag has `length` from its `start` on.
  const Indices& ids() const { return in_.ids; }
  int64_t length(int64_t bag) const { return offsets_[bag + 1] - offsets_[bag]; }
  bool is_in_order() const { return slots_ == 1; }
  int64_t start(int64_t bag) const {
    const int64_t slot = slots_ == 1 ? 0 : bag % slots_;
    return in_.is_matrix ? bag * in_.width : offsets_[bag - slot] + slot;
  }

  void read(const Task& task, bool with_positions, Chunk& chunk) const;

  // Like read() without positions, but where it can it leaves the ids in place for the reducer to
  // check. A pass of its own over the ids would cost a fifth of the time on narrow rows.
  void read_unchecked(const Task& task, Chunk& chunk) const;

  // What `mode` sums to scale a bag by, for each of the chunk's segments: w for mean, w² for sqrtn.
  void weight_sums(const Chunk& chunk, Mode mode, double* out) const;

 private:
  template <class T>
  void read_bounds(const T* bounds);
  template <class T>
  void read_ids(const T* ids, const Task& task, bool with_positions, Chunk& chunk) const;

  BagsInput in_;
  int64_t slots_ = 1;
  int64_t count_ = 0;
  bool consecutive_;  // every id takes part, in order
  Array<uint32_t> offsets_;
};

[[noreturn]] void throw_bad_id();

inline bool is_scaled(Mode mode) { return mode == Mode::kMean || mode == Mode::kSqrtn; }

void weight_sums_to_divisors(Mode mode, double* weight_sums, int64_t count);

}  // namespace fp
