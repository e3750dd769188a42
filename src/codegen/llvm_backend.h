// Machine code for CPUs. This header keeps LLVM's out of the rest of the project.
#pragma once

#include <unordered_set>

#include "codegen/cpu_target.h"
#include "kernel/kernel.h"

namespace millpond {

/// Runs the groups in `[first, end)`. Returns false if it met a NaN that it assumed away, or streamed memory that does
/// not begin at a cache line.
using CpuFunction = bool(void* const* buffers, const int64_t* scalars, char* scratch, int64_t first, int64_t end);

/// LLVM bitcode for a CpuFunction. It watches the values in `assumed_numbers`, and skips its tests for NaN if there are
/// any.
std::string to_bitcode(const Kernel& kernel, const CpuTarget& target, const std::unordered_set<Expr>& assumed_numbers);
std::string to_object(const std::string& bitcode, const CpuTarget& target);
std::string to_assembly(const std::string& bitcode, const CpuTarget& target);

/// An object file linked into this process.
class LinkedObject {
 public:
  explicit LinkedObject(const std::string& object);
  ~LinkedObject();
  LinkedObject(const LinkedObject&) = delete;
  LinkedObject& operator=(const LinkedObject&) = delete;

  CpuFunction* function() const { return function_; }

 private:
  void* library_ = nullptr;
  CpuFunction* function_ = nullptr;
};

}  // namespace millpond
