// Every op that millpond compiles. An op checks its arguments, works out its shape and lowers itself to loops, all in
// one function that needs no data.
#pragma once

#include <functional>

#include "ops/call.h"

namespace millpond {

struct OpDefinition {
  std::function<Results(const Call&)> lower;
  /// The arguments that it compares. What feeds these is rounded op by op, so that the same element wins as in eager.
  std::vector<std::string> compares;
};

using Registry = std::map<std::string, OpDefinition, std::less<>>;

const Registry& registry();

void register_elementwise(Registry& ops);
void register_views(Registry& ops);
void register_factories(Registry& ops);
void register_indexing(Registry& ops);
void register_reductions(Registry& ops);
void register_pools(Registry& ops);

}  // namespace millpond
