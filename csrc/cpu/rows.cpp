#include "cpu/rows.h"

#include "cpu/errors.h"
#include "cpu/matrix.h"
#include "cpu/threads.h"

namespace fp {
namespace {

// Rows that are worth a task of their own.
int64_t block_rows(const Matrix& m) {
  return std::clamp<int64_t>((int64_t{128} << 10) / row_bytes(m), 1, 2048);
}

}  // namespace

bool check_rows(const SparseRows& sparse, int64_t table_rows) {
  const int64_t *rows = sparse.rows, count = sparse.values.rows;
  if (count == 0) return true;
  // Sign bits in place of comparisons, which SSE2 cannot vectorise.
  auto signs = static_cast<uint64_t>(rows[0]);
  for (int64_t i = 1; i < count; ++i) {
    const auto row = static_cast<uint64_t>(rows[i]);
    signs |= row | (row - static_cast<uint64_t>(rows[i - 1]) - 1);
  }
  if (signs >> 63 == 0 && rows[count - 1] < table_rows) return true;
  const auto [least, most] = std::minmax_element(rows, rows + count);
  if (*least < 0 || *most >= table_rows) throw IndexError("a row is outside the table");
  return false;
}

Merge::Merge(const SparseRows& a, const SparseRows& b) : a_(a), b_(b) {
  if (a_.values.rows < b_.values.rows) std::swap(a_, b_);
  const int64_t a_count = a_.values.rows, b_count = b_.values.rows;
  sources_ = Array<Source>(a_count + b_count);

  // The longer input is cut evenly, and the other at the same rows.
  const int64_t block = block_rows(a_.values), parts = (a_count + block - 1) / block;
  std::vector<int64_t> cuts(parts + 1, b_count);
  starts_.resize(parts);
  firsts_.assign(parts + 1, 0);
  for (int64_t p = 0, cut = 0; p < parts; ++p) {
    if (p) cut = std::lower_bound(b_.rows + cut, b_.rows + b_count, a_.rows[p * block]) - b_.rows;
    cuts[p] = cut;
    starts_[p] = p * block + cut;
  }
  for_each_task(parts, [&](int64_t p) {
    const int64_t *a_rows = a_.rows, *b_rows = b_.rows;
    const auto a_end = static_cast<int32_t>(std::min((p + 1) * block, a_count));
    const auto b_end = static_cast<int32_t>(cuts[p + 1]);
    auto i = static_cast<int32_t>(p * block), j = static_cast<int32_t>(cuts[p]);
    Source* out = &sources_[starts_[p]];
    while (i < a_end && j < b_end) {
      const int32_t in_a = a_rows[i] <= b_rows[j], in_b = b_rows[j] <= a_rows[i];
      *out++ = {i | (in_a - 1), j | (in_b - 1)};
      i += in_a;
      j += in_b;
    }
    while (i < a_end) *out++ = {i++, -1};
    while (j < b_end) *out++ = {-1, j++};
    firsts_[p + 1] = out - &sources_[starts_[p]];
  });
  for (int64_t p = 0; p < parts; ++p) firsts_[p + 1] += firsts_[p];
}

template <class T>
void Merge::write_part(size_t part, int64_t* rows, const Matrix& values) const {
  const int64_t dim = values.dim;
  const std::vector<T> zeros(dim);
  // Indexed by "is absent", because a branch on it would be a coin toss.
  const T* a_data[] = {static_cast<const T*>(a_.values.data), zeros.data()};
  const T* b_data[] = {static_cast<const T*>(b_.values.data), zeros.data()};
  const int64_t* row_lists[] = {a_.rows, b_.rows};
  const Source* source = &sources_[starts_[part]];
  for (int64_t i = firsts_[part], end = firsts_[part + 1]; i < end; ++i, ++source) {
    const int64_t a = source->a, b = source->b;
    const T* __restrict x = a_data[a < 0] + (a & ~(a >> 63)) * a_.values.stride;
    const T* __restrict y = b_data[b < 0] + (b & ~(b >> 63)) * b_.values.stride;
    T* __restrict out = static_cast<T*>(values.data) + i * values.stride;
    rows[i] = row_lists[a < 0][a ^ ((a ^ b) & a >> 63)];
    for (int64_t d = 0; d < dim; ++d) out[d] = x[d] + y[d];
  }
}

void Merge::write(int64_t* rows, const Matrix& values) const {
  for_each_task(starts_.size(), [&](int64_t part) {
    values.dtype == Dtype::kFloat64 ? write_part<double>(part, rows, values)
                                    : write_part<float>(part, rows, values);
  });
}

}  // namespace fp
