#include "cpu/stages.h"

#include <deque>
#include <thread>

#include "cpu/threads.h"

namespace fp {
namespace {

constexpr int64_t kBytesPerThread = int64_t{192} << 10;
constexpr int kSpins = 4096;  // before a waiting thread offers its core to others

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Stages::Stages(int64_t bytes)
    : threads_(static_cast<int>(std::clamp<int64_t>(bytes / kBytesPerThread, 1, thread_count()))) {}

void Stages::run() {
  if (threads_ == 1) {
    for (const Stage& stage : stages_) {
      for (int64_t i = 0, count = stage.open(); i < count; ++i) stage.run(i, 0);
    }
    return;
  }
  struct Progress {
    Shares shares;
    std::atomic<int64_t> unfinished{0};
    explicit Progress(int threads) : shares(threads) {}
  };
  const size_t count = stages_.size();
  std::deque<Progress> progress;
  for (size_t s = 0; s < count; ++s) progress.emplace_back(threads_);

  std::atomic<size_t> current;  // the stage that is open; `count` after the last, or a failure
  const auto open_from = [&](size_t s) {
    while (s < count && (progress[s].unfinished = stages_[s].open()) == 0) ++s;
    if (s < count) progress[s].shares.deal(progress[s].unfinished);
    current.store(s, std::memory_order_release);
  };
  open_from(0);
  on_threads(threads_, [&](int thread) {
    try {
      for (size_t s; (s = current.load(std::memory_order_acquire)) < count;) {
        int64_t done = 0;
        progress[s].shares.work(thread, [&](int64_t i) { stages_[s].run(i, thread), ++done; });
        if (done && progress[s].unfinished.fetch_sub(done) == done) open_from(s + 1);
        for (int spins = 0; s + 1 < count && current.load(std::memory_order_relaxed) == s;) {
          spins < kSpins ? (++spins, relax()) : std::this_thread::yield();
        }
        if (s + 1 == count) return;
      }
    } catch (...) {
      current = count;  // its task stays unfinished, so nothing opens the next stage
      throw;
    }
  });
}

}  // namespace fp
