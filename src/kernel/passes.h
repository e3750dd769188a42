// Passes over the kernel IR.
#pragma once

#include <functional>
#include <unordered_set>

#include "kernel/kernel.h"

namespace millpond {

/// Merges a thread's adjacent, aligned loads and stores into accesses of up to kAlignment bytes. `stores` must hold
/// only Store statements.
Block widen_accesses(const Block& stores, const std::vector<Memory>& memories);

/// Makes two stores of each, one for either value of half(). Comparisons and choices among 16-bit values stay in one
/// word, so that one instruction serves both.
Block split_pairs(const Block& stores, const std::vector<Memory>& memories);

/// Adds a second version of a CPU's item, without the masks that usually enable every lane, and runs it where they do.
Block branch_around_masks(Block statements, int lanes, const std::function<bool(Expr)>& is_usual);

/// Puts a Let before the first use of every value, turns Folds into loops, and lists what the host must compute.
/// Code generators need nothing else, and walk the result in order.
void linearize(Kernel& kernel);

/// Whether this op must see if its last operand is NaN.
bool tests_for_nan(Expr e);
/// Values of a linearized kernel such that, while none of them is NaN, every such test fails. There are usually far
/// fewer of them than tests.
std::unordered_set<Expr> nan_sources(const Kernel& kernel);

}  // namespace millpond
