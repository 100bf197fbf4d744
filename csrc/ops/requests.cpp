// Sorts a sharded call's ids by their owners, for all the tables at once.
#include "cpu/requests.h"

#include <deque>

#include "ops/exchange.h"

namespace fp {
namespace {

Tensor owners(Tensor ids_tensor, int64_t ranks) {
  const uint32_t count = checked_ranks(ranks);
  const int64_t *ids = longs_of(ids_tensor), size = ids_tensor.numel();
  Tensor result = empty({size}, ScalarType::Long);
  std::transform(ids, ids + size, result.mutable_data_ptr<int64_t>(),
                 [=](int64_t id) { return owner_of_raw(id, count); });
  return result;
}

// One table of a call: rows, the bytes of one, whether it has padding, the padding, counts_repeats,
// may_sum, and the number of its features. Each of those is ids, offsets?, lengths? and open_end.
struct Asking {
  explicit Asking(Arguments& in) {
    table.rows = in.integer();
    table.row_bytes = in.integer();
    const bool has_padding = in.integer();
    if (const int64_t padding = in.integer(); has_padding) table.padding = padding;
    table.counts_repeats = in.integer();
    table.may_sum = in.integer();
    require(table.row_bytes > 0 && table.row_bytes <= kMaxElements, "bad width");
    for (int64_t count = in.integer(); count > 0; --count) {
      Given& x = given.emplace_back(Given{in.tensor(), in.optional_tensor(), in.optional_tensor()});
      OptionalTensor none;
      features.emplace_back(
          read_bags(x.ids, x.offsets, x.lengths, in.integer(), -1, none, 0, 1, Dtype::kFloat32));
    }
  }

  struct Given {
    Tensor ids;
    OptionalTensor offsets, lengths;
  };
  Requests::Table table;
  std::vector<Given> given;
  std::vector<Bags> features;
  std::optional<Requests> requests;
  std::vector<int64_t*> shares;
  std::vector<Requests::Output> outputs;
};

// Returns the message, its sizes, whether each table asks for sums, and each feature's output: one
// tensor for rows, and three for sums.
std::tuple<Tensor, Tensor, std::vector<int64_t>, std::vector<Tensor>> request(
    std::vector<Tensor> tensors, std::vector<int64_t> integers, int64_t ranks) {
  const uint32_t count = checked_ranks(ranks);
  std::deque<Asking> jobs;
  for (Arguments in(tensors, integers); !in.done();) jobs.emplace_back(in);
  for_each_task(jobs.size(), [&](int64_t t) {
    jobs[t].requests.emplace(jobs[t].table, count, jobs[t].features);
  });

  int64_t words = 0;
  std::vector<int64_t> sums;
  std::vector<Tensor> results;
  const auto add = [&](Shape shape) {
    return results.emplace_back(empty_reused(shape, ScalarType::Int)).mutable_data_ptr<int32_t>();
  };
  for (Asking& job : jobs) {
    for (const Requests::Size& size : job.requests->sizes()) words += size.words;
    sums.push_back(job.requests->sums());
    for (size_t f = 0; f < job.features.size(); ++f) {
      const int64_t entries = job.requests->entries(f), bags = job.features[f].count();
      job.outputs.push_back(sums.back()
                                ? Requests::Output{add({entries}), add({bags + 1}), add({entries})}
                                : Requests::Output{add(job.given[f].ids.sizes()), {}, {}});
    }
  }
  Tensor message = empty_reused({words}, ScalarType::Long);
  Tensor sizes = empty({ranks, std::ssize(jobs), 2}, ScalarType::Long);
  int64_t *word = message.mutable_data_ptr<int64_t>(), *size = sizes.mutable_data_ptr<int64_t>();
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (Asking& job : jobs) {
      const Requests::Size& share = job.requests->sizes()[rank];
      job.shares.push_back(word);
      *size++ = share.requests;
      *size++ = share.words;
      word += share.words;
    }
  }
  for_each_task(jobs.size(),
                [&](int64_t t) { jobs[t].requests->write(jobs[t].shares, jobs[t].outputs); });
  return {std::move(message), std::move(sizes), std::move(sums), std::move(results)};
}

Tensor empty_buffer(std::vector<int64_t> shape, ScalarType type) {
  return empty_reused(shape, type);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_pool, m) {
  m.def("_cpu_owners(Tensor ids, int ranks) -> Tensor");
  m.def(
      "_cpu_request(Tensor[] tensors, int[] integers, int ranks) -> (Tensor, Tensor, int[], "
      "Tensor[])");
  m.def("_cpu_empty(int[] shape, ScalarType dtype) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CompositeExplicitAutograd, m) {
  m.impl("_cpu_owners", TORCH_BOX(&owners));
  m.impl("_cpu_request", TORCH_BOX(&request));
  m.impl("_cpu_empty", TORCH_BOX(&empty_buffer));
}

}  // namespace fp
