// Linux's huge pages. Nothing here changes addresses or contents, and elsewhere it does nothing.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fp {

constexpr size_t kHugePage = size_t{2} << 20;

// Asks the system to use huge pages for the parts of the range that are first written from now on.
void advise_huge_pages(void* data, size_t bytes);

// Moves the written parts of the range onto huge pages, but not those of which a forked process
// still shares more than half. Returns the address of one such shared page, or 0 if none is left.
int64_t move_to_huge_pages(int64_t address, int64_t bytes);

// Whether a forked process still shares the page at this address.
bool is_page_shared(int64_t address);

}  // namespace fp
