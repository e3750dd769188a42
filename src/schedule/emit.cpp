#include "schedule/emit.h"

#include <ranges>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "kernel/passes.h"
#include "schedule/cost.h"
#include "schedule/prefetch.h"
#include "schedule/streaming.h"
#include "support/check.h"

namespace millpond {
namespace {

using Kind = Statement::Kind;

/// Half of the range of an int32, which leaves room for tiles and windows that overhang.
constexpr int64_t kNarrowLimit = int64_t{1} << 30;

void append(Block& block, const Block& more) { block.insert(block.end(), more.begin(), more.end()); }

Expr counter(int level, Expr end) {
  return variable(VarKind::Loop, kMaxRank + level, uses_loop(kMaxRank + level),
                  {0, std::max<int64_t>(end->range.hi - 1, 0)});
}

/// The coordinates of number `flat` in a box that is walked in this order.
Exprs split_index(Expr flat, const Exprs& counts, const Order& order) {
  Exprs coordinates(counts.size(), 0);
  const auto outermost = std::ranges::find_if(order, [&](int d) { return !is_true(counts[d]); });
  for (const int d : order | std::views::reverse) {
    if (is_true(counts[d])) continue;
    coordinates[d] = d == *outermost ? flat : modulo(flat, counts[d]);
    flat = floor_div(flat, counts[d]);
  }
  return coordinates;
}

Block bind_all(const Exprs& variables, const Exprs& values) {
  Block block;
  for (int d = 0; d < count(variables); ++d) {
    if (!is_constant(variables[d])) block.push_back(bind(variables[d], values[d]));
  }
  return block;
}

/// Always a scope of its own, since phases reuse variables and the memory that they read changes between them.
Block guarded(Expr condition, Block body) { return {when(condition, std::move(body))}; }

class Emitter {
 public:
  Emitter(Schedule schedule, const Machine& machine, Shapes& shapes, const Shapes& typical)
      : schedule_(std::move(schedule)),
        machine_(machine),
        shapes_(shapes),
        typical_(typical),
        layout_(lay_out(schedule_, machine, typical)),
        thread_(thread_index(schedule_.threads)) {}

  ScheduledKernel run(int free_slot) {
    MILLPOND_CHECK(layout_.is_valid);
    for (const Phase& phase : schedule_.phases) items_.push_back(item_of(phase));
    if (!machine_.is_gpu) stream_outputs();
    Kernel& kernel = result_.kernel;
    kernel = {.name = name(),
              .memories = layout_.memories,
              .groups = product(layout_.tile_counts),
              .threads = schedule_.threads,
              .lanes = machine_.lanes,
              .scratch_bytes = layout_.scratch_bytes,
              .wide = !shapes_.holds(fits_32_bits())};
    if (machine_.is_gpu && !schedule_.uses_scratch()) {
      emit_flat(kernel);
    } else if (machine_.is_gpu && !shapes_.holds(at_least(scratch_limit(schedule_, machine_), kernel.scratch_bytes))) {
      // A fixed number of groups take the tiles in turn, so the workspace does not grow with the batch.
      const Expr tiles = std::exchange(kernel.groups, min(kernel.groups, 2 * machine_.processors));
      kernel.workspace_slot = free_slot;
      // PoCL loses the stores before a barrier that ends a loop, so this one begins it.
      Block body{{.kind = Kind::Barrier}};
      append(body, tile(counter(1, tiles)));
      kernel.body = {loop(counter(1, tiles), group_index(), tiles, kernel.groups, std::move(body))};
    } else {
      kernel.body = tile(group_index());
    }
    linearize(kernel);
    result_.description = describe();
    return std::move(result_);
  }

 private:
  /// Built from the names of registered ops alone, never from a user's text.
  std::string name() const {
    std::vector<std::string> ops;
    for (const Stage& stage : schedule_.loops->stages) {
      if (stage.as<Buffer>() == nullptr && ops.size() < 3 && std::ranges::count(ops, stage.op) == 0)
        ops.push_back(stage.op);
    }
    return ops.empty() ? "millpond_pointwise" : fmt::format("millpond_{}", fmt::join(ops, "_"));
  }

  Expr fits_32_bits() const {
    Exprs amounts{product(schedule_.loops->outputs[0].buffer.sizes), layout_.scratch_bytes};
    for (const Memory& memory : layout_.memories) amounts.push_back(memory.span);
    for (const Stage& stage : schedule_.loops->stages) {
      amounts.push_back(product(stage.sizes));
      if (const auto* scatter = stage.as<Scatter>()) {
        amounts.push_back(product(scatter->source_sizes));
        for (const Expr e : scatter->reach ? nodes_of({scatter->reach->first}, kUsesPosition) : Exprs{})
          amounts.push_back(substitute(e, position(), stage.sizes[scatter->axis]));
      }
      if (const auto* window = stage.as<Window>()) {
        const Expr reach = window->limit + extent_of(*window);
        amounts.push_back(window->radix ? reach * window->radix : reach);
        if (!slope_of(window->start, axis(window->axis)) && window->period == 1)
          amounts.push_back(window->limit * stage.sizes[window->axis]);
      }
    }
    for (Expr& amount : amounts) amount = below(amount, kNarrowLimit);
    return all_of(amounts);
  }

  Item item_of(const Phase& phase) {
    std::optional<Item> item = build_item(schedule_, phase, layout_, machine_, kUnbounded);
    MILLPOND_CHECK(item.has_value());
    result_.regroups |= item->regroups;
    return std::move(*item);
  }

  /// Items that fill whole lines stream them at once. Others go through scratch, if a tile's outputs are single runs.
  void stream_outputs() {
    if (!is_worth_streaming(layout_, machine_) || stream_from_item(layout_, items_.back(), machine_)) return;
    if (std::ranges::any_of(schedule_.loops->outputs, [](const Output& output) { return bool{output.when}; })) return;
    schedule_.mirrors_outputs = true;
    Layout mirrored = lay_out(schedule_, machine_, typical_);
    schedule_.mirrors_outputs = mirrored.is_valid;
    if (!mirrored.is_valid) return;
    layout_ = std::move(mirrored);
    for (const Mirror& mirror : layout_.output_mirrors) layout_.memories[mirror.buffer].streamed = true;
    items_.back() = item_of(schedule_.phases.back());
    spread_copies(layout_, items_, typical_);
  }

  void emit_flat(Kernel& kernel) {
    const Phase& phase = schedule_.phases[0];
    const Exprs counts = item_counts(schedule_, phase);
    const Item& item = items_[0];
    const Expr flat = group_index() * schedule_.threads + thread_;
    Block body = bind_all(item.variables, split_index(flat, counts, phase.order));
    append(body, item.statements);
    kernel.groups = ceil_div(product(counts), schedule_.threads);
    kernel.body = guarded(below(flat, product(counts)), std::move(body));
  }

  Block tile(Expr number) {
    Block block =
        bind_all(layout_.tile_coordinates, split_index(number, layout_.tile_counts, schedule_.phases.back().order));
    const auto then = [&](const Block& step) {
      if (machine_.is_gpu && std::exchange(needs_barrier_, true)) block.push_back({.kind = Kind::Barrier});
      append(block, step);
    };
    if (!machine_.is_gpu) {
      append(block, prefetcher_
                        .emplace(layout_, typical_,
                                 split_index(number + 1, layout_.tile_counts, schedule_.phases.back().order))
                        .preamble());
    }
    Block copies;
    for (const Mirror& mirror : layout_.input_mirrors) append(copies, copy_in(mirror));
    if (!copies.empty()) then(copies);
    for (int i = 0; i < count(schedule_.phases); ++i) {
      const Phase& phase = schedule_.phases[i];
      const Region& region = layout_.regions[i];
      Item& item = items_[i];
      if (prefetcher_) {
        const Block share = prefetcher_->share_of(i, item, phase.order);
        item.statements.insert(item.statements.begin(), share.begin(), share.end());
      }
      if (phase.waits) first_thread_ = 0;
      needs_barrier_ &= phase.waits;
      then(visit(item, region, phase.order, &phase));
      first_thread_ =
          (first_thread_ + (ceil_divide(typical_.hint(product(region.counts)), kWarp) * kWarp)) % schedule_.threads;
      if (layout_.updates.contains(i)) then(scatter(layout_.updates.at(i)));
    }
    copies.clear();
    for (const Mirror& mirror : layout_.output_mirrors) append(copies, copy_out(mirror));
    if (!copies.empty()) then(copies);
    return block;
  }

  /// The group's threads share out the numbers below `end`, of which there are at most `most`.
  Block share_out(Expr end, Expr most, const std::function<Block(Expr)>& body, int64_t first_thread = 0) const {
    const Expr turn = modulo(thread_ + (first_thread == 0 ? 0 : schedule_.threads - first_thread), schedule_.threads);
    if (most->range.hi <= schedule_.threads) return guarded(below(turn, end), body(turn));
    return {loop(counter(0, most), turn, end, schedule_.threads, body(counter(0, most)))};
  }

  /// Before AVX-512, masked moves are slow or missing. The item in the middle of a row tells which are seldom needed.
  Block sparing_masks(Block block, const Item& item, const Phase& phase) const {
    if (phase.lane_axis < 0 || machine_.has_masks()) return block;
    const Expr variable = item.variables[phase.lane_axis];
    const int64_t middle = (typical_.hint(item_counts(schedule_, phase)[phase.lane_axis]) - 1) / 2;
    return branch_around_masks(std::move(block), phase.lanes, [&](Expr test) {
      return typical_.hint(is_constant(variable) ? test : substitute(test, variable, middle)) != 0;
    });
  }

  Block visit(const Item& item, const Region& region, const Order& order, const Phase* phase = nullptr) const {
    if (!machine_.is_gpu) {
      Block block = prefetcher_->ahead_of(item, region, order);
      append(block, item.statements);
      if (phase != nullptr) block = sparing_masks(std::move(block), item, *phase);
      block = guarded(boolean(true), std::move(block));
      for (const int d : order | std::views::reverse) {
        const Expr variable = item.variables[d];
        if (!is_constant(variable)) block = {loop(variable, region.begin[d], region.end[d], 1, std::move(block))};
        if (is_constant(variable)) block = guarded(below(region.begin[d], region.end[d]), std::move(block));
      }
      return block;
    }
    return share_out(
        product(region.counts), product(region.counts),
        [&](Expr flat) {
          const auto [coordinates, is_inside] = locate(flat, region, order);
          Block body = bind_all(item.variables, coordinates);
          append(body, item.statements);
          return guarded(is_inside, std::move(body));
        },
        first_thread_);
  }

  static std::pair<Exprs, Expr> locate(Expr flat, const Region& region, const Order& order) {
    Exprs coordinates = split_index(flat, region.counts, order);
    Exprs inside;
    for (int d = 0; d < count(coordinates); ++d) {
      coordinates[d] = coordinates[d] + region.begin[d];
      if (region.end[d] - region.begin[d] != region.counts[d]) inside.push_back(below(coordinates[d], region.end[d]));
    }
    return {coordinates, all_of(inside)};
  }

  Block scatter(const Updates& updates) {
    const Region& sources = updates.sources;
    const Expr total = product(sources.counts);
    if (is_false(total)) return {};
    const auto update = [&](const Exprs& source, Expr is_active) {
      Item item = build_update(*schedule_.loops, updates, layout_, machine_, source, is_active);
      result_.regroups |= item.regroups;
      return item;
    };
    if (!machine_.is_gpu)
      return visit(update(source_variables(*schedule_.loops, updates), boolean(true)), sources, updates.order);
    // A round holds several updates, so that their loads are in flight together.
    const int64_t batch = std::clamp<int64_t>(ceil_divide(typical_.hint(total), schedule_.threads), 1, kUpdatesInRound);
    const Expr rounds = ceil_div(total, batch * schedule_.threads);
    Block body;
    for (int64_t i = 0; i < batch; ++i) {
      const Expr flat = (counter(0, rounds) * batch + i) * schedule_.threads + thread_;
      auto [source, is_inside] = locate(flat, sources, updates.order);
      // Every thread must reach an Update, so those without an element take the last one and stay inactive.
      for (int d = 0; d < count(source); ++d) source[d] = min(source[d], sources.end[d] - 1);
      append(body, update(source, both(is_inside, below(flat, total))).statements);
    }
    Exprs has_sources;
    for (int d = 0; d < count(sources.begin); ++d) has_sources.push_back(below(sources.begin[d], sources.end[d]));
    return {loop(counter(0, rounds), 0, select(all_of(has_sources), rounds, 0), 1, std::move(body))};
  }

  int64_t chunk_of(const Mirror& mirror) const {
    return machine_.chunk_bytes() / size_of(layout_.memories[mirror.buffer].dtype);
  }

  /// Copies the elements `[first, end)` of the buffer, in whole chunks or one at a time.
  Block copy(const Mirror& mirror, bool inward, Expr first, Expr end, bool in_chunks) const {
    const int64_t unit = in_chunks ? chunk_of(mirror) : 1;
    const Memory& scratch = layout_.memories[mirror.scratch];
    const Expr most = in_chunks ? ceil_div(scratch.span, unit) : chunk_of(mirror);
    if ((end - first)->range.hi <= 0) return {};
    return share_out(floor_div(end - first, unit), most, [&](Expr i) {
      const Expr in_buffer = first + i * unit;
      const Expr in_scratch = in_buffer - mirror.origin;
      Statement s{.kind = Kind::Copy,
                  .values = {inward ? in_buffer : in_scratch},
                  .memory = inward ? mirror.scratch : mirror.buffer,
                  .source = inward ? mirror.buffer : mirror.scratch,
                  .address = inward ? in_scratch : in_buffer,
                  .predicate = boolean(true)};
      if (!in_chunks) {
        s.kind = Kind::Store;
        s.values = {
            load({s.source, s.values[0], s.predicate, integer(std::max(compute_type(scratch.dtype), Type::I32), 0)},
                 scratch.dtype)};
      }
      return Block{s};
    });
  }

  Block copy_in(const Mirror& mirror) const {
    const int64_t chunk = chunk_of(mirror);
    const Expr span = layout_.memories[mirror.buffer].span;
    const Expr whole_chunks = floor_div(span, chunk);
    Block block = copy(mirror, true, mirror.origin, min(ceil_div(mirror.end, chunk), whole_chunks) * chunk, true);
    if (whole_chunks * chunk != span)
      append(block, copy(mirror, true, max(whole_chunks * chunk, mirror.origin), mirror.end, false));
    return block;
  }

  Block copy_out(const Mirror& mirror) const {
    const int64_t chunk = chunk_of(mirror);
    const Expr first = ceil_div(mirror.first, chunk) * chunk;
    const Expr end = floor_div(mirror.end, chunk) * chunk;
    Block block = machine_.is_gpu ? copy(mirror, false, first, end, true)
                                  : Block{{.kind = Kind::Queue,
                                           .values = {first - mirror.origin, floor_div(end - first, chunk)},
                                           .memory = mirror.buffer,
                                           .source = mirror.scratch,
                                           .address = first}};
    if (first != mirror.first) append(block, copy(mirror, false, mirror.first, min(first, mirror.end), false));
    if (end != mirror.end) append(block, copy(mirror, false, max(first, end), mirror.end, false));
    return block;
  }

  std::string describe() const {
    const Kernel& kernel = result_.kernel;
    std::string text = fmt::format("{} groups of {} threads", shapes_.hint(kernel.groups), kernel.threads);
    if (!machine_.is_gpu) text = fmt::format("{} tiles", shapes_.hint(kernel.groups));
    if (schedule_.uses_scratch()) {
      text += fmt::format(", each with {} bytes of {}", shapes_.hint(kernel.scratch_bytes),
                          kernel.workspace_slot ? "workspace" : "scratch");
    }
    text += schedule_.mirrored_inputs.empty() ? "\n" : "\ncopy the inputs to scratch\n";
    for (int i = 0; i < count(schedule_.phases); ++i) {
      const Phase& phase = schedule_.phases[i];
      std::string what = "outputs";
      if (phase.stage != kOutputs) {
        const Stage& stage = schedule_.loops->stages[phase.stage];
        const auto* window = stage.as<Window>();
        what = window != nullptr                ? fmt::format("{} along axis {}", stage.op, window->axis)
               : stage.as<Scatter>() != nullptr ? "scatter"
                                                : "operand";
      }
      text += fmt::format("{}: {} items of {}", what, shapes_.hints(layout_.regions[i].counts), phase.block);
      if (phase.pair_axis >= 0) text += fmt::format(", pairs along axis {}", phase.pair_axis);
      text += phase.lane_axis < 0 ? "\n" : fmt::format(", {} lanes along axis {}\n", phase.lanes, phase.lane_axis);
    }
    if (schedule_.scatters_in_place) text += "scatter into the output\n";
    if (schedule_.mirrors_outputs) text += "copy the outputs from scratch\n";
    return std::ranges::any_of(kernel.memories, &Memory::streamed) ? text + "store past the caches\n" : text;
  }

  Schedule schedule_;
  const Machine& machine_;
  Shapes& shapes_;
  const Shapes& typical_;
  Layout layout_;
  Expr thread_;
  std::vector<Item> items_;
  std::optional<Prefetcher> prefetcher_;
  bool needs_barrier_ = false;
  /// Where phases run side by side, each begins with the threads that the last left idle.
  int64_t first_thread_ = 0;
  ScheduledKernel result_;
};

}  // namespace

ScheduledKernel emit(const Schedule& schedule, const Machine& machine, Shapes& shapes, const Shapes& typical,
                     int free_slot) {
  return Emitter(schedule, machine, shapes, typical).run(free_slot);
}

}  // namespace millpond
