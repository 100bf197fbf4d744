#include "cpu/group.h"

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace fp {
namespace {

constexpr int kWidestDigit = 11;
constexpr int kBatch = 8;
constexpr int64_t kKeysPerThread = 6144;

int bit_width(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

uint32_t row_of(Key key) { return static_cast<uint32_t>(key >> 32); }

// Calls f(keys, count) on a few keys at a time, which are copied first. When digits repeat, the
// processor stops letting loads pass earlier stores; batches keep several keys in flight even so.
template <class F>
void in_batches(const Key* keys, Part part, F f) {
  Key batch[kBatch];
  int64_t i = part.begin;
  for (; i + kBatch <= part.end; i += kBatch) {
    for (int j = 0; j < kBatch; ++j) batch[j] = keys[i + j];
    f(batch, std::integral_constant<int, kBatch>());
  }
  for (; i < part.end; ++i) f(keys + i, std::integral_constant<int, 1>());
}

// One stable pass of a radix sort. Threads share keys by position, so a hot row costs no more
// than any other.
void sort_digit(const Key* from, Key* to, const std::vector<Part>& parts, int shift, int bits) {
  const int threads = static_cast<int>(parts.size());
  const uint32_t digits = 1u << bits, mask = digits - 1;
  const Array<uint32_t> counts(int64_t{threads} * digits);
  on_threads(threads, [&](int t) {
    uint32_t* count = &counts[int64_t{t} * digits];
    std::fill_n(count, digits, 0);
    in_batches(from, parts[t], [=](const Key* keys, auto n) {
      for (int j = 0; j < n; ++j) ++count[keys[j] >> shift & mask];
    });
  });
  uint32_t start = 0;
  for (uint32_t digit = 0; digit < digits; ++digit) {
    for (int64_t t = 0; t < threads; ++t) start += std::exchange(counts[t * digits + digit], start);
  }
  on_threads(threads, [&](int t) {
    uint32_t* next = &counts[int64_t{t} * digits];
    in_batches(from, parts[t], [=](const Key* keys, auto n) {
      uint32_t places[n];
      for (int j = 0; j < n; ++j) places[j] = next[keys[j] >> shift & mask]++;
      for (int j = 0; j < n; ++j) to[places[j]] = keys[j];
    });
  });
}

Groups split_runs(const Key* keys, const std::vector<Part>& parts) {
  const int threads = static_cast<int>(parts.size());
  const int64_t total = parts.back().end;
  const auto row_before = [&](int64_t i) { return i ? row_of(keys[i - 1]) : ~row_of(keys[0]); };

  std::vector<int64_t> firsts(threads + 1);
  on_threads(threads, [&](int t) {
    const auto [begin, end] = parts[t];
    if (begin == end) return;
    uint32_t runs = row_of(keys[begin]) != row_before(begin);
    for (int64_t i = begin + 1; i < end; ++i) runs += row_of(keys[i]) != row_of(keys[i - 1]);
    firsts[t + 1] = runs;
  });
  for (int t = 0; t < threads; ++t) firsts[t + 1] += firsts[t];

  const int64_t count = firsts[threads];
  Groups groups{count, Array<uint32_t>(count), Array<uint32_t>(count + 1),
                Array<uint32_t>(total + kLookahead)};
  on_threads(threads, [&](int t) {
    auto [i, end] = parts[t];
    if (i == end) return;
    uint32_t *rows = groups.rows.data(), *offsets = groups.offsets.data();
    uint32_t* payloads = groups.payloads.data();
    uint32_t previous = row_before(i);
    // Every key writes the next group's slot and only a new row moves on: no branch to mispredict.
    for (int64_t g = firsts[t], last = firsts[t + 1]; g < last; ++i) {
      const Key key = keys[i];
      payloads[i] = static_cast<uint32_t>(key);
      rows[g] = row_of(key);
      offsets[g] = static_cast<uint32_t>(i);
      g += row_of(key) != previous;
      previous = row_of(key);
    }
    for (; i < end; ++i) payloads[i] = static_cast<uint32_t>(keys[i]);
  });
  groups.offsets[count] = static_cast<uint32_t>(total);
  std::fill_n(&groups.payloads[total], kLookahead, 0);
  return groups;
}

}  // namespace

int grouping_threads(int64_t keys) {
  return static_cast<int>(std::clamp<int64_t>(keys / kKeysPerThread, 1, thread_count()));
}

std::vector<Part> equal_parts(int64_t total, int count) {
  std::vector<Part> parts(count);
  for (int t = 0; t < count; ++t) parts[t] = {total * t / count, total * (t + 1) / count};
  return parts;
}

Groups group_by_row(Array<Key> keys, std::vector<Part> parts, int64_t table_rows) {
  int64_t total = 0;
  for (const Part& part : parts) total += part.end - part.begin;

  // Only the bits that a row can have are sorted, in digits no larger than the keys can fill.
  const int row_bits = table_rows > 2 ? bit_width(table_rows - 1) : 1;
  const int widest = std::clamp(bit_width(total), 4, kWidestDigit);
  const int passes = (row_bits + widest - 1) / widest;
  const int bits = (row_bits + passes - 1) / passes;

  Array<Key> other(total);
  for (int pass = 0; pass < passes; ++pass) {
    sort_digit(keys.data(), other.data(), parts, 32 + pass * bits, bits);
    std::swap(keys, other);
    if (pass == 0) parts = equal_parts(total, static_cast<int>(parts.size()));
  }
  return split_runs(keys.data(), parts);
}

}  // namespace fp
