// Copies the tensors of a list of gradients, so that nothing the caller writes later reaches them.
#include <cstring>

#include "cpu/threads.h"
#include "ops/functions.h"
#include "ops/reader.h"

namespace fp::functions {
namespace {

constexpr int64_t kTaskBytes = int64_t{256} << 10;

class Copier {
 public:
  // The same record with new tensors, whose values are there after run().
  Owned copy(PyObject* object) {
    if (is_tensor(object)) return copy_tensor(object);
    if (!PyTuple_Check(object)) return shared(object);
    std::vector<Owned> fields;
    bool is_same = true;
    for (PyObject* item : items(object)) is_same &= fields.emplace_back(copy(item)).get() == item;
    if (is_same) return shared(object);
    static const auto make = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
    return owned(make(Py_TYPE(object), pack(tuple_of(fields)).get(), nullptr));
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
    return result.tensor();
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
