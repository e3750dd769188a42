#include "schedule/streaming.h"

#include <numeric>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"

namespace millpond {
namespace {

/// About what one core has of the last two caches.
constexpr int64_t kCachedBytesPerThread = 4 << 20;
constexpr int64_t kLinesAtOnce = 2;
constexpr int64_t kCrowdedSpacing = 1024;

/// The predicate without lanes, or null if it may hold for only some of them.
Expr for_all_lanes(Expr predicate, int lanes) {
  Exprs parts = conjuncts_of(predicate);
  for (Expr& part : parts) {
    if (!uses(part, kUsesLane)) continue;
    if (part->op != Op::NonNegative) return {};
    const std::optional<int64_t> slope = slope_of(part->args[0], lane(lanes));
    const Expr room = substitute(part->args[0], lane(lanes), 0) + 1;
    if (slope.value_or(0) >= 0 || !is_false(modulo(room, -slope.value_or(0) * lanes))) return {};
    part = at_least(room, 1);
  }
  return all_of(parts);
}

/// The same statements, if their stores to the memory fill whole lines, and so need no masks. The parts of a line come
/// together, or the core could send it to memory half full.
std::optional<Block> in_whole_lines(const Block& statements, int memory, int64_t element_bytes, int lanes) {
  Block sorted;
  std::map<std::pair<uint32_t, int64_t>, Block> unfinished;
  for (Statement s : statements) {
    if (s.kind != Statement::Kind::Store || s.memory != memory) {
      sorted.push_back(std::move(s));
      continue;
    }
    const int64_t bytes = element_bytes * lanes * count(s.values);
    const int64_t offset = offset_of(s.address) * element_bytes;
    s.predicate = for_all_lanes(s.predicate, lanes);
    if (!s.adjacent_lanes || !s.predicate || step_of(s.address) * element_bytes % kLineBytes != 0 ||
        offset % std::min<int64_t>(bytes, kLineBytes) != 0)
      return std::nullopt;
    const std::pair line(without_offset(s.address)->id, floor_divide(offset, kLineBytes));
    unfinished[line].push_back(std::move(s));
    if (count(unfinished[line]) * bytes >= kLineBytes)
      std::ranges::copy(unfinished.extract(line).mapped(), std::back_inserter(sorted));
  }
  const bool stores = std::ranges::count(sorted, memory, &Statement::memory) > 0;
  return stores && unfinished.empty() ? std::optional(sorted) : std::nullopt;
}

/// With AVX2, a load was seen to wait for any streamed store at the same place in another page. Where an item's lines
/// all share a few such places, the distance between two tensors decides whether every load waits.
bool may_stall_loads(const Block& statements, int memory, const Layout& layout) {
  const int64_t element_bytes = size_of(layout.memories[memory].dtype);
  int64_t stores = 0;
  int64_t spacing = 0;
  for (const Statement& s : statements) {
    if (s.memory != memory) continue;
    ++stores;
    spacing = std::gcd(spacing, floor_divide(offset_of(s.address) * element_bytes, kLineBytes) * kLineBytes);
  }
  const auto is_input = [&](Expr e) { return e->op == Op::Load && !layout.memories[e->value].is_scratch(); };
  return spacing > 0 && spacing % kCrowdedSpacing == 0 &&
         std::ranges::count_if(nodes_of(expressions_of(statements), kUsesMemory), is_input) > stores;
}

bool is_large(const Memory& memory, const Machine& machine) {
  return memory.written && !memory.is_scratch() &&
         as_integer(memory.span).value_or(-1) >= machine.processors * kCachedBytesPerThread / size_of(memory.dtype);
}

}  // namespace

bool is_worth_streaming(const Layout& layout, const Machine& machine) {
  const bool scatters_in_place = layout.updates.contains(count(layout.regions) - 1);
  return !scatters_in_place &&
         std::ranges::any_of(layout.memories, [&](const Memory& memory) { return is_large(memory, machine); });
}

bool stream_from_item(Layout& layout, Item& item, const Machine& machine) {
  for (int i = 0; i < count(layout.memories); ++i) {
    Memory& memory = layout.memories[i];
    if (!is_large(memory, machine) || (!machine.has_masks() && may_stall_loads(item.statements, i, layout))) continue;
    if (std::optional<Block> whole = in_whole_lines(item.statements, i, size_of(memory.dtype), machine.lanes)) {
      item.statements = std::move(*whole);
      memory.streamed = true;
    }
  }
  return std::ranges::any_of(layout.memories, &Memory::streamed);
}

void spread_copies(const Layout& layout, std::vector<Item>& items, const Shapes& shapes) {
  std::vector<int64_t> work(items.size());
  int64_t total = 0;
  for (int i = 0; i < count(items); ++i) {
    work[i] = count(nodes_of(expressions_of(items[i].statements), kUsesMemory)) + 1;
    total += work[i] * shapes.hint(product(layout.regions[i].counts));
  }
  for (const Mirror& mirror : layout.output_mirrors) {
    const int64_t lines = shapes.hint(mirror.length) * size_of(layout.memories[mirror.buffer].dtype) / kLineBytes;
    for (int i = 0; i < count(items); ++i) {
      Block& statements = items[i].statements;
      const int64_t share = std::min<int64_t>(ceil_divide(lines * work[i], total), work[i]);
      const int64_t steps = std::min<int64_t>(ceil_divide(share, kLinesAtOnce), count(statements));
      const int64_t places = count(statements);
      for (int64_t step = steps; step > 0; --step) {
        const int64_t own = (share * step / steps) - (share * (step - 1) / steps);
        statements.insert(
            statements.begin() + (places * step / steps),
            {.kind = Statement::Kind::Drain, .values = {own}, .memory = mirror.buffer, .source = mirror.scratch});
      }
    }
  }
}

}  // namespace millpond
