#pragma once

#include "schedule/search.h"

namespace millpond {

/// Writes a schedule out as loops around its items. Guards the sizes that the kernel can take.
ScheduledKernel emit(const Schedule& schedule, const Machine& machine, Shapes& shapes, const Shapes& typical,
                     int free_slot);

}  // namespace millpond
