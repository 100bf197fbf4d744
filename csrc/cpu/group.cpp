#include "cpu/group.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "cpu/kernels.h"

namespace fp {
namespace {

constexpr int kWidestDigit = 11;
constexpr int kBatch = 8;
constexpr int64_t kLeastRangeKeys = 1024;
constexpr int64_t kMostRangeKeys = int64_t{1} << 15;  // which still sort in the cache
constexpr int64_t kMostRanges = 256;                  // and twice as many with hot rows
constexpr int64_t kSamplesPerRange = 64;

// Calls f(keys, count) on a few keys at a time, which are copied first. When digits repeat, the
// processor stops letting loads pass earlier stores; batches keep several keys in flight even so.
template <class F>
void in_batches(std::span<const Slab> slabs, Key added, F f) {
  for (const Slab& slab : slabs) {
    const Key *keys = slab.keys, *end = keys + slab.count, shift = slab.shift + added;
    Key batch[kBatch];
    for (; end - keys >= kBatch; keys += kBatch) {
      for (int j = 0; j < kBatch; ++j) batch[j] = keys[j] + shift;
      f(batch, std::integral_constant<int, kBatch>());
    }
    for (; keys < end; ++keys) f(&(batch[0] = *keys + shift), std::integral_constant<int, 1>());
  }
}

// Moves each key to next[digit_of(key)], which then moves on.
template <class Digit>
void scatter(std::span<const Slab> from, Key added, Key* to, uint32_t* next, Digit digit_of) {
  in_batches(from, added, [=](const Key* keys, auto n) {
    uint32_t places[n];
    for (int j = 0; j < n; ++j) places[j] = next[digit_of(keys[j])]++;
    for (int j = 0; j < n; ++j) to[places[j]] = keys[j];
  });
}

// A stable radix sort of keys whose rows lie from `low` to `high`. They come out less `low`, in
// one of the two buffers.
Key* sort_keys(std::span<const Slab> slabs, int64_t count, int64_t low, int64_t high, Key* to,
               Key* other) {
  // Only the bits that a row can have are sorted, in digits no larger than the keys can fill.
  const int row_bits = std::bit_width(static_cast<uint64_t>(std::max<int64_t>(high - low - 1, 1)));
  const int widest = std::clamp<int>(std::bit_width(static_cast<uint64_t>(count)), 4, kWidestDigit);
  const int passes = (row_bits + widest - 1) / widest, bits = (row_bits + passes - 1) / passes;
  const uint32_t digits = 1u << bits, mask = digits - 1;

  Key added = -make_key(static_cast<uint32_t>(low), 0);
  Slab sorted;
  uint32_t counts[2 << kWidestDigit];
  for (int pass = 0; pass < passes; ++pass) {
    const int shift = 32 + pass * bits;
    if (pass % 2 == 0) {  // one reading counts for two passes
      std::fill_n(counts, 2 * digits, 0);
      uint32_t *lower = counts, *upper = counts + digits;
      in_batches(slabs, added, [=](const Key* keys, auto n) {
        for (int j = 0; j < n; ++j) {
          ++lower[keys[j] >> shift & mask];
          ++upper[keys[j] >> shift >> bits & mask];
        }
      });
    }
    uint32_t* next = counts + pass % 2 * digits;
    std::exclusive_scan(next, next + digits, next, 0u);
    scatter(slabs, added, to, next, [=](Key key) { return key >> shift & mask; });
    sorted = {to, count};
    slabs = {&sorted, 1};
    added = 0;
    std::swap(to, other);
  }
  return other;
}

int64_t apply_erasures(Key* sorted, int64_t count) {
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Key key = sorted[i];
    if (payload_of(key) != kErase) {
      sorted[kept++] = key;
    } else {
      while (kept && row_of(sorted[kept - 1]) == row_of(key)) --kept;
    }
  }
  return kept;
}

void split_runs(const Key* keys, int64_t count, uint32_t low, uint32_t start, uint32_t* payloads,
                Groups& groups) {
  uint32_t *rows = groups.rows, *offsets = groups.offsets;
  uint32_t g = 0, at = start, previous = count ? ~row_of(keys[0]) : 0;
  const Slab all{keys, count};
  // Every key writes the next group's slot and only a new row moves on: no branch to mispredict.
  in_batches({&all, 1}, 0, [&](const Key* batch, auto n) {
    for (int j = 0; j < n; ++j, ++at) {
      const uint32_t row = row_of(batch[j]);
      payloads[at] = payload_of(batch[j]);
      rows[g] = row + low;
      offsets[g] = at;
      g += row != std::exchange(previous, row);
    }
  });
  offsets[g] = static_cast<uint32_t>(start + count);
  groups.count = g;
}

}  // namespace

Grouping::Grouping(std::vector<Slab> slabs, int64_t table_rows, bool has_erasures, int threads)
    : slabs_(std::move(slabs)), has_erasures_(has_erasures), bounds_{0, table_rows} {
  for (const Slab& slab : slabs_) total_ += slab.count;
  threads_ = static_cast<int>(std::clamp<int64_t>(total_ / kLeastRangeKeys, 1, threads));
  const int64_t rounds = (total_ + threads_ * kMostRangeKeys - 1) / (threads_ * kMostRangeKeys);
  if (threads_ * rounds > 1) choose_ranges(std::min(threads_ * rounds, kMostRanges));

  const int64_t ranges = bounds_.size() - 1;
  groups_.resize(ranges);
  // A range's groups start where its payloads do, with room for one more offset each.
  rows_ = Array<uint32_t>(total_ + ranges);
  offsets_ = Array<uint32_t>(total_ + ranges);
  payloads_ = Array<uint32_t>(total_ + kLookahead);
  std::fill_n(&payloads_[total_], kLookahead, 0);
}

void Grouping::choose_ranges(int64_t wanted) {
  const int64_t size = wanted * kSamplesPerRange, gap = total_ / size;
  std::vector<uint32_t> sample;
  int64_t before = 0;
  for (const Slab* slab = slabs_.data(); std::ssize(sample) < size;) {
    // Unevenly spaced, or bags of one length would show only one of their slots.
    const int64_t i = sample.size(), at = i * gap + (i * 0x9e3779b1 >> 8) % gap;
    for (; at >= before + slab->count; ++slab) before += slab->count;
    sample.push_back(row_of(slab->keys[at - before]));
  }
  std::sort(sample.begin(), sample.end());

  const int64_t table_rows = bounds_.back();
  bounds_ = {0};
  const auto cut = [&](int64_t row) {
    if (row > bounds_.back() && row < table_rows) bounds_.push_back(row);
  };
  for (int64_t r = 0; r < wanted; ++r) {
    const uint32_t* first = &sample[r * kSamplesPerRange];
    const bool is_hot = first[0] == first[kSamplesPerRange - 1];
    if (r > 0 || is_hot) cut(first[0]);
    if (is_hot) cut(int64_t{first[0]} + 1);
  }
  bounds_.push_back(table_rows);
}

int64_t Grouping::open_deal() {
  const size_t ranges = groups_.size();
  if (ranges == 1) return 0;
  search_.assign(std::bit_ceil(ranges), UINT32_MAX);
  for (size_t r = 0; r + 1 < ranges; ++r) search_[r] = static_cast<uint32_t>(bounds_[r + 1] - 1);
  int64_t start = 0;
  for (size_t s = 0; s < slabs_.size(); start += slabs_[s++].count) {
    if (start * threads_ < total_ * std::ssize(blocks_) || start == total_) continue;
    blocks_.push_back(s);
    block_starts_.push_back(start);
  }
  blocks_.push_back(slabs_.size());
  cuts_.resize(block_starts_.size());
  dealt_ = Array<Key>(total_);
  return cuts_.size();
}

// A binary search without branches, unrolled for its number of levels.
template <int kLevels>
void Grouping::deal_by(int64_t block) {
  if constexpr (2 * kMostRanges >= 1 << kLevels) {
    if (search_.size() > 1 << kLevels) return deal_by<kLevels + 1>(block);
  }
  const auto range_of = [search = search_.data()](Key key) {
    uint32_t r = 0;
    for (int level = kLevels; level--;) {
      r += uint32_t{row_of(key) > search[r + (1 << level) - 1]} << level;
    }
    return r;
  };
  const std::span<const Slab> own(&slabs_[blocks_[block]], blocks_[block + 1] - blocks_[block]);
  // Few ranges would make one long chain of increments, so each place in a batch has its own.
  uint32_t counts[kBatch][1 << kLevels] = {};
  in_batches(own, 0, [&](const Key* keys, auto n) {
    for (int j = 0; j < n; ++j) ++counts[j][range_of(keys[j])];
  });
  const int64_t ranges = groups_.size();
  uint32_t* cuts = (cuts_[block] = Array<uint32_t>(ranges + 1)).data();
  cuts[0] = static_cast<uint32_t>(block_starts_[block]);
  for (int64_t r = 0; r < ranges; ++r) {
    cuts[r + 1] = cuts[r];
    for (int j = 0; j < kBatch; ++j) cuts[r + 1] += counts[j][r];
  }
  std::copy_n(cuts, ranges, counts[0]);
  scatter(own, 0, dealt_.data(), counts[0], range_of);
}

void Grouping::deal(int64_t block) { deal_by<1>(block); }

Slab Grouping::dealt(int64_t block, int64_t range) const {
  const uint32_t* cut = &cuts_[block][range];
  return {dealt_.data() + cut[0], cut[1] - cut[0]};
}

int64_t Grouping::open_sort() {
  const int64_t ranges = groups_.size(), blocks = cuts_.size();
  for (int64_t r = 0, start = 0; r < ranges; ++r) {
    Groups& groups = groups_[r] = {0, &rows_[start + r], &offsets_[start + r]};
    const int64_t begin = start;
    const bool is_hot = blocks && bounds_[r + 1] - bounds_[r] == 1 && !has_erasures_;
    for (int64_t b = 0; b < blocks; start += dealt(b++, r).count) {
      if (is_hot) tasks_.push_back({r, b, start});
    }
    if (!is_hot) {
      tasks_.push_back({r, -1, begin});
    } else if (start > begin) {
      groups.count = 1;
      groups.rows[0] = static_cast<uint32_t>(bounds_[r]);
      groups.offsets[0] = static_cast<uint32_t>(begin);
      groups.offsets[1] = static_cast<uint32_t>(start);
    }
  }
  return tasks_.size();
}

int64_t Grouping::scratch_keys(int64_t total) {
  return 2 * std::min((total + 7) / 8 * 8, 2 * kMostRangeKeys);
}

std::pair<int64_t, int64_t> Grouping::sort(int64_t task, std::span<Key> scratch) {
  const auto [range, block, start] = tasks_[task];
  if (block >= 0) {
    const Slab slab = dealt(block, range);
    std::transform(slab.keys, slab.keys + slab.count, &payloads_[start], payload_of);
    return {start, start + slab.count};
  }
  std::vector<Slab> own;
  for (size_t b = 0; b < cuts_.size(); ++b) own.push_back(dealt(b, range));
  const std::vector<Slab>& slabs = cuts_.empty() ? slabs_ : own;
  int64_t count = 0;
  for (const Slab& slab : slabs) count += slab.count;

  const Array<Key> larger(2 * count > std::ssize(scratch) ? 2 * count : 0);
  Key* room = larger.data() ? larger.data() : scratch.data();
  const int64_t low = bounds_[range];
  Key* sorted = sort_keys(slabs, count, low, bounds_[range + 1], room, room + count);
  if (has_erasures_) count = apply_erasures(sorted, count);
  split_runs(sorted, count, static_cast<uint32_t>(low), static_cast<uint32_t>(start),
             payloads_.data(), groups_[range]);
  return {start, start + count};
}

}  // namespace fp
