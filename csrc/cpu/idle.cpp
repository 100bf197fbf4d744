#include "cpu/idle.h"

#include <algorithm>
#include <utility>

#include "cpu/denormals.h"
#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "cpu/stages.h"

namespace fp {
namespace {

constexpr int64_t kTaskRows = 2048, kTaskBytes = int64_t{256} << 10;

// The number of steps that a row with this stamp has missed. There is no line for one that has
// taken a step which is yet to be counted: that gives 0, and must keep its stamp.
int64_t age_of(const Lag& lag, uint16_t stamp) {
  const int64_t age = (lag.now - stamp) & kStampMask;
  return age < lag.ages ? age : 0;
}

void take(const Lag& lag, const Run* runs, int64_t count) {
  const FlushingDenormals flushing(lag.flushes);
  active_kernels().catch_up(lag, runs, count);
}

// The tasks of one list of ids, or one range of rows.
class Job {
 public:
  Job(const Lag& lag, const Wanted& wanted)
      : lag_(lag),
        wanted_(wanted),
        row_bytes_(lag.weight.dim * size_of(lag.weight.dtype)),
        task_rows_(std::clamp<int64_t>(kTaskBytes / row_bytes_, 1, kTaskRows)) {}

  int64_t work() const { return wanted_.count * (row_bytes_ + (wanted_.data ? 64 : 0)); }
  int64_t tasks() const { return (wanted_.count + task_rows_ - 1) / task_rows_; }

  void run(int64_t task) const {
    const int64_t first = task * task_rows_, count = std::min(task_rows_, wanted_.count - first);
    Run runs[kTaskRows];
    const int64_t found = !wanted_.data   ? claim_range(wanted_.first + first, count, runs)
                          : wanted_.is_64 ? claim_listed<int64_t>(first, count, runs)
                                          : claim_listed<int32_t>(first, count, runs);
    take(lag_, runs, found);
  }

 private:
  // Neighbours of one age make one run, so that narrow rows fill whole vectors.
  int64_t claim_range(int64_t first, int64_t count, Run* runs) const {
    int64_t found = 0;
    for (int64_t row = first, next, end = first + count; row < end; row = next) {
      for (next = row + 1; next < end && lag_.stamps[next] == lag_.stamps[row];) ++next;
      if (const int64_t age = age_of(lag_, lag_.stamps[row])) {
        runs[found++] = {row * lag_.weight.dim, (next - row) * lag_.weight.dim, age};
        std::fill(lag_.stamps + row, lag_.stamps + next, lag_.now);
      }
    }
    return found;
  }

  // Whichever thread changes a row's stamp has that row.
  template <class Id>
  int64_t claim_listed(int64_t first, int64_t count, Run* runs) const {
    const Id* const ids = static_cast<const Id*>(wanted_.data) + first;
    const uint64_t rows = lag_.weight.rows;
    uint16_t *const stamps = lag_.stamps, now = lag_.now;
    // Three short loops, so that nothing in the first waits for the stamps that it loads.
    uint16_t seen[kTaskRows], behind[kTaskRows];
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t row = static_cast<int64_t>(ids[i]);
      seen[i] = row < rows ? __atomic_load_n(stamps + row, __ATOMIC_RELAXED) : now;
    }
    int64_t suspects = 0, found = 0;
    for (int64_t i = 0; i < count; ++i)
      behind[suspects] = i, suspects += age_of(lag_, seen[i]) != 0;
    for (int64_t i = 0; i < suspects; ++i) {
      const uint64_t row = static_cast<int64_t>(ids[behind[i]]);
      if (row >= rows) continue;  // another thread has changed the ids
      const int64_t age = age_of(lag_, __atomic_exchange_n(stamps + row, now, __ATOMIC_RELAXED));
      runs[found] = {static_cast<int64_t>(row) * lag_.weight.dim, lag_.weight.dim, age};
      found += age != 0;
    }
    return found;
  }

  const Lag& lag_;
  const Wanted& wanted_;
  int64_t row_bytes_, task_rows_;
};

}  // namespace

void stamp_for_step(const Lag& lag, const int64_t* rows, int64_t count) {
  const uint16_t next = (lag.now + 1) & kStampMask;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t age = age_of(lag, std::exchange(lag.stamps[rows[i]], next));
    if (const Run run{rows[i] * lag.weight.dim, lag.weight.dim, age}; age) take(lag, &run, 1);
  }
}

void catch_up_rows(const Lag& lag, const std::vector<Wanted>& wanted) {
  std::vector<Job> ranges, lists;
  int64_t work = 0;
  for (const Wanted& x : wanted) work += (x.data ? lists : ranges).emplace_back(lag, x).work();
  Stages stages(work);
  // A range claims its rows without atomics, so each has a stage to itself.
  const auto add = [&](std::vector<Job*> jobs) {
    stages.add(
        std::move(jobs), [](Job& x) { return x.tasks(); },
        [](Job& x, int64_t task, int) { x.run(task); });
  };
  for (Job& job : ranges) add({&job});
  add(pointers_to(lists));
  stages.run();
}

}  // namespace fp
