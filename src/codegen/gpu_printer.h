#pragma once

#include "codegen/dialect.h"
#include "kernel/kernel.h"

namespace millpond {

/// The source of a kernel whose parameters are its slots, then one struct of its scalars as int64, with at least one.
/// A dialect that must size its shared memory in the source takes `shared_limit` where the size is symbolic.
std::string print_gpu_kernel(const Kernel& kernel, const Dialect& dialect, int64_t shared_limit);

}  // namespace millpond
