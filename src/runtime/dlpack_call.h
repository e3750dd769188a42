// Gathers the arguments of one call from DLPack's description of them.
#pragma once

#include <dlpack/dlpack.h>

#include "graph/signature.h"
#include "runtime/device.h"

namespace millpond {

DLDataType dlpack_dtype(DType dtype);

class DlpackCall {
 public:
  explicit DlpackCall(std::string_view op) : op_(op) {
    signature.reserve(48);
    slots.reserve(8);
  }

  void add(const DLTensor& tensor);
  void add(int64_t integer) { signature.push_back(integer); }
  /// Where the tensors are.
  DLDevice place() const { return place_; }
  /// The device that computes there.
  const Device& device() const;

  Signature signature;
  std::vector<void*> slots;

 private:
  std::string_view op_;
  DLDevice place_{kDLCPU, 0};
};

}  // namespace millpond
