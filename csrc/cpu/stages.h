// Stages of tasks that run one after another, in one parallel region.
//
// A thread waits only for tasks that another has begun, and never for a thread to arrive. So it
// does not matter how many of them the host really runs at once.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace fp {

class Stages {
 public:
  // `bytes` is about how much memory the tasks will visit, which decides the number of threads.
  explicit Stages(int64_t bytes);

  int threads() const { return threads_; }

  // When the stages before are done, one thread calls open(job) on each job, for the number of its
  // tasks. Then all of them call run(job, task, thread). The jobs must outlive run().
  template <class Job, class Open, class Run>
  void add(std::vector<Job*> jobs, Open open, Run run) {
    if (jobs.empty()) return;
    const auto tasks = std::make_shared<std::vector<std::pair<Job*, int64_t>>>();
    const auto list = [=, jobs = std::move(jobs)] {
      for (Job* job : jobs) {
        for (int64_t i = 0, count = open(*job); i < count; ++i) tasks->emplace_back(job, i);
      }
      return static_cast<int64_t>(tasks->size());
    };
    stages_.push_back({list, [=](int64_t i, int thread) {
                         run(*(*tasks)[i].first, (*tasks)[i].second, thread);
                       }});
  }

  // If anything throws, no later stage begins.
  void run();

 private:
  struct Stage {
    std::function<int64_t()> open;
    std::function<void(int64_t, int)> run;
  };

  int threads_;
  std::vector<Stage> stages_;
};

template <class Container>
auto pointers_to(Container& items) {
  std::vector<typename Container::value_type*> pointers;
  for (auto& item : items) pointers.push_back(&item);
  return pointers;
}

}  // namespace fp
