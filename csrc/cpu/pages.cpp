#include "cpu/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>

namespace fp {
namespace {

constexpr size_t kPage = 4096;
constexpr const char* kPageMap = "/proc/self/pagemap";  // a word for each page

// Present, and not of a file or of shared memory.
bool is_anonymous(uint64_t page) { return page >> 63 && !(page >> 61 & 1); }
// And mapped more than once, which is also so for the system's page of zeros.
bool is_shared(uint64_t page) { return is_anonymous(page) && !(page >> 56 & 1); }

// One of the kernel's files. If it is missing, it reads as empty.
class File {
 public:
  explicit File(const char* path) : number_(open(path, O_RDONLY | O_CLOEXEC)) {}
  File(const File&) = delete;
  ~File() {
    if (number_ >= 0) close(number_);
  }
  size_t read(void* to, size_t bytes, off_t from) const {
    return std::max<ssize_t>(pread(number_, to, bytes, from), 0);
  }

 private:
  int number_;
};

// MADV_COLLAPSE itself ignores these settings, of which the first may defer to the second.
bool allows_huge_pages() {
  for (const char* path : {"/sys/kernel/mm/transparent_hugepage/hugepages-2048kB/enabled",
                           "/sys/kernel/mm/transparent_hugepage/enabled"}) {
    std::string text(64, ' ');
    if (File(path).read(text.data(), text.size(), 0) && text.find("[inherit]") == text.npos) {
      return text.find("[never]") == text.npos;
    }
  }
  return false;
}

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes < kHugePage) return;
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + page - 1) / page * page;
  const uintptr_t end = (address + bytes) / page * page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

int64_t move_to_huge_pages(int64_t address, int64_t bytes, bool shared_too) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE
  constexpr int kCollapse = 25;       // MADV_COLLAPSE, from Linux 6.1
  if (bytes < int64_t{kHugePage} || sysconf(_SC_PAGESIZE) != kPage || !allows_huge_pages())
    return 0;
  const File map(kPageMap);
  uint64_t pages[kHugePage / kPage];
  const uintptr_t begin = address, end = begin + bytes;
  int64_t left = 0;
  for (uintptr_t at = begin + -begin % kHugePage; at + kHugePage <= end; at += kHugePage) {
    if (map.read(pages, sizeof pages, at / kPage * sizeof *pages) != sizeof pages) break;
    // An unwritten page would take memory, and so does the copy of a shared one. With half of them
    // at most, moving takes no more memory than writes after the fork have taken already.
    if (!std::ranges::all_of(pages, is_anonymous)) continue;
    const auto shared = std::ranges::count_if(pages, is_shared);
    if (2 * shared > std::ssize(pages) && !shared_too) {
      left = at + (std::ranges::find_if(pages, is_shared) - pages) * kPage;
      continue;
    }
    // A huge page that is still whole would stay shared, so it is split as a write would split it.
    if (shared == std::ssize(pages)) madvise(reinterpret_cast<void*>(at), kPage, kPopulateWrite);
    if (madvise(reinterpret_cast<void*>(at), kHugePage, kCollapse) && errno == ENOMEM) break;
  }
  return left;
}

bool is_page_shared(int64_t address) {
  uint64_t page = 0;
  File(kPageMap).read(&page, sizeof page, address / kPage * sizeof page);
  return is_shared(page);
}

}  // namespace fp
