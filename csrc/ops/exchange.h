// What the functions of sharded tables share. cpu/requests.h says what a request is.
//
// A message, its replies and their gradients each lie rank after rank, and within a rank table
// after table. `sizes` is [ranks, tables, 2], with the requests and the words of each such share.
// Replies and gradients are two tensors: the other ranks' shares, and this rank's, which stays.
#pragma once

#include "cpu/matrix.h"
#include "cpu/threads.h"
#include "ops/reader.h"

namespace fp {

inline uint32_t checked_ranks(int64_t ranks) {
  require(ranks >= 1 && ranks <= 1 << 20, "the number of ranks is out of range");
  return static_cast<uint32_t>(ranks);
}

// Where each share lies.
struct Layout {
  struct Share {
    int64_t requests, words;
    int64_t first_word;  // in the message
    bool is_own;
    int64_t first_element;  // in its tensor
  };
  struct Table {
    int64_t dim;
    int64_t requests = 0;
    std::vector<Share> shares;  // by rank
  };

  // From a Layout of fused_pool/distributed/_exchange.py, and each table's width.
  Layout(Reader& in, PyObject* record, const std::vector<int64_t>& dims) {
    const View sizes = in.flat(field<"sizes">(record));
    const int64_t own_rank = integer(field<"rank">(record)), *size = longs_of(sizes);
    require(sizes.shape.size() == 3 && sizes.shape[1] == std::ssize(dims) && sizes.shape[2] == 2 &&
                !dims.empty(),
            "expected two sizes for each rank and table");
    for (const int64_t dim : dims) tables.push_back({dim, 0, {}});
    for (int64_t rank = 0, ranks = checked_ranks(sizes.shape[0]); rank < ranks; ++rank) {
      int64_t& used = elements[rank == own_rank];
      for (Table& table : tables) {
        const Share share{size[0], size[1], words, rank == own_rank, used};
        require(share.requests >= 0 && share.requests <= share.words &&
                    share.words <= kMaxElements - words && table.dim >= 0 &&
                    table.dim <= (kMaxElements - used) / std::max<int64_t>(share.requests, 1),
                "the sizes are out of range");
        table.shares.push_back(share);
        table.requests += share.requests;
        size += 2, words += share.words, used += share.requests * table.dim;
      }
    }
  }

  // One of these two says where the rows are.
  void read(Reader& in, PyObject* pair) {
    const std::vector<PyObject*> flats = items(pair);
    require(flats.size() == 2, "expected two tensors");
    for (int i : {0, 1}) {
      const View view = in.flat(flats[i]);
      if (i == 0) dtype = dtype_of(view.type);
      require(view.size() == elements[i] && dtype_of(view.type) == dtype,
              "the rows do not have their sizes");
      data[i] = const_cast<void*>(view.data);
    }
  }
  Owned allocate(Dtype type) {
    Result others({elements[0]}, scalar_type(dtype = type)), own({elements[1]}, scalar_type(type));
    data[0] = others.data(), data[1] = own.data();
    return pack(others.tensor(), own.tensor());
  }

  Matrix rows_of(size_t table, const Share& share) const {
    char* first = static_cast<char*>(data[share.is_own]) + share.first_element * size_of(dtype);
    return {first, dtype, share.requests, tables[table].dim, tables[table].dim};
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
  int64_t words = 0, elements[2] = {};
  void* data[2] = {};
  Dtype dtype = Dtype::kFloat32;
};

}  // namespace fp
