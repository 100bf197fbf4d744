#pragma once

#include "cpu/errors.h"
#include "cpu/memory.h"
#include "cpu/types.h"

namespace fp {

inline int64_t size_of(Dtype dtype) {
  if (dtype == Dtype::kUInt8 || dtype == Dtype::kUInt4) return 1;
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

inline bool is_packed(const Matrix& m) {
  return m.dtype == Dtype::kUInt8 || m.dtype == Dtype::kUInt4;
}

// The type that sums, and per-id weights, are held in.
inline Dtype sum_type(Dtype dtype) { return dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32; }

inline int64_t row_bytes(const Matrix& m) { return m.dim * size_of(m.dtype); }

inline Matrix slice_rows(Matrix m, int64_t first, int64_t count) {
  m.data = static_cast<char*>(m.data) + first * m.stride * size_of(m.dtype);
  m.rows = count;
  return m;
}

inline Matrix slice_columns(Matrix m, int64_t first, int64_t count) {
  require(first >= 0 && count > 0 && count <= m.dim - first, "the columns are outside the matrix");
  if (m.rows > 0) m.data = static_cast<char*>(m.data) + first * size_of(m.dtype);
  m.dim = count;
  return m;
}

// An uninitialised matrix that lives as long as `owner`.
inline Matrix scratch_matrix(Buffer& owner, Dtype dtype, int64_t rows, int64_t dim) {
  owner = Buffer(rows * dim * size_of(dtype));
  return {owner.data(), dtype, rows, dim, dim};
}

}  // namespace fp
