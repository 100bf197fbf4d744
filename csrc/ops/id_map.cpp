// The functions of fused_pool._index.map.Map, a record of an id map and the buffers that it caches.
//
// All but the search for ids run with the GIL held, so a fork finds no map half changed.
#include "cpu/id_map.h"

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "ops/functions.h"
#include "ops/reader.h"

namespace fp::functions {
namespace {

constexpr char kCapsule[] = "fused_pool.IdMap";

IdMap& map_of(PyObject* capsule) {
  require(PyCapsule_IsValid(capsule, kCapsule), "expected an id map");
  return *static_cast<IdMap*>(PyCapsule_GetPointer(capsule, kCapsule));
}

int64_t* longs_in_place(PyObject* tensor, int64_t size) {
  return static_cast<int64_t*>(flat_in_place(tensor, ScalarType::Long, size));
}

Buffers::Counts* counts_of(PyObject* record) {
  return reinterpret_cast<Buffers::Counts*>(longs_in_place(field<"counts">(record), 3));
}

Candidates candidates_of(PyObject* tensor) {
  const int64_t size = view_of(tensor).size();
  require(size <= 4 * kMaxIds, "too many candidates");
  return {longs_in_place(tensor, size), size / 2};
}

Buffers buffers_of(PyObject* record, int64_t capacity) {
  return {longs_in_place(field<"ids">(record), capacity),
          longs_in_place(field<"recency">(record), capacity), counts_of(record),
          candidates_of(field<"candidates">(record))};
}

IdMap::Ids ids_of(Reader& in, PyObject* tensor) {
  require(view_of(tensor).size() <= kMaxIds, "too many ids");
  const View view = in.flat(tensor);
  return {longs_of(view), static_cast<size_t>(view.size())};
}

int64_t clock_of(PyObject* number) { return std::clamp<int64_t>(integer(number), 0, INT32_MAX); }
Owned number(int64_t value) { return owned(PyLong_FromLongLong(value)); }

Owned tensor_of(const std::vector<int64_t>& values) {
  Result result({std::ssize(values)}, ScalarType::Long);
  std::copy(values.begin(), values.end(), result.data<int64_t>());
  return result.tensor();
}

// The rows of some ids, in the ids' shape.
struct Search {
  Search(const IdMap& map, PyObject* tensor, PyObject* padding_id)
      : ids(ids_of(in, tensor)),
        padding(padding_id == Py_None ? IdMap::Padding() : integer(padding_id)),
        rows(view_of(tensor).shape.vec(), ScalarType::Int) {
    const WithoutGil released;
    summary = map.find(ids, padding, rows.data<int32_t>());
  }

  Owned found() {
    return pack(rows.tensor(), number(summary.absent), number(summary.absent - summary.padded),
                number(summary.fingerprint));
  }

  Reader in;
  IdMap::Ids ids;
  IdMap::Padding padding;
  Result rows;
  IdMap::Summary summary;
};

}  // namespace

Owned map_build(Arguments arguments) {
  PyObject *record = arguments[0], *handle = field<"handle">(record);
  const int64_t capacity = view_of(field<"ids">(record)).size();
  require(capacity >= 1 && capacity <= kMaxIds, "the capacity is out of range");
  const Buffers buffers = buffers_of(record, capacity);
  IdMap* old = handle == Py_None ? nullptr : &map_of(handle);
  if (old && old->capacity() == capacity && old->adopt(buffers)) return shared(handle);
  std::unique_ptr<IdMap> map;
  {
    const int64_t clock = clock_of(arguments[1]);
    const WithoutGil released;  // nobody else has the new map
    map = std::make_unique<IdMap>(capacity, buffers, old, clock);
  }
  const auto destroy = [](PyObject* capsule) { delete &map_of(capsule); };
  Owned capsule = owned(PyCapsule_New(map.get(), kCapsule, destroy));
  map.release();
  return capsule;
}

Owned map_counts(Arguments arguments) {
  const IdMap& map = map_of(field<"handle">(arguments[0]));
  return pack(number(map.size()), number(map.insertions() - map.size()));
}

Owned map_is_current(Arguments arguments) {
  const bool is_current =
      map_of(field<"handle">(arguments[0])).is_current(*counts_of(arguments[0]));
  return shared(is_current ? Py_True : Py_False);
}

Owned map_find(Arguments arguments) {
  return Search(map_of(field<"handle">(arguments[0])), arguments[1], arguments[2]).found();
}

Owned map_plan(Arguments arguments) {
  IdMap& map = map_of(field<"handle">(arguments[0]));
  const int64_t kind = integer(arguments[3]), threshold = integer(arguments[4]);
  require(kind >= 0 && kind <= static_cast<int64_t>(IdMap::Kind::kEdit), "unknown kind");
  require(threshold >= 1 && threshold <= Candidates::kMostCount, "the threshold is out of range");
  Search search(map, arguments[1], arguments[2]);
  const bool is_edit = static_cast<IdMap::Kind>(kind) == IdMap::Kind::kEdit;
  const IdMap::Ids gone = is_edit ? ids_of(search.in, arguments[5]) : IdMap::Ids();
  const IdMap::Request request{static_cast<IdMap::Kind>(kind), search.ids, gone, search.padding,
                               static_cast<int>(threshold)};
  const IdMap::Plan& plan =
      map.plan(buffers_of(arguments[0], map.capacity()), request, search.summary,
               search.rows.data<int32_t>(), clock_of(arguments[6]));
  const Owned own = number(plan.number);
  const Owned moves = plan.taken.empty() && !is_edit
                          ? shared(Py_None)
                          : pack(tensor_of(plan.taken), tensor_of(plan.owners),
                                 tensor_of(plan.freed), number(plan.evicted));
  return pack(search.found(), own, moves);
}

Owned map_claim(Arguments arguments) {
  IdMap& map = map_of(field<"handle">(arguments[0]));
  map.claim(buffers_of(arguments[0], map.capacity()), integer(arguments[1]));
  return shared(Py_None);
}

Owned map_apply(Arguments arguments) {
  IdMap& map = map_of(field<"handle">(arguments[0]));
  const int64_t count = view_of(arguments[2]).size();
  const auto* rows = static_cast<int32_t*>(flat_in_place(arguments[2], ScalarType::Int, count));
  map.apply(buffers_of(arguments[0], map.capacity()), integer(arguments[1]),
            {rows, static_cast<size_t>(count)}, clock_of(arguments[3]));
  return shared(Py_None);
}

Owned map_older_than(Arguments arguments) {
  IdMap& map = map_of(field<"handle">(arguments[0]));
  return tensor_of(map.older_than(buffers_of(arguments[0], map.capacity()), integer(arguments[1])));
}

Owned map_births(Arguments arguments) {
  const IdMap& map = map_of(field<"handle">(arguments[0]));
  Reader in;
  const IdMap::Ids rows = ids_of(in, arguments[1]);
  Result result({std::ssize(rows)}, ScalarType::Int);
  std::transform(rows.begin(), rows.end(), result.data<int32_t>(), [&](int64_t row) {
    return row >= 0 && row < map.capacity() ? map.birth(row) : -1;
  });
  return result.tensor();
}

Owned map_departures(Arguments arguments) {
  IdMap& map = map_of(field<"handle">(arguments[0]));
  Owned ids = tensor_of(map.departures());
  map.restart_departures();
  return ids;
}

Owned ids_checksum(Arguments arguments) {
  Reader in;
  const IdMap::Ids ids = ids_of(in, arguments[0]), recency = ids_of(in, arguments[1]);
  require(ids.size() == recency.size(), "expected one id a row");
  return number(static_cast<int32_t>(checksum_of(ids.data(), recency.data(), ids.size())));
}

Owned add_candidates(Arguments arguments) {
  Reader in;
  const Candidates candidates = candidates_of(arguments[0]);
  const IdMap::Ids pairs = ids_of(in, arguments[1]);
  for (size_t i = 0; i + 1 < pairs.size() && !candidates.is_empty(); i += 2) {
    const auto count = static_cast<uint8_t>(pairs[i + 1]);
    if (count) candidates.add(pairs[i], count, Candidates::kMostCount);
  }
  return shared(Py_None);
}

Owned draw_rows(Arguments arguments) {
  Reader in;
  const Matrix table = rows_in_place(arguments[0]);
  const IdMap::Ids given = ids_of(in, arguments[1]), ids = ids_of(in, arguments[2]);
  require(given.size() == ids.size(), "expected one id a row");
  for (const int64_t row : given) require(row >= 0 && row < table.rows, "a row is out of range");
  const auto seed = static_cast<uint64_t>(integer(arguments[3]));
  const double deviation = real(arguments[4]);
  const auto draw = active_kernels().draw;
  for_each_block(ids.size(), std::max<int64_t>(32768 / table.dim, 1), [&](int64_t at, int64_t n) {
    draw({table, &given[at], &ids[at], n, seed, deviation});
  });
  return shared(Py_None);
}

}  // namespace fp::functions
