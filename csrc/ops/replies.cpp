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
Tensor reply(Tensor message, Tensor sizes, std::vector<Tensor> weights,
             std::vector<int64_t> paddings) {
  require(weights.size() == paddings.size(), "expected a padding for each shard");
  std::vector<Matrix> shards;
  std::vector<int64_t> dims;
  for (Tensor& weight : weights) {
    dims.push_back(shards.emplace_back(read_matrix(weight)).dim);
    require(shards.back().dtype == shards[0].dtype, "the tables differ in dtype");
  }
  const Layout layout(sizes, dims);
  const int64_t* words = words_of(message, layout);
  Tensor result = empty_reused({layout.elements}, weights[0].scalar_type());
  void* data = result.mutable_data_ptr();
  std::deque<Bags> bags;
  std::vector<Pooling> poolings;
  for (size_t t = 0; t < shards.size(); ++t) {
    for (const Layout::Share& share : layout.tables[t].shares) {
      bags.emplace_back(requests_of(words, share, shards[t].rows, paddings[t]));
      const Matrix out = layout.tables[t].replies(share, data, shards[t].dtype);
      poolings.emplace_back(bags.back(), Mode::kSum, shards[t], out, nullptr);
    }
  }
  Pooling::run(poolings.data(), poolings.size(), active_kernels().reduce);
  return result;
}

// From the replies' gradient, the mean over ranks of each shard's, as indices and then values.
// A shard with a dim of 0 has none.
std::vector<Tensor> collect(Tensor message, Tensor sizes, Tensor grad, std::vector<int64_t> rows,
                            std::vector<int64_t> dims, std::vector<int64_t> paddings) {
  const Layout layout(sizes, dims);
  const int64_t* words = words_of(message, layout);
  const Dtype dtype = dtype_of(grad.scalar_type());
  require(rows.size() == dims.size() && paddings.size() == dims.size(), "the lists differ");
  require(grad.numel() == layout.elements && dtype == sum_type(dtype),
          "expected a float32 or float64 gradient for each reply");
  const void* data = read_flat(grad).data;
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
        const Matrix own = layout.tables[t].replies(share, data, dtype);
        parts.push_back(&entries.emplace_back(bags.back(), Mode::kSum, own, nullptr, false));
      }
      transposes.emplace_back(std::move(parts));
    }
    const auto output = [&](size_t i) {
      const Coo sums(transposes[i], grad.scalar_type());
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
  m.def("_cpu_reply(Tensor message, Tensor sizes, Tensor[] weights, int[] paddings) -> Tensor");
  m.def(
      "_cpu_collect(Tensor message, Tensor sizes, Tensor grad, int[] rows, int[] dims, int[] "
      "paddings) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CompositeExplicitAutograd, m) {
  m.impl("_cpu_reply", TORCH_BOX(&reply));
  m.impl("_cpu_collect", TORCH_BOX(&collect));
}

}  // namespace fp
