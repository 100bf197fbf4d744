// Finds the rows of a table that have changed: from the marks that writers left, or by hashing.
#include <algorithm>
#include <cstring>

#include "cpu/hash.h"
#include "cpu/threads.h"
#include "ops/tensors.h"

namespace fp {
namespace {

constexpr int64_t kTaskBytes = int64_t{256} << 10;

uint64_t word_at(const uint8_t* bytes, int64_t count = 8) {
  uint64_t word = 0;
  std::memcpy(&word, bytes, count);
  return word;
}

// Lists the marked rows, in order, and clears them. A mark that is set meanwhile is never lost.
Tensor take_marks(Tensor tensor) {
  require(tensor.is_cpu() && tensor.scalar_type() == ScalarType::Byte && tensor.is_contiguous(),
          "expected contiguous bytes");
  auto* const marks = static_cast<uint8_t*>(tensor.mutable_data_ptr());
  std::vector<std::vector<int64_t>> parts(tensor.numel() / kTaskBytes + 1);
  for_each_block(tensor.numel(), kTaskBytes, [&](int64_t first, int64_t count) {
    std::vector<int64_t> rows;
    const auto list = [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        if (marks[row]) rows.push_back(row);
      }
    };
    int64_t at = first;
    for (; at + 32 <= first + count; at += 32) {
      const uint8_t* x = marks + at;
      if (!(word_at(x) | word_at(x + 8) | word_at(x + 16) | word_at(x + 24))) continue;
      for (int64_t i = at; i < at + 32; i += 8) {
        if (word_at(marks + i)) list(i, i + 8);
      }
    }
    list(at, first + count);
    parts[first / kTaskBytes] = std::move(rows);
  });
  int64_t total = 0;
  for (const auto& part : parts) total += part.size();
  Tensor result = empty({total}, ScalarType::Long);
  int64_t* out = result.mutable_data_ptr<int64_t>();
  for (const auto& part : parts) {
    for (const int64_t row : part) marks[*out++ = row] = 0;
  }
  return result;
}

// A 64-bit hash of each row of a matrix of bytes.
Tensor hash_rows(Tensor tensor) {
  require(tensor.dim() == 2 && tensor.scalar_type() == ScalarType::Byte, "expected rows of bytes");
  const auto* data = static_cast<const uint8_t*>(read_flat(tensor).data);
  const int64_t rows = tensor.size(0), width = tensor.size(1);
  Tensor result = empty({rows}, ScalarType::Long);
  int64_t* out = result.mutable_data_ptr<int64_t>();
  for_each_block(rows, kTaskBytes / (width + 1) + 1, [&](int64_t first, int64_t count) {
    for (int64_t row = first; row < first + count; ++row) {
      const uint8_t* bytes = data + row * width;
      // The words are mixed apart, each with its place, so that none waits for another.
      const auto mixed = [&](int64_t at, int64_t length) {
        return mix64(word_at(bytes + at, length) + (at + 1) * 0x9e3779b97f4a7c15);
      };
      uint64_t sum = 0;
      int64_t at = 0;
      for (; at + 8 <= width; at += 8) sum += mixed(at, 8);
      out[row] = static_cast<int64_t>(at < width ? sum + mixed(at, width - at) : sum);
    }
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_pool, m) {
  m.def("_cpu_take_marks(Tensor(a!) marks) -> Tensor");
  m.def("_cpu_hash_rows(Tensor bytes) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CPU, m) {
  m.impl("_cpu_take_marks", TORCH_BOX(&take_marks));
  m.impl("_cpu_hash_rows", TORCH_BOX(&hash_rows));
}

}  // namespace fp
