// What the bindings know of PyTorch, which they do not link against.
#pragma once

#include <span>

#include "bindings.h"

namespace millpond {

/// DLPack 1.2's table of functions.
struct ExchangeApi {
  uint32_t version[2];
  void* unused[4];
  int (*describe)(void* tensor, DLTensor* description);
  int (*current_stream)(DLDeviceType type, int32_t index, void** stream);
};

inline nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

struct Torch {
  nb::object tensor_type;
  const ExchangeApi* exchange;
  std::vector<nb::object> dtypes;
  nb::object empty_on_cpu;
  /// None where there are several GPUs, since it takes no device.
  nb::object empty_on_cuda;
  nb::object empty_strided;
  nb::object profiler;
  nb::object record_function;
  nb::object is_neg = interned("is_neg");
  nb::object is_profiling = interned("_is_profiler_enabled");
};

/// Null until Python has lent it.
inline const Torch* torch = nullptr;

/// The operands are tensors and integers.
using Operands = std::span<PyObject* const>;
inline Operands items_of(nb::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

nb::list run_on_tensors(BoundProgram& program, Operands operands);

}  // namespace millpond
