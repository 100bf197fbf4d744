// The limit for a forward pass: read one byte of every cache line of every row, and nothing else.
#include <cstdint>

extern "C" uint32_t gather(const char* table, int64_t row_bytes, const int64_t* ids, int64_t count,
                           int64_t ahead, int threads) {
  uint32_t seen = 0;
#pragma omp parallel for reduction(^ : seen) num_threads(threads) if (count > 2048)
  for (int64_t i = 0; i < count; ++i) {
    const char* next = table + ids[i + ahead < count ? i + ahead : i] * row_bytes;
    const char* row = table + ids[i] * row_bytes;
    for (int64_t at = 0; at < row_bytes; at += 64) {
      __builtin_prefetch(next + at);
      seen ^= static_cast<unsigned char>(row[at]);
    }
    __builtin_prefetch(next + row_bytes - 1);
    seen ^= static_cast<unsigned char>(row[row_bytes - 1]);
  }
  return seen;
}
