// The part of DLPack's ABI, major version 1, that direct.cpp reads. torch's copy of the real header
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

struct Exchange {
  uint32_t major_version;
  uint32_t minor_version;
  void* unused[4];
  int (*describe)(void* python_tensor, Tensor* out);  // may be null; nonzero means an error is set
};

}  // namespace fp::dlpack
