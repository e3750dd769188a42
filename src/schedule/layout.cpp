#include "schedule/layout.h"

#include <ranges>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"

namespace millpond {
namespace {

/// A CPU reads whole vectors around the elements that it needs.
constexpr int64_t kCpuScratchMargin = 2048;

/// The coordinates from `first` to `first + rise`. Only `first` depends on the tile.
struct Interval {
  Expr first;
  Expr rise;
};
using Box = std::vector<Interval>;

Interval whole(Expr size) { return {0, size - 1}; }

/// The values of a monotone coordinate over a box and a range of taps.
Interval image_of(Expr e, const Box& box, const Interval& taps) {
  if (known_on_host(e)) return {e, 0};
  if (e->op == Op::Var) return e == position() ? taps : box[e->value];
  Exprs firsts;
  Exprs rises;
  for (const Expr arg : e->args) {
    const Interval part = image_of(arg, box, taps);
    firsts.push_back(part.first);
    rises.push_back(part.rise);
  }
  Interval result{.first = rebuild(e, firsts)};
  if (e->op == Op::Sum) {
    result.rise = dot(rises, Exprs(e->ints.begin(), e->ints.end()));
  } else if (e->op == Op::Product) {
    for (int i = 0; i < count(rises); ++i) rises[i] = known_on_host(e->args[i]) ? e->args[i] : rises[i];
    result.rise = product(rises);
  } else if (e->op == Op::FloorDiv) {
    const Expr rise = floor_div(firsts[0] + rises[0], e->args[1]) - result.first;
    result.rise = known_on_host(rise) ? rise : ceil_div(rises[0], e->args[1]);
  } else {
    result.rise = max(rises[0], rises[1]);
  }
  return result;
}

Interval unite(const Interval& a, const Interval& b, Expr size) {
  const Expr gap = b.first - a.first;
  if (!known_on_host(gap)) return whole(size);
  const Expr low = min(gap, 0);
  return {a.first + low, max(a.rise, gap + b.rise) - low};
}

/// Without the coordinates outside the axis, where that is the same for every tile.
Interval clip(const Interval& interval, Expr size) {
  if (!is_constant(interval.first)) return interval;
  const Expr first = max(interval.first, 0);
  const Expr last = interval.first + interval.rise;
  return {first, max((is_constant(last) && !is_constant(size) ? last : min(last, size - 1)) - first, 0)};
}

/// At most `size`, unless that would make a constant symbolic.
Expr at_most(Expr extent, Expr size) { return is_constant(extent) && !is_constant(size) ? extent : min(extent, size); }

class Planner {
 public:
  Planner(const Schedule& schedule, const Machine& machine, const Shapes& shapes)
      : schedule_(schedule), loops_(*schedule.loops), machine_(machine), shapes_(shapes), boxes_(loops_.stages.size()) {
    layout_.scratch_bytes = machine.is_gpu ? 0 : kCpuScratchMargin;
    layout_.regions.resize(schedule.phases.size());
  }

  Layout tiled() {
    const Phase& last = schedule_.phases.back();
    const Exprs items = item_counts(schedule_, last);
    for (int d = 0; d < count(items); ++d) {
      const Expr tile = must_be_whole(d, items[d]) ? items[d] : schedule_.tile[d];
      const Expr tiles = tile == items[d] ? 1 : ceil_div(items[d], tile);
      layout_.tile_counts.push_back(tiles);
      layout_.tile_coordinates.push_back(
          is_true(tiles) ? 0 : variable(VarKind::Group, d, kUsesThread, {0, tiles->range.hi - 1}));
      const Expr elements = tile * last.elements_along(d);
      output_box_.push_back(clip({layout_.tile_coordinates[d] * elements, elements - 1}, schedule_.sizes_of(last)[d]));
    }
    require(expressions_of(loops_.outputs), cover(last, output_box_), {});
    for (int id = count(loops_.stages) - 1; id >= 0; --id) {
      if (boxes_[id]) visit(id);
    }
    Layout layout = place();
    for (int i = 0; i < count(schedule_.phases); ++i) add_updates(layout, i);
    return layout;
  }

  Layout untiled() {
    for (int i = 0; i < count(schedule_.phases); ++i) {
      Region& region = layout_.regions[i];
      for (const int64_t items : shapes_.hints(item_counts(schedule_, schedule_.phases[i])))
        region.counts.emplace_back(items);
      region.begin.resize(region.counts.size(), 0);
    }
    return place();
  }

 private:
  bool must_be_whole(int d, Expr items) const {
    const Phase& last = schedule_.phases.back();
    return std::ranges::any_of(reads_in(expressions_of(loops_.outputs)), [&](Expr read) {
      const auto* scatter = loops_.stages[stage_of(read)].as<Scatter>();
      if (scatter == nullptr) return false;
      const auto is_along = [&](int e) {
        return uses(read->args[scatter->axis], uses_axis(e)) && !is_true(schedule_.sizes_of(last)[e]);
      };
      const bool is_inner = std::any_of(last.order.begin(), std::ranges::find(last.order, d), is_along);
      const bool repeats_work = is_along(d) && (is_inner || !scatter->reach);
      // In place, a tile owns one run of memory. Otherwise, a symbolic size could repeat the work any number of times.
      return schedule_.scatters_in_place ? is_inner || repeats_work : repeats_work && !is_constant(items);
    });
  }

  /// The targets that a tile owns when it scatters in place. Its items may overhang them.
  Interval own_targets(int id) const {
    Box box = output_box_;
    for (int d = 0; d < count(box); ++d) {
      if (is_true(layout_.tile_counts[d])) box[d] = whole(loops_.outputs[0].buffer.sizes[d]);
    }
    return image_of(reads_in({loops_.outputs[0].value}).back()->args[loops_.stages[id].as<Scatter>()->axis], box, {});
  }

  Interval sources_of(int id) const {
    const Scatter& scatter = *loops_.stages[id].as<Scatter>();
    const Interval& targets = (*boxes_[id])[scatter.axis];
    if (!scatter.reach || is_constant(targets.first)) return whole(scatter.source_sizes[scatter.axis]);
    const Interval firsts = image_of(scatter.reach->first, {}, targets);
    return {firsts.first, firsts.rise + scatter.reach->length - 1};
  }

  void add_updates(Layout& layout, int index) const {
    const Phase& phase = schedule_.phases[index];
    const int stage = phase.stage == kOutputs ? schedule_.scatters_in_place.value_or(kOutputs) : phase.stage;
    const Scatter* scatter = stage == kOutputs ? nullptr : loops_.stages[stage].as<Scatter>();
    if (scatter == nullptr) return;
    Updates& updates = layout.updates[index] = {.stage = stage, .order = phase.order};
    updates.target = phase.stage == kOutputs ? layout.outputs[0] : layout.scratch.at({stage, Part::Value});
    if (phase.stage == kOutputs) updates.target.strides = strides_in_output(loops_, stage).value_or(Exprs{});
    std::erase_if(updates.order, [&](int d) { return d >= count(scatter->source_sizes); });
    const Region& region = layout.regions[index];
    const Interval sources = sources_of(stage);
    for (int d = 0; d < count(scatter->source_sizes); ++d) {
      const int64_t scale = phase.elements_along(d);
      const Expr size = scatter->source_sizes[d];
      const bool is_along = d == scatter->axis;
      updates.sources.begin.push_back(is_along ? max(sources.first, 0) : region.begin[d] * scale);
      updates.sources.end.push_back(min(is_along ? sources.first + sources.rise + 1 : region.end[d] * scale, size));
      updates.sources.counts.push_back(at_most(is_along ? sources.rise + 1 : region.counts[d] * scale, size));
    }
    const Expr size = loops_.stages[stage].sizes[scatter->axis];
    const Interval own = (*boxes_[stage])[scatter->axis];
    updates.first = max(own.first, 0);
    updates.end = min(own.first + own.rise + 1, size);
  }

  void require(const Exprs& roots, const Box& box, const std::optional<Interval>& taps) {
    for (const Expr read : reads_in(roots)) {
      const Exprs& sizes = loops_.stages[stage_of(read)].sizes;
      std::optional<Box>& known = boxes_[stage_of(read)];
      Box needed;
      for (int d = 0; d < count(sizes); ++d) {
        const bool bounded = is_monotone(read->args[d]) && (taps || !uses(read->args[d], kUsesPosition));
        const Interval part = bounded ? image_of(read->args[d], box, taps.value_or(Interval{})) : whole(sizes[d]);
        needed.push_back(known ? unite((*known)[d], part, sizes[d]) : part);
      }
      known = std::move(needed);
    }
  }

  /// Records the items that cover the box, and returns the box that they span.
  Box cover(const Phase& phase, Box box) {
    Region& region = layout_.regions[&phase - schedule_.phases.data()];
    const Exprs items = item_counts(schedule_, phase);
    for (int d = 0; d < count(box); ++d) {
      const int64_t size = phase.elements_along(d);
      const Interval blocks = image_of(floor_div(axis(d), size), box, {});
      region.counts.push_back(at_most(blocks.rise + 1, items[d]));
      const bool is_all = region.counts[d] == items[d];
      region.begin.push_back(is_all ? 0 : max(blocks.first, 0));
      region.end.push_back(is_all ? items[d] : min(blocks.first + blocks.rise + 1, items[d]));
      box[d] = is_all ? whole(items[d] * size) : Interval{blocks.first * size, (blocks.rise + 1) * size - 1};
    }
    return box;
  }

  void visit(int id) {
    const Stage& stage = loops_.stages[id];
    Box& box = *boxes_[id];
    const auto* scatter = stage.as<Scatter>();
    if (schedule_.scatters_in_place == id) box[scatter->axis] = own_targets(id);
    if (scatter != nullptr && !scatter->reach) box[scatter->axis] = whole(stage.sizes[scatter->axis]);
    if (const Phase* phase = schedule_.phase_of(id)) {
      for (int d = 0; d < count(box); ++d) box[d] = clip(box[d], stage.sizes[d]);
      box = cover(*phase, box);
    }
    if (scatter != nullptr) {
      require({scatter->initial}, box, {});
      Box sources = box;
      sources[scatter->axis] = sources_of(id);
      require({scatter->target, scatter->value, scatter->mask}, sources, {});
    } else if (const auto* window = stage.as<Window>()) {
      std::optional<Interval> taps;
      if (is_monotone(window->start)) {
        taps = image_of(window->start, box, {});
        taps->rise = taps->rise + extent_of(*window) - 1;
      }
      require(expressions_of(stage), box, taps);
    } else {
      require(expressions_of(stage), box, {});
    }
  }

  Placement place(const Buffer& buffer, bool written) {
    auto found = std::ranges::find(layout_.memories, buffer.slot, &Memory::slot);
    if (found == layout_.memories.end()) {
      found = layout_.memories.insert(
          found, {.dtype = buffer.dtype, .slot = buffer.slot, .aligned = buffer.aligned, .span = buffer.span});
    }
    found->written |= written;
    return {static_cast<int>(found - layout_.memories.begin()), buffer.strides, buffer.offset, buffer.sizes};
  }

  int allocate(DType dtype, Expr elements) {
    const int64_t alignment = machine_.chunk_bytes();
    layout_.memories.push_back(
        {.dtype = dtype, .scratch_offset = layout_.scratch_bytes, .written = true, .aligned = true, .span = elements});
    layout_.scratch_bytes = layout_.scratch_bytes + ceil_div(elements * size_of(dtype), alignment) * alignment;
    return count(layout_.memories) - 1;
  }

  void place_in_scratch(const Phase& phase, const Region& region) {
    const Stage& stage = loops_.stages[phase.stage];
    Exprs extents;
    Exprs origin;
    Exprs limits = item_counts(schedule_, phase);
    for (int d = 0; d < count(limits); ++d) {
      extents.push_back(region.counts[d] * phase.elements_along(d));
      origin.push_back(region.begin[d] * phase.elements_along(d));
      limits[d] = limits[d] * phase.elements_along(d);
    }
    Order order = phase.order;
    std::ranges::stable_partition(order, [&](int d) { return d != phase.lane_axis; });
    const auto* window = stage.as<Window>();
    for (const Part part : {Part::Value, Part::Code}) {
      if (part == Part::Code && (window == nullptr || !window->code)) continue;
      // A GPU is short of scratch memory, and a CPU of time to convert.
      DType dtype = storage_dtype(loops_.read(phase.stage, origin, part));
      if (!machine_.is_gpu || dtype == DType::Bool) dtype = dtype_of(std::max(compute_type(dtype), Type::I32));
      Exprs strides(extents.size());
      Expr span = 1;
      for (const int d : order | std::views::reverse) {
        strides[d] = span;
        span = span * extents[d];
        if (would_collide(as_integer(span).value_or(0) * size_of(dtype), d == order.back()))
          span = span + (machine_.chunk_bytes() / size_of(dtype));
      }
      layout_.scratch[{phase.stage, part}] = {allocate(dtype, span),
                                              strides,
                                              -dot(origin, strides),
                                              limits,
                                              machine_.is_gpu ? -1 : phase.pair_axis,
                                              phase.lanes};
    }
  }

  /// Whether elements this far apart meet in a few of a GPU's banks, or of the sets of a CPU's first cache.
  bool would_collide(int64_t bytes, bool is_row) const {
    return bytes >= 128 && (machine_.is_gpu ? is_row && bytes % 32 == 0 : bytes % 512 == 0);
  }

  static Exprs extents_of(const Box& box, const Exprs& sizes) {
    Exprs extents(box.size());
    for (int d = 0; d < count(box); ++d) extents[d] = at_most(clip(box[d], sizes[d]).rise + 1, sizes[d]);
    return extents;
  }

  static Expr first_in(const Buffer& buffer, const Box& box) {
    Expr first = buffer.offset;
    for (int d = 0; d < count(box); ++d) first = first + max(box[d].first, 0) * buffer.strides[d];
    return first;
  }

  void add_stream(const Buffer& buffer, int memory, const Box& box) {
    layout_.streams.push_back({&buffer, memory, first_in(buffer, box), extents_of(box, buffer.sizes)});
  }

  /// Moves a placement to a new mirror of the box.
  Mirror mirror(Placement& placement, const Buffer& buffer, const Box& box) {
    const int64_t chunk = machine_.chunk_bytes() / size_of(buffer.dtype);
    Mirror mirror{.buffer = placement.memory, .first = first_in(buffer, box), .end = buffer.offset + 1};
    const Exprs extents = extents_of(box, buffer.sizes);
    Expr elements = chunk;
    for (int d = 0; d < count(box); ++d) {
      mirror.end = mirror.end + min(box[d].first + box[d].rise, buffer.sizes[d] - 1) * buffer.strides[d];
      elements = elements + (extents[d] - 1) * buffer.strides[d];
    }
    mirror.origin = floor_div(mirror.first, chunk) * chunk;
    mirror.length = elements - chunk + 1;
    if (!machine_.is_gpu) {
      // A CPU fills one half while it copies out the other.
      const Expr half = ceil_div(elements, chunk) * chunk;
      mirror.origin = mirror.origin - modulo(group_index(), 2) * half;
      elements = half * 2;
    }
    placement.memory = mirror.scratch = allocate(buffer.dtype, elements);
    placement.base = placement.base - mirror.origin;
    return mirror;
  }

  Layout place() {
    for (int id = 0; id < count(loops_.stages); ++id) {
      const Stage& stage = loops_.stages[id];
      if (const auto* buffer = stage.as<Buffer>()) {
        layout_.buffers[id] = place(*buffer, false);
        if (boxes_[id]) add_stream(*buffer, layout_.buffers[id].memory, *boxes_[id]);
      }
      if (const auto* scatter = stage.as<Scatter>(); scatter != nullptr && scatter->fault)
        layout_.faults[id] = place(*scatter->fault, true);
    }
    for (const Output& output : loops_.outputs) {
      layout_.outputs.push_back(place(output.buffer, true));
      if (!output_box_.empty()) add_stream(output.buffer, layout_.outputs.back().memory, output_box_);
    }
    for (int i = 0; i + 1 < count(schedule_.phases); ++i) place_in_scratch(schedule_.phases[i], layout_.regions[i]);
    for (const int id : schedule_.mirrored_inputs) {
      layout_.input_mirrors.push_back(
          mirror(layout_.buffers[id], *loops_.stages[id].as<Buffer>(), boxes_[id].value_or(Box{})));
    }
    for (int i = 0; schedule_.mirrors_outputs && i < count(loops_.outputs); ++i) {
      const Buffer& buffer = loops_.outputs[i].buffer;
      layout_.output_mirrors.push_back(mirror(layout_.outputs[i], buffer, output_box_));
      layout_.is_valid &= layout_.output_mirrors.back().length == product(extents_of(output_box_, buffer.sizes));
    }
    if (!machine_.is_gpu)
      layout_.scratch_bytes = schedule_.uses_scratch() ? layout_.scratch_bytes + kCpuScratchMargin : 0;
    return std::move(layout_);
  }

  const Schedule& schedule_;
  const Loops& loops_;
  const Machine& machine_;
  const Shapes& shapes_;
  std::vector<std::optional<Box>> boxes_;
  Box output_box_;
  Layout layout_;
};

}  // namespace

Layout lay_out(const Schedule& schedule, const Machine& machine, const Shapes& shapes) {
  return Planner(schedule, machine, shapes).tiled();
}

Layout lay_out_untiled(const Schedule& schedule, const Machine& machine, const Shapes& shapes) {
  return Planner(schedule, machine, shapes).untiled();
}

std::optional<Exprs> strides_in_output(const Loops& loops, int scatter) {
  const Stage& stage = loops.stages[scatter];
  const Scatter& body = *stage.as<Scatter>();
  const auto& [buffer, value, when] = loops.outputs[0];
  const Expr read = value->op == Op::Round ? value->args[0] : value;
  const bool rounds_sums = body.adds && size_of(stage.dtype) < 4;
  if (loops.outputs.size() > 1 || when || read->op != Op::Read || stage_of(read) != scatter || rounds_sums ||
      buffer.dtype != stage.dtype || buffer.sizes.size() < stage.sizes.size() ||
      product(buffer.sizes) != product(stage.sizes))
    return std::nullopt;
  Exprs strides(buffer.strides.begin(), buffer.strides.begin() + count(stage.sizes));
  // A plane of several axes is one axis to the Scatter.
  if (buffer.sizes.size() > stage.sizes.size()) strides.back() = buffer.strides.back();
  Expr gap = dot(read->args, strides) - dot(axes(count(buffer.sizes)), buffer.strides);
  for (int d = 0; d < count(buffer.sizes); ++d) {
    if (is_true(buffer.sizes[d])) gap = substitute(gap, axis(d), 0);
    if (d == body.axis || d >= count(stage.sizes)) continue;
    if (buffer.sizes[d] != stage.sizes[d] || (read->args[d] != axis(d) && !is_true(stage.sizes[d])))
      return std::nullopt;
  }
  return is_false(gap) ? std::optional(strides) : std::nullopt;
}

Exprs item_counts(const Schedule& schedule, const Phase& phase) {
  Exprs counts = schedule.sizes_of(phase);
  for (int d = 0; d < count(counts); ++d) counts[d] = ceil_div(counts[d], phase.elements_along(d));
  return counts;
}

}  // namespace millpond
