#pragma once

#include <algorithm>
#include <vector>

#include "cpu/hash.h"
#include "cpu/memory.h"

namespace fp {

// Numbers the distinct ids of one batch in the order of their first appearance.
class Distinct {
 public:
  // `most` is below 2³¹.
  explicit Distinct(int64_t most) : size_(2 * most + 1), numbers_(size_) {
    std::fill_n(numbers_.data(), size_, kNone);
    ids.reserve(most);
    counts.reserve(most);
  }

  uint32_t add(int64_t id) {
    uint32_t at = home(id);
    while (numbers_[at] != kNone && ids[numbers_[at]] != id) at = at + 1 == size_ ? 0 : at + 1;
    if (numbers_[at] == kNone) {
      numbers_[at] = static_cast<uint32_t>(ids.size());
      ids.push_back(id);
      counts.push_back(0);
    }
    ++counts[numbers_[at]];
    return numbers_[at];
  }

  std::vector<int64_t> ids;
  std::vector<uint32_t> counts;

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  uint32_t home(int64_t id) const { return scale_to(mix64(id) >> 32, size_); }

  uint32_t size_;
  Array<uint32_t> numbers_;
};

}  // namespace fp
