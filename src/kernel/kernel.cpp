#include "kernel/kernel.h"

#include "expr/rewrite.h"
#include "support/check.h"

namespace millpond {
namespace {

using Kind = Statement::Kind;

std::string name_of(Expr e) { return e->args.empty() ? to_string(e) : fmt::format("%{}", e->id); }

std::string describe(const Statement& s) {
  std::vector<std::string> values(s.values.size());
  std::ranges::transform(s.values, values.begin(), [](Expr e) { return name_of(e); });
  const std::string place = s.address ? fmt::format("m{}[{}]", s.memory, name_of(s.address)) : "";
  switch (s.kind) {
    case Kind::Let:
      return fmt::format("{} = {}", values[0], format_node(s.values[0], [](Expr e) { return name_of(e); }));
    case Kind::Bind: return fmt::format("{} = {}", name_of(s.variable), values[0]);
    case Kind::Store: return fmt::format("{} = {} if {}", place, fmt::join(values, ", "), name_of(s.predicate));
    case Kind::Update:
      return fmt::format("in order: {} {} {} if {}", place, s.adds ? "+=" : "=", values[0], name_of(s.predicate));
    case Kind::Copy: return fmt::format("copy m{}[{}] to {}", s.source, values[0], place);
    case Kind::Queue: return fmt::format("queue {} lines from m{}[{}] to {}", values[1], s.source, values[0], place);
    case Kind::Drain: return fmt::format("copy {} queued lines of m{}", values[0], s.source);
    case Kind::Prefetch: return "prefetch " + place;
    case Kind::For: return fmt::format("for {} in range({}):", name_of(s.variable), fmt::join(values, ", "));
    case Kind::If: return fmt::format("if {}:", name_of(s.predicate));
    case Kind::Barrier: return "barrier";
  }
  MILLPOND_UNREACHABLE();
}

void print(const Block& block, int depth, std::string& text) {
  for (const Statement& s : block) {
    text += fmt::format("{:{}}{}\n", "", 2 * depth, describe(s));
    print(s.body, depth + 1, text);
    for (const Expr fold : s.folds) {
      for (const Carry& c : carries_of(fold)) {
        text += fmt::format("{:{}}{} of {} = {}, at first {}\n", "", 2 * (depth + 1), name_of(c.variable),
                            name_of(fold), name_of(c.next), name_of(c.initial));
      }
    }
  }
}

}  // namespace

std::vector<int> Kernel::slots() const {
  std::vector<int> found;
  for (const Memory& memory : memories) {
    if (!memory.is_scratch()) found.push_back(memory.slot);
  }
  if (workspace_slot) found.push_back(*workspace_slot);
  return found;
}

Expr group_index() { return variable(VarKind::Group, kMaxRank, kUsesThread, {.lo = 0}); }
Expr thread_index(int threads) { return variable(VarKind::Thread, 0, kUsesThread, {0, threads - 1}); }
Expr division_multiplier(Expr divisor) { return intern({.op = Op::DivMultiplier, .args = {divisor}}); }
Expr division_shift(Expr divisor) { return intern({.op = Op::DivShift, .args = {divisor}}); }

bool is_prepared_division(const Kernel& kernel, Expr e) {
  return e->op == Op::FloorDiv && !kernel.wide && !is_constant(e->args[1]) && known_on_host(e->args[1]);
}

Expr load(const LoadParts& parts, std::optional<DType> exact_in) {
  if (is_false(parts.predicate)) return parts.fill;
  const Expr fill = is_true(parts.predicate) ? integer(parts.fill->type, 0) : parts.fill;
  return intern({.op = Op::Load,
                 .type = fill->type,
                 .exact_in = exact_in,
                 .value = parts.memory,
                 .args = {parts.address, parts.predicate, fill},
                 .ints = {parts.width, parts.adjacent_lanes ? 1 : 0},
                 .uses = kUsesMemory | (parts.adjacent_lanes ? kUsesLane : 0)});
}

LoadParts parts_of(Expr load) {
  return {static_cast<int>(load->value),   load->args[0],     load->args[1], load->args[2],
          static_cast<int>(load->ints[0]), load->ints[1] != 0};
}

std::vector<Carry> carries_of(Expr fold) {
  std::vector<Carry> carries;
  for (int i = 2; i < count(fold->args); i += 3)
    carries.push_back({fold->args[i], fold->args[i + 1], fold->args[i + 2]});
  return carries;
}

Statement loop(Expr variable, Expr begin, Expr end, Expr step, Block body) {
  return {.kind = Kind::For, .variable = variable, .values = {begin, end, step}, .body = std::move(body)};
}

Statement bind(Expr variable, Expr value) { return {.kind = Kind::Bind, .variable = variable, .values = {value}}; }
Statement when(Expr condition, Block body) {
  return {.kind = Kind::If, .predicate = condition, .body = std::move(body)};
}

Exprs expressions_of(const Statement& statement) {
  Exprs all = statement.values;
  if (statement.address) all.push_back(statement.address);
  if (statement.predicate) all.push_back(statement.predicate);
  return all;
}

Exprs expressions_of(const Block& block) {
  Exprs all;
  for (const Statement& statement : block) {
    for (const Exprs& part : {expressions_of(statement), expressions_of(statement.body)})
      all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

bool contains(const Block& block, Statement::Kind kind) {
  return std::ranges::any_of(block, [&](const Statement& s) { return s.kind == kind || contains(s.body, kind); });
}

std::vector<std::pair<Expr, int64_t>> ordered_terms(Expr sum) {
  std::vector<std::pair<Expr, int64_t>> terms(sum->args.size());
  for (int i = 0; i < count(terms); ++i) terms[i] = {sum->args[i], sum->ints[i]};
  // A size times a constant is what tells neighbouring rows apart, so it comes late, like the offset.
  std::ranges::stable_sort(terms, {}, [](const auto& term) {
    const Expr e = term.first;
    return std::tuple(uses(e, kUsesLane), uses(e, kUsesMemory), known_on_host(e), e->uses);
  });
  return terms;
}

std::string to_string(const Kernel& kernel) {
  std::string text = fmt::format("kernel {}: {} groups of {} threads with {} lanes\n", kernel.name,
                                 to_string(kernel.groups), kernel.threads, kernel.lanes);
  for (int i = 0; i < count(kernel.memories); ++i) {
    const Memory& memory = kernel.memories[i];
    const std::string place =
        memory.is_scratch() ? "scratch at " + to_string(memory.scratch_offset) : fmt::format("buffer {}", memory.slot);
    text += fmt::format("  m{}: {} in {}\n", i, name_of(memory.dtype), place);
  }
  for (const Expr scalar : kernel.scalars)
    text += fmt::format("  {} = {}, from the host\n", name_of(scalar), to_string(scalar));
  print(kernel.body, 1, text);
  return text;
}

}  // namespace millpond
