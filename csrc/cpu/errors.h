// Errors for bad input. torch's releases differ in what Python exception a C++ one becomes, so the
// message names it, and fused_pool/_extension.py raises that.
#pragma once

#include <stdexcept>
#include <string>

namespace fp {

struct ValueError : std::invalid_argument {
  explicit ValueError(const std::string& message) : invalid_argument("ValueError: " + message) {}
};

struct IndexError : std::out_of_range {
  explicit IndexError(const std::string& message) : out_of_range("IndexError: " + message) {}
};

inline void require(bool condition, const char* message) {
  if (!condition) throw ValueError(message);
}

}  // namespace fp
