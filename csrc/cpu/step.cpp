#include "cpu/step.h"

#include <cstring>

#include "cpu/denormals.h"
#include "cpu/errors.h"
#include "cpu/idle.h"
#include "cpu/isa.h"
#include "cpu/matrix.h"

namespace fp {
namespace {

// A deferred gradient exists only a tile at a time, which stays in the first level of cache.
constexpr int64_t kTileBytes = int64_t{16} << 10;
constexpr int64_t kTaskBytes = int64_t{128} << 10;
constexpr int64_t kFlatWidth = 64;

// One parameter's tasks.
class Job {
 public:
  explicit Job(Step& step)
      : step_(step),
        u_(step.update),
        dtype_(sum_type(u_.weight.dtype)),
        row_bytes_(u_.weight.dim * size_of(dtype_)),
        tile_rows_(std::max<int64_t>(kTileBytes / row_bytes_, 1)),
        task_rows_(std::max<int64_t>(kTaskBytes / row_bytes_, 1)) {
    if (u_.rows) task_rows_ = std::min(task_rows_, kPiece);
  }

  int64_t tile_bytes() const { return step_.deferred ? tile_rows_ * row_bytes_ : 0; }

  int64_t work() const {
    const int64_t rows = step_.sweeps ? u_.weight.rows : u_.grad.rows;
    const int64_t own = rows * (row_bytes_ + (u_.rows ? 64 : 0));
    return own + (step_.deferred ? step_.deferred->work() : 0);
  }

  // A sweep takes rows in the table's order and not a task's, so their sums are written first.
  int64_t open_sums() {
    if (!step_.sweeps) return 0;
    const auto [tasks, rows] = step_.deferred->counts();
    sum_rows_ = Array<int64_t>(rows);
    sums_ = scratch_matrix(sums_buffer_, dtype_, rows, u_.weight.dim);
    return tasks;
  }

  void write_sums(int64_t task) { step_.deferred->write(task, {sums_, sum_rows_.data()}, reduce_); }

  int64_t open_update() const {
    if (step_.deferred && !step_.sweeps) return step_.deferred->counts().tasks;
    return ((step_.sweeps ? u_.weight : u_.grad).rows + task_rows_ - 1) / task_rows_;
  }

  void update(int64_t task, void* scratch) {
    const FlushingDenormals flushing(step_.flushes);
    const Matrix tile{scratch, dtype_, tile_rows_, u_.weight.dim, u_.weight.dim};
    if (step_.deferred) return step_.sweeps ? sweep(task, tile) : sum_and_update(task, tile);
    Update u = u_;
    u.first = task * task_rows_;
    u.known = u_.grad.rows;
    u.grad = slice_rows(u_.grad, u.first, std::min(task_rows_, u.known - u.first));
    if (u.rows) prefetch_marks(u.rows + u.first, u.grad.rows);
    if (u.rows && step_.lag) stamp_for_step(*step_.lag, u.rows + u.first, u.grad.rows);
    apply(u);
    if (u.rows) mark(u.rows + u.first, u.grad.rows);
  }

 private:
  void prefetch_marks(const int64_t* rows, int64_t count) const {
    const uint8_t* const marks = step_.marks;
    for (int64_t i = 0; marks && i < count; ++i) __builtin_prefetch(marks + rows[i], 1, 2);
    const uint16_t* const stamps = step_.lag ? step_.lag->stamps : nullptr;
    for (int64_t i = 0; stamps && i < count; ++i) __builtin_prefetch(stamps + rows[i], 1, 2);
  }

  void mark(const int64_t* rows, int64_t count) const {
    uint8_t* const marks = step_.marks;
    for (int64_t i = 0; marks && i < count; ++i) marks[rows[i]] = 1;
  }

  void sum_and_update(int64_t task, const Matrix& tile) {
    std::optional<Span> span = step_.deferred->span(task, reduce_);
    if (!span) return;
    Reduction& r = span->reduction;
    int64_t rows[kPiece];
    Update u = u_;
    u.rows = rows;
    u.is_tile = true;
    u.known = r.segments.count;
    std::copy_n(span->rows, u.known, rows);
    for (; u.first < u.known; u.first += tile_rows_, u.is_continued = true) {
      r.segments.count = std::min(tile_rows_, u.known - u.first);
      u.grad = r.out = slice_rows(tile, 0, r.segments.count);
      prefetch_marks(rows + u.first, r.segments.count);
      reduce_(r);
      if (step_.lag) stamp_for_step(*step_.lag, rows + u.first, r.segments.count);
      step_.rule->apply(u);
      mark(rows + u.first, r.segments.count);
      r.segments.offsets += r.segments.count;
    }
  }

  void sweep(int64_t task, const Matrix& tile) const {
    Update u = u_;
    u.first = task * task_rows_;
    u.known = u.weight.rows;
    u.is_tile = true;
    const int64_t end = std::min(u.first + task_rows_, u.known), *rows = sum_rows_.data();
    int64_t i = std::lower_bound(rows, rows + sums_.rows, u.first) - rows;
    for (bool is_zero = false; u.first < end; u.first += tile_rows_, u.is_continued = true) {
      u.grad = slice_rows(tile, 0, std::min(tile_rows_, end - u.first));
      if (!std::exchange(is_zero, true)) std::memset(tile.data, 0, tile_bytes());
      for (; i < sums_.rows && rows[i] < u.first + u.grad.rows; ++i, is_zero = false) {
        std::memcpy(slice_rows(tile, rows[i] - u.first, 1).data, slice_rows(sums_, i, 1).data,
                    row_bytes_);
      }
      apply(u);
    }
  }

  // Consecutive rows count as rows of a width that suits the kernel, where only elements matter.
  void apply(const Update& u) const {
    const int64_t dim = u.weight.dim;
    const bool is_flat = !u.rows && u.weight.stride == dim && u.grad.stride == dim;
    if (!is_flat || step_.rule->rowwise || u.weight.dtype != dtype_) return step_.rule->apply(u);
    const auto part = [&](int64_t skipped, int64_t rows, int64_t width) {
      const auto at = [&](void* data, int64_t element) {
        return data ? static_cast<char*>(data) + (element + skipped) * size_of(dtype_) : nullptr;
      };
      Update flat = u;
      flat.first = 0;
      flat.known = ((u.known - u.first) * dim - skipped) / width;
      flat.weight = {at(u.weight.data, u.first * dim), dtype_, flat.known, width, width};
      flat.grad = {at(u.grad.data, 0), dtype_, rows, width, width};
      for (int s = 0; s < step_.rule->states; ++s) flat.states[s] = at(u.states[s], u.first * dim);
      step_.rule->apply(flat);
    };
    const int64_t size = u.grad.rows * dim, rest = size % kFlatWidth;
    if (size > rest) part(0, size / kFlatWidth, kFlatWidth);
    if (rest) part(size - rest, 1, rest);
  }

  Step& step_;
  const Update& u_;
  const Reducer reduce_ = active_kernels().reduce;
  Dtype dtype_;
  int64_t row_bytes_, tile_rows_, task_rows_;
  Array<int64_t> sum_rows_;
  Buffer sums_buffer_;
  Matrix sums_;
};

}  // namespace

const UpdateRule& find_rule(std::string_view name) {
  for (const UpdateRule* rule = active_kernels().rules; rule->name; ++rule) {
    if (name == rule->name) return *rule;
  }
  throw ValueError("unknown rule " + std::string(name));
}

void take_steps(std::vector<Step>& steps, const std::vector<Entries*>& unread) {
  std::vector<Job> jobs(steps.begin(), steps.end());
  std::vector<Transpose*> deferred;
  int64_t work = 0, tile_bytes = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (steps[i].deferred) deferred.push_back(&*steps[i].deferred);
    work += jobs[i].work();
    tile_bytes = std::max(tile_bytes, (jobs[i].tile_bytes() + 127) / 128 * 128);
  }
  Stages stages(work);
  const Array<char> tiles(stages.threads() * tile_bytes);
  Entries::read(stages, unread);
  Transpose::group(stages, deferred);
  stages.add(
      pointers_to(jobs), [](Job& x) { return x.open_sums(); },
      [](Job& x, int64_t task, int) { x.write_sums(task); });
  stages.add(
      pointers_to(jobs), [](Job& x) { return x.open_update(); },
      [&](Job& x, int64_t task, int thread) {
        x.update(task, tiles.data() + thread * tile_bytes);
      });
  stages.run();
}

}  // namespace fp
