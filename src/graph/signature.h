#pragma once

#include <span>
#include <vector>

#include "millpond/dtype.h"

namespace millpond {

/// Everything about a call but its data, as a list of numbers. Symbol i of a compiled plan is number i.
/// An integer is one number. A tensor is its rank, dtype and alignment, then its sizes, then its strides.
using Signature = std::vector<int64_t>;

/// The widest access that any target makes relative to an aligned address.
constexpr int kAlignment = 16;

inline void append_tensor(Signature& signature, DType dtype, bool aligned, std::span<const int64_t> sizes,
                          std::span<const int64_t> strides) {
  signature.push_back(static_cast<int64_t>(sizes.size()));
  signature.push_back(static_cast<int64_t>(dtype));
  signature.push_back(aligned ? 1 : 0);
  signature.insert(signature.end(), sizes.begin(), sizes.end());
  signature.insert(signature.end(), strides.begin(), strides.end());
}

struct TensorFacts {
  DType dtype;
  bool aligned;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
};

/// The tensor with which these numbers begin.
inline TensorFacts read_tensor(std::span<const int64_t> numbers) {
  const auto rank = static_cast<size_t>(numbers[0]);
  return {static_cast<DType>(numbers[1]), numbers[2] != 0, numbers.subspan(3, rank), numbers.subspan(3 + rank, rank)};
}

}  // namespace millpond
