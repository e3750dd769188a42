#pragma once

#include "graph/signature.h"
#include "kernel/kernel.h"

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
  /// On a CPU, the threads at hand. They change how results are stored, and never how they are computed.
  int processors = 1;
  /// The rest describes a GPU.
  int max_threads = 1;
  /// Whether one instruction compares two halves.
  bool has_pairs = false;
  int64_t shared_bytes_per_group = 0;
  int64_t shared_bytes_per_processor = 0;

  /// Whether an instruction can skip some lanes at no cost, as on a GPU or with AVX-512.
  bool has_masks() const { return maskable_bytes == 1; }
  /// What a Copy moves, and what scratch memories are aligned to.
  int chunk_bytes() const { return is_gpu ? kAlignment : kLineBytes; }
};

}  // namespace millpond
