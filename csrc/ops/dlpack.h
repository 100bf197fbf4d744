// The part of DLPack's ABI, major version 1, that python.cpp uses. torch's copy of the real header
// may not be included by an extension that keeps to the stable ABI.
#pragma once

#include <cstdint>

namespace fp::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1;
constexpr int kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4;

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t axes;
  uint8_t type_code;
  uint8_t type_bits;
  uint16_t type_lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct Managed {
  uint32_t major_version;
  uint32_t minor_version;
  void* owner;
  void (*release)(Managed*);
  uint64_t flags;
  Tensor tensor;
};

// A function's nonzero result means that an error is set.
struct Exchange {
  uint32_t major_version;
  uint32_t minor_version;
  void* unused[3];
  int (*adopt)(Managed* tensor, void** python_tensor);
  int (*describe)(void* python_tensor, Tensor* out);  // may be null
};

}  // namespace fp::dlpack
