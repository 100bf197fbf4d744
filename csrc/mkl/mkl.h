// MKL in place of the SIMD inner loop. Sums and weighted sums of float32 and float64 only.
#pragma once

#include <string>

#include "cpu/kernels.h"

namespace fp::mkl {

// Opens libmkl_rt. Returns why it could not, or "" once the functions below are ready.
std::string load(const std::string& path);

// By mkl_sparse_?_mm.
bool product(const Reduction& r);

// By cblas_?axpy, for rows that have been checked.
bool axpy(const Reduction& r);

}  // namespace fp::mkl
