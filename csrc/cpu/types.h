// Plain data shared by every layer. The SIMD sources include this, so it defines no functions.
#pragma once

#include <cstdint>

namespace fp {

// The last two are quantised rows, which can only be pooled; their stride counts bytes.
enum class Dtype { kFloat32, kFloat64, kFloat16, kBFloat16, kUInt8, kUInt4 };

// By their codes in fused_pool/_core/modes.py.
enum class Mode { kSum, kMean, kSqrtn, kMax, kUnpooled };

// Rows and positions are held in 32 bits; addresses are always computed in 64.
constexpr int64_t kMaxRows = int64_t{1} << 32;
constexpr int64_t kMaxIds = (int64_t{1} << 31) - 1;

// Rows are contiguous and lie `stride` elements apart.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t rows = 0;
  int64_t dim = 0;
  int64_t stride = 0;
};

}  // namespace fp
