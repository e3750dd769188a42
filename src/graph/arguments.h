#pragma once

#include <functional>

#include "millpond/graph.h"

namespace millpond {

void for_each_value(const Argument& argument, const std::function<void(Value)>& visit);
std::string to_string(const Argument& argument);

}  // namespace millpond
