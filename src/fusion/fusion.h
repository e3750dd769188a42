// Groups a graph's loops into kernels. Everything fuses unless there is a reason to store a stage in between.
#pragma once

#include "ops/call.h"

namespace millpond {

struct Fusion {
  /// In launch order. The outputs of one kernel have the same sizes.
  std::vector<Loops> kernels;
  /// Why there is more than one.
  std::vector<std::string> reasons;
};

/// Adds to `lowered` an allocation for each stage that passes between kernels.
Fusion fuse(Lowered& lowered, const Shapes& shapes);

}  // namespace millpond
