// The caller's side of a sharded call: C @ replies and its gradient, for all the features at once.
#include <cstring>
#include <deque>

#include "cpu/isa.h"
#include "cpu/pool.h"
#include "ops/exchange.h"

namespace fp {
namespace {

// Its table's number, ids, offsets?, lengths?, weights?, open_end, padding and mode.
struct Feature {
  Feature(Arguments& in, const Layout& layout, Dtype dtype, int64_t column)
      : table(in.integer()),
        column(column),
        ids(in.tensor()),
        offsets(in.optional_tensor()),
        lengths(in.optional_tensor()),
        weights(in.optional_tensor()) {
    const Layout::Table& own = layout.tables.at(table);
    const bool open_end = in.integer();
    input = read_bags(ids, offsets, lengths, open_end, in.integer(), weights, own.requests, own.dim,
                      dtype);
    mode = mode_of(in.integer(), weights.has_value());
    require(mode != Mode::kMax, "max needs the operators");
  }

  size_t table;
  int64_t column;
  Tensor ids;
  OptionalTensor offsets, lengths, weights;
  BagsInput input;
  Mode mode;
  std::optional<Bags> bags;
};

struct Call {
  Call(Tensor& sizes, int64_t rank, const std::vector<int64_t>& dims, Arguments in, ScalarType type)
      : layout(sizes, rank, dims), dtype(dtype_of(type)), uses(dims.size()) {
    require(dtype == sum_type(dtype), "expected float32 or float64");
    while (!in.done()) {
      Feature& x = features.emplace_back(in, layout, dtype, width);
      require(x.bags.emplace(x.input).count() == features[0].bags->count(), "the batches differ");
      require((width += dims[x.table]) <= kMaxElements, "the result is too large");
      uses[x.table].push_back(&x);
    }
    for (const auto& own : uses) require(!own.empty(), "a table has no feature");
  }

  // A table's replies as one matrix. With several ranks that is a copy, which `room` holds.
  Matrix joined(size_t t, Buffer& room) const {
    const Layout::Table& table = layout.tables[t];
    return table.shares.size() == 1 ? layout.rows_of(t, table.shares[0])
                                    : scratch_matrix(room, dtype, table.requests, table.dim);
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

  Layout layout;
  Dtype dtype;
  std::deque<Feature> features;
  std::vector<std::vector<const Feature*>> uses;  // by table
  int64_t width = 0;
};

// The features' results, side by side.
Tensor combine(Flats replies, Tensor sizes, int64_t rank, std::vector<int64_t> dims,
               std::vector<Tensor> tensors, std::vector<int64_t> integers) {
  const ScalarType type = replies.at(0).scalar_type();
  Call call(sizes, rank, dims, {tensors, integers}, type);
  call.layout.read(replies);
  Tensor result = empty_reused({call.features[0].bags->count(), call.width}, type);
  const Matrix out = output_matrix(result);
  call.layout.in_waves([&](size_t first, size_t end) {
    std::deque<Buffer> rooms;
    std::vector<Pooling> poolings;
    for (size_t t = first; t < end; ++t) {
      const Matrix rows = call.joined(t, rooms.emplace_back());
      call.copy(t, rows, true);
      for (const Feature* x : call.uses[t]) {
        poolings.emplace_back(*x->bags, x->mode, rows, slice_columns(out, x->column, rows.dim),
                              nullptr);
      }
    }
    Pooling::run(poolings.data(), poolings.size(), active_kernels().reduce);
  });
  return result;
}

// The replies' gradient, from the result's.
Flats spread(Tensor grad_tensor, Tensor sizes, int64_t rank, std::vector<int64_t> dims,
             std::vector<Tensor> tensors, std::vector<int64_t> integers) {
  const Matrix grad = read_matrix(grad_tensor);
  Call call(sizes, rank, dims, {tensors, integers}, grad_tensor.scalar_type());
  require(grad.rows == call.features[0].bags->count() && grad.dim == call.width,
          "the gradient must have the result's shape");
  const Flats result = call.layout.allocate(grad_tensor.scalar_type());
  call.layout.in_waves([&](size_t first, size_t end) {
    std::deque<Buffer> rooms;
    std::deque<Entries> entries;
    std::deque<Transpose> transposes;
    std::vector<Matrix> sums;
    for (size_t t = first; t < end; ++t) {
      std::vector<const Entries*> parts;
      for (const Feature* x : call.uses[t]) {
        const Matrix own = slice_columns(grad, x->column, dims[t]);
        parts.push_back(&entries.emplace_back(*x->bags, x->mode, own, nullptr, false));
      }
      transposes.emplace_back(std::move(parts));
      sums.push_back(call.joined(t, rooms.emplace_back()));
    }
    const auto output = [&](size_t i) { return Transpose::Output{sums[i]}; };
    multiply(pointers_to(entries), pointers_to(transposes), output, active_kernels().reduce);
    for (size_t t = first; t < end; ++t) call.copy(t, sums[t - first], false);
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_pool, m) {
  m.def(
      "_cpu_combine(Tensor[] replies, Tensor sizes, int rank, int[] dims, Tensor[] tensors, int[] "
      "integers) -> Tensor");
  m.def(
      "_cpu_spread(Tensor grad, Tensor sizes, int rank, int[] dims, Tensor[] tensors, int[] "
      "integers) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CompositeExplicitAutograd, m) {
  m.impl("_cpu_combine", TORCH_BOX(&combine));
  m.impl("_cpu_spread", TORCH_BOX(&spread));
}

}  // namespace fp
