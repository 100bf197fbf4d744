#include "cpu/accumulate.h"

#include <cstring>
#include <numeric>

#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "cpu/threads.h"

namespace fp {

void reduce_groups(const Groups& groups, Reduction whole, bool scatter, bool average,
                   Reducer reduce) {
  const uint32_t* offsets = groups.offsets.data();
  const Plan plan(offsets, groups.count, row_bytes(whole.table));
  Buffer buffer;
  const Matrix sums = scratch_matrix(buffer, whole.table.dtype, plan.pieces, whole.table.dim);

  // Points `r` at the final place of some groups.
  const auto aim = [&](Reduction& r, int64_t first, int64_t count, double* divisors) {
    if (scatter) {
      r.out_rows = &groups.rows[first];
    } else {
      r.out = slice_rows(r.out, first, count);
    }
    if (!average) return;
    for (int64_t g = 0; g < count; ++g) divisors[g] = offsets[first + g + 1] - offsets[first + g];
    r.divisors = divisors;
  };

  for_each_task(plan.tasks.size(), [&](int64_t i) {
    const Task& task = plan.tasks[i];
    const uint32_t piece[] = {static_cast<uint32_t>(task.begin), static_cast<uint32_t>(task.end)};
    double divisors[kPiece];
    Reduction r = whole;
    r.segments.count = task.count;
    if (task.piece < 0) {
      r.segments.offsets = offsets + task.first;
      aim(r, task.first, task.count, divisors);
    } else {
      r.segments.offsets = piece;
      r.out = slice_rows(sums, task.piece, 1);
    }
    reduce(r);
  });

  for (const LongSegment& group : plan.long_segments) {
    std::vector<uint32_t> pieces(group.pieces);
    std::iota(pieces.begin(), pieces.end(), static_cast<uint32_t>(group.first_piece));
    double divisor;
    Reduction r;
    r.table = sums;
    r.out = whole.out;
    aim(r, group.segment, 1, &divisor);
    reduce_pieces(reduce, r, std::move(pieces));
  }
}

Transpose::Transpose(const Bags& bags, Mode mode, const Matrix& grad, const int32_t* argmax) {
  reduction_.table = grad;
  if (mode == Mode::kMax) {
    reduction_.combine = Combine::kArgMaxSum;
    reduction_.argmax = const_cast<int32_t*>(argmax);
  } else if (bags.weighted()) {
    reduction_.combine = Combine::kWeightedSum;
  }
  const bool detailed = reduction_.combine != Combine::kSum;
  const bool wide_weights = grad.dtype == Dtype::kFloat64;

  const int64_t most = bags.offsets()[bags.count()];
  const Plan plan(bags.offsets(), bags.count(), sizeof(Key));
  Array<Key> keys(most);
  const Array<Detail> details(detailed ? most : 0);
  const Array<double> weight_sums(is_scaled(mode) ? bags.count() : 0);
  std::vector<double> piece_weight_sums(plan.pieces);

  // Each thread packs the keys of its tasks from where the first would stand without padding.
  std::vector<Part> parts = equal_parts(plan.tasks.size(), grouping_threads(most));
  on_threads(static_cast<int>(parts.size()), [&](int t) {
    const auto [first_task, last_task] = parts[t];
    const int64_t begin = first_task < last_task ? plan.tasks[first_task].begin : 0;
    int64_t at = begin;
    Chunk chunk;
    for (int64_t i = first_task; i < last_task; ++i) {
      const Task& task = plan.tasks[i];
      bags.read(task, detailed, chunk);
      if (is_scaled(mode)) {
        bags.weight_sums(
            chunk, mode,
            task.piece < 0 ? &weight_sums[task.first] : &piece_weight_sums[task.piece]);
      }
      Key* key = keys.data() + at;
      for (int64_t s = 0; s < task.count; ++s) {
        const auto bag = static_cast<uint32_t>(task.first + s);
        const int64_t first = chunk.offsets[s], last = chunk.offsets[s + 1];
        if (!detailed) {
          for (int64_t e = first; e < last; ++e) key[e] = make_key(chunk.rows[e], bag);
          continue;
        }
        for (int64_t e = first; e < last; ++e) {
          key[e] = make_key(chunk.rows[e], static_cast<uint32_t>(at + e));
          const double weight = !bags.weighted() ? 1
                                : wide_weights   ? chunk.weights64[e]
                                                 : chunk.weights32[e];
          details[at + e] = {bag, chunk.positions[e], weight};
        }
      }
      at += chunk.offsets[task.count];
    }
    parts[t] = {begin, at};
  });

  groups_ = group_by_row(std::move(keys), std::move(parts), bags.table_rows());
  reduction_.segments.rows = groups_.payloads.data();
  if (detailed) sort_details(details.data());

  if (is_scaled(mode)) {
    for (const LongSegment& bag : plan.long_segments) {
      const double* first = &piece_weight_sums[bag.first_piece];
      weight_sums[bag.segment] = std::accumulate(first, first + bag.pieces, 0.0);
    }
    weight_sums_to_divisors(mode, weight_sums.data(), bags.count());
    scale_gradient(weight_sums.data());
  } else if (grad.dtype != sum_type(grad.dtype)) {
    scale_gradient(nullptr);
  }
}

// Divides and widens each bag's gradient once, rather than once for each of its ids.
void Transpose::scale_gradient(const double* divisors) {
  const Matrix grad = reduction_.table;
  const Matrix scaled = scratch_matrix(scaled_, sum_type(grad.dtype), grad.rows, grad.dim);
  constexpr int64_t kBlock = 512;
  uint32_t counting[kBlock + kLookahead];
  std::iota(std::begin(counting), std::end(counting), 0);
  for_each_block(grad.rows, kBlock, [&](int64_t first, int64_t count) {
    Reduction r;
    r.segments = {count, counting, counting};
    r.table = slice_rows(grad, first, count);
    r.out = slice_rows(scaled, first, count);
    if (divisors) r.divisors = divisors + first;
    active_kernels().reduce(r);
  });
  reduction_.table = scaled;
}

// Replaces each payload, which is an index into `details`, by its bag.
void Transpose::sort_details(const Detail* details) {
  const int64_t total = groups_.offsets[groups_.count];
  const auto unpack = [&](auto* extras, auto member) {
    for_each_block(total, 16384, [&](int64_t first, int64_t count) {
      for (int64_t e = first; e < first + count; ++e) {
        const Detail& detail = details[groups_.payloads[e]];
        groups_.payloads[e] = detail.bag;
        extras[e] = detail.*member;
      }
    });
    return extras;
  };
  extras_ = Buffer(total * size_of(sum_type(reduction_.table.dtype)));
  Segments& segments = reduction_.segments;
  if (reduction_.combine == Combine::kArgMaxSum) {
    segments.positions = unpack(static_cast<int32_t*>(extras_.data()), &Detail::position);
  } else if (reduction_.table.dtype == Dtype::kFloat64) {
    segments.weights = unpack(static_cast<double*>(extras_.data()), &Detail::weight);
  } else {
    segments.weights = unpack(static_cast<float*>(extras_.data()), &Detail::weight);
  }
}

void Transpose::accumulate(const Matrix& out, bool scatter, bool by_frequency,
                           Reducer reduce) const {
  Reduction r = reduction_;
  r.out = out;
  reduce_groups(groups_, r, scatter, by_frequency, reduce);
}

void fill_zeros(void* data, int64_t bytes) {
  for_each_block(bytes, int64_t{4} << 20, [&](int64_t first, int64_t count) {
    std::memset(static_cast<char*>(data) + first, 0, count);
  });
}

}  // namespace fp
