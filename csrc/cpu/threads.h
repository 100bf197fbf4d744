#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <vector>

namespace fp {

// The host supplies these two: ops/ does so with torch's threads.
int host_thread_count();
// Calls body(i, context) for each i below `count`. `body` does not throw.
void host_run(int count, void (*body)(int, void*), void* context);

inline thread_local bool in_parallel_region = false;

inline int thread_count() { return in_parallel_region ? 1 : host_thread_count(); }

// Calls f(thread) on `threads` threads, and rethrows an exception if any of them threw.
template <class F>
void on_threads(int threads, const F& f) {
  if (threads <= 1) return f(0);
  struct Context {
    const F& f;
    std::atomic<bool> failed;
    std::exception_ptr error;
  } context{f, {false}, nullptr};
  const auto body = [](int thread, void* pointer) {
    auto& c = *static_cast<Context*>(pointer);
    in_parallel_region = true;
    try {
      c.f(thread);
    } catch (...) {
      if (!c.failed.exchange(true)) c.error = std::current_exception();
    }
    in_parallel_region = false;
  };
  host_run(threads, body, &context);
  if (context.error) std::rethrow_exception(context.error);
}

// Deals out numbered tasks. A thread starts on its own even share, so that what it wrote in one
// stage is mostly in its cache for the next, and then helps the others with theirs.
class Shares {
 public:
  explicit Shares(int threads) : shares_(threads) {}

  void deal(int64_t tasks) {
    const int64_t threads = shares_.size();
    for (int64_t t = 0; t < threads; ++t) {
      shares_[t].next = tasks * t / threads;
      shares_[t].end = tasks * (t + 1) / threads;
    }
  }

  // Calls f(task) until none is left to take.
  template <class F>
  void work(int thread, const F& f) {
    for (size_t t = 0; t < shares_.size(); ++t) {
      Share& share = shares_[(thread + t) % shares_.size()];
      for (int64_t i; (i = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) f(i);
    }
  }

 private:
  struct alignas(128) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Share> shares_;
};

// Calls f(i) for each i below `count`.
template <class F>
void for_each_task(int64_t count, const F& f) {
  const int threads = count > 1 ? static_cast<int>(std::min<int64_t>(count, thread_count())) : 1;
  if (threads == 1) {
    for (int64_t i = 0; i < count; ++i) f(i);
    return;
  }
  Shares shares(threads);
  shares.deal(count);
  on_threads(threads, [&](int thread) { shares.work(thread, f); });
}

// Calls f(first, count) for consecutive blocks of at most `block` that cover `total`.
template <class F>
void for_each_block(int64_t total, int64_t block, const F& f) {
  for_each_task((total + block - 1) / block,
                [&](int64_t i) { f(i * block, std::min(block, total - i * block)); });
}

}  // namespace fp
