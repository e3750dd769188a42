#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace millpond {

struct Counters {
  /// Kernels that no cache held.
  std::atomic<int64_t> compiled = 0;
  /// For each Target.
  std::array<std::atomic<int64_t>, 4> launched{};
};

inline Counters counters;

}  // namespace millpond
