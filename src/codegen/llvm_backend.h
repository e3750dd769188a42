// Machine code for CPUs. This header keeps LLVM's out of the rest of the project.
#pragma once

#include <memory>

#include "codegen/cpu_target.h"
#include "kernel/kernel.h"

namespace millpond {

class CpuModule {
 public:
  CpuModule(const Kernel& kernel, const CpuTarget& target);
  ~CpuModule();
  CpuModule(const CpuModule&) = delete;
  CpuModule& operator=(const CpuModule&) = delete;

  /// The LLVM IR, which with the target determines the machine code.
  std::string text() const;
  std::string object() { return generate(false); }
  std::string assembly() { return generate(true); }

 private:
  std::string generate(bool as_text);

  struct State;
  std::unique_ptr<State> state_;
};

using CpuFunction = void(void* const* buffers, const int64_t* scalars, char* scratch, int64_t first, int64_t end);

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
