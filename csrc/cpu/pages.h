// Linux's huge pages. Nothing here changes addresses or contents, and elsewhere it does nothing.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fp {

constexpr size_t kHugePage = size_t{2} << 20;

// Asks the system to use huge pages for the parts of the range that are first written from now on.
void advise_huge_pages(void* data, size_t bytes);

// Moves the written parts of the range onto huge pages. Without `shared_too`, it leaves those of
// which a forked process shares more than half, and returns one such shared page's address, or 0.
int64_t move_to_huge_pages(int64_t address, int64_t bytes, bool shared_too);

// Whether a forked process still shares the page at this address.
bool is_page_shared(int64_t address);

}  // namespace fp
