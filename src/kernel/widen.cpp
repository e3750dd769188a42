#include <map>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "graph/signature.h"
#include "kernel/passes.h"

namespace millpond {
namespace {

constexpr int kMaxWidth = 8;

/// Accesses with one key differ only by a constant in the address.
using Key = std::tuple<int, uint32_t, uint32_t, uint32_t>;

Key key_of(int memory, Expr address, Expr predicate, Expr fill) {
  return {memory, without_offset(address)->id, predicate->id, fill ? fill->id : 0};
}

int widest_access(const Memory& memory, Expr address) {
  int width = memory.aligned ? std::min(kAlignment / size_of(memory.dtype), kMaxWidth) : 1;
  while (step_of(address) % width != 0) width /= 2;
  return width;
}

template <typename Offsets>
int count_between(const Offsets& offsets, int64_t first, int64_t end) {
  return static_cast<int>(std::distance(offsets.lower_bound(first), offsets.lower_bound(end)));
}

Block widen_loads(Block stores, const std::vector<Memory>& memories) {
  std::map<Key, std::map<int64_t, bool>> groups;
  for (const Expr e : nodes_of(expressions_of(stores), kUsesMemory)) {
    if (e->op != Op::Load) continue;
    const LoadParts p = parts_of(e);
    groups[key_of(p.memory, p.address, p.predicate, p.fill)][offset_of(p.address)] = true;
  }
  Rewriter widen(kUsesMemory, [&](Expr e, const Exprs& args) {
    if (e->op != Op::Load || args != e->args) return Expr();
    LoadParts p = parts_of(e);
    const Memory& memory = memories[p.memory];
    const auto& offsets = groups[key_of(p.memory, p.address, p.predicate, p.fill)];
    const int64_t offset = offset_of(p.address);
    for (p.width = widest_access(memory, p.address); p.width > 1; p.width /= 2) {
      const int64_t first = floor_divide(offset, p.width) * p.width;
      const int lower = count_between(offsets, first, first + (p.width / 2));
      const int upper = count_between(offsets, first + (p.width / 2), first + p.width);
      const bool stays_inside =
          memory.is_scratch() || lower + upper == p.width || is_false(modulo(memory.span, p.width));
      if (lower == 0 || upper == 0 || !stays_inside) continue;
      p.address = p.address + (first - offset);
      return intern({.op = Op::Element,
                     .type = e->type,
                     .exact_in = e->exact_in,
                     .value = offset - first,
                     .args = {load(p, e->exact_in)},
                     .range = e->range});
    }
    return e;
  });
  for (Statement& store : stores) {
    for (Expr* e : {store.values.data(), &store.address, &store.predicate}) *e = widen(*e);
  }
  return stores;
}

}  // namespace

Block widen_accesses(const Block& stores, const std::vector<Memory>& memories) {
  const Block narrow = widen_loads(stores, memories);
  std::map<Key, std::map<int64_t, Expr>> groups;
  for (const Statement& s : narrow)
    groups[key_of(s.memory, s.address, s.predicate, {})][offset_of(s.address)] = s.values[0];
  Block wide;
  for (Statement s : narrow) {
    const auto& values = groups[key_of(s.memory, s.address, s.predicate, {})];
    const int64_t offset = offset_of(s.address);
    int width = widest_access(memories[s.memory], s.address);
    const auto first = [&] { return floor_divide(offset, width) * width; };
    while (count_between(values, first(), first() + width) < width) width /= 2;
    if (offset != first()) continue;
    for (int i = 1; i < width; ++i) s.values.push_back(values.at(offset + i));
    wide.push_back(std::move(s));
  }
  return wide;
}

}  // namespace millpond
