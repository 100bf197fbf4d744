// Reused buffers. The first touch of fresh memory costs about ten times as much as writing it
// again, which is more than the kernels themselves take.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace fp {

// Smaller buffers are left to malloc, which reuses them itself.
constexpr size_t kSmallestCached = size_t{64} << 10;

// Asks for memory that is kept for long, so that it has no headroom and passes the cache by.
struct Lasting {};

// Uninitialised memory, aligned to a cache line, that goes back to the cache when destroyed.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t bytes, bool is_lasting = false);
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    std::swap(is_lasting_, other.is_lasting_);
    return *this;
  }
  ~Buffer();

  void* data() const { return data_; }

 private:
  void* data_ = nullptr;
  size_t bytes_ = 0;
  bool is_lasting_ = false;
};

template <class T>
class Array {
 public:
  Array() = default;
  explicit Array(int64_t count) : buffer_(count * sizeof(T)) {}
  Array(int64_t count, Lasting) : buffer_(count * sizeof(T), true) {}
  T* data() const { return static_cast<T*>(buffer_.data()); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  Buffer buffer_;
};

// After this, so many more elements can be appended without allocating.
template <class T>
void make_room(std::vector<T>& list, size_t more) {
  if (list.capacity() - list.size() < more) list.reserve(list.size() + list.size() / 2 + more);
}

// The cache holds idle buffers only, and drops the longest idle to stay within its limit. It
// drops them all before a buffer is refused.
void set_cache_limit(size_t bytes);
size_t cached_bytes();
void empty_cache();

}  // namespace fp
