#include "cpu/id_map.h"

#include <string>

#include "cpu/distinct.h"
#include "cpu/errors.h"
#include "cpu/isa.h"
#include "cpu/threads.h"
#include "cpu/types.h"

namespace fp {
namespace {

constexpr int64_t kBlock = 4096;  // ids in a task
constexpr int64_t kAhead = 48;    // of a prefetch
constexpr int64_t kFar = 192;     // of one among ids, most of which are in the cache
constexpr int64_t kClaimed = -1;  // in place of the insertions
constexpr char kOvertaken[] =
    "a hashed table was changed by another process or a signal handler during this call";

uint32_t term(int64_t id, int64_t row) { return mix64(mix64(row + 1) ^ id); }

}  // namespace

uint32_t checksum_of(const int64_t* ids, const int64_t* recency, int64_t rows) {
  uint32_t sum = 0;
  for (int64_t row = 0; row < rows; ++row) sum += recency[row] == -1 ? 0 : term(ids[row], row);
  return sum;
}

IdMap::IdMap(int64_t capacity, const Buffers& buffers, const IdMap* old, int64_t clock)
    : capacity_(capacity),
      slots_(capacity),
      ids_(capacity + 1, Lasting{}),
      births_(capacity, Lasting{}) {
  require(!old || old->capacity_ == capacity_, "the capacities differ");
  std::copy_n(buffers.ids, capacity_, ids_.data());
  ids_[capacity_] = 0;  // of absent ids, so that reading it needs no branch
  for (uint32_t row = 0; row < capacity_; ++row) {
    const bool has_id = buffers.recency[row] != -1;
    const bool is_same =
        old && old->is_taken(row) == has_id && (!has_id || old->ids_[row] == ids_[row]);
    births_[row] = (is_same ? old->birth(row) : clock) | kTaken * has_id;
    if (!has_id) continue;
    if (capacity_ - row > kAhead) slots_.prefetch(mix64(ids_[row + kAhead]));
    require(probe(ids_[row]) == capacity_, "an id has two rows");
    slots_.insert(mix64(ids_[row]), row);
    checksum_ += term(ids_[row], row);
    for (; extent_ < row; ++extent_) free_.push_back(extent_);  // in order, and so a heap
    ++extent_;
  }
  last_change_ = clock;
  take_order(buffers);
}

bool IdMap::adopt(const Buffers& buffers) {
  for (uint32_t row = 0; row < capacity_; ++row) {
    const bool has_id = buffers.recency[row] != -1;
    if (has_id != is_taken(row) || (has_id && buffers.ids[row] != ids_[row])) return false;
  }
  take_order(buffers);
  return true;
}

void IdMap::take_order(const Buffers& buffers) {
  const auto [hits, insertions, batches, checksum] = *buffers.counts;
  require(checksum == checksum_, "its ids fail their checksum");
  constexpr int64_t kMost = int64_t{1} << 62;
  require(hits >= 0 && hits < kMost && insertions >= size() && insertions < kMost &&
              batches < INT32_MAX,
          "a count is out of range");
  const auto [least, most] = std::minmax_element(buffers.recency, buffers.recency + capacity_);
  require(*least >= -1 && *most >> 32 <= int64_t{batches},
          "the recency is not an order of the rows");
  insertions_ = insertions, next_stamp_ = *most + 1, ++plan_.number;
  oldest_.forget();
}

bool IdMap::is_current(const Buffers::Counts& counts) const {
  return __atomic_load_n(&counts.insertions, __ATOMIC_ACQUIRE) == insertions_ &&
         counts.checksum == checksum_;
}

uint32_t IdMap::probe(int64_t id) const {
  return slots_.find(mix64(id), [&](uint32_t row) { return ids_[row] == id; });
}

// A lookup has two cache misses, the bucket and then the id, and each is begun long before its use.
// The first pass only confirms a guess, which for most ids is right.
IdMap::Summary IdMap::find_block(Ids ids, int64_t first, Padding padding, int32_t* rows) const {
  const auto count = static_cast<int64_t>(ids.size()), gap = std::min(kFar, count / 2);
  const int64_t* owners = ids_.data();
  const uint32_t capacity = capacity_;
  const Slots::Bucket* buckets = slots_.buckets();
  uint32_t homes[kBlock], tags[kBlock];
  uint8_t is_open[kBlock];
  const uint64_t fingerprint =
      active_kernels().hash({ids.data(), count, first, slots_.count(), homes, tags});
  const auto fetch = [&](int64_t i) { fetch_ahead(buckets + homes[i]); };
  const auto guess = [&](int64_t i) {
    fetch_ahead(owners + (rows[i] = buckets[homes[i]].guess(tags[i])));
  };
  const auto verify = [&](int64_t i) {
    is_open[i] = (owners[rows[i]] != ids[i]) | (uint32_t(rows[i]) == capacity);
  };
  for (int64_t i = 0; i < gap; ++i) fetch(i);
  for (int64_t i = 0; i < gap; ++i) fetch(i + gap), guess(i);
  for (int64_t i = 2 * gap; i < count; ++i) fetch(i), guess(i - gap), verify(i - 2 * gap);
  for (int64_t i = count - gap; i < count; ++i) guess(i);
  for (int64_t i = count - 2 * gap; i < count; ++i) verify(i);

  // Most of the others are absent. The rest are probably in the next bucket.
  uint16_t open[kBlock];
  int64_t left = 0;
  const auto sift = [&](int64_t i) {
    rows[open[left] = i] = static_cast<int32_t>(capacity);
    left += buckets[homes[i]].may_hide_more(tags[i]);
  };
  for_each_where(count, [&](int64_t i) { return is_open[i]; }, sift);
  const std::span rest(open, left);
  for (const int i : rest) fetch_ahead(buckets + homes[i] + 1);
  for (const int i : rest) fetch_ahead(owners + buckets[homes[i] + 1].guess(tags[i]));
  for (const int i : rest) rows[i] = static_cast<int32_t>(probe(ids[i]));

  int64_t padded = 0;
  for (int64_t i = 0; padding && i < count; ++i) {
    padded += ids[i] == *padding;
    rows[i] = ids[i] == *padding ? static_cast<int32_t>(capacity) : rows[i];
  }
  int32_t absent = 0;
  for (int64_t i = 0; i < count; ++i) absent += static_cast<uint32_t>(rows[i]) == capacity;
  return {absent, padded, fingerprint};
}

IdMap::Summary IdMap::find(Ids ids, Padding padding, int32_t* rows) const {
  std::atomic<int64_t> absent = 0, padded = 0;
  std::atomic<uint64_t> fingerprint = 0;
  for_each_block(ids.size(), kBlock, [&](int64_t first, int64_t count) {
    const Summary part = find_block(ids.subspan(first, count), first, padding, rows + first);
    absent += part.absent;
    padded += part.padded;
    fingerprint += part.fingerprint;
  });
  return {absent, padded, fingerprint};
}

// Keeps a row from eviction, and says whether that is new. Absent ids share the last bit.
bool IdMap::hold(uint32_t row) {
  const uint64_t word = held_[row / 64], bit = uint64_t{1} << row % 64;
  held_[row / 64] = word | bit;
  return !(word & bit) & (row != capacity_);
}

const IdMap::Plan& IdMap::plan(const Buffers& buffers, const Request& request, Summary& summary,
                               int32_t* rows, int64_t clock) {
  const auto& [kind, ids, gone, padding, threshold] = request;
  const int64_t count = ids.size();
  const int64_t batch = std::max<int64_t>(buffers.counts->batches + (kind == Kind::kBatch), 1);
  require(batch < INT32_MAX && clock < INT32_MAX, "the clock has run out");
  const int64_t first_stamp = std::max(batch << 32, kind == Kind::kBatch ? 0 : next_stamp_);
  require((first_stamp + 2 * count) >> 32 == batch, "the clock has run out");
  require(threshold == 1 || !buffers.candidates.is_empty(), "there is no room for candidates");
  Plan& p = plan_;
  ++p.number;  // so that it cannot be applied if this throws
  p.freed.clear(), p.taken.clear(), p.owners.clear(), p.candidates.clear();
  p.kind = kind, p.first_stamp = first_stamp, p.reused = p.evicted = 0;
  p.positions = kind == Kind::kFill ? 0 : count;
  p.hits = kind == Kind::kBatch ? count - summary.absent : 0;
  if (kind != Kind::kEdit && summary.absent == summary.padded) return p;

  held_.resize(capacity_ / 64 + 1);
  make_room(p.freed, gone.size());
  struct Releaser {
    ~Releaser() {
      const bool is_many = rows.size() > held.size() / 8;
      if (is_many) std::fill(held.begin(), held.end(), 0);
      for (const int32_t row : rows.first(is_many ? 0 : rows.size())) held[row / 64] = 0;
      for (const int64_t row : freed) held[row / 64] = 0;
    }
    std::vector<uint64_t>& held;
    std::span<const int32_t> rows;
    const std::vector<int64_t>& freed;
  } releaser{held_, {rows, ids.size()}, p.freed};
  const Array<int32_t> leaving(gone.size());
  find(gone, {}, leaving.data());
  for (const uint32_t row : std::span(leaving.data(), gone.size())) {
    if (hold(row)) p.freed.push_back(row);
  }
  std::sort(p.freed.begin(), p.freed.end());

  // An id that is removed and given again is a new one.
  for (int64_t i = 0; kind == Kind::kEdit && i < count; ++i) {
    if (!hold(rows[i])) rows[i] = capacity_;
  }
  const Array<uint32_t> missing(count), numbers(count);
  Distinct fresh(kind == Kind::kEdit ? count : summary.absent);
  int64_t misses = 0;
  const int threads = count > kBlock ? std::min(thread_count(), 2) : 1;
  // Clang before 16 cannot capture a structured binding by its own name.
  on_threads(threads, [&, &ids = ids, &padding = padding](int thread) {
    if (thread == threads - 1) {
      uint64_t* const held = held_.data();  // `hold` would read the members again for each id
      for (const uint32_t row : std::span(rows, count)) held[row / 64] |= uint64_t{1} << row % 64;
    }
    if (thread > 0) return;
    const auto is_absent = [rows, none = capacity_](int64_t i) {
      return uint32_t(rows[i]) == none;
    };
    for_each_where(count, is_absent, [&](int64_t i) { missing[misses++] = i; });
    for (int64_t i = 0; i < misses; ++i) {
      if (i + kAhead < misses) fetch_ahead(&ids[missing[i + kAhead]]);
      numbers[i] = padding == ids[missing[i]] ? UINT32_MAX : fresh.add(ids[missing[i]]);
    }
  });
  if (p.positions > capacity_) {
    hold(capacity_);
    size_t distinct = fresh.ids.size() - p.freed.size() - 1;
    for (const uint64_t word : held_) distinct += std::popcount(word);
    if (distinct > capacity_) {
      throw ValueError("the batch has " + std::to_string(distinct) + " distinct ids, more than " +
                       "the table's capacity of " + std::to_string(capacity_));
    }
  }

  const Candidates& candidates = buffers.candidates;
  const size_t room = kind == Kind::kFill ? capacity_ - size() : capacity_;
  std::vector<uint32_t> ranks(fresh.ids.size(), UINT32_MAX);  // among the admitted
  make_room(p.owners, ranks.size());
  if (threshold > 1) make_room(p.candidates, ranks.size() + gone.size());
  for (size_t i = 0; threshold > 1 && i < gone.size(); ++i) {
    candidates.add(gone[i], threshold, threshold, &p.candidates);
  }
  for (size_t i = 0; i < ranks.size() && p.owners.size() < room; ++i) {
    if (threshold > 1) {
      if (i + kAhead < ranks.size()) candidates.prefetch(fresh.ids[i + kAhead]);
      const int64_t seen = kind == Kind::kEdit ? threshold : fresh.counts[i];
      if (!candidates.add(fresh.ids[i], seen, threshold, &p.candidates)) continue;
    }
    ranks[i] = p.owners.size();
    p.owners.push_back(fresh.ids[i]);
  }
  candidates.exchange(p.candidates);
  choose_rows(buffers);
  make_room(free_, p.freed.size());
  if (departures_since_ >= 0) make_room(departures_, p.freed.size() + ids.size());

  summary.absent = misses;
  for (int64_t i = 0; i < misses; ++i) {
    if (numbers[i] == UINT32_MAX || ranks[numbers[i]] == UINT32_MAX) continue;
    rows[missing[i]] = static_cast<int32_t>(p.taken[ranks[numbers[i]]]);
    --summary.absent;
  }
  return p;
}

// The lowest free rows, and then the oldest that are not held.
void IdMap::choose_rows(const Buffers& buffers) {
  Plan& p = plan_;
  const size_t count = p.owners.size();
  make_room(p.taken, count);
  auto end = free_.end();
  for (auto freed = p.freed.begin(); p.taken.size() < count; ++p.reused) {
    if (end != free_.begin() && (freed == p.freed.end() || free_[0] < *freed)) {
      std::pop_heap(free_.begin(), end--, std::greater());
      p.taken.push_back(*end);
    } else if (freed != p.freed.end()) {
      p.taken.push_back(*freed++);
    } else {
      break;
    }
  }
  while (end != free_.end()) std::push_heap(free_.begin(), ++end, std::greater());
  for (uint32_t row = extent_; row < capacity_ && p.taken.size() < count; ++row) {
    p.taken.push_back(row);
  }
  const size_t free = p.taken.size();
  const auto take = [&](uint32_t row) {
    if (!(held_[row / 64] >> row % 64 & 1)) p.taken.push_back(row);
    return p.taken.size() < count;
  };
  for (int attempt = 0; free < count; ++attempt) {
    p.taken.resize(free);
    if (oldest_.walk(buffers.recency, extent_, attempt, take)) break;
  }
  p.evicted = count - free;
  // Only a write that nothing has seen can part the stamps from the map.
  const auto is_its = [&](int64_t row) { return free_.empty() || is_taken(row); };
  require(p.taken.size() == count && std::all_of(p.taken.begin() + free, p.taken.end(), is_its),
          "the recency is not an order of the rows");
}

void IdMap::claim(const Buffers& buffers, int64_t number) {
  int64_t expected = insertions_;
  if (number != plan_.number || !is_current(*buffers.counts) ||
      !__atomic_compare_exchange_n(&buffers.counts->insertions, &expected, kClaimed, false,
                                   __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
    throw std::runtime_error(kOvertaken);
  }
  claimed_ = number;
}

void IdMap::apply(const Buffers& buffers, int64_t number, std::span<const int32_t> rows,
                  int64_t clock) {
  Plan& p = plan_;
  const bool is_claimed = claimed_ == number;
  const bool moves_ids = !p.taken.empty() || !p.freed.empty() || p.kind == Kind::kEdit;
  if (number != p.number || (!is_claimed && (moves_ids || !is_current(*buffers.counts)))) {
    throw std::runtime_error(kOvertaken);
  }
  ++p.number;
  rows = rows.first(std::min<size_t>(rows.size(), p.positions));
  if (p.kind == Kind::kEdit) {
    for (const uint32_t row : rows) {
      if (row < capacity_ && is_taken(row)) depart(row, clock | kTaken);
    }
  }
  if (moves_ids) last_change_ = clock;
  // The two touch different memory. Dealing them out must not allocate.
  const int threads = std::ssize(rows) > kBlock && moves_ids ? std::min(thread_count(), 2) : 1;
  on_threads(threads, [&](int thread) {
    if (thread == 0) stamp(buffers, rows);
    if (thread == threads - 1) move_ids(buffers, clock);
  });
  buffers.candidates.exchange(p.candidates);
  buffers.counts->hits += static_cast<uint64_t>(p.hits);  // a loaded count may be any number
  buffers.counts->batches = p.first_stamp >> 32;
  if (!is_claimed) return;
  buffers.counts->checksum = checksum_;
  __atomic_store_n(&buffers.counts->insertions, insertions_, __ATOMIC_RELEASE);
}

// Stamps each row with its id's first place in the batch, and those of new ids after all of them.
void IdMap::stamp(const Buffers& buffers, std::span<const int32_t> rows) {
  const Plan& p = plan_;
  int64_t *const stamps = buffers.recency, next = p.first_stamp, unused;
  for (const int64_t row : p.freed) stamps[row] = -1;
  const uint32_t capacity = capacity_;
  for (int64_t i = std::ssize(rows); i-- > 0;) {
    fetch_ahead(stamps + static_cast<uint32_t>(rows[std::max<int64_t>(i - kFar, 0)]));
    const auto row = static_cast<uint32_t>(rows[i]);
    *(row < capacity ? stamps + row : &unused) = next + i;
  }
  // The next stamp follows the last that is in use, as it would after a load.
  int64_t last = std::ssize(rows);
  const auto is_first = [&](int64_t i) {
    return static_cast<uint32_t>(rows[i]) < capacity && stamps[rows[i]] == next + i;
  };
  while (last > 0 && !is_first(last - 1)) --last;
  next += last;
  for (const int64_t row : p.taken) stamps[row] = next++;
  next_stamp_ = next;
}

void IdMap::move_ids(const Buffers& buffers, uint32_t clock) {
  const Plan& p = plan_;
  const auto erase = [&](uint32_t row) {
    slots_.erase(mix64(ids_[row]), row);
    checksum_ -= term(ids_[row], row);
    depart(row, clock);
  };
  for (const int64_t row : p.freed) {
    erase(row);
    buffers.ids[row] = 0;
    free_.push_back(row);
    std::push_heap(free_.begin(), free_.end(), std::greater());
  }
  for (int64_t i = 0; i < p.reused; ++i) {
    std::pop_heap(free_.begin(), free_.end(), std::greater());
    free_.pop_back();
  }
  const size_t count = p.taken.size();
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) {
      const int64_t later = p.taken[i + kAhead], soon = p.taken[i + kAhead / 2];
      fetch_ahead(&ids_[later]);
      fetch_ahead(&births_[later]);
      fetch_ahead(&buffers.ids[later]);
      slots_.prefetch(mix64(p.owners[i + kAhead / 2]));
      slots_.prefetch(mix64(ids_[soon]));
    }
    const int64_t row = p.taken[i], id = p.owners[i];
    if (is_taken(row)) erase(row);
    slots_.insert(mix64(id), row);
    checksum_ += term(buffers.ids[row] = ids_[row] = id, row);
    births_[row] = clock | kTaken;
  }
  extent_ += count - p.reused - p.evicted;
  insertions_ += count;
}

// Each row is listed once at most, so the list is bounded however long nobody reads it.
void IdMap::depart(uint32_t row, uint32_t new_birth) {
  if (birth(row) <= departures_since_) departures_.push_back(ids_[row]);
  births_[row] = new_birth;
}

std::vector<int64_t> IdMap::older_than(const Buffers& buffers, int64_t batches) {
  std::vector<int64_t> rows;
  const auto take = [&](uint32_t row) {
    const bool is_old = buffers.counts->batches - (buffers.recency[row] >> 32) >= batches;
    if (is_old) rows.push_back(row);
    return is_old;
  };
  for (int i = 0; size() && !oldest_.walk(buffers.recency, extent_, i, take); ++i) rows.clear();
  return rows;
}

}  // namespace fp
