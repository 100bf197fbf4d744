// What the operators of sharded tables share. cpu/requests.h says what a request is.
//
// A message, its replies and their gradients each lie rank after rank, and within a rank table
// after table. `sizes` is [ranks, tables, 2], with the requests and the words of each such share.
#pragma once

#include "cpu/matrix.h"
#include "cpu/threads.h"
#include "ops/arguments.h"

namespace fp {

inline uint32_t checked_ranks(int64_t ranks) {
  require(ranks >= 1 && ranks <= 1 << 20, "the number of ranks is out of range");
  return static_cast<uint32_t>(ranks);
}

inline const int64_t* longs_of(Tensor& tensor) {
  require(tensor.scalar_type() == ScalarType::Long, "expected int64");
  return static_cast<const int64_t*>(read_flat(tensor).data);
}

// Where each share lies.
struct Layout {
  struct Share {
    int64_t requests, words;
    int64_t first_word, first_element;  // in the message, and in the replies
  };
  struct Table {
    int64_t dim;
    int64_t requests = 0;
    std::vector<Share> shares;  // by rank

    Matrix replies(const Share& share, const void* all, Dtype dtype) const {
      char* data = static_cast<char*>(const_cast<void*>(all));
      return {data + share.first_element * size_of(dtype), dtype, share.requests, dim, dim};
    }
  };

  Layout(Tensor& sizes, const std::vector<int64_t>& dims) {
    const int64_t* size = longs_of(sizes);
    require(sizes.dim() == 3 && sizes.size(1) == std::ssize(dims) && sizes.size(2) == 2 &&
                !dims.empty(),
            "expected two sizes for each rank and table");
    for (const int64_t dim : dims) tables.push_back({dim, 0, {}});
    for (uint32_t rank = checked_ranks(sizes.size(0)); rank > 0; --rank) {
      for (Table& table : tables) {
        const Share share{size[0], size[1], words, elements};
        require(share.requests >= 0 && share.requests <= share.words &&
                    share.words <= kMaxElements - words && table.dim >= 0 &&
                    table.dim <= (kMaxElements - elements) / std::max<int64_t>(share.requests, 1),
                "the sizes are out of range");
        table.shares.push_back(share);
        table.requests += share.requests;
        size += 2, words += share.words, elements += share.requests * table.dim;
      }
    }
  }

  // Calls f(first, end) on a few tables at a time, whose rows stay in the cache between stages.
  template <class F>
  void in_waves(F f) const {
    const int64_t enough = (int64_t{32} << 10) * thread_count();  // elements
    for (size_t first = 0, end = 0; first < tables.size(); first = end) {
      for (int64_t taken = 0; end < tables.size() && taken < enough; ++end) {
        taken += tables[end].requests * tables[end].dim;
      }
      f(first, end);
    }
  }

  std::vector<Table> tables;
  int64_t words = 0, elements = 0;
};

}  // namespace fp
