// An owner's side of a sharded call: B @ shard and its gradient, for all the tables at once.
#include <deque>

#include "cpu/isa.h"
#include "cpu/pool.h"
#include "ops/exchange.h"

namespace fp {
namespace {

const int64_t* words_of(Tensor& message, const Layout& layout) {
  require(message.numel() == layout.words, "the message does not have its sizes");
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

// The replies to a message, in the shards' dtype. Each shard has a padding row, or -1.
Flats reply(Tensor message, Tensor sizes, int64_t rank, std::vector<Tensor> weights,
            std::vector<int64_t> paddings) {
  require(weights.size() == paddings.size(), "expected a padding for each shard");
  std::vector<Matrix> shards;
  std::vector<int64_t> dims;
  for (Tensor& weight : weights) {
    dims.push_back(shards.emplace_back(read_matrix(weight)).dim);
    require(shards.back().dtype == shards[0].dtype, "the tables differ in dtype");
  }
  Layout layout(sizes, rank, dims);
  const int64_t* words = words_of(message, layout);
  const Flats result = layout.allocate(weights[0].scalar_type());
  std::deque<Bags> bags;
  std::vector<Pooling> poolings;
  for (size_t t = 0; t < shards.size(); ++t) {
    for (const Layout::Share& share : layout.tables[t].shares) {
      bags.emplace_back(requests_of(words, share, shards[t].rows, paddings[t]));
      poolings.emplace_back(bags.back(), Mode::kSum, shards[t], layout.rows_of(t, share), nullptr);
    }
  }
  Pooling::run(poolings.data(), poolings.size(), active_kernels().reduce);
  return result;
}

// From the replies' gradient, the mean over ranks of each shard's, as indices and then values.
// A shard with a dim of 0 has none.
std::vector<Tensor> collect(Tensor message, Tensor sizes, int64_t rank, Flats grad,
                            std::vector<int64_t> rows, std::vector<int64_t> dims,
                            std::vector<int64_t> paddings) {
  Layout layout(sizes, rank, dims);
  const int64_t* words = words_of(message, layout);
  layout.read(grad);
  require(rows.size() == dims.size() && paddings.size() == dims.size(), "the lists differ");
  require(layout.dtype == sum_type(layout.dtype), "expected float32 or float64");
  std::vector<Tensor> results;
  layout.in_waves([&](size_t first, size_t end) {
    std::deque<Bags> bags;
    std::deque<Entries> entries;
    std::deque<Transpose> transposes;
    for (size_t t = first; t < end; ++t) {
      if (dims[t] == 0) continue;
      std::vector<const Entries*> parts;
      for (const Layout::Share& share : layout.tables[t].shares) {
        bags.emplace_back(requests_of(words, share, rows[t], paddings[t]));
        const Matrix own = layout.rows_of(t, share);
        parts.push_back(&entries.emplace_back(bags.back(), Mode::kSum, own, nullptr, false));
      }
      transposes.emplace_back(std::move(parts));
    }
    const auto output = [&](size_t i) {
      const Coo sums(transposes[i], grad[0].scalar_type());
      results.insert(results.end(), {sums.indices, sums.values});
      Transpose::Output out = sums.output(false);
      out.divisor = static_cast<double>(layout.tables[0].shares.size());
      return out;
    };
    multiply(pointers_to(entries), pointers_to(transposes), output, active_kernels().reduce);
  });
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_pool, m) {
  m.def(
      "_cpu_reply(Tensor message, Tensor sizes, int rank, Tensor[] weights, int[] paddings) -> "
      "Tensor[]");
  m.def(
      "_cpu_collect(Tensor message, Tensor sizes, int rank, Tensor[] grad, int[] rows, int[] dims, "
      "int[] paddings) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CompositeExplicitAutograd, m) {
  m.impl("_cpu_reply", TORCH_BOX(&reply));
  m.impl("_cpu_collect", TORCH_BOX(&collect));
}

}  // namespace fp
