// Runs the grouping's tasks one by one, as if for many threads, and weighs the largest.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <random>

#include "cpu/group.h"

namespace {

using namespace fp;

constexpr uint32_t kRows = 4'000'000;
constexpr int64_t kKeys = 1 << 18, kSlab = 2048;

bool is_even_and_right(const std::vector<Key>& keys, const std::vector<Key>& sorted, int threads) {
  std::vector<Slab> slabs;
  for (int64_t i = 0; i < kKeys; i += kSlab) slabs.push_back({&keys[i], kSlab});
  Grouping grouping(slabs, kRows, false, threads);
  const int64_t blocks = grouping.open_deal();
  for (int64_t b = blocks; b--;) grouping.deal(b);
  int64_t largest = 0;
  for (int64_t task = grouping.open_sort(); task--;) {
    const auto [begin, end] = grouping.sort(task, {});
    largest = std::max(largest, end - begin);
  }

  std::vector<Key> found;
  for (const Groups& groups : grouping.ranges()) {
    for (int64_t g = 0; g < groups.count; ++g) {
      for (uint32_t e = groups.offsets[g]; e < groups.offsets[g + 1]; ++e) {
        found.push_back(make_key(groups.rows[g], grouping.payloads()[e]));
      }
    }
  }
  const double shares = 1. * largest * threads / kKeys;
  std::printf("  %d threads: %d blocks, and the largest sort is %.2f shares\n", threads,
              static_cast<int>(blocks), shares);
  return found == sorted && blocks == threads && shares < 2.5;
}

}  // namespace

int main() {
  std::mt19937 random;
  const auto zipf = [&] { return static_cast<uint32_t>(std::pow(kRows, random() / 0x1p32)) - 1; };
  const std::pair<const char*, std::function<uint32_t(uint32_t)>> kinds[] = {
      {"uniform", [&](uint32_t) { return random() % kRows; }},
      {"sorted", [&](uint32_t i) { return i; }},
      {"Zipf, not shuffled", [&](uint32_t) { return zipf(); }},
      {"one hot row", [&](uint32_t) { return random() % 5 ? 77 : random() % kRows; }},
      {"one slot of each bag is hot", [&](uint32_t i) { return i % 4 ? random() % kRows : 5; }},
      {"only the last row", [&](uint32_t) { return kRows - 1; }},
  };
  bool passes = true;
  for (const auto& [name, row] : kinds) {
    std::printf("%s\n", name);
    std::vector<Key> keys;
    for (uint32_t i = 0; i < kKeys; ++i) keys.push_back(make_key(row(i), i));
    std::vector<Key> sorted = keys;
    std::sort(sorted.begin(), sorted.end());
    for (int threads : {2, 7, 64}) passes &= is_even_and_right(keys, sorted, threads);
  }
  return !passes;
}
