#include "cpu/isa.h"

#include <atomic>

#include "cpu/errors.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace fp {

// clang-format off
namespace avx512 { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace baseline { extern const Kernels kKernels; }
// clang-format on

namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool has_avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(FP_EMULATE_AVX512)
  const bool has_avx512 = true;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
  if (has_avx2 && has_avx512) found.push_back(&avx512::kKernels);
  if (has_avx2) found.push_back(&avx2::kKernels);
#elif defined(__aarch64__)
  found.push_back(&neon::kKernels);
#endif
  found.push_back(&baseline::kKernels);
  return found;
}

std::atomic<const Kernels*> forced{nullptr};

}  // namespace

const std::vector<const Kernels*>& supported_kernels() {
  static const std::vector<const Kernels*> supported = detect();
  return supported;
}

const Kernels& active_kernels() {
  const Kernels* kernels = forced.load(std::memory_order_relaxed);
  return *(kernels ? kernels : supported_kernels().front());
}

void use_kernels(const std::string& name) {
  std::string names;
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return forced.store(kernels);
    names += (names.empty() ? "" : ", ") + std::string(kernels->name);
  }
  throw ValueError("instruction set '" + name +
                   "' is not available on this processor; choose from " + names);
}

}  // namespace fp
