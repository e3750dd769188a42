// The plainest reading of the loop IR, as an oracle for everything after it. Every number is a double.
#pragma once

#include <map>

#include "loop/loop.h"

namespace millpond {

/// The elements of each slot.
using Slots = std::map<int, std::vector<double>>;

/// Adds the outputs to `slots`. The sizes must be constants.
void interpret(const Loops& loops, Slots& slots);

}  // namespace millpond
