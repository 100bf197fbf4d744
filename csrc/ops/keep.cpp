// Copies the tensors of a list of gradients, so that nothing the caller writes later reaches them.
#include <cstring>

#include "cpu/threads.h"
#include "ops/functions.h"
#include "ops/reader.h"

namespace fp::functions {
namespace {

constexpr int64_t kTaskBytes = int64_t{256} << 10;

Owned same_items(PyObject* tuple, Py_ssize_t size) {
  Owned copy = owned(PyTuple_New(size));
  while (size--) PyTuple_SetItem(copy.get(), size, Py_NewRef(PyTuple_GetItem(tuple, size)));
  return copy;
}

// A copy is in no cycle. Thousands that lived through a step would bring on full collections.
Owned acyclic(Owned object) {
  PyObject_GC_UnTrack(object.get());
  return object;
}

class Copier {
 public:
  // The same record with new tensors, whose values are there after run().
  Owned copy(PyObject* object) {
    if (!PyTuple_Check(object)) return is_tensor(object) ? copy_tensor(object) : shared(object);
    Owned fields;
    for (Py_ssize_t i = 0, size = PyTuple_Size(object); i < size; ++i) {
      PyObject* item = PyTuple_GetItem(object, i);
      Owned own = copy(item);
      if (own.get() == item) continue;
      if (!fields) fields = same_items(object, size);
      PyTuple_SetItem(fields.get(), i, own.release());
    }
    if (!fields) return shared(object);
    static const auto make = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
    if (PyTuple_CheckExact(object)) return acyclic(std::move(fields));
    return acyclic(owned(make(Py_TYPE(object), pack(fields).get(), nullptr)));
  }

  // A task takes its share of every tensor: the features' gradients are columns of one matrix, of
  // which it so reads whole rows.
  void run() const {
    const int64_t tasks = bytes_ / kTaskBytes + 1;
    for_each_task(tasks, [&](int64_t task) {
      for (const Job& x : jobs_) {
        const int64_t first = x.rows * task / tasks, end = x.rows * (task + 1) / tasks;
        const int64_t run = x.stride == x.width ? end - first : 1;
        for (int64_t row = first; row < end; row += run) {
          std::memcpy(x.to + row * x.width, x.from + row * x.stride, run * x.width);
        }
      }
    });
  }

 private:
  // Its width and its stride are in bytes.
  struct Job {
    const char* from;
    char* to;
    int64_t rows, width, stride;
  };

  Owned copy_tensor(PyObject* tensor) {
    const View view = view_of(tensor);
    if (!has_whole_rows(view) || view.size() == 0) return cloned(tensor);
    Result result({view.shape.begin(), view.shape.end()}, view.type);
    const int64_t size = element_size(view.type);
    Job job{static_cast<const char*>(view.data), result.data<char>(), view.size(), size, size};
    if (!view.is_contiguous()) {
      job.rows = view.shape[0], job.width *= view.shape[1], job.stride *= view.strides[0];
    }
    jobs_.push_back(job);
    bytes_ += job.rows * job.width;
    return acyclic(result.tensor());
  }

  std::vector<Job> jobs_;
  int64_t bytes_ = 0;
};

}  // namespace

Owned keep(Arguments arguments) {
  Copier copier;
  std::vector<Owned> kept;
  for (PyObject* gradient : items(arguments[0])) {
    for (PyObject* part : items(field<"parts">(gradient))) {
      require(mode_of(part) != Mode::kMax && !is_by_frequency(part), "it could not join others");
    }
    kept.push_back(copier.copy(gradient));
  }
  {
    const WithoutGil released;
    copier.run();
  }
  return tuple_of(kept);
}

}  // namespace fp::functions
