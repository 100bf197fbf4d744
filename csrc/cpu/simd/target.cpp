// Compiled once for each instruction set, with FP_TARGET and FP_VECTOR_BYTES set by setup.py.
#include "cpu/simd/dots.h"
#include "cpu/simd/draw.h"
#include "cpu/simd/hashes.h"
#include "cpu/simd/idle.h"
#include "cpu/simd/reduce.h"
#include "cpu/simd/scores.h"
#include "cpu/simd/update.h"

#define FP_QUOTE(name) #name
#define FP_NAME(name) FP_QUOTE(name)

namespace fp::FP_TARGET {

extern const Kernels kKernels;
const Kernels kKernels = {FP_NAME(FP_TARGET), reduce, dots, scores, draw, hash, catch_up, kRules};

}  // namespace fp::FP_TARGET
