#pragma once

#include "schedule/search.h"

namespace millpond {

/// Writes a schedule out as loops around its items. Guards the sizes that the kernel can take.
ScheduledKernel emit(const Schedule& schedule, const Machine& machine, Shapes& shapes, int free_slot);

}  // namespace millpond
