// The module itself, torch's threads, and the settings that Python reads and writes.
#include <Python.h>

#include "cpu/isa.h"
#include "cpu/pages.h"
#include "cpu/threads.h"
#include "mkl/mkl.h"
#include "ops/functions.h"

namespace fp {

int host_thread_count() { return static_cast<int>(torch::stable::get_num_threads()); }

void host_run(int count, void (*body)(int, void*), void* context) {
  torch::stable::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(static_cast<int>(i), context);
  });
}

namespace {

std::string supported_isas() {
  std::string names;
  for (const Kernels* kernels : supported_kernels()) names += std::string(kernels->name) + " ";
  return names;
}

std::string active_isa() { return active_kernels().name; }

int64_t cache_size() { return static_cast<int64_t>(cached_bytes()); }

void limit_cache(int64_t bytes) { set_cache_limit(static_cast<size_t>(bytes)); }

// The operators for pages take bare addresses. None changes contents, so a wrong one does no harm.
void advise_pages(int64_t address, int64_t bytes) {
  advise_huge_pages(reinterpret_cast<void*>(address), bytes);
}

Tensor empty_buffer(std::vector<int64_t> shape, ScalarType type) {
  return empty_reused(shape, type);
}

template <Owned (*kFunction)(functions::Arguments), int kCount>
PyMethodDef method(const char* name) {
  const auto call = +[](PyObject*, functions::Arguments arguments, Py_ssize_t count) {
    try {
      require(count == kCount, "the number of arguments is wrong");
      return kFunction(arguments).release();
    } catch (...) {
      return outcome();
    }
  };
  const auto erased = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call));
  return {name, erased, METH_FASTCALL, nullptr};
}

PyObject* make_module() {
  using namespace functions;
  static PyMethodDef methods[] = {method<pool, 4>("pool"),
                                  method<dots, 3>("dots"),
                                  method<scores, 2>("scores"),
                                  method<check_bounds, 1>("check_bounds"),
                                  method<accumulate, 2>("accumulate"),
                                  method<keep, 1>("keep"),
                                  method<step, 1>("step"),
                                  method<advance, 4>("advance"),
                                  method<catch_up, 4>("catch_up"),
                                  method<request, 2>("request"),
                                  method<reply, 3>("reply"),
                                  method<combine, 4>("combine"),
                                  method<spread, 4>("spread"),
                                  method<map_build, 2>("map_build"),
                                  method<map_counts, 1>("map_counts"),
                                  method<map_is_current, 1>("map_is_current"),
                                  method<map_find, 3>("map_find"),
                                  method<map_plan, 7>("map_plan"),
                                  method<map_claim, 2>("map_claim"),
                                  method<map_apply, 4>("map_apply"),
                                  method<map_older_than, 2>("map_older_than"),
                                  method<map_births, 2>("map_births"),
                                  method<map_departures, 1>("map_departures"),
                                  method<ids_checksum, 2>("ids_checksum"),
                                  method<add_candidates, 2>("add_candidates"),
                                  method<draw_rows, 5>("draw_rows"),
                                  {}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};
  try {
    set_up_python();
  } catch (const PythonError&) {
    return nullptr;
  }
  return PyModule_Create(&module);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_pool, m) {
  m.def("_supported_isas() -> str");
  m.def("_active_isa() -> str");
  m.def("_use_isa(str name) -> ()");
  m.def("_load_mkl(str path) -> str");
  m.def("_cached_bytes() -> int");
  m.def("_limit_cache(int bytes) -> ()");
  m.def("_empty_cache() -> ()");
  m.def("_cpu_empty(int[] shape, ScalarType dtype) -> Tensor");
  m.def("_advise_huge_pages(int address, int bytes) -> ()");
  m.def("_move_to_huge_pages(int address, int bytes, bool shared_too) -> int");
  m.def("_is_page_shared(int address) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CompositeExplicitAutograd, m) {
  m.impl("_supported_isas", TORCH_BOX(&supported_isas));
  m.impl("_active_isa", TORCH_BOX(&active_isa));
  m.impl("_use_isa", TORCH_BOX(&use_kernels));
  m.impl("_load_mkl", TORCH_BOX(&mkl::load));
  m.impl("_cached_bytes", TORCH_BOX(&cache_size));
  m.impl("_limit_cache", TORCH_BOX(&limit_cache));
  m.impl("_empty_cache", TORCH_BOX(&empty_cache));
  m.impl("_cpu_empty", TORCH_BOX(&empty_buffer));
  m.impl("_advise_huge_pages", TORCH_BOX(&advise_pages));
  m.impl("_move_to_huge_pages", TORCH_BOX(&move_to_huge_pages));
  m.impl("_is_page_shared", TORCH_BOX(&is_page_shared));
}

}  // namespace fp

// Importing the module also runs the registrations of this folder.
PyMODINIT_FUNC PyInit__C() { return fp::make_module(); }
