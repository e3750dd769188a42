#include "runtime/dlpack_call.h"

#include "support/check.h"

namespace millpond {
namespace {

constexpr uint8_t kBoolCode = 6;  // Newer than Debian's header.

DType dtype_from(std::string_view op, DLDataType given) {
  for (int i = static_cast<int>(DType::F64); i >= 0; --i) {
    const DLDataType known = dlpack_dtype(static_cast<DType>(i));
    if (known.code == given.code && known.bits == given.bits && given.lanes == 1) return static_cast<DType>(i);
  }
  refuse(op, "Expected a float, a signed integer, uint8 or bool, but got {}-bit elements of DLPack type {}.",
         given.bits, given.code);
}

}  // namespace

DLDataType dlpack_dtype(DType dtype) {
  constexpr uint8_t codes[] = {kBoolCode, kDLUInt,  kDLInt,    kDLInt,   kDLInt,
                               kDLInt,    kDLFloat, kDLBfloat, kDLFloat, kDLFloat};
  return {codes[static_cast<int>(dtype)], static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

void DlpackCall::add(const DLTensor& tensor) {
  DLDevice place = tensor.device;
  if (place.device_type == kDLCPU || place.device_type == kDLCUDAHost) place = {kDLCPU, 0};
  if (!slots.empty() && (place.device_type != place_.device_type || place.device_id != place_.device_id)) {
    refuse(op_, "Expected tensors on one device, but got DLPack devices {}:{} and {}:{}.",
           static_cast<int>(place_.device_type), place_.device_id, static_cast<int>(place.device_type),
           place.device_id);
  }
  place_ = place;
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank)
    refuse(op_, "Expected a tensor of at most {} axes, but got {}.", kMaxRank, tensor.ndim);
  const DType dtype = dtype_from(op_, tensor.dtype);
  const std::span<const int64_t> sizes(tensor.shape, tensor.ndim);
  int64_t strides[kMaxRank];
  int64_t elements = 1;
  char* lowest = static_cast<char*>(tensor.data) + tensor.byte_offset;
  for (int d = tensor.ndim - 1; d >= 0; --d) {
    if (sizes[d] < 0) refuse(op_, "Expected sizes of at least 0, but got {}.", sizes);
    strides[d] = tensor.strides != nullptr ? tensor.strides[d] : elements;
    elements = saturating_multiply(elements, sizes[d]);
    if (strides[d] < 0 && sizes[d] > 0) lowest += strides[d] * (sizes[d] - 1) * size_of(dtype);
  }
  if (tensor.data == nullptr && elements > 0)
    refuse(op_, "Expected a tensor with data, but got one of shape {} without.", sizes);
  append_tensor(signature, dtype, reinterpret_cast<uintptr_t>(lowest) % kAlignment == 0, sizes,
                {strides, sizes.size()});
  slots.push_back(lowest);
}

const Device& DlpackCall::device() const {
  if (place_.device_type == kDLCPU) return cpu_device();
  if (place_.device_type == kDLCUDA) return cuda_device(place_.device_id);
  refuse(op_, "Expected tensors on the CPU or a CUDA device, but got DLPack device type {}.",
         static_cast<int>(place_.device_type));
}

}  // namespace millpond
