#include "mkl/mkl.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <type_traits>

#include "cpu/errors.h"
#include "mkl/csr.h"

namespace fp::mkl {
namespace {

// The few values needed of mkl_spblas.h, so that building needs no MKL.
constexpr int kZeroBased = 0, kNoTranspose = 10, kRowMajor = 101;
struct Description {
  int type = 20;      // general
  int fill = 42;      // full
  int diagonal = 50;  // not unit
};

// The _64 functions, since MKL promises nothing past 2³¹ elements with the others.
template <class T>
struct Typed {
  int (*create_csr)(void**, int, int64_t, int64_t, int64_t*, int64_t*, int64_t*, T*);
  int (*mm)(int, T, void*, Description, int, const T*, int64_t, int64_t, T, T*, int64_t);
  void (*axpy)(int64_t, T, const T*, int64_t, T*, int64_t);
};

struct Library {
  Typed<float> f32;
  Typed<double> f64;
  int (*destroy)(void*);
  int (*set_local_threads)(int);
};

std::atomic<const Library*> loaded{nullptr};

void check(int status) {
  if (status != 0) throw std::runtime_error("MKL failed with status " + std::to_string(status));
}

// Calls f(library, its functions for the table's type), with MKL kept to the calling thread. The
// user may share the library, so no setting of the process is touched.
template <class F>
bool with_library(const Reduction& r, const F& f) {
  const Library* library = loaded.load();
  if (!library) throw std::runtime_error("MKL has not been loaded");
  const bool is_64 = r.table.dtype == Dtype::kFloat64;
  if (r.combine > Combine::kWeightedSum || r.out.dtype != r.table.dtype ||
      !(is_64 || r.table.dtype == Dtype::kFloat32)) {
    throw ValueError("MKL only sums float32 and float64 rows");
  }
  struct OneThread {
    const Library& library;
    int before = library.set_local_threads(1);
    ~OneThread() { library.set_local_threads(before); }
  } guard{*library};
  return is_64 ? f(*library, library->f64) : f(*library, library->f32);
}

template <class T>
T weight_of(const Reduction& r, int64_t entry) {
  return r.combine == Combine::kWeightedSum ? static_cast<const T*>(r.segments.weights)[entry] : 1;
}

template <class T>
T* out_row(const Reduction& r, int64_t s) {
  return static_cast<T*>(r.out.data) + (r.out_rows ? r.out_rows[s] : s) * r.out.stride;
}

template <class T>
void divide(const Reduction& r, int64_t s) {
  if (!r.divisors) return;
  const T divisor = static_cast<T>(r.divisors[s]);
  T* row = out_row<T>(r, s);
  for (int64_t d = 0; d < r.out.dim; ++d) row[d] = divisor == 0 ? 0 : row[d] / divisor;
}

template <class T>
bool product_of(const Library& library, const Typed<T>& mkl, const Reduction& r) {
  require(r.table.stride >= r.table.dim, "MKL refuses rows that overlap");
  const int64_t count = r.segments.count;
  Csr<T> csr(r.segments);
  if (!csr.read(r)) return false;
  // Zeroed here, so that no result depends on whether MKL reads the output when beta is 0.
  for (int64_t s = 0; s < count; ++s) std::fill_n(out_row<T>(r, s), r.out.dim, T{0});
  if (csr.offsets[count] == 0) return true;

  void* matrix = nullptr;
  check(mkl.create_csr(&matrix, kZeroBased, count, r.table.rows, &csr.offsets[0], &csr.offsets[1],
                       csr.columns.data(), csr.values.data()));
  const int status =
      mkl.mm(kNoTranspose, 1, matrix, Description{}, kRowMajor, static_cast<const T*>(r.table.data),
             r.table.dim, r.table.stride, 0, static_cast<T*>(r.out.data), r.out.stride);
  library.destroy(matrix);
  check(status);
  for (int64_t s = 0; s < count; ++s) divide<T>(r, s);
  return true;
}

template <class T>
bool axpy_of(const Typed<T>& mkl, const Reduction& r) {
  const Segments& segments = r.segments;
  for (int64_t s = 0; s < segments.count; ++s) {
    T* out = out_row<T>(r, s);
    std::fill_n(out, r.out.dim, T{0});
    for (int64_t e = segments.offsets[s]; e < segments.offsets[s + 1]; ++e) {
      const T* row = static_cast<const T*>(r.table.data) + segments.rows[e] * r.table.stride;
      if (const T weight = weight_of<T>(r, e); weight != 0) {
        mkl.axpy(r.table.dim, weight, row, 1, out, 1);
      } else {  // BLAS would skip it, but 0 times infinity is NaN
        for (int64_t d = 0; d < r.table.dim; ++d) out[d] += weight * row[d];
      }
    }
    divide<T>(r, s);
  }
  return true;
}

}  // namespace

std::string load(const std::string& path) {
  if (loaded.load()) return "";
  // libtorch_cpu exports an older MKL under the same names, hence dlsym on a private handle.
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) return dlerror();

  std::string missing;
  const auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(handle, name));
    if (!function) missing = name;
  };
  Library library;
  find(library.f32.create_csr, "mkl_sparse_s_create_csr_64");
  find(library.f64.create_csr, "mkl_sparse_d_create_csr_64");
  find(library.f32.mm, "mkl_sparse_s_mm_64");
  find(library.f64.mm, "mkl_sparse_d_mm_64");
  find(library.f32.axpy, "cblas_saxpy_64");
  find(library.f64.axpy, "cblas_daxpy_64");
  find(library.destroy, "mkl_sparse_destroy_64");
  find(library.set_local_threads, "MKL_Set_Num_Threads_Local");
  if (!missing.empty()) return path + " has no " + missing;
  loaded.store(new Library(library));
  return "";
}

bool product(const Reduction& r) {
  return with_library(
      r, [&](const Library& library, const auto& mkl) { return product_of(library, mkl, r); });
}

bool axpy(const Reduction& r) {
  return with_library(r, [&](const Library&, const auto& mkl) { return axpy_of(mkl, r); });
}

}  // namespace fp::mkl
