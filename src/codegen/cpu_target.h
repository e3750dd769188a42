#pragma once

#include <string>

namespace millpond {

/// An instruction set to generate code for.
struct CpuTarget {
  std::string triple;
  std::string cpu;
  std::string features;
  /// 32-bit elements in a vector.
  int lanes = 4;
  int registers = 16;
  /// The narrowest element that a masked load or store can move in one instruction.
  int maskable_bytes = 16;
  bool has_fma = false;
};

/// This processor, or the lower instruction set that MILLPOND_CPU names.
CpuTarget host_cpu();

}  // namespace millpond
