// What a batch asks of the ranks that own a sharded table's rows.
//
// A request is a bag of one owner's rows, and its reply is their sum. So the batch's matrix is
// factorised as A = C @ B: the owners pool B from their shards, and the caller pools C from the
// replies. There are two ways to do so, and the one that moves fewer bytes is taken:
//
//   rows  a request for each distinct id; C is A, with each id's request in its place
//   sums  a request for each bag and owner; C adds up each bag's partial sums
#pragma once

#include <optional>
#include <span>

#include "cpu/bags.h"
#include "cpu/hash.h"

namespace fp {

// Checkpoints depend on this. The second mixing keeps a rank's ids spread over its whole map.
inline uint32_t owner_of_raw(int64_t id, uint32_t ranks) {
  return scale_to(mix64(mix64(id)) >> 32, ranks);
}

class Requests {
 public:
  struct Table {
    int64_t rows;  // on all the ranks; -1 for raw ids
    int64_t row_bytes;
    std::optional<int64_t> padding;
    bool counts_repeats;  // the owners want to know how often each id appears
    bool may_sum;
  };

  // One owner's share of the message. It has a word for each id, which is its row there or its raw
  // id. Before those, sums have each request's length, and counted rows their repeats.
  struct Size {
    int64_t requests = 0, words = 0;
  };

  // One feature's C. Requests are numbered owner after owner.
  struct Output {
    // For rows, one for each id, or the number of requests if it is left out. For sums, entries().
    int32_t* requests;
    int32_t* offsets;  // only for sums
    int32_t* lengths;  // only for sums: how many ids each entry's whole bag has
  };

  // Throws if an id is outside the table.
  Requests(const Table& table, uint32_t ranks, std::span<const Bags> features);

  bool sums() const { return sums_; }
  const std::vector<Size>& sizes() const { return sizes_; }
  int64_t entries(size_t feature) const { return partials_[feature].size(); }

  // `shares` has the start of each owner's.
  void write(std::vector<int64_t*> shares, std::span<const Output> outputs) const;

 private:
  static constexpr uint32_t kLeftOut = UINT32_MAX;

  // A bag's ids of one owner.
  struct Partial {
    uint32_t bag, owner, length;
  };

  template <class T>
  void read(const Bags& bags, int64_t first);
  bool number_ids(int64_t most);
  void size_rows();
  int64_t size_sums();
  void write_rows(std::vector<int64_t*>& shares, std::span<const Output> outputs) const;
  void write_sums(std::vector<int64_t*>& shares, std::span<const Output> outputs) const;
  std::vector<int32_t> first_requests() const;

  Table table_;
  uint32_t ranks_;
  std::span<const Bags> features_;
  std::vector<int64_t> starts_{0};  // of each feature among the ids
  Array<int64_t> ids_;              // a checked copy, since the caller's may change
  Array<uint32_t> numbers_;         // of each id among the distinct ones, or kLeftOut
  int64_t kept_ = 0, distinct_ = 0;
  // For rows, one for each distinct id. For sums, one for each id, and `ranks_` if it is left out.
  Array<uint32_t> owners_;
  Array<int64_t> words_;
  std::vector<std::vector<Partial>> partials_;  // by feature
  std::vector<Size> sizes_;
  bool sums_ = false;
};

}  // namespace fp
