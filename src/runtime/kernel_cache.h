#pragma once

#include "runtime/device.h"

namespace millpond {

/// From memory, from disk, or newly compiled. Equal kernels of different graphs are one executable.
std::shared_ptr<Executable> executable_for(const Source& source, const Device& device,
                                           std::string_view version = MILLPOND_VERSION);

}  // namespace millpond
