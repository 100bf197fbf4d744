// The caller's side of a sharded call: C @ replies and its gradient, for all the features at once.
#include <cstring>
#include <deque>

#include "cpu/isa.h"
#include "cpu/pool.h"
#include "ops/exchange.h"
#include "ops/functions.h"

namespace fp::functions {
namespace {

struct Feature {
  const Bags& bags;
  Mode mode;
  int64_t column;
};

std::vector<int64_t> integers(PyObject* list) {
  std::vector<int64_t> all;
  for (PyObject* item : items(list)) all.push_back(integer(item));
  return all;
}

// From the layout, the tables' widths, and a Use of fused_pool/distributed/_combine.py a feature.
struct Call {
  explicit Call(Arguments arguments) : layout(in, arguments[1], integers(arguments[2])) {}

  void read_uses(PyObject* list) {
    require(layout.dtype == sum_type(layout.dtype), "expected float32 or float64");
    uses.resize(layout.tables.size());
    for (PyObject* use : items(list)) {
      const auto t = static_cast<size_t>(integer(field<"table">(use)));
      require(t < uses.size(), "there is no such table");
      const Layout::Table& own = layout.tables[t];
      const Bags& bags = in.bags_of(use, {nullptr, layout.dtype, own.requests, own.dim, 0});
      require(width == 0 || bags.count() == count, "the batches differ");
      uses[t].push_back({bags, mode_of(use), width});
      require(uses[t].back().mode != Mode::kMax, "max needs its argmax");
      require(own.dim > 0 && (width += own.dim) <= kMaxElements, "the width is out of range");
      count = bags.count();
    }
    for (const auto& own : uses) require(!own.empty(), "a table has no feature");
  }

  // A table's replies as one matrix. With several ranks that is a copy, which `room` holds.
  Matrix joined(size_t t, Buffer& room) const {
    const Layout::Table& table = layout.tables[t];
    return table.shares.size() == 1 ? layout.rows_of(t, table.shares[0])
                                    : scratch_matrix(room, layout.dtype, table.requests, table.dim);
  }

  // Copies between that matrix and the replies.
  void copy(size_t t, const Matrix& joined, bool is_joining) const {
    const Layout::Table& table = layout.tables[t];
    char* at = static_cast<char*>(joined.data);
    for (size_t rank = 0; table.shares.size() > 1 && rank < table.shares.size(); ++rank) {
      const Matrix share = layout.rows_of(t, table.shares[rank]);
      if (const size_t bytes = share.rows * row_bytes(share)) {
        is_joining ? std::memcpy(at, share.data, bytes) : std::memcpy(share.data, at, bytes);
        at += bytes;
      }
    }
  }

  Reader in;
  Layout layout;
  std::vector<std::vector<Feature>> uses;  // by table
  int64_t count = 0, width = 0;            // of the result
};

}  // namespace

Owned combine(Arguments arguments) {
  Call call(arguments);
  call.layout.read(call.in, arguments[0]);
  call.read_uses(arguments[3]);
  Result result({call.count, call.width}, scalar_type(call.layout.dtype));
  const Matrix out = result.matrix();
  Owned tensor = result.tensor();
  const WithoutGil released;
  call.layout.in_waves([&](size_t first, size_t end) {
    std::deque<Buffer> rooms;
    std::vector<Pooling> poolings;
    for (size_t t = first; t < end; ++t) {
      const Matrix rows = call.joined(t, rooms.emplace_back());
      call.copy(t, rows, true);
      for (const Feature& x : call.uses[t]) {
        poolings.emplace_back(x.bags, x.mode, rows, slice_columns(out, x.column, rows.dim),
                              nullptr);
      }
    }
    Pooling::run(poolings.data(), poolings.size(), active_kernels().reduce);
  });
  return tensor;
}

Owned spread(Arguments arguments) {
  Call call(arguments);
  const Matrix grad = call.in.matrix(arguments[0]);
  call.layout.dtype = grad.dtype;
  call.read_uses(arguments[3]);
  require(grad.rows == call.count && grad.dim == call.width,
          "the gradient must have the result's shape");
  Owned result = call.layout.allocate(grad.dtype);
  const WithoutGil released;
  call.layout.in_waves([&](size_t first, size_t end) {
    std::deque<Buffer> rooms;
    std::deque<Entries> entries;
    std::deque<Transpose> transposes;
    std::vector<Matrix> sums;
    for (size_t t = first; t < end; ++t) {
      std::vector<const Entries*> parts;
      for (const Feature& x : call.uses[t]) {
        const Matrix own = slice_columns(grad, x.column, call.layout.tables[t].dim);
        parts.push_back(&entries.emplace_back(x.bags, x.mode, own, nullptr));
      }
      transposes.emplace_back(std::move(parts));
      sums.push_back(call.joined(t, rooms.emplace_back()));
    }
    // The owners add up what they get, which is to be the mean over the ranks.
    const auto ranks = static_cast<double>(call.layout.tables[0].shares.size());
    const auto output = [&](size_t i) { return Transpose::Output{sums[i], nullptr, false, ranks}; };
    multiply(pointers_to(entries), pointers_to(transposes), output, active_kernels().reduce);
    for (size_t t = first; t < end; ++t) call.copy(t, sums[t - first], false);
  });
  return result;
}

}  // namespace fp::functions
