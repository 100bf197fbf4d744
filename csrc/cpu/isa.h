// Chooses among the builds of simd/target.cpp at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace fp {

// The builds that this processor can run, best first.
const std::vector<const Kernels*>& supported_kernels();

const Kernels& active_kernels();

void use_kernels(const std::string& name);

}  // namespace fp
