#include "cpu/accumulate.h"

#include <cstring>
#include <numeric>

#include "cpu/errors.h"
#include "cpu/matrix.h"
#include "cpu/threads.h"

namespace fp {
namespace {

constexpr int64_t kCopyBytes = int64_t{256} << 10, kZeroBytes = int64_t{1} << 20;

// In a joined list, a part without details has one for each of its bags.
int64_t detail_count(const Entries& part) {
  return part.combine == Combine::kSum ? part.grad.rows : part.count;
}

}  // namespace

Transpose::Transpose(std::vector<const Entries*> parts) : parts_(std::move(parts)) {
  const auto first = std::find_if(parts_.begin(), parts_.end(), [](auto* x) { return !x->erases; });
  require(first != parts_.end(), "a gradient needs a part");
  whole_.table = (*first)->grad;
  whole_.argmax = const_cast<int32_t*>((*first)->argmax);
  details_ = (*first)->details.data();
  for (const Entries* part : parts_) {
    const bool fits = part->grad.dim == grad().dim && part->grad.dtype == grad().dtype;
    require((fits || part->erases) && part->table_rows == parts_[0]->table_rows,
            "the parts of a gradient differ in shape or type");
    require(parts_.size() == 1 || part->combine != Combine::kArgMaxSum, "max cannot be joined");
    require((size_ += std::max(part->count, part->grad.rows)) <= kMaxIds, "too many ids or bags");
    if (part->combine != Combine::kSum) whole_.combine = part->combine;
  }
}

int64_t Transpose::work() const {
  int64_t bytes = 0;
  for (const Entries* part : parts_) bytes += part->work();
  return bytes;
}

// The kernel reads one matrix, so several parts' gradients are copied into one.
int64_t Transpose::open_deal(int threads) {
  const bool is_detailed = whole_.combine != Combine::kSum;
  const bool joins =
      std::count_if(parts_.begin(), parts_.end(), [](auto* x) { return !x->erases; }) > 1;
  std::vector<Slab> slabs;
  int64_t bags = 0, details = 0;
  bool has_erasures = false;
  for (const Entries* part : parts_) {
    const auto shift = static_cast<uint32_t>(part->erases ? 0 : is_detailed ? details : bags);
    for (const Slab& slab : part->slabs) slabs.push_back({slab.keys, slab.count, shift});
    has_erasures |= part->erases;
    if (part->erases || !joins) continue;
    const int64_t copies = part->bytes() / kCopyBytes + 1;
    for (int64_t i = 0; i < copies; ++i) copies_.push_back({part, bags, details, i, copies});
    bags += part->grad.rows;
    details += detail_count(*part);
  }
  if (joins) {
    whole_.table = scratch_matrix(joined_grad_, grad().dtype, bags, grad().dim);
    details_ = (joined_details_ = Array<Detail>(is_detailed ? details : 0)).data();
  }
  grouping_.emplace(std::move(slabs), parts_[0]->table_rows, has_erasures, threads);
  whole_.segments.rows = grouping_->payloads();
  if (is_detailed) {
    extras_ = Buffer(grouping_->total() * size_of(grad().dtype));
    whole_.segments.weights = extras_.data();
    whole_.segments.positions = static_cast<int32_t*>(extras_.data());
  }
  return grouping_->open_deal();
}

void Transpose::copy(const Copy& copy) const {
  const Entries& part = *copy.part;
  const auto share = [&](int64_t count) {
    return std::pair(count * copy.index / copy.of, count * (copy.index + 1) / copy.of);
  };
  const auto [first, last] = share(part.grad.rows);
  const int64_t run = part.grad.stride == part.grad.dim ? last - first : 1;
  for (int64_t bag = first; bag < last; bag += run) {
    std::memcpy(slice_rows(grad(), copy.first_bag + bag, run).data,
                slice_rows(part.grad, bag, run).data, run * row_bytes(grad()));
  }
  if (whole_.combine == Combine::kSum) return;
  for (auto [i, end] = share(detail_count(part)); i < end; ++i) {
    Detail& detail = joined_details_[copy.first_detail + i];
    detail = part.details.data() ? part.details[i] : Detail{static_cast<uint32_t>(i), 0, 1};
    detail.bag += static_cast<uint32_t>(copy.first_bag);
  }
}

// Replaces each payload, which is an index into the details, by its bag.
void Transpose::unpack_details(int64_t begin, int64_t end) const {
  const auto unpack = [&]<class T>(T, auto member) {
    uint32_t* payloads = grouping_->payloads();
    for (int64_t e = begin; e < end; ++e) {
      const Detail& detail = details_[payloads[e]];
      payloads[e] = detail.bag;
      static_cast<T*>(extras_.data())[e] = static_cast<T>(detail.*member);
    }
  };
  if (whole_.combine == Combine::kArgMaxSum) return unpack(int32_t{}, &Detail::position);
  if (whole_.combine != Combine::kWeightedSum) return;
  grad().dtype == Dtype::kFloat64 ? unpack(double{}, &Detail::weight)
                                  : unpack(float{}, &Detail::weight);
}

Transpose::Range::Range(const Groups& groups, const Matrix& grad)
    : plan(groups.offsets, groups.count, row_bytes(grad)), countdown(plan) {
  if (plan.pieces == 0) return;
  piece_sums = scratch_matrix(buffer, grad.dtype, plan.pieces, grad.dim);
  counting.resize(plan.pieces + kLookahead);
  std::iota(counting.begin(), counting.end(), 0);
  for (const LongSegment& group : plan.long_segments) piece_offsets.push_back(group.first_piece);
  piece_offsets.push_back(plan.pieces);
}

void Transpose::plan() {
  ranges_.reserve(grouping_->ranges().size());
  for (const Groups& groups : grouping_->ranges()) {
    Range& range = ranges_.emplace_back(groups, grad());
    range.first_task = std::exchange(counts_.tasks, counts_.tasks + range.plan.tasks.size());
    range.first_group = std::exchange(counts_.rows, counts_.rows + groups.count);
  }
}

void Transpose::group(Stages& stages, const std::vector<Transpose*>& all) {
  // A table gets as many ranges as its share of the work is worth threads.
  int64_t work = 1, keys = 0;
  for (const Transpose* x : all) {
    work += x->work();
    keys = std::max(keys, Grouping::scratch_keys(x->size_));
  }
  const auto threads_for = [work, threads = stages.threads()](const Transpose& x) {
    return static_cast<int>(
        std::min(threads * (x.work() / static_cast<double>(work)) + 1, 1. * threads));
  };
  stages.add(
      all,
      [=](Transpose& x) {
        const int64_t blocks = x.open_deal(threads_for(x));
        return blocks + std::ssize(x.copies_);
      },
      [](Transpose& x, int64_t task, int) {
        const int64_t block = task - std::ssize(x.copies_);
        block < 0 ? x.copy(x.copies_[task]) : x.grouping_->deal(block);
      });
  // Each thread sorts in the same place every time, which so stays in its own cache.
  const auto scratch = std::make_shared<Array<Key>>(stages.threads() * keys);
  stages.add(
      all, [](Transpose& x) { return x.grouping_->open_sort(); },
      [=](Transpose& x, int64_t task, int thread) {
        const std::span<Key> own(scratch->data() + thread * keys, keys);
        const auto [begin, end] = x.grouping_->sort(task, own);
        x.unpack_details(begin, end);
      });
  stages.add(all, [](Transpose& x) { return x.plan(), 0; }, [](Transpose&, int64_t, int) {});
}

std::optional<Span> Transpose::span(int64_t index, Reducer reduce) {
  const auto is_before = [&](const Range& range) { return range.first_task <= index; };
  const size_t r =
      std::partition_point(ranges_.begin(), ranges_.end(), is_before) - ranges_.begin() - 1;
  Range& range = ranges_[r];
  const Groups& groups = grouping_->ranges()[r];
  const Task& task = range.plan.tasks[index - range.first_task];
  Span span{range.first_group + task.first, groups.rows + task.first, groups.offsets + task.first,
            whole_};
  Reduction& sum = span.reduction;
  sum.segments.count = task.count;
  sum.segments.offsets = span.offsets;
  if (task.piece < 0) return span;

  const uint32_t piece[] = {static_cast<uint32_t>(task.begin), static_cast<uint32_t>(task.end)};
  sum.segments.offsets = piece;
  sum.out = slice_rows(range.piece_sums, task.piece, 1);
  reduce(sum);
  const LongSegment* group = range.countdown.finish(range.plan, task);
  if (!group) return std::nullopt;
  sum = {};
  sum.segments = {1, &range.piece_offsets[group - range.plan.long_segments.data()],
                  range.counting.data()};
  sum.table = range.piece_sums;
  return span;
}

void Transpose::write(int64_t task, const Output& out, Reducer reduce) {
  std::optional<Span> span = this->span(task, reduce);
  if (!span) return;
  Reduction& r = span->reduction;
  const int64_t count = r.segments.count;
  if (out.rows) {
    r.out = slice_rows(out.values, span->first, count);
    std::copy_n(span->rows, count, out.rows + span->first);
  } else {
    r.out = out.values;
    r.out_rows = span->rows;
  }
  double divisors[kPiece];
  if (out.by_frequency) {
    for (int64_t g = 0; g < count; ++g) divisors[g] = span->offsets[g + 1] - span->offsets[g];
    r.divisors = divisors;
  } else if (out.divisor != 1) {
    r.divisors = divisors;
    std::fill_n(divisors, count, out.divisor);
  }
  reduce(r);
}

void multiply(const std::vector<Entries*>& unread, const std::vector<Transpose*>& transposes,
              const std::function<Transpose::Output(size_t)>& outputs, Reducer reduce) {
  int64_t work = 0;
  for (const Transpose* x : transposes) work += x->work();
  Stages grouping(work);
  Entries::read(grouping, unread);
  Transpose::group(grouping, transposes);
  grouping.run();

  struct Job {
    Transpose& transpose;
    Transpose::Output out;
    int64_t bytes_to_clear;
  };
  std::vector<Job> jobs;
  for (size_t i = 0; i < transposes.size(); ++i) {
    const Transpose::Output out = outputs(i);
    const bool has_gaps = !out.rows && out.values.rows > transposes[i]->counts().rows;
    jobs.push_back({*transposes[i], out, has_gaps ? out.values.rows * row_bytes(out.values) : 0});
    work += jobs.back().bytes_to_clear / 4;
  }
  Stages summing(work);
  summing.add(
      pointers_to(jobs), [](Job& x) { return (x.bytes_to_clear + kZeroBytes - 1) / kZeroBytes; },
      [](Job& x, int64_t task, int) {
        const int64_t first = task * kZeroBytes;
        std::memset(static_cast<char*>(x.out.values.data) + first, 0,
                    std::min(kZeroBytes, x.bytes_to_clear - first));
      });
  summing.add(
      pointers_to(jobs), [](Job& x) { return x.transpose.counts().tasks; },
      [=](Job& x, int64_t task, int) { x.transpose.write(task, x.out, reduce); });
  summing.run();
}

void fill_zeros(void* data, int64_t bytes) {
  for_each_block(bytes, kZeroBytes, [&](int64_t first, int64_t count) {
    std::memset(static_cast<char*>(data) + first, 0, count);
  });
}

}  // namespace fp
