// For sharded tables: sorts a batch's distinct ids by their owners, and fills reused buffers.
#include "cpu/distinct.h"
#include "cpu/isa.h"
#include "cpu/pool.h"
#include "ops/tensors.h"

namespace fp {
namespace {

// Checkpoints depend on this. The second mixing keeps a rank's ids spread over its whole map.
uint32_t owner_of(int64_t id, uint32_t ranks, bool is_raw) {
  return is_raw ? scale_to(mix64(mix64(id)) >> 32, ranks) : static_cast<uint32_t>(id) % ranks;
}

// Returns the distinct ids, how often each appears, each position's place among them (their number
// for padding), and how many each rank owns.
std::tuple<Tensor, Tensor, Tensor, std::vector<int64_t>> route(Tensor ids_tensor, int64_t ranks,
                                                               bool is_raw,
                                                               std::optional<int64_t> padding) {
  const int64_t size = ids_tensor.numel();
  require(ids_tensor.scalar_type() == ScalarType::Long && size <= kMaxIds, "expected int64 ids");
  require(ranks >= 1 && ranks <= 1 << 20, "the number of ranks is out of range");
  const auto* ids = static_cast<const int64_t*>(read_flat(ids_tensor).data);
  Tensor places_tensor = empty_reused({size}, ScalarType::Int);
  int32_t* places = places_tensor.mutable_data_ptr<int32_t>();
  Distinct distinct(size);
  for (int64_t i = 0; i < size; ++i) {
    distinct.prefetch(ids[std::min(i + 16, size - 1)]);
    places[i] = padding == ids[i] ? 0 : distinct.add(ids[i]) + 1;
  }

  const auto count = static_cast<int64_t>(distinct.ids.size());
  const Array<uint32_t> moved(count + 1);
  std::vector<int64_t> sizes(ranks), next(ranks);
  for (int64_t i = 0; i < count; ++i)
    ++sizes[moved[i + 1] = owner_of(distinct.ids[i], ranks, is_raw)];
  for (int64_t rank = 1; rank < ranks; ++rank) next[rank] = next[rank - 1] + sizes[rank - 1];
  Tensor sorted = empty_reused({count}, ScalarType::Long);
  Tensor counts = empty_reused({count}, ScalarType::Long);
  int64_t *to_ids = sorted.mutable_data_ptr<int64_t>(),
          *to_counts = counts.mutable_data_ptr<int64_t>();
  moved[0] = static_cast<uint32_t>(count);
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t place = moved[i + 1] = static_cast<uint32_t>(next[moved[i + 1]]++);
    to_ids[place] = distinct.ids[i];
    to_counts[place] = distinct.counts[i];
  }
  for (int64_t i = 0; i < size; ++i) places[i] = static_cast<int32_t>(moved[places[i]]);
  return {std::move(sorted), std::move(counts), std::move(places_tensor), std::move(sizes)};
}

Tensor empty_buffer(std::vector<int64_t> shape, ScalarType type) {
  return empty_reused(shape, type);
}

// table[rows] for rows of shape [n, 1], with the pooling loop's prefetching.
Tensor gather(Tensor weight, Tensor rows) {
  const Matrix table = read_matrix(weight);
  OptionalTensor none;
  const Bags bags(read_bags(rows, none, none, false, -1, none, table.rows, table.dim, table.dtype));
  Tensor out = empty_reused({bags.count(), table.dim}, weight.scalar_type());
  Pooling pooling(bags, Mode::kSum, table, output_matrix(out), nullptr);
  Pooling::run(&pooling, 1, active_kernels().reduce);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_pool, m) {
  m.def(
      "_cpu_route(Tensor ids, int ranks, bool raw, int? padding) -> (Tensor, Tensor, Tensor, "
      "int[])");
  m.def("_cpu_empty(int[] shape, ScalarType dtype) -> Tensor");
  m.def("_cpu_gather(Tensor weight, Tensor rows) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CompositeExplicitAutograd, m) {
  m.impl("_cpu_route", TORCH_BOX(&route));
  m.impl("_cpu_empty", TORCH_BOX(&empty_buffer));
  m.impl("_cpu_gather", TORCH_BOX(&gather));
}

}  // namespace fp
