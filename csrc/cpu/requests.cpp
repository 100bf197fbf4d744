#include "cpu/requests.h"

#include <algorithm>
#include <bit>

#include "cpu/errors.h"

namespace fp {
namespace {

constexpr int64_t kWordBytes = sizeof(int64_t);
// A smaller saving is lost in a collective's latency, and rows give the unsharded table's bits.
constexpr int64_t kLeastSaving = 16 << 10;
constexpr int kBatch = 8;

}  // namespace

Requests::Requests(const Table& table, uint32_t ranks, std::span<const Bags> features)
    : table_(table), ranks_(ranks), features_(features), partials_(features.size()) {
  require(table.rows <= kMaxRows && !(table.may_sum && table.rows < 0), "bad table");
  int64_t bags = 0;
  for (const Bags& x : features) {
    starts_.push_back(starts_.back() + x.ids().size);
    require(starts_.back() <= kMaxIds, "too many ids");
    table_.may_sum &= x.is_in_order();
    for (int64_t b = 0; b < x.count(); ++b) bags += x.length(b) > 0;
  }
  ids_ = Array<int64_t>(starts_.back());
  numbers_ = Array<uint32_t>(starts_.back());
  for (size_t f = 0; f < features.size(); ++f) {
    features[f].ids().is_64 ? read<int64_t>(features[f], starts_[f])
                            : read<int32_t>(features[f], starts_[f]);
  }

  // A request costs a word, a reply and the reply's gradient, and sums also send every id. There
  // are from 1 to `ranks` of them for each bag, which mostly settles it with one of the two counts.
  const int64_t spare = (kept_ * kWordBytes + kLeastSaving) / (kWordBytes + 2 * table.row_bytes);
  const bool has_all = number_ids(table_.may_sum ? std::min(bags * ranks + spare, kept_) : kept_);
  if (!has_all || (table_.may_sum && distinct_ > bags + spare)) {
    sums_ = size_sums() + spare < distinct_;
  }
  if (!sums_) size_rows();
}

template <class T>
void Requests::read(const Bags& bags, int64_t first) {
  const T* from = static_cast<const T*>(bags.ids().data);
  int64_t* ids = ids_.data() + first;
  uint32_t* numbers = numbers_.data() + first;
  const int64_t size = bags.ids().size, padding = table_.padding.value_or(0);
  const bool has_padding = table_.padding.has_value();
  uint64_t largest = 0;  // as unsigned, a negative id is the largest of all
  const auto copy = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t id = ids[i] = from[i];
      largest = std::max(largest, static_cast<uint64_t>(id));
      numbers[i] = -static_cast<uint32_t>(has_padding & (id == padding));
    }
  };
  if (bags.offsets()[bags.count()] == size) {
    copy(0, size);
  } else {  // lines that are cut short
    std::fill_n(ids, size, 0);
    std::fill_n(numbers, size, kLeftOut);
    for (int64_t b = 0; b < bags.count(); ++b) copy(bags.start(b), bags.start(b) + bags.length(b));
  }
  const bool has_ids = bags.offsets()[bags.count()] > 0;
  if (has_ids && table_.rows >= 0 && largest >= static_cast<uint64_t>(table_.rows)) throw_bad_id();
  kept_ += std::count(numbers, numbers + size, 0);
}

// Numbers the distinct ids as they first appear. It gives up once there are more than `most`.
// Unlike Distinct, which branches on every new id, it takes a whole batch.
bool Requests::number_ids(int64_t most) {
  struct Slot {
    int64_t id;
    uint32_t number;  // one more, so that 0 is an empty slot
  };
  const int64_t size = starts_.back(), room = 2 * most + 2;
  const Array<Slot> buffer(room);
  Slot* slots = buffer.data();
  std::fill_n(slots, room, Slot{});
  uint32_t count = 0;
  for (int64_t first = 0; first < size && count <= most; first += 64) {
    const int64_t* ids = ids_.data() + first;
    uint32_t *numbers = numbers_.data() + first, homes[64];
    const int64_t batch = std::min<int64_t>(64, size - first);
    for (int64_t i = 0; i < batch; ++i) {
      __builtin_prefetch(&slots[homes[i] = scale_to(mix64(ids[i]) >> 32, room)]);
    }
    for (int64_t i = 0; i < batch && count <= most; ++i) {
      if (numbers[i] == kLeftOut) continue;
      // Only a collision branches: whether an id is new cannot be predicted.
      const int64_t id = ids[i];
      int64_t at = homes[i];
      while ((slots[at].id ^ id) & -int64_t{slots[at].number != 0})
        at = at + 1 == room ? 0 : at + 1;
      const uint32_t is_new = slots[at].number == 0;
      count += is_new;
      const uint32_t number = slots[at].number | (count & -is_new);
      slots[at] = {id, number};
      numbers[i] = number - 1;
    }
  }
  return (distinct_ = count) <= most;
}

void Requests::size_rows() {
  // One further on, so that those left out have a place too.
  words_ = Array<int64_t>(distinct_ + 1);
  owners_ = Array<uint32_t>(distinct_ + 1);
  for (int64_t i = 0; i < starts_.back(); ++i) words_[numbers_[i] + 1] = ids_[i];
  for (int64_t i = 1; i <= distinct_; ++i) {
    const auto row = static_cast<uint32_t>(words_[i]), ranks = ranks_;
    owners_[i] = table_.rows < 0 ? owner_of_raw(words_[i], ranks) : row % ranks;
    if (table_.rows >= 0) words_[i] = row / ranks;
  }
  sizes_.assign(ranks_, {});
  for (int64_t i = 1; i <= distinct_; ++i) ++sizes_[owners_[i]].requests;
  for (Size& own : sizes_) own.words = own.requests * (1 + table_.counts_repeats);
}

// Returns the number of requests.
int64_t Requests::size_sums() {
  const uint32_t ranks = ranks_;
  uint32_t* owners = (owners_ = Array<uint32_t>(starts_.back())).data();
  int64_t* rows = (words_ = Array<int64_t>(starts_.back())).data();
  for (int64_t i = 0, size = starts_.back(); i < size; ++i) {
    const auto id = static_cast<uint32_t>(ids_[i]), row = id / ranks;
    owners[i] = numbers_[i] == kLeftOut ? ranks : id - row * ranks;
    rows[i] = row;
  }
  sizes_.assign(ranks, {});
  std::vector<uint32_t> lengths(ranks + 1);
  int64_t requests = 0;
  for (size_t f = 0; f < features_.size(); ++f) {
    const Bags& bags = features_[f];
    for (uint32_t bag = 0; bag < bags.count(); ++bag) {
      uint64_t seen = 0;  // its owners, modulo 64
      for (uint32_t owner : std::span(owners + starts_[f] + bags.start(bag), bags.length(bag))) {
        ++lengths[owner];
        seen |= uint64_t{1} << owner % 64;
      }
      for (; seen; seen &= seen - 1) {
        for (uint32_t owner = std::countr_zero(seen); owner < ranks; owner += 64) {
          if (const uint32_t length = std::exchange(lengths[owner], 0)) {
            partials_[f].push_back({bag, owner, length});
            sizes_[owner].requests += 1;
            sizes_[owner].words += 1 + length;
          }
        }
      }
    }
    requests += partials_[f].size();
  }
  return requests;
}

std::vector<int32_t> Requests::first_requests() const {
  std::vector<int32_t> firsts{0};
  for (const Size& own : sizes_) firsts.push_back(firsts.back() + own.requests);
  return firsts;
}

void Requests::write(std::vector<int64_t*> shares, std::span<const Output> outputs) const {
  sums_ ? write_sums(shares, outputs) : write_rows(shares, outputs);
}

void Requests::write_rows(std::vector<int64_t*>& shares, std::span<const Output> outputs) const {
  std::vector<int32_t> next = first_requests();
  std::vector<uint32_t> repeats(table_.counts_repeats ? distinct_ + 1 : 0);
  for (int64_t i = 0; table_.counts_repeats && i < starts_.back(); ++i) ++repeats[numbers_[i] + 1];
  const Array<int32_t> request_of(distinct_ + 1);
  request_of[0] = next.back();
  for (int64_t i = 1; i <= distinct_; ++i) {
    const uint32_t owner = owners_[i];
    int64_t* word = shares[owner]++;
    if (table_.counts_repeats) {
      *word = repeats[i];
      word += sizes_[owner].requests;
    }
    *word = words_[i];
    request_of[i] = next[owner]++;
  }
  for (size_t f = 0; f < features_.size(); ++f) {
    std::transform(numbers_.data() + starts_[f], numbers_.data() + starts_[f + 1],
                   outputs[f].requests, [&](uint32_t number) { return request_of[number + 1]; });
  }
}

void Requests::write_sums(std::vector<int64_t*>& shares, std::span<const Output> outputs) const {
  std::vector<int32_t> next = first_requests();
  for (size_t f = 0; f < features_.size(); ++f) {
    const std::vector<Partial>& partials = partials_[f];
    const Output& out = outputs[f];
    int32_t entry = out.offsets[0] = 0;
    for (int64_t bag = 0; bag < features_[f].count(); ++bag) {
      int32_t length = 0;
      for (; entry < std::ssize(partials) && partials[entry].bag == bag; ++entry) {
        const Partial& x = partials[entry];
        out.requests[entry] = next[x.owner]++;
        length += static_cast<int32_t>(*shares[x.owner]++ = x.length);
      }
      std::fill(out.lengths + out.offsets[bag], out.lengths + entry, length);
      out.offsets[bag + 1] = entry;
    }
  }
  // The ids follow the lengths. A few are read before any is written, as in group.cpp.
  const int64_t size = starts_.back();
  const Array<int64_t> left_out(size - kept_);
  shares.push_back(left_out.data());
  for (int64_t first = 0; first < size; first += kBatch) {
    const int64_t batch = std::min<int64_t>(kBatch, size - first);
    uint32_t owners[kBatch];
    int64_t rows[kBatch], *places[kBatch];
    for (int j = 0; j < batch; ++j) owners[j] = owners_[first + j], rows[j] = words_[first + j];
    for (int j = 0; j < batch; ++j) places[j] = shares[owners[j]]++;
    for (int j = 0; j < batch; ++j) *places[j] = rows[j];
  }
}

}  // namespace fp
