// An owner's side of a sharded call: B @ shard, for all the tables at once.
#include <deque>

#include "cpu/isa.h"
#include "cpu/pool.h"
#include "ops/exchange.h"
#include "ops/functions.h"

namespace fp::functions {
namespace {

const int64_t* words_of(const View& message, const Layout& layout) {
  require(message.size() == layout.words, "the message does not have its sizes");
  return longs_of(message);
}

BagsInput requests_of(const int64_t* message, const Layout::Share& share, int64_t rows,
                      int64_t padding) {
  const int64_t* words = message + share.first_word;
  BagsInput in;
  in.table_rows = rows, in.padding = padding;
  if (share.words == share.requests) {
    in.ids = {words, share.words};
    in.is_matrix = true, in.lines = share.words, in.width = 1;
  } else {
    in.ids = {words + share.requests, share.words - share.requests};
    in.bounds = {words, share.requests}, in.kind = BagsInput::Bounds::kLengths;
  }
  return in;
}

}  // namespace

Owned reply(Arguments arguments) {
  Reader in;
  std::vector<Matrix> shards;
  std::vector<int64_t> dims, unknown;
  for (PyObject* shard : items(arguments[2])) {
    dims.push_back(shards.emplace_back(in.matrix(field<"weight">(shard))).dim);
    unknown.push_back(integer(field<"unknown">(shard)));
    require(shards.back().dtype == shards[0].dtype, "the tables differ in dtype");
  }
  Layout layout(in, arguments[1], dims);
  const int64_t* words = words_of(in.flat(arguments[0]), layout);
  Owned result = layout.allocate(shards[0].dtype);
  const WithoutGil released;
  std::deque<Bags> bags;
  std::vector<Pooling> poolings;
  for (size_t t = 0; t < shards.size(); ++t) {
    for (const Layout::Share& share : layout.tables[t].shares) {
      const Mode mode = share.words == share.requests ? Mode::kUnpooled : Mode::kSum;
      bags.emplace_back(requests_of(words, share, shards[t].rows, unknown[t]));
      poolings.emplace_back(bags.back(), mode, shards[t], layout.rows_of(t, share), nullptr);
    }
  }
  Pooling::run(poolings.data(), poolings.size(), active_kernels().reduce);
  return result;
}

}  // namespace fp::functions
