#include "cpu/entries.h"

#include <array>
#include <cstring>
#include <numeric>

#include "cpu/errors.h"
#include "cpu/isa.h"
#include "cpu/matrix.h"

namespace fp {
namespace {

constexpr auto kCounting = [] {
  std::array<uint32_t, kPiece + kLookahead> numbers{};
  for (uint32_t i = 0; i < numbers.size(); ++i) numbers[i] = i;
  return numbers;
}();

}  // namespace

Entries::Entries(const Bags& bags, Mode mode, const Matrix& upstream, const int32_t* argmax)
    : table_rows(bags.table_rows()),
      count(bags.offsets()[bags.count()]),
      combine(mode == Mode::kMax ? Combine::kArgMaxSum
              : bags.weighted()  ? Combine::kWeightedSum
                                 : Combine::kSum),
      details(combine == Combine::kSum ? 0 : count),
      grad(upstream),
      argmax(argmax),
      source_(new Source{bags, mode, upstream, Plan(bags.offsets(), bags.count(), sizeof(Key))}),
      keys_(count) {
  slabs.resize(source_->plan.tasks.size());
  // A bag's gradient is divided and widened once, rather than once for each of its ids.
  if (is_scaled(mode) || grad.dtype != sum_type(grad.dtype)) {
    grad = scratch_matrix(own_grad_, sum_type(grad.dtype), grad.rows, grad.dim);
  }
}

Entries::Entries(const int64_t* rows, int64_t count, int64_t table_rows, bool erases)
    : table_rows(table_rows), count(count), erases(erases), keys_(count) {
  require(count <= kMaxIds && table_rows <= kMaxRows, "too many rows");
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = rows[i];
    if (row < 0 || row >= table_rows) throw IndexError("a row is outside the table");
    keys_[i] = make_key(static_cast<uint32_t>(row), erases ? kErase : static_cast<uint32_t>(i));
  }
  for (int64_t i = 0; i < count; i += kPiece) {
    slabs.push_back({&keys_[i], std::min(kPiece, count - i)});
  }
}

Entries::Entries(const SparseRows& sparse, int64_t table_rows)
    : Entries(sparse.rows, sparse.values.rows, table_rows, false) {
  grad = sparse.values;
}

Entries Entries::erasing(const int64_t* rows, int64_t count, int64_t table_rows) {
  return {rows, count, table_rows, true};
}

int64_t Entries::work() const { return count * (row_bytes(grad) + 64); }

int64_t Entries::bytes() const {
  return count * (sizeof(Key) + (details.data() ? sizeof(Detail) : 0)) +
         grad.rows * row_bytes(grad);
}

void Entries::read(Stages& stages, const std::vector<Entries*>& all) {
  stages.add(
      all, [](Entries& x) { return x.slabs.size(); },
      [](Entries& x, int64_t task, int) { x.read_task(task); });
}

void Entries::read_task(int64_t index) {
  Source& in = *source_;
  const Task& task = in.plan.tasks[index];
  const bool is_detailed = combine != Combine::kSum;
  Chunk chunk;
  in.bags.read(task, is_detailed, chunk);
  Key* keys = keys_.data() + task.begin;
  const uint32_t total = chunk.offsets[task.count];
  slabs[index] = {keys, total};

  // Each entry's bag, as a running maximum of the bags that start there: a loop over each bag's
  // entries would mispredict its end.
  uint32_t starts[kPiece + 1];
  std::fill_n(starts, total + 1, 0);
  for (int64_t s = 1; s < task.count; ++s) starts[chunk.offsets[s]] = static_cast<uint32_t>(s);
  const auto first = static_cast<uint32_t>(task.first);
  for (uint32_t e = 0, bag = 0; e < total; ++e) {
    bag = std::max(bag, starts[e]);
    keys[e] = make_key(chunk.rows[e], first + bag);
  }
  const void* weights = chunk.segments.weights;
  for (uint32_t e = 0; is_detailed && e < total; ++e) {
    const double weight = !weights                        ? 1
                          : grad.dtype == Dtype::kFloat64 ? static_cast<const double*>(weights)[e]
                                                          : static_cast<const float*>(weights)[e];
    details[task.begin + e] = {payload_of(keys[e]), chunk.positions[e], weight};
    keys[e] = make_key(chunk.rows[e], static_cast<uint32_t>(task.begin + e));
  }

  if (!own_grad_.data()) return;
  double weight_sums[kPiece];
  if (is_scaled(in.mode)) in.bags.weight_sums(chunk, in.mode, weight_sums);
  if (task.piece >= 0) {
    in.piece_weight_sums[task.piece] = is_scaled(in.mode) ? weight_sums[0] : 0;
    const LongSegment* bag = in.countdown.finish(in.plan, task);
    if (!bag) return;
    const double* pieces = &in.piece_weight_sums[bag->first_piece];
    weight_sums[0] = std::accumulate(pieces, pieces + bag->pieces, 0.0);
  }
  copy_gradient(task.first, task.count, weight_sums);
}

void Entries::copy_gradient(int64_t first, int64_t count, double* weight_sums) const {
  Reduction r;
  r.segments = {count, kCounting.data(), kCounting.data()};
  r.table = slice_rows(source_->grad, first, count);
  r.out = slice_rows(grad, first, count);
  if (is_scaled(source_->mode)) {
    weight_sums_to_divisors(source_->mode, weight_sums, count);
    r.divisors = weight_sums;
  }
  active_kernels().reduce(r);
}

}  // namespace fp
