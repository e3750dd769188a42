#pragma once

#include <cstdint>

namespace millpond {

constexpr int kWarp = 32;

/// What a schedule knows about a device.
struct Machine {
  bool is_gpu = false;
  /// 32-bit elements in a CPU's vector.
  int lanes = 1;
  /// Vector registers of a CPU.
  int registers = 0;
  /// The narrowest element that it can move under a mask.
  int maskable_bytes = 1;
  /// The rest describes a GPU.
  int processors = 1;
  int max_threads = 1;
  /// Whether one instruction compares two halves.
  bool has_pairs = false;
  int64_t shared_bytes_per_group = 0;
  int64_t shared_bytes_per_processor = 0;
};

}  // namespace millpond
