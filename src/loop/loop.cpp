#include "loop/loop.h"

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "support/check.h"
#include "support/overloaded.h"

namespace millpond {
namespace {

std::optional<DType> exact_dtype(const Stage& stage) {
  if (stage.as<Buffer>() != nullptr) return stage.dtype;
  if (const auto* pointwise = stage.as<Pointwise>()) return pointwise->value->exact_in;
  const auto* window = stage.as<Window>();
  return window != nullptr && picks(*window) ? window->value->exact_in : std::nullopt;
}

Range code_range(const Window& window) {
  if (window.reducer == Reducer::Route) return {-1, window.code->range.hi};
  return {0, (code_at(window, extent_of(window) - 1) + window.code)->range.hi};
}

std::string describe(const Window& w) {
  std::string text =
      fmt::format("window {} along i{}, {} taps from {} by {} within {}: {}", traits_of(w.reducer).name, w.axis,
                  to_string(w.taps), to_string(w.start), w.step, to_string(w.limit), to_string(w.value));
  if (w.key)
    text += fmt::format(" where i{} = {}", w.axis, to_string(w.key_origin + floor_div(w.key, w.radix) * w.unit));
  return w.code ? fmt::format("{}, with code {}", text, to_string(w.code)) : text;
}

std::string describe(const Buffer& buffer) {
  return fmt::format("buffer {} with strides {} from {}", buffer.slot, to_string(buffer.strides),
                     to_string(buffer.offset));
}

std::string describe(const Pointwise& pointwise) { return to_string(pointwise.value); }

std::string describe(const Scatter& s) {
  return fmt::format("scatter along i{} onto {}: for {} where {}, [{}] {} {}", s.axis, to_string(s.initial),
                     to_string(s.source_sizes), to_string(s.mask), to_string(s.target), s.adds ? "+=" : "=",
                     to_string(s.value));
}

}  // namespace

int Loops::add(Stage stage) {
  stages.push_back(std::move(stage));
  return count(stages) - 1;
}

Expr Loops::read(int stage, Exprs coordinates, Part part) const {
  const Stage& source = stages[stage];
  Node node{.op = Op::Read,
            .value = stage,
            .args = std::move(coordinates),
            .ints = {static_cast<int64_t>(part)},
            .uses = kUsesMemory};
  if (part == Part::Code) {
    node.range = code_range(*source.as<Window>());
  } else {
    node.type = compute_type(source.dtype);
    node.exact_in = exact_dtype(source);
  }
  return intern(std::move(node));
}

std::vector<Expr*> expressions_of(Stage& stage) {
  using Pointers = std::vector<Expr*>;
  Pointers all =
      std::visit(Overloaded{
                     [](Buffer&) { return Pointers{}; },
                     [](Pointwise& p) { return Pointers{&p.value}; },
                     [](Window& w) { return Pointers{&w.value, &w.code, &w.key, &w.key_origin, &w.start, &w.taps}; },
                     [](Scatter& s) { return Pointers{&s.initial, &s.target, &s.value, &s.mask}; },
                 },
                 stage.body);
  std::erase_if(all, [](const Expr* e) { return !*e; });
  return all;
}

Exprs expressions_of(const Stage& stage) {
  Stage copy = stage;
  Exprs all;
  for (const Expr* e : expressions_of(copy)) all.push_back(*e);
  return all;
}

Exprs expressions_of(const std::vector<Output>& outputs) {
  Exprs all;
  for (const Output& output : outputs) {
    all.push_back(output.value);
    if (output.when) all.push_back(output.when);
  }
  return all;
}

Exprs reads_in(const Exprs& roots) {
  Exprs reads = nodes_of(roots, kUsesMemory);
  remove_if(reads, [](Expr e) { return e->op != Op::Read; });
  return reads;
}

Expr code_at(const Window& window, Expr place) { return floor_div(place, window.unit) * window.radix; }

Expr extent_of(const Window& window) { return (window.max_taps - 1) * window.step + 1; }

bool is_reduction(const Stage& stage) {
  const auto* window = stage.as<Window>();
  return window != nullptr && window->reducer != Reducer::Route && is_true(stage.sizes[window->axis]) &&
         is_false(window->start) && window->taps == window->limit && window->step == 1;
}

Exprs grouping_of(const Loops& loops) {
  Exprs numbers;
  for (const Stage& stage : loops.stages) {
    const auto* window = stage.as<Window>();
    if (window != nullptr && window->adds_in_groups)
      numbers.insert(numbers.end(), {window->step / window->unit, window->max_taps});
  }
  return numbers;
}

Exprs dense_strides(const Exprs& sizes, const std::vector<int>& order) {
  Exprs strides(sizes.size());
  Expr stride = 1;
  for (int i = count(order) - 1; i >= 0; --i) {
    strides[order[i]] = stride;
    stride = stride * max(sizes[order[i]], 1);
  }
  return strides;
}

Expr encode_fault(Expr index) {
  const auto number = [](int64_t value) { return integer(Type::I64, value); };
  const Expr stays = either(less(index, number(0)), equal(index, number(INT64_MAX)));
  return select(stays, index, add(index, number(1)));
}

DType dtype_holding(Range range) {
  for (const DType dtype : {DType::U8, DType::I8, DType::I16, DType::I32}) {
    if (range.lo >= range_of(dtype).lo && range.hi <= range_of(dtype).hi) return dtype;
  }
  return DType::I64;
}

DType storage_dtype(Expr value) {
  return value->type == Type::Index ? dtype_holding(value->range) : value->exact_in.value_or(dtype_of(value->type));
}

DType dtype_of(Type type) {
  constexpr DType dtypes[] = {DType::Bool, DType::I64, DType::I32, DType::I64, DType::F32, DType::F64};
  return dtypes[static_cast<int>(type)];
}

Loops prune(const std::vector<Stage>& stages, std::vector<Output> outputs) {
  std::vector<bool> needed(stages.size());
  std::vector<bool> code_needed(stages.size());
  const auto mark = [&](const Exprs& roots) {
    for (const Expr read : reads_in(roots)) {
      needed[stage_of(read)] = true;
      if (part_of(read) == Part::Code) code_needed[stage_of(read)] = true;
    }
  };
  mark(expressions_of(outputs));
  std::vector<std::pair<int, Stage>> kept;
  for (int id = count(stages) - 1; id >= 0; --id) {
    if (!needed[id]) continue;
    Stage& stage = kept.emplace_back(id, stages[id]).second;
    auto* window = std::get_if<Window>(&stage.body);
    if (window != nullptr && !code_needed[id] && !window->unordered) window->code = {};
    mark(expressions_of(std::as_const(stage)));
  }

  Loops pruned{.outputs = std::move(outputs)};
  std::vector<int> new_id(stages.size());
  Rewriter renumber(kUsesMemory, [&](Expr e, const Exprs& args) {
    return e->op == Op::Read ? pruned.read(new_id[stage_of(e)], args, part_of(e)) : Expr();
  });
  for (auto stage = kept.rbegin(); stage != kept.rend(); ++stage) {
    for (Expr* e : expressions_of(stage->second)) *e = renumber(*e);
    new_id[stage->first] = pruned.add(std::move(stage->second));
  }
  for (Output& output : pruned.outputs) {
    output.value = renumber(output.value);
    output.when = renumber(output.when);
  }
  return pruned;
}

std::string to_string(const Loops& loops) {
  std::string text;
  for (int id = 0; id < count(loops.stages); ++id) {
    const Stage& stage = loops.stages[id];
    text += fmt::format("t{}: {}{} = {}\n", id, name_of(stage.dtype), to_string(stage.sizes),
                        std::visit([](const auto& body) { return describe(body); }, stage.body));
  }
  for (const Output& output : loops.outputs) {
    text += fmt::format("store {}{} to {}: {}\n", name_of(output.buffer.dtype), to_string(output.buffer.sizes),
                        describe(output.buffer), to_string(output.value));
  }
  return text;
}

}  // namespace millpond
