#include "expr/rewrite.h"
#include "support/check.h"

namespace millpond {
namespace {

std::string format_variable(Expr e) {
  constexpr std::string_view prefixes[] = {"s", "i", "tap", "lane", "half", "thread", "tile", "j", "k", "carry"};
  const VarKind kind = e->kind();
  const std::string_view prefix = prefixes[static_cast<int>(kind)];
  return kind >= VarKind::Position && kind <= VarKind::Thread ? std::string(prefix)
                                                              : fmt::format("{}{}", prefix, e->value);
}

std::string format_sum(Expr e, const std::vector<std::string>& terms) {
  std::string text;
  for (int i = 0; i < count(terms); ++i) {
    const int64_t scale = std::abs(e->ints[i]);
    if (i > 0 || e->ints[i] < 0) text += e->ints[i] < 0 ? " - " : " + ";
    text += scale == 1 ? terms[i] : fmt::format("{}*{}", scale, terms[i]);
  }
  return e->value == 0 ? text : fmt::format("{} {} {}", text, e->value < 0 ? '-' : '+', std::abs(e->value));
}

}  // namespace

std::string_view name_of(Op op) {
  constexpr std::string_view names[] = {"const",     "var",       "sum",         "product",
                                        "floor_div", "min",       "max",         "non_negative",
                                        "add",       "sub",       "mul",         "div",
                                        "neg",       "abs",       "sqrt",        "rsqrt",
                                        "exp",       "log",       "erf",         "tanh",
                                        "pow",       "greatest",  "least",       "quotient",
                                        "cast",      "round",     "less",        "less_equal",
                                        "equal",     "not_equal", "and",         "or",
                                        "not",       "select",    "read",        "load",
                                        "element",   "join",      "pair_test",   "blend",
                                        "shuffle",   "fold",      "fold_result", "div_multiplier",
                                        "div_shift"};
  static_assert(std::size(names) == static_cast<size_t>(Op::DivShift) + 1);
  return names[static_cast<int>(op)];
}

std::string_view name_of(Type type) {
  constexpr std::string_view names[] = {"bool", "index", "i32", "i64", "f32", "f64"};
  return names[static_cast<int>(type)];
}

std::string format_node(Expr e, const std::function<std::string(Expr)>& operand) {
  std::vector<std::string> args(e->args.size());
  std::ranges::transform(e->args, args.begin(), operand);
  const std::string list = fmt::to_string(fmt::join(args, ", "));
  switch (e->op) {
    case Op::Const:
      if (e->type == Type::Index) return fmt::to_string(e->value);
      return fmt::format("{}:{}", is_float(e->type) ? fmt::to_string(e->real()) : fmt::to_string(e->value),
                         name_of(e->type));
    case Op::Var: return format_variable(e);
    case Op::Sum: return format_sum(e, args);
    case Op::Product: return fmt::to_string(fmt::join(args, "*"));
    case Op::Cast: return fmt::format("{}({})", name_of(e->type), list);
    case Op::Round: return fmt::format("{}({})", name_of(static_cast<DType>(e->value)), list);
    case Op::Read: return fmt::format("t{}{}[{}]", e->value, e->ints[0] == 0 ? "" : ".code", list);
    case Op::Load: return fmt::format("load(m{} x{}, {})", e->value, e->ints[0], list);
    case Op::Shuffle: return fmt::format("shuffle({}; {})", list, fmt::join(e->ints, " "));
    case Op::Element:
    case Op::FoldResult: return fmt::format("{}[{}]", list, e->value);
    default: return fmt::format("{}({})", name_of(e->op), list);
  }
}

std::string to_string(Expr e) {
  int nodes_left = 200;
  const std::function<std::string(Expr)> print = [&](Expr node) {
    return --nodes_left < 0 ? std::string("...") : format_node(node, print);
  };
  return print(e);
}

std::string to_string(const Exprs& list) {
  std::vector<std::string> items(list.size());
  std::ranges::transform(list, items.begin(), [](Expr e) { return to_string(e); });
  return fmt::format("[{}]", fmt::join(items, ", "));
}

}  // namespace millpond
