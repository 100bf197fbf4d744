// Groups entries by table row: the transpose of a CSR matrix, with its empty rows left out.
#pragma once

#include <vector>

#include "cpu/memory.h"

namespace fp {

// A row and a payload, which is whatever the caller needs to know of the entry.
using Key = uint64_t;

inline Key make_key(uint32_t row, uint32_t payload) { return Key{row} << 32 | payload; }

// One thread's share of the keys.
struct Part {
  int64_t begin;
  int64_t end;
};

// How many threads are worth waking to sort this many keys.
int grouping_threads(int64_t keys);

std::vector<Part> equal_parts(int64_t total, int count);

// Group g is table row rows[g], with payloads offsets[g] to offsets[g + 1] in their first order.
struct Groups {
  int64_t count = 0;
  Array<uint32_t> rows;
  Array<uint32_t> offsets;
  Array<uint32_t> payloads;  // with kLookahead more to read
};

// Only the keys inside `parts` count. The result does not depend on how they are parted.
Groups group_by_row(Array<Key> keys, std::vector<Part> parts, int64_t table_rows);

}  // namespace fp
