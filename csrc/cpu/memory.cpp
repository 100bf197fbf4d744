#include "cpu/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <new>

#include "cpu/pages.h"

namespace fp {
namespace {

constexpr size_t kMostBuffers = 256;
constexpr size_t kCacheLine = 64;

#if defined(__SANITIZE_ADDRESS__)
// Exact sizes from the heap, so that the sanitizer sees every overrun.
bool is_cached(size_t) { return false; }
void* allocate_small(size_t bytes) { return ::operator new(bytes, std::align_val_t{kCacheLine}); }
void free_small(void* data) { ::operator delete(data, std::align_val_t{kCacheLine}); }
#else
bool is_cached(size_t bytes) { return bytes >= kSmallestCached; }

// Aligned by hand, with the gap's length in its last byte: malloc's own way takes several times
// as long, which a call on hundreds of tables notices.
void* allocate_small(size_t bytes) {
  auto* start = static_cast<uint8_t*>(::operator new(bytes + kCacheLine));
  const auto gap =
      static_cast<uint8_t>(kCacheLine - reinterpret_cast<uintptr_t>(start) % kCacheLine);
  start[gap - 1] = gap;
  return start + gap;
}
void free_small(void* data) {
  auto* aligned = static_cast<uint8_t*>(data);
  ::operator delete(aligned - aligned[-1]);
}
#endif

// Mapped directly, so that releasing a block always returns it to the system.
struct Block {
  void* data;
  size_t bytes;
};

// Sizes vary a little from batch to batch; the headroom lets the next one fit.
size_t with_headroom(size_t bytes) {
  bytes += bytes / 8;
  const size_t unit = bytes > kHugePage ? kHugePage : kSmallestCached;
  return (bytes + unit - 1) / unit * unit;
}

// The lock covers the list alone: never a system call, never a kernel.
class Cache {
 public:
  static Cache& get() {
    // Never destroyed: tensors may outlive static destructors.
    static Cache* cache = [] {
      // A child must not inherit the lock from a thread that it does not have.
      const auto unlock = [] { get().mutex_.unlock(); };
      pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
      return new Cache;
    }();
    return *cache;
  }

  // The smallest idle block that holds `bytes` and is at most twice the size of a new one.
  Block take(size_t bytes) {
    const size_t largest = 2 * with_headroom(bytes);
    const std::lock_guard<std::mutex> lock(mutex_);
    auto best = idle_.end();
    for (auto it = idle_.begin(); it != idle_.end(); ++it) {
      const bool fits = it->bytes >= bytes && it->bytes <= largest;
      if (fits && (best == idle_.end() || it->bytes < best->bytes)) best = it;
    }
    if (best == idle_.end()) return {nullptr, 0};
    const Block block = *best;
    bytes_ -= block.bytes;
    idle_.erase(best);
    return block;
  }

  void give(Block block) {
    change([&] {
      // One that can never stay goes to the back, so that it alone is dropped.
      idle_.insert(block.bytes > limit_ ? idle_.end() : idle_.begin(), block);
      bytes_ += block.bytes;
      return limit_;
    });
  }

  void set_limit(size_t bytes) {
    change([&] { return limit_ = bytes; });
  }

  void clear() {
    change([] { return size_t{0}; });
  }

  size_t bytes() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return bytes_;
  }

 private:
  // Runs f under the lock, then drops blocks until no more than the bytes that it returns remain.
  template <class F>
  void change(const F& f) {
    std::list<Block> dropped;
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      for (const size_t keep = f(); bytes_ > keep || idle_.size() > kMostBuffers;) {
        bytes_ -= idle_.back().bytes;
        dropped.splice(dropped.end(), idle_, std::prev(idle_.end()));
      }
    }
    for (const Block& block : dropped) munmap(block.data, block.bytes);
  }

  std::mutex mutex_;
  std::list<Block> idle_;  // most recently used first
  size_t bytes_ = 0;
  size_t limit_ = size_t{1} << 30;
};

Block map_block(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  advise_huge_pages(data, bytes);
  return {data, bytes};
}

}  // namespace

Buffer::Buffer(size_t bytes, bool is_lasting) : is_lasting_(is_lasting) {
  if (bytes == 0) return;
  Block block{nullptr, bytes};
  const auto allocate = [&](size_t room) {
    block = is_cached(bytes) ? map_block(room) : Block{allocate_small(bytes), bytes};
  };
  try {
    if (is_cached(bytes) && !is_lasting) block = Cache::get().take(bytes);
    if (!block.data) allocate(is_lasting ? bytes : with_headroom(bytes));
  } catch (const std::bad_alloc&) {
    empty_cache();
    allocate(bytes);
  }
  data_ = block.data;
  bytes_ = block.bytes;
}

Buffer::~Buffer() {
  if (is_cached(bytes_) && is_lasting_) {
    munmap(data_, bytes_);
  } else if (is_cached(bytes_)) {
    try {
      Cache::get().give({data_, bytes_});
    } catch (const std::bad_alloc&) {  // even the list has no room
      munmap(data_, bytes_);
    }
  } else if (data_) {
    free_small(data_);
  }
}

void set_cache_limit(size_t bytes) { Cache::get().set_limit(bytes); }
size_t cached_bytes() { return Cache::get().bytes(); }
void empty_cache() { Cache::get().clear(); }

}  // namespace fp
