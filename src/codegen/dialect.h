// What differs between CUDA, OpenCL C and Metal.
#pragma once

#include <string_view>

namespace millpond {

struct Dialect {
  std::string_view name;
  /// Defines the names that printed kernels use. See the list in gpu_printer.cpp.
  std::string_view prelude;
  /// These are format strings with the named fields shown.
  std::string_view head;    // name, threads, parameters
  std::string_view buffer;  // type, name, index
  std::string_view unaliased;
  std::string_view scalars;  // index
  std::string_view scratch;  // chunks
};

extern const Dialect kCuda;
extern const Dialect kOpenCl;
extern const Dialect kMetal;

}  // namespace millpond
