#include "loop/split.h"

#include "expr/index.h"
#include "expr/rewrite.h"

namespace millpond {
namespace {

Loops split(const Loops& loops, int split_stage, const Window& partial, Expr parts, Window rest) {
  Loops result{.outputs = loops.outputs};
  Rewriter renumber(kUsesMemory, [&](Expr e, const Exprs& args) {
    return e->op == Op::Read && stage_of(e) >= split_stage ? result.read(stage_of(e) + 1, args, part_of(e)) : Expr();
  });
  for (int id = 0; id < count(loops.stages); ++id) {
    Stage stage = loops.stages[id];
    if (id == split_stage) {
      Stage first = stage;
      first.sizes[partial.axis] = parts;
      first.body = partial;
      result.add(std::move(first));
      Exprs coordinates = axes(count(stage.sizes));
      coordinates[partial.axis] = position();
      rest.taps = rest.max_taps = rest.limit = parts;
      rest.value = result.read(id, coordinates);
      rest.code = partial.code ? result.read(id, coordinates, Part::Code) : Expr();
      stage.body = rest;
    } else {
      for (Expr* e : expressions_of(stage)) *e = renumber(*e);
    }
    result.add(std::move(stage));
  }
  for (Output& output : result.outputs) {
    output.value = renumber(output.value);
    output.when = renumber(output.when);
  }
  return result;
}

}  // namespace

Loops split_into_runs(const Loops& loops, int stage, int64_t length) {
  Window rest = *loops.stages[stage].as<Window>();
  Window partial = rest;
  partial.start = axis(partial.axis) * length;
  partial.taps = partial.max_taps = length;
  if (rest.radix) rest.radix = rest.radix * length;
  return split(loops, stage, partial, ceil_div(rest.limit, length), rest);
}

Loops split_interleaved(const Loops& loops, int stage, int64_t ways) {
  Window rest = *loops.stages[stage].as<Window>();
  Window partial = rest;
  partial.start = axis(partial.axis);
  partial.step = ways;
  partial.taps = partial.max_taps = ceil_div(rest.limit, ways);
  // Even without a use for the winner, ties need it to keep the sign of the first zero.
  rest.unordered = picks(rest) && (rest.code || is_float(rest.value->type));
  if (rest.unordered && !partial.code) partial.code = 0;
  return split(loops, stage, partial, ways, rest);
}

}  // namespace millpond
