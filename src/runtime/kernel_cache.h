#pragma once

#include "runtime/device.h"

namespace millpond {

/// From memory, from disk, or newly compiled. Equal kernels of different graphs are one executable.
std::shared_ptr<Executable> executable_for(const Kernel& kernel, const Device& device);

}  // namespace millpond
