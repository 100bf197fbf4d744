// The kernels without torch, against plain loops, so that they can run under an emulator.
#include <bit>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>

#include "cpu/accumulate.h"
#include "cpu/idle.h"
#include "cpu/isa.h"
#include "cpu/lines.h"
#include "cpu/matrix.h"
#include "cpu/pool.h"
#include "cpu/step.h"
#include "cpu/threads.h"

int fp::host_thread_count() { return 2; }

void fp::host_run(int count, void (*body)(int, void*), void* context) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i, context);
}

namespace {

using namespace fp;

#if defined(__aarch64__)
using Half = __fp16;
#else
using Half = _Float16;
#endif

std::mt19937 generator;

int pick(int low, int high) { return low + static_cast<int>(generator() % (high - low + 1)); }

struct Table {
  Table(Dtype dtype, int64_t rows, int64_t dim) : m(scratch_matrix(buffer, dtype, rows, dim)) {
    for (int64_t i = 0; i < rows * dim; ++i) set(i, pick(-8, 8));
  }

  void set(int64_t i, double value) {
    const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
    switch (m.dtype) {
      case Dtype::kFloat64:
        return void(static_cast<double*>(m.data)[i] = value);
      case Dtype::kFloat32:
        return void(static_cast<float*>(m.data)[i] = static_cast<float>(value));
      case Dtype::kFloat16:
        return void(static_cast<Half*>(m.data)[i] = static_cast<Half>(static_cast<float>(value)));
      case Dtype::kBFloat16:
        static_cast<uint16_t*>(m.data)[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
  }

  double operator[](int64_t i) const {
    if (m.dtype == Dtype::kFloat64) return static_cast<double*>(m.data)[i];
    if (m.dtype == Dtype::kFloat32) return static_cast<float*>(m.data)[i];
    if (m.dtype == Dtype::kFloat16) return static_cast<Half*>(m.data)[i];
    return std::bit_cast<float>(uint32_t{static_cast<uint16_t*>(m.data)[i]} << 16);
  }

  // Sums of small integers are exact, so the results must be equal once rounded.
  bool equals(const std::vector<double>& expected) const {
    Table rounded(m.dtype, 1, 1);
    for (size_t i = 0; i < expected.size(); ++i) {
      rounded.set(0, expected[i]);
      if (rounded[0] != (*this)[i]) return false;
    }
    return true;
  }

  Buffer buffer;
  Matrix m;
};

bool products_agree(Dtype dtype, int64_t dim, Mode mode, bool weighted) {
  const int64_t rows = pick(1, 9), count = 5, padding = pick(-1, 0);
  std::vector<int64_t> offsets{0}, ids;
  for (int b = 0; b < count; ++b) offsets.push_back(offsets[b] + pick(0, pick(0, 60) ? 40 : 5000));
  const int64_t size = offsets.back();
  for (int64_t i = 0; i < size; ++i) ids.push_back(pick(0, rows - 1));
  const Table table(dtype, rows, dim), grad(dtype, count, dim), weights(sum_type(dtype), size, 1);

  std::vector<double> out(count * dim), table_grad(rows * dim), dots(size);
  for (int64_t b = 0; b < count; ++b) {
    for (int64_t d = 0; d < dim; ++d) {
      double& result = out[b * dim + d];
      int64_t chosen = -1, members = 0;
      for (int64_t i = offsets[b]; i < offsets[b + 1]; ++i) {
        if (ids[i] == padding) continue;
        const double x = table[ids[i] * dim + d], w = weighted ? weights[i] : 1;
        dots[i] += x * grad[b * dim + d];
        if (mode != Mode::kMax) {
          result += w * x;
          table_grad[ids[i] * dim + d] += w * grad[b * dim + d];
        } else if (members == 0 || x > result) {
          result = x;
          chosen = ids[i];
        }
        ++members;
      }
      if (chosen >= 0) table_grad[chosen * dim + d] += grad[b * dim + d];
      if (mode == Mode::kMean && members) result /= members;
    }
  }

  const Bags bags({.ids = {ids.data(), size},
                   .bounds = {offsets.data(), count + 1},
                   .kind = BagsInput::Bounds::kOffsets,
                   .weights = weighted ? weights.m.data : nullptr,
                   .weight_type = sum_type(dtype),
                   .table_rows = rows,
                   .padding = padding});
  const Reducer reduce = active_kernels().reduce;
  std::vector<int32_t> argmax(count * dim);
  for (int32_t* wanted : {static_cast<int32_t*>(nullptr), argmax.data()}) {
    const Table result(dtype, count, dim);
    Pooling pooling(bags, mode, table.m, result.m, wanted);
    Pooling::run(&pooling, 1, reduce);
    if (!result.equals(out)) return false;
  }
  if (mode == Mode::kMean) return true;  // its gradient is not exact

  const Table dense(dtype, rows, dim), products(sum_type(dtype), size, 1);
  Entries entries(bags, mode, grad.m, argmax.data());
  Transpose transpose({&entries});
  multiply({&entries}, {&transpose}, [&](size_t) { return Transpose::Output{dense.m}; }, reduce);
  Table wide(sum_type(dtype), count, dim);
  for (int64_t i = 0; i < count * dim; ++i) wide.set(i, grad[i]);
  fill_zeros(products.m.data, size * row_bytes(products.m));
  pool_dots(bags, table.m, wide.m, products.m.data);
  return dense.equals(table_grad) && products.equals(dots);
}

// Adagrad's first step moves a weight by lr against its gradient's sign, which is exact.
bool update_agrees(Dtype dtype, int64_t dim) {
  const Table table(dtype, 3, dim), grad(sum_type(dtype), 1, dim), state(sum_type(dtype), 3, dim);
  fill_zeros(state.m.data, 3 * row_bytes(state.m));
  std::vector<double> expected(3 * dim);
  for (int64_t i = 0; i < 3 * dim; ++i) expected[i] = table[i];
  for (int64_t d = 0; d < dim; ++d) expected[dim + d] -= 2 * ((grad[d] > 0) - (grad[d] < 0));
  const int64_t row = 1;
  const Update update{.weight = table.m,
                      .states = {state.m.data},
                      .grad = grad.m,
                      .rows = &row,
                      .numbers = {2, 1e-30}};
  std::vector<Step> steps;
  steps.push_back({&find_rule("Adagrad"), update});
  take_steps(steps, {});
  return table.equals(expected);
}

// Two idle steps of Adam at once, against the same two in double precision.
template <class T>
bool catching_up_agrees(Dtype dtype, int64_t dim) {
  Table table(dtype, 3, dim), means(dtype, 3, dim), squares(dtype, 3, dim);
  const Drift drift{{0.9, 0.99, 1}, 0.95, 0, 0, Quotient{0.1, 1.5, 0.5}};
  std::vector<double> expected(3 * dim);
  for (int64_t i = 0; i < 3 * dim; ++i) {
    squares.set(i, std::abs(squares[i]));
    double w = table[i], m = means[i], v = squares[i];
    for (int step = 0; step < 2 && i >= dim; ++step) {
      w = 0.95 * w - 0.1 * (m *= 0.9) / (std::sqrt(v *= 0.99) * 1.5 + 0.5);
    }
    expected[i] = w;
  }
  Sums once[2], twice[3];
  Line<T> lines[3];
  if (!advance_lines(&kNoSteps, 1, drift, once, lines)) return false;
  if (!advance_lines(once, 2, drift, twice, lines)) return false;
  uint16_t stamps[3] = {};
  const int32_t ids[] = {1, -1, 2, 1, 3};
  catch_up_rows({table.m, {means.m.data, squares.m.data}, lines, 3, stamps, 2, true},
                {{nullptr, false, 2, 1}, {ids, false, 0, 5}});
  for (int64_t i = 0; i < 3 * dim; ++i) {
    if (!(std::abs(table[i] - expected[i]) < 1e-5)) return false;
  }
  return true;
}

// Levels with a scale of 2 and a minimum of -3, so that every product is exact.
bool scores_agree(Dtype dtype, int64_t dim) {
  constexpr int64_t kRows = 37, kCount = 9;
  const bool has_bytes = dtype == Dtype::kUInt8;
  const int64_t bytes = has_bytes ? dim : (dim + 1) / 2, stride = bytes + (has_bytes ? 8 : 4);
  const float wide[] = {2, -3};
  const Half narrow[] = {2, -3};
  const Table queries(Dtype::kFloat32, kCount, dim), out(Dtype::kFloat32, kCount, kRows);
  std::vector<uint8_t> data(kRows * stride);
  std::vector<double> expected(kCount * kRows);
  for (int64_t r = 0; r < kRows; ++r) {
    uint8_t* row = &data[r * stride];
    for (int64_t i = 0; i < bytes; ++i) row[i] = pick(0, 255);
    has_bytes ? std::memcpy(row + bytes, wide, 8) : std::memcpy(row + bytes, narrow, 4);
    for (int64_t d = 0; d < dim; ++d) {
      const int level = has_bytes ? row[d] : row[d / 2] >> d % 2 * 4 & 15;
      for (int q = 0; q < kCount; ++q)
        expected[q * kRows + r] += (2 * level - 3) * queries[q * dim + d];
    }
  }
  score_rows({data.data(), dtype, kRows, dim, stride}, queries.m, out.m);
  return out.equals(expected);
}

}  // namespace

int main() {
  int passed = 0, failed = 0;
  for (const Kernels* kernels : supported_kernels()) {
    use_kernels(kernels->name);
    std::printf("%s\n", kernels->name);
    for (Dtype dtype : {Dtype::kFloat32, Dtype::kFloat64, Dtype::kFloat16, Dtype::kBFloat16}) {
      for (int dim = 1; dim < 140; ++dim) {
        const bool ok =
            products_agree(dtype, dim, Mode::kSum, false) &&
            products_agree(dtype, dim, Mode::kSum, true) &&
            products_agree(dtype, dim, Mode::kMean, false) &&
            products_agree(dtype, dim, Mode::kMax, false) && update_agrees(dtype, dim) &&
            scores_agree(dtype == Dtype::kFloat32 ? Dtype::kUInt8 : Dtype::kUInt4, dim) &&
            (dtype != Dtype::kFloat32 || catching_up_agrees<float>(dtype, dim)) &&
            (dtype != Dtype::kFloat64 || catching_up_agrees<double>(dtype, dim));
        if (!ok) std::printf("  wrong for dtype %d, dim %d\n", static_cast<int>(dtype), dim);
        ++(ok ? passed : failed);
      }
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
