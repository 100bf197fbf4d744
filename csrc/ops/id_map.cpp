// Id maps as operators. Python holds a number for each, so no call can reach a freed or forged one.
#include "cpu/id_map.h"

#include <pthread.h>

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "ops/tensors.h"

namespace fp {
namespace {

struct Guarded {
  Guarded(int64_t capacity, int64_t threshold) : map(capacity, threshold) {}
  IdMap map;
  std::shared_mutex mutex;
};

struct Registry {
  static Registry& get() {
    static Registry* const registry = [] {
      cached_bytes();  // so that a fork locks the cache after the maps, whose users may need it
      pthread_atfork([] { get().each_lock(true, [](auto& lock) { lock.lock(); }); },
                     [] { get().each_lock(false, [](auto& lock) { lock.unlock(); }); },
                     [] { get().each_lock(false, [](auto& lock) { std::construct_at(&lock); }); });
      return new Registry;
    }();
    return *registry;
  }

  // A fork waits for every map, so that the child finds none locked or half changed.
  template <class F>
  void each_lock(bool is_before, const F& f) {
    if (is_before) mutex.lock();
    for (const auto& entry : maps) f(entry.second->mutex);
    if (!is_before) mutex.unlock();
  }

  std::mutex mutex;
  std::unordered_map<int64_t, std::shared_ptr<Guarded>> maps;
  int64_t next = 0;
};

template <class Lock>
struct Access {
  explicit Access(int64_t handle) : guarded(find(handle)), lock(guarded->mutex) {}
  IdMap* operator->() const { return &guarded->map; }

  static std::shared_ptr<Guarded> find(int64_t handle) {
    Registry& registry = Registry::get();
    const std::lock_guard<std::mutex> held(registry.mutex);
    const auto found = registry.maps.find(handle);
    require(found != registry.maps.end(), "there is no such map");
    return found->second;
  }

  std::shared_ptr<Guarded> guarded;
  Lock lock;
};
using Reader = Access<std::shared_lock<std::shared_mutex>>;
using Writer = Access<std::unique_lock<std::shared_mutex>>;

// Called before a map is locked: replacing a tensor may need the GIL, which a fork holds.
IdMap::Ids longs(Tensor& tensor) {
  require(tensor.scalar_type() == ScalarType::Long, "expected int64");
  const View view = read_flat(tensor);
  return {static_cast<const int64_t*>(view.data), static_cast<size_t>(view.size())};
}

Tensor tensor_of(const std::vector<int64_t>& values) {
  Tensor tensor = empty({static_cast<int64_t>(values.size())}, ScalarType::Long);
  std::copy(values.begin(), values.end(), tensor.mutable_data_ptr<int64_t>());
  return tensor;
}

// With no ids, candidates or counts, an empty map.
int64_t create(int64_t capacity, int64_t threshold, Tensor ids, Tensor recency, Tensor candidates,
               int64_t hits, int64_t insertions, int64_t evictions) {
  auto guarded = std::make_shared<Guarded>(capacity, threshold);
  guarded->map.load(longs(ids), longs(recency), longs(candidates), {hits, insertions, evictions});
  Registry& registry = Registry::get();
  const std::lock_guard<std::mutex> held(registry.mutex);
  registry.maps[++registry.next] = std::move(guarded);
  return registry.next;
}

void destroy(int64_t handle) {
  Registry& registry = Registry::get();
  std::unique_lock<std::mutex> held(registry.mutex);
  const auto node = registry.maps.extract(handle);
  held.unlock();  // before the map is freed, which takes the buffer cache's lock
}

// Returns the rows, how many of them are absent, how many for padding, and the ids' fingerprint.
std::tuple<Tensor, int64_t, int64_t, int64_t> find(int64_t handle, Tensor ids,
                                                   IdMap::Padding padding) {
  require(ids.numel() <= kMaxIds, "too many ids");
  Tensor rows = empty_reused({ids.numel()}, ScalarType::Int);
  const IdMap::Ids values = longs(ids);
  const auto summary = Reader(handle)->find(values, padding, rows.mutable_data_ptr<int32_t>());
  return {std::move(rows), summary.absent, summary.padded,
          static_cast<int64_t>(summary.fingerprint)};
}

// Returns what `find` does, and then the rows that were taken and their new owners. The marks,
// epoch and base are a seal's (fused_pool/_core/seal.py), and other processes may race for them.
std::tuple<Tensor, int64_t, int64_t, int64_t, Tensor, Tensor> assign(int64_t handle, Tensor ids,
                                                                     IdMap::Padding padding,
                                                                     Tensor marks, int64_t epoch,
                                                                     int64_t base) {
  require(ids.numel() <= kMaxIds, "too many ids");
  require(marks.is_contiguous() && longs(marks).size() >= 2 && base >= 0, "expected a seal");
  int64_t* const mark = marks.mutable_data_ptr<int64_t>();
  Tensor rows = empty_reused({ids.numel()}, ScalarType::Int);
  std::vector<int64_t> taken;
  const IdMap::Ids values = longs(ids);
  const Writer map(handle);
  bool has_claimed = false;
  const auto claim = [&](int64_t most) {
    int64_t given = map->counts().insertions - base;
    has_claimed = __atomic_load_n(mark, __ATOMIC_SEQ_CST) == epoch &&
                  __atomic_compare_exchange_n(mark + 1, &given, given + most, false,
                                              __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    require(has_claimed, "the rows belong to another map");
  };
  const auto summary = map->assign(values, padding, rows.mutable_data_ptr<int32_t>(), taken, claim);
  if (has_claimed) __atomic_store_n(mark + 1, map->counts().insertions - base, __ATOMIC_SEQ_CST);
  Tensor new_rows = tensor_of(taken);
  for (int64_t& row : taken) row = map->owner(row);
  return {std::move(rows),     summary.absent,
          summary.padded,      static_cast<int64_t>(summary.fingerprint),
          std::move(new_rows), tensor_of(taken)};
}

void insert(int64_t handle, Tensor ids) {
  require(ids.numel() <= kMaxIds, "too many ids");
  const IdMap::Ids values = longs(ids);
  Writer(handle)->insert(values);
}

void remove_ids(int64_t handle, Tensor ids) {
  require(ids.numel() <= kMaxIds, "too many ids");
  const IdMap::Ids values = longs(ids);
  Writer(handle)->remove(values);
}

Tensor older_than(int64_t handle, int64_t batches) {
  return tensor_of(Reader(handle)->older_than(batches));
}

// Those of the rows that are taken, and their owners.
std::tuple<Tensor, Tensor> owners(int64_t handle, Tensor rows_tensor) {
  const IdMap::Ids rows = longs(rows_tensor);
  std::vector<int64_t> taken, ids;
  const Reader map(handle);
  for (const int64_t row : rows) {
    if (row < 0 || !map->is_taken(row)) continue;
    taken.push_back(row);
    ids.push_back(map->owner(row));
  }
  return {tensor_of(taken), tensor_of(ids)};
}

Tensor take_departures(int64_t handle) {
  const Writer map(handle);
  Tensor ids = tensor_of(map->departures());
  map->restart_departures();
  return ids;
}

void check_room(int64_t handle, Tensor ids, IdMap::Padding padding) {
  require(ids.numel() <= kMaxIds, "too many ids");
  const IdMap::Ids values = longs(ids);
  Reader(handle)->check_room(values, padding);
}

void set_threshold(int64_t handle, int64_t threshold) { Writer(handle)->set_threshold(threshold); }

// Whether each row has been taken or freed since the clock showed this.
Tensor taken_since(int64_t handle, Tensor rows_tensor, int64_t clock) {
  const IdMap::Ids rows = longs(rows_tensor);
  Tensor result = empty({rows_tensor.numel()}, ScalarType::Bool);
  bool* out = static_cast<bool*>(result.mutable_data_ptr());
  const Reader map(handle);
  for (const int64_t row : rows)
    *out++ = row >= 0 && row < map->extent() && map->birth(row) > clock;
  return result;
}

// The size, clock, hits, insertions and evictions.
std::vector<int64_t> counts(int64_t handle) {
  const Reader map(handle);
  const auto [hits, insertions, evictions] = map->counts();
  return {map->size(), map->clock(), hits, insertions, evictions};
}

// Each row's owner and recency, 0 and -1 if it is free, and the candidates.
std::tuple<Tensor, Tensor, Tensor> save(int64_t handle) {
  const Reader map(handle);
  Tensor ids = empty({map->capacity()}, ScalarType::Long);
  Tensor recency = empty({map->capacity()}, ScalarType::Long);
  Tensor candidates = empty({map->candidates().room(), 2}, ScalarType::Long);
  int64_t* id = ids.mutable_data_ptr<int64_t>();
  for (int64_t row = 0; row < map->capacity(); ++row) {
    id[row] = map->is_taken(row) ? map->owner(row) : 0;
  }
  map->save_recency(recency.mutable_data_ptr<int64_t>());
  map->candidates().save(candidates.mutable_data_ptr<int64_t>());
  return {std::move(ids), std::move(recency), std::move(candidates)};
}

// Overwrites each of the rows with normal values that depend only on the seed and its id.
void draw_rows(Tensor weight, Tensor rows_tensor, Tensor ids_tensor, int64_t seed,
               double deviation) {
  const Matrix table = output_matrix(weight);
  const IdMap::Ids given = longs(rows_tensor), ids = longs(ids_tensor);
  const std::vector<int64_t> rows(given.begin(), given.end());
  require(rows.size() == ids.size(), "expected one id a row");
  for (const int64_t row : rows) require(row >= 0 && row < table.rows, "a row is out of range");
  const auto draw = active_kernels().draw;
  for_each_block(rows.size(), std::max<int64_t>(32768 / table.dim, 1), [&](int64_t at, int64_t n) {
    draw({table, &rows[at], &ids[at], n, static_cast<uint64_t>(seed), deviation});
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_pool, m) {
  m.def(
      "_map_create(int capacity, int threshold, Tensor ids, Tensor recency, Tensor candidates, "
      "int hits, int insertions, int evictions) -> int");
  m.def("_map_destroy(int map) -> ()");
  m.def("_map_find(int map, Tensor ids, int? padding) -> (Tensor, int, int, int)");
  m.def(
      "_map_assign(int map, Tensor ids, int? padding, Tensor(a!) marks, int epoch, int base) -> "
      "(Tensor, int, int, int, Tensor, Tensor)");
  m.def("_map_insert(int map, Tensor ids) -> ()");
  m.def("_map_remove(int map, Tensor ids) -> ()");
  m.def("_map_older_than(int map, int batches) -> Tensor");
  m.def("_map_owners(int map, Tensor rows) -> (Tensor, Tensor)");
  m.def("_map_take_departures(int map) -> Tensor");
  m.def("_map_set_threshold(int map, int threshold) -> ()");
  m.def("_map_check_room(int map, Tensor ids, int? padding) -> ()");
  m.def("_map_taken_since(int map, Tensor rows, int clock) -> Tensor");
  m.def("_map_counts(int map) -> int[]");
  m.def("_map_save(int map) -> (Tensor, Tensor, Tensor)");
  m.def("_cpu_draw_rows(Tensor(a!) weight, Tensor rows, Tensor ids, int seed, float std) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CompositeExplicitAutograd, m) {
  m.impl("_map_create", TORCH_BOX(&create));
  m.impl("_map_destroy", TORCH_BOX(&destroy));
  m.impl("_map_find", TORCH_BOX(&find));
  m.impl("_map_assign", TORCH_BOX(&assign));
  m.impl("_map_insert", TORCH_BOX(&insert));
  m.impl("_map_remove", TORCH_BOX(&remove_ids));
  m.impl("_map_older_than", TORCH_BOX(&older_than));
  m.impl("_map_owners", TORCH_BOX(&owners));
  m.impl("_map_take_departures", TORCH_BOX(&take_departures));
  m.impl("_map_set_threshold", TORCH_BOX(&set_threshold));
  m.impl("_map_check_room", TORCH_BOX(&check_room));
  m.impl("_map_taken_since", TORCH_BOX(&taken_since));
  m.impl("_map_counts", TORCH_BOX(&counts));
  m.impl("_map_save", TORCH_BOX(&save));
  m.impl("_cpu_draw_rows", TORCH_BOX(&draw_rows));
}

}  // namespace fp
