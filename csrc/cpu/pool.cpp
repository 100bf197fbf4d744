#include "cpu/pool.h"

#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "cpu/threads.h"

namespace fp {

Pooling::Pooling(const Bags& bags, Mode mode, const Matrix& table, const Matrix& out,
                 int32_t* argmax)
    : bags_(bags), mode_(mode), plan_(bags.offsets(), bags.count(), row_bytes(table)) {
  if (mode == Mode::kUnpooled && !is_packed(table)) whole_.combine = Combine::kCopy;
  if (mode_ == Mode::kMax) {
    whole_.combine = argmax ? Combine::kArgMax : Combine::kMax;
    whole_.argmax = argmax;
  } else if (bags.weighted()) {
    whole_.combine = Combine::kWeightedSum;
  }
  whole_.table = table;
  whole_.out = out;
  if (plan_.pieces == 0) return;
  pieces_.resize(plan_.pieces);
  sums_ = scratch_matrix(sums_buffer_, sum_type(table.dtype), plan_.pieces, table.dim);
  if (whole_.argmax) piece_argmax_ = Array<int32_t>(plan_.pieces * table.dim);
}

void Pooling::run_task(const Task& task, Reducer reduce) {
  Chunk chunk;
  double weight_sums[kPiece];
  whole_.argmax ? bags_.read(task, true, chunk) : bags_.read_unchecked(task, chunk);
  if (is_scaled(mode_)) bags_.weight_sums(chunk, mode_, weight_sums);

  Reduction r = whole_;
  r.segments = chunk.segments;
  if (task.piece < 0) {
    r.out = slice_rows(r.out, task.first, task.count);
    if (r.argmax) r.argmax += task.first * r.table.dim;
    if (is_scaled(mode_)) {
      weight_sums_to_divisors(mode_, weight_sums, task.count);
      r.divisors = weight_sums;
    }
  } else {
    r.out = slice_rows(sums_, task.piece, 1);
    if (r.argmax) r.argmax = &piece_argmax_[task.piece * r.table.dim];
    pieces_[task.piece] = {is_scaled(mode_) ? weight_sums[0] : 0,
                           chunk.offsets[1] == chunk.offsets[0]};
  }
  if (!reduce(r)) throw_bad_id();
}

void Pooling::join_pieces(const LongSegment& bag, Reducer reduce) {
  std::vector<uint32_t> filled;
  double weight_sum = 0;
  for (int64_t p = bag.first_piece; p < bag.first_piece + bag.pieces; ++p) {
    if (!pieces_[p].empty) filled.push_back(static_cast<uint32_t>(p));
    weight_sum += pieces_[p].weight_sum;
  }
  weight_sums_to_divisors(mode_, &weight_sum, 1);

  Reduction r = whole_;
  const int64_t dim = r.table.dim;
  if (mode_ != Mode::kMax) r.combine = Combine::kSum;
  r.table = sums_;
  r.out = slice_rows(r.out, bag.segment, 1);
  if (is_scaled(mode_)) r.divisors = &weight_sum;
  if (r.argmax) r.argmax += bag.segment * dim;
  reduce_pieces(reduce, r, filled);
  if (!r.argmax || filled.empty()) return;
  for (int64_t d = 0; d < dim; ++d) r.argmax[d] = piece_argmax_[r.argmax[d] * dim + d];
}

void Pooling::run(Pooling* poolings, int64_t count, Reducer reduce) {
  std::vector<std::pair<Pooling*, const Task*>> tasks;
  for (Pooling* p = poolings; p < poolings + count; ++p) {
    for (const Task& task : p->plan_.tasks) tasks.emplace_back(p, &task);
  }
  for_each_task(tasks.size(),
                [&](int64_t i) { tasks[i].first->run_task(*tasks[i].second, reduce); });
  for (Pooling* p = poolings; p < poolings + count; ++p) {
    for (const LongSegment& bag : p->plan_.long_segments) p->join_pieces(bag, reduce);
  }
}

void pool_dots(const Bags& bags, const Matrix& table, const Matrix& grad, void* out) {
  const Plan plan(bags.offsets(), bags.count(), row_bytes(table));
  const auto dots = active_kernels().dots;
  for_each_task(plan.tasks.size(), [&](int64_t i) {
    const Task& task = plan.tasks[i];
    Chunk chunk;
    bags.read(task, true, chunk);
    dots({chunk.segments, table, slice_rows(grad, task.first, task.count), out});
  });
}

void score_rows(const Matrix& table, const Matrix& queries, const Matrix& out) {
  constexpr int64_t kTaskProducts = int64_t{1} << 21, kFewestPanels = 8;
  // Dequantising a row takes about as long as four queries.
  const int64_t panels = kTaskProducts / kPanelRows / table.dim / (queries.rows + 4);
  const auto scores = active_kernels().scores;
  for_each_block(table.rows, std::max(panels, kFewestPanels) * kPanelRows,
                 [&](int64_t first, int64_t count) {
                   const Array<float> panel((table.dim + 7) * kPanelRows);
                   scores({table, queries, out, first, count, panel.data()});
                 });
}

}  // namespace fp
