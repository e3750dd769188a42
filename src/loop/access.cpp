#include "loop/access.h"

#include <numeric>

#include "expr/index.h"

namespace millpond {
namespace {

using Distances = std::vector<int64_t>;

Distances distances_of(const Buffer& buffer, const Shapes& shapes) {
  Distances distances = shapes.hints(buffer.strides);
  for (int d = 0; d < count(distances); ++d) {
    if (distances[d] == 0 || is_true(buffer.sizes[d])) distances[d] = kUnbounded;
  }
  return distances;
}

Order order_of(const Distances& distances) {
  Order order(distances.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int d) { return distances[d]; });
  return order;
}

}  // namespace

bool is_monotone(Expr coordinate) {
  if (known_on_host(coordinate) || coordinate->op == Op::Var) return true;
  const Exprs& args = coordinate->args;
  switch (coordinate->op) {
    case Op::Sum:
      for (int i = 0; i < count(args); ++i) {
        if (coordinate->ints[i] < 0 && !known_on_host(args[i])) return false;
      }
      break;
    case Op::Product:
      if (std::ranges::count_if(args, known_on_host) + 1 != count(args)) return false;
      if (std::ranges::any_of(args, [](Expr factor) { return known_on_host(factor) && factor->range.lo < 0; }))
        return false;
      break;
    case Op::FloorDiv:
      if (!known_on_host(args[1])) return false;
      break;
    case Op::Min:
    case Op::Max: break;
    default: return false;
  }
  return std::ranges::all_of(args, is_monotone);
}

Uses axes_used(const Stage& stage, Expr e) {
  const auto* window = stage.as<Window>();
  return (e->uses & kUsesAnyAxis) | (window != nullptr && uses(e, kUsesPosition) ? uses_axis(window->axis) : 0);
}

Order memory_order(const Buffer& buffer, const Shapes& shapes) { return order_of(distances_of(buffer, shapes)); }

std::vector<Order> memory_orders(const Loops& loops, const Shapes& shapes) {
  std::vector<Distances> distances;
  std::vector<Order> orders;
  for (const Stage& stage : loops.stages) {
    Distances own(stage.sizes.size(), kUnbounded);
    const Exprs reads = reads_in(expressions_of(stage));
    if (const auto* buffer = stage.as<Buffer>()) own = distances_of(*buffer, shapes);
    if (!reads.empty()) {
      const auto elements = [&](Expr read) { return shapes.hint(product(loops.stages[stage_of(read)].sizes)); };
      const Expr largest = *std::ranges::max_element(reads, {}, elements);
      for (int d = 0; d < count(own); ++d) {
        for (int e = 0; e < count(largest->args); ++e) {
          if ((axes_used(stage, largest->args[e]) & uses_axis(d)) != 0)
            own[d] = std::min(own[d], distances[stage_of(largest)][e]);
        }
      }
    }
    orders.push_back(order_of(own));
    distances.push_back(std::move(own));
  }
  return orders;
}

std::vector<bool> stages_under(const Loops& loops, const Exprs& roots, const std::function<bool(int)>& stops) {
  std::vector<bool> found(loops.stages.size());
  for (const Expr read : reads_in(roots)) found[stage_of(read)] = true;
  for (int id = count(found) - 1; id >= 0; --id) {
    if (!found[id] || (stops && stops(id))) continue;
    for (const Expr read : reads_in(expressions_of(loops.stages[id]))) found[stage_of(read)] = true;
  }
  return found;
}

}  // namespace millpond
