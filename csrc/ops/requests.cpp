// Sorts a sharded call's ids by their owners, for all the tables at once.
#include "cpu/requests.h"

#include <deque>

#include "ops/exchange.h"
#include "ops/functions.h"

namespace fp {
namespace {

Tensor owners(Tensor ids_tensor, int64_t ranks) {
  const uint32_t count = checked_ranks(ranks);
  const int64_t *ids = longs_of(read_flat(ids_tensor)), size = ids_tensor.numel();
  Tensor result = empty({size}, ScalarType::Long);
  std::transform(ids, ids + size, result.mutable_data_ptr<int64_t>(),
                 [=](int64_t id) { return owner_of_raw(id, count); });
  return result;
}

// From an Asking of fused_pool/distributed/_requests.py.
struct Asking {
  Asking(Reader& in, PyObject* record)
      : table{integer(field<"rows">(record)), integer(field<"row_bytes">(record)), std::nullopt,
              truth(field<"counts_repeats">(record)), truth(field<"may_sum">(record))} {
    if (PyObject* id = field<"left_out">(record); id != Py_None) table.padding = integer(id);
    require(table.row_bytes > 0 && table.row_bytes <= kMaxElements, "bad width");
    for (PyObject* bags : items(field<"features">(record))) {
      const Shape shape = view_of(field<"ids">(bags)).shape;
      shapes.emplace_back(shape.begin(), shape.end());
      features.push_back(std::move(in.bags(bags, Py_None, {}, -1)));
    }
  }

  Requests::Table table;
  std::vector<std::vector<int64_t>> shapes;  // of each feature's ids
  std::vector<Bags> features;
  std::optional<Requests> requests;
  std::vector<int64_t*> shares;
  std::vector<Requests::Output> outputs;
};

}  // namespace

Owned functions::request(Arguments arguments) {
  const uint32_t ranks = checked_ranks(integer(arguments[1]));
  Reader in;
  std::deque<Asking> jobs;
  for (PyObject* record : items(arguments[0])) jobs.emplace_back(in, record);
  const auto for_each_job = [&](auto f) {
    const WithoutGil released;
    for_each_task(jobs.size(), [&](int64_t t) { f(jobs[t]); });
  };
  for_each_job([&](Asking& x) { x.requests.emplace(x.table, ranks, x.features); });

  int64_t words = 0;
  std::vector<Owned> sums, results;
  const auto add = [&](std::vector<int64_t> shape) {
    Result result(std::move(shape), ScalarType::Int);
    int32_t* data = result.data<int32_t>();
    return results.push_back(result.tensor()), data;
  };
  for (Asking& job : jobs) {
    for (const Requests::Size& size : job.requests->sizes()) words += size.words;
    sums.push_back(owned(PyBool_FromLong(job.requests->sums())));
    for (size_t f = 0; f < job.features.size(); ++f) {
      const int64_t entries = job.requests->entries(f), bags = job.features[f].count();
      job.outputs.push_back(job.requests->sums()
                                ? Requests::Output{add({entries}), add({bags + 1}), add({entries})}
                                : Requests::Output{add(job.shapes[f]), {}, {}});
    }
  }
  Result message({words}, ScalarType::Long), sizes({ranks, std::ssize(jobs), 2}, ScalarType::Long);
  int64_t *word = message.data<int64_t>(), *size = sizes.data<int64_t>();
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (Asking& job : jobs) {
      const Requests::Size& share = job.requests->sizes()[rank];
      job.shares.push_back(word);
      *size++ = share.requests;
      *size++ = share.words;
      word += share.words;
    }
  }
  for_each_job([](Asking& x) { x.requests->write(x.shares, x.outputs); });
  return pack(message.tensor(), sizes.tensor(), tuple_of(sums), tuple_of(results));
}

STABLE_TORCH_LIBRARY_FRAGMENT(fused_pool, m) {
  m.def("_cpu_owners(Tensor ids, int ranks) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CompositeExplicitAutograd, m) {
  m.impl("_cpu_owners", TORCH_BOX(&owners));
}

}  // namespace fp
