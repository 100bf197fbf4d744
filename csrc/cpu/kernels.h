// What the inner loops take. They trust all of it, unless a comment says otherwise.
#pragma once

#include "cpu/types.h"

namespace fp {

// Kernels prefetch by reading `rows` up to this far past the last entry.
constexpr int kLookahead = 64;

// Some rows of a CSR matrix. Segment s is entries offsets[s] to offsets[s + 1].
struct Segments {
  int64_t count = 0;
  const uint32_t* offsets = nullptr;
  const uint32_t* rows = nullptr;
  const void* weights = nullptr;       // in the table's sum type
  const int32_t* positions = nullptr;  // where each entry stands among the caller's ids

  // A reducer also takes the caller's ids in place, unchecked: then entry e's row is
  // rows[e * step], and is bad if it is past `last_row` or, with step 2, the next word is not 0.
  int64_t step = 1;
  uint32_t last_row = UINT32_MAX;
};

enum class Combine {
  kSum,
  kWeightedSum,
  kCopy,  // of a segment's one row, where a sum would turn -0.0 into 0.0
  kMax,
  kArgMax,     // kMax that also writes the winning positions
  kArgMaxSum,  // sums the elements whose argmax is the entry's position: the adjoint of kArgMax
};

// out[s] = combine(table[rows[e]] for e in segment s) / divisors[s]
struct Reduction {
  Combine combine = Combine::kSum;
  Segments segments;
  Matrix table;
  Matrix out;                          // of the table's type or its sum type; any from float32
  const uint32_t* out_rows = nullptr;  // if set, segment s goes to out[out_rows[s]]
  const double* divisors = nullptr;    // if set; a zero divisor gives zeros
  int32_t* argmax = nullptr;           // [segments, dim] for kArgMax, [table rows, dim] to read
};

// out[positions[e]] = <grad[s], table[rows[e]]>, with grad and out in the table's sum type
struct Dots {
  Segments segments;
  Matrix table;
  Matrix grad;
  void* out = nullptr;
};

// out[q][r] = <queries[q], table[r]> in float32, for `count` rows of a quantised table
struct Scores {
  Matrix table;
  Matrix queries;
  Matrix out;
  int64_t first = 0, count = 0;
  float* panel = nullptr;  // scratch: kPanelRows numbers for each column, and for seven more
};
constexpr int64_t kPanelRows = 64;

// An optimizer's step. `grad` is in the table's sum type, and its row i belongs to the table's row
// rows[first + i] or, without `rows`, to row first + i.
struct Update {
  Matrix weight;
  void* states[3] = {};  // contiguous, in the sum type
  Matrix grad;
  const int64_t* rows = nullptr;
  int64_t first = 0;
  int64_t known = 0;          // how far `rows` may be read, to prefetch
  bool is_tile = false;       // `grad` is in the cache
  bool is_continued = false;  // the call before has prefetched the first rows
  double numbers[8] = {};
  // The rule sees sign * grad + weight_decay * weight.
  double sign = 1;
  double weight_decay = 0;
  uint64_t seed = 0;  // for rounding half types
};

struct UpdateRule {
  const char* name;
  int numbers;
  int states;
  int needed;    // the states after these may be null, and then count as zeros
  bool rowwise;  // a state has one number a row, not one an element
  void (*apply)(const Update&);
};

constexpr int kTerms = 16;
constexpr int64_t kStampMask = 0x7fff;  // stamps count steps in 15 bits

// What some number of idle steps does to an element. lines.h makes these.
template <class T>
struct Line {
  T keep, push, pull, scales[3];
  T loss;  // 1 less the scale of the running mean: the first state of a series, and else the third
  T centre, terms[kTerms];
};
constexpr int64_t kLineWidth = sizeof(Line<float>) / sizeof(float);

// A contiguous table whose rows may be behind. A row's age is `now` less its stamp.
struct Lag {
  Matrix weight;
  void* states[3] = {};  // like the table; any may be null, but for the first two of a series
  const void* lines = nullptr;  // one for each age, in the table's type
  int64_t ages = 0;
  uint16_t* stamps = nullptr;
  uint16_t now = 0;
  bool is_series = false;
  bool flushes = false;  // denormal numbers may count as zero
};

// Consecutive elements of one age.
struct Run {
  int64_t first, count, age;
};

// Sets table[rows[i]] to normal values that depend only on the seed and ids[i].
struct Draw {
  Matrix table;
  const int64_t* rows;
  const int64_t* ids;
  int64_t count;
  uint64_t seed;
  double deviation;
};

// Gives each id its bucket and its tag. `first` is the place of the first in its batch.
struct Hashing {
  const int64_t* ids;
  int64_t count, first;
  uint32_t buckets;
  uint32_t *homes, *tags;
};

// Returns false, with `out` unfinished, if it met a bad row.
using Reducer = bool (*)(const Reduction&);

struct Kernels {
  const char* name;
  Reducer reduce;
  void (*dots)(const Dots&);
  void (*scores)(const Scores&);
  void (*draw)(const Draw&);
  uint64_t (*hash)(const Hashing&);  // returns a fingerprint of the ids and their order
  void (*catch_up)(const Lag&, const Run*, int64_t count);
  const UpdateRule* rules;  // ends with a null name
};

}  // namespace fp
