#include "schedule/prefetch.h"

#include <ranges>
#include <set>

#include "expr/index.h"
#include "expr/rewrite.h"

namespace millpond {
namespace {

constexpr int64_t kCachedBytes = 128 << 10;
constexpr int64_t kMostPerItem = 1000;
constexpr int64_t kLongestBoundedLoop = 1 << 16;
constexpr int64_t kLinesAhead = 96;

}  // namespace

Runs runs_of(const Stream& stream, const Shapes& shapes) {
  const Buffer& buffer = *stream.buffer;
  Runs runs{.length = 1};
  for (const int d : memory_order(buffer, shapes) | std::views::reverse) {
    if (is_false(buffer.strides[d]) || is_true(stream.extents[d])) continue;
    const Expr extent =
        shapes.hint(stream.extents[d]) > shapes.hint(buffer.sizes[d]) ? buffer.sizes[d] : stream.extents[d];
    if (runs.counts.empty() && shapes.hint(buffer.strides[d] - runs.length) * size_of(buffer.dtype) < kLineBytes) {
      runs.length = runs.length + (extent - 1) * buffer.strides[d];
    } else {
      runs.counts.push_back(extent);
      runs.strides.push_back(buffer.strides[d]);
    }
  }
  return runs;
}

Prefetcher::Prefetcher(const Layout& layout, const Shapes& shapes, const Exprs& next)
    : layout_(layout), shapes_(shapes) {
  Rewriter in_next_tile(kUsesThread, [&](Expr e, const Exprs&) { return e->op == Op::Var ? next[e->value] : Expr(); });
  int64_t bytes = 0;
  for (const Stream& stream : layout.streams) {
    const int size = size_of(stream.buffer->dtype);
    if (layout.memories[stream.memory].streamed) continue;
    if (shapes.hint(stream.buffer->span) < kCachedBytes / size || is_constant(stream.first)) continue;
    const Expr first = variable(VarKind::Group, kMaxRank + 1 + count(fetched_), kUsesThread);
    const Runs& runs = fetched_.emplace_back(Fetched{stream.memory, first, runs_of(stream, shapes)}).runs;
    preamble_.push_back(bind(first, in_next_tile(stream.first)));
    bytes = saturating_add(bytes, shapes.hint(product(runs.counts) * max(runs.length * size, kLineBytes)));
  }
  if (bytes > kMaxPrefetchedBytes) {
    is_too_large_ = true;
    fetched_.clear();
    preamble_.clear();
  }
}

Block Prefetcher::ahead_of(const Item& item, const Region& region, const Order& order) const {
  if (!is_too_large_) return {};
  const auto inward = order | std::views::reverse;
  const auto stepped = std::ranges::find_if(inward, [&](int d) {
    const bool is_row = d == order.back();
    return !is_constant(item.variables[d]) && shapes_.hint(region.counts[d]) >= (is_row ? 2 * kLinesAhead : 4);
  });
  // The lines that an access touches are fetched some steps of a variable early.
  std::map<uint32_t, std::pair<Expr, Block>> by_variable;
  std::set<std::tuple<int, uint32_t, int64_t>> lines;
  const auto add = [&](int memory, Expr address) {
    Expr variable = stepped == inward.end() ? Expr() : item.variables[*stepped];
    for (const Expr e : nodes_of({address}, kUsesAnyFold)) {
      if (e->op == Op::Var && (!variable || e->uses > variable->uses)) variable = e;
    }
    const int64_t line = floor_divide(offset_of(address) * size_of(layout_.memories[memory].dtype), kLineBytes);
    if (layout_.memories[memory].is_scratch() || !variable || uses(address, kUsesLane | kUsesMemory) ||
        !uses(address, variable->uses) || !lines.emplace(memory, without_offset(address)->id, line).second)
      return;
    by_variable.try_emplace(variable->id, variable, Block{})
        .first->second.second.push_back({.kind = Statement::Kind::Prefetch, .memory = memory, .address = address});
  };
  for (const Expr e : nodes_of(expressions_of(item.statements), kUsesMemory)) {
    if (e->op == Op::Load) add(parts_of(e).memory, parts_of(e).address);
  }
  for (const Statement& s : item.statements) {
    if (s.address && !layout_.memories[s.memory].streamed) add(s.memory, s.address);
  }
  Block block;
  for (const auto& [variable, prefetches] : by_variable | std::views::values) {
    const Expr later = variable + ceil_divide(kLinesAhead, count(prefetches));
    for (const Statement& s : prefetches) block.emplace_back(s).address = substitute(s.address, variable, later);
  }
  return block;
}

Block Prefetcher::share_of(int phase, const Item& item, const Order& order) const {
  const Region& region = layout_.regions[phase];
  Expr number = 0;
  for (const int d : order) number = number * region.counts[d] + item.variables[d] - region.begin[d];
  number = max(number, 0);
  Expr counter = 0;
  int64_t trips = 1;
  for (const Expr e : nodes_of(expressions_of(item.statements), kUsesMemory)) {
    if (e->op != Op::Fold || uses(e, kUsesAnyFold)) continue;
    // The bound of a symbolic window's loop says nothing of its length.
    const bool has_bound = !known_on_host(e->args[1]) && e->args[1]->range.hi <= kLongestBoundedLoop;
    const int64_t own = has_bound ? e->args[1]->range.hi : shapes_.hint(e->args[1]);
    if (own > trips) std::tie(counter, trips) = std::pair(e->args[0], own);
  }
  return share_of_step(phase, number * trips + counter, product(region.counts) * trips);
}

Block Prefetcher::share_of_step(int phase, Expr number, Expr items) const {
  Block block;
  const int phases = count(layout_.regions);
  for (const auto& [memory, first, runs] : fetched_) {
    const int64_t line = kLineBytes / size_of(layout_.memories[memory].dtype);
    const int64_t run_lines = ceil_divide(shapes_.hint(runs.length), line);
    const int64_t wanted =
        ceil_divide(run_lines * shapes_.hint(product(runs.counts)), phases * std::max<int64_t>(shapes_.hint(items), 1));
    if (wanted > kMostPerItem) continue;
    // Lines go in batches that lie within one run, so that few need a division to be found.
    const int64_t batch =
        runs.counts.empty() ? wanted : ceil_divide(run_lines, std::max<int64_t>(run_lines / wanted, 1));
    const Expr run_batches = ceil_div(runs.length, batch * line);
    const Expr all = run_batches * product(runs.counts);
    const int64_t batches = ceil_divide(wanted, batch);
    for (int64_t i = 0; i < batches; ++i) {
      Expr rest = min(floor_div(all * phase, phases) + number * batches + i, all - 1);
      Expr address = first + (runs.counts.empty() ? rest : modulo(rest, run_batches)) * (batch * line);
      rest = floor_div(rest, run_batches);
      for (int d = 0; d < count(runs.counts); ++d) {
        address = address + (d + 1 < count(runs.counts) ? modulo(rest, runs.counts[d]) : rest) * runs.strides[d];
        rest = floor_div(rest, runs.counts[d]);
      }
      for (int64_t j = 0; j < batch; ++j)
        block.push_back({.kind = Statement::Kind::Prefetch, .memory = memory, .address = address + (j * line)});
    }
  }
  return block;
}

}  // namespace millpond
