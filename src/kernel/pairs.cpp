#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "kernel/passes.h"
#include "support/check.h"

namespace millpond {
namespace {

constexpr int64_t kHigh = 1 << 16;
/// Added to both halves of a pair of indices, so that a negative one does not borrow from the other.
constexpr int64_t kBias = 0x4000;

/// The dtype that a half of a word would hold this value in.
std::optional<DType> format_of(Expr e) {
  if (e->type == Type::Index && e->range.lo > -kBias && e->range.hi < kBias) return DType::I16;
  return e->type == Type::F32 && e->exact_in && is_half(*e->exact_in) ? e->exact_in : std::nullopt;
}

std::optional<DType> format_of_both(Expr a, Expr b) {
  return is_float(a->type) ? format_of(select(non_negative(position()), a, b)) : std::nullopt;
}

Expr element(Expr word, int which, DType dtype) {
  return intern({.op = Op::Element, .type = compute_type(dtype), .exact_in = dtype, .value = which, .args = {word}});
}

Expr blend(Expr mask, Expr a, Expr b) { return intern({.op = Op::Blend, .type = Type::I32, .args = {mask, a, b}}); }

class Pairer {
 public:
  /// The value where half() is `which`.
  Expr part(Expr e, int which) {
    if (!uses(e, kUsesHalf)) return e;
    const auto found = parts_[which].find(e);
    return found != parts_[which].end() ? found->second : parts_[which][e] = make_part(e, which);
  }

  Expr stored_part(Expr value, int which, DType dtype) {
    Expr code = value;
    while (!is_float(code->type) && (code->op == Op::Cast || code->op == Op::Round)) code = code->args[0];
    // The bias does not reach the low byte.
    const bool is_byte = dtype == DType::U8 && code->type == Type::Index && is_packed(code);
    return is_byte ? element(word(code, DType::I16), which, dtype) : part(value, which);
  }

 private:
  /// Whether the value is computed for both halves at once.
  bool is_packed(Expr e) {
    if (!uses(e, kUsesHalf) || !format_of(e) || e == half()) return false;
    switch (e->op) {
      case Op::Var:
      case Op::Round:
      case Op::Greatest:
      case Op::Least: return true;
      case Op::FoldResult: return is_packed(carries_of(e->args[0])[e->value].variable);
      case Op::Select: return !uses(e->args[0], kUsesHalf) || mask(e->args[0]);
      case Op::Sum: return std::ranges::any_of(e->args, [&](Expr term) { return is_packed(term); });
      default: return false;
    }
  }

  Expr make_part(Expr e, int which) {
    if (e == half()) return which;
    if (is_packed(e)) {
      const DType dtype = *format_of(e);
      const Expr field = element(word(e, dtype), which, dtype);
      return e->type == Type::Index ? cast(Type::Index, field) - kBias : field;
    }
    if (e->op == Op::Var) return carry_variable(e, which);
    if (e->op == Op::FoldResult) return fold_result(e, which);
    Exprs args = e->args;
    for (Expr& arg : args) arg = part(arg, which);
    if (e->op != Op::Load) return rebuild(e, std::move(args));
    return load({static_cast<int>(e->value), args[0], args[1], args[2]}, e->exact_in);
  }

  Expr word(Expr e, DType dtype) {
    if (e->type == Type::Index) return cast(Type::I32, both_indices(e) + (kBias * (kHigh + 1)));
    if (is_constant(e)) return integer(Type::I32, half_bits(dtype, static_cast<float>(e->real())) * (kHigh + 1));
    if (!is_packed(e) || format_of(e) != dtype) return join(part(e, 0), part(e, 1), dtype);
    if (e->op == Op::Round)
      return join(round_to(dtype, part(e->args[0], 0)), round_to(dtype, part(e->args[0], 1)), dtype);
    return packed(e, dtype);
  }

  /// The low half plus 65536 times the high one, which sums can be taken of.
  Expr both_indices(Expr e) {
    if (!uses(e, kUsesHalf)) return e * (kHigh + 1);
    if (e->op == Op::Sum) {
      Exprs terms = e->args;
      for (Expr& term : terms) term = both_indices(term);
      return dot(terms, Exprs(e->ints.begin(), e->ints.end())) + (e->value * (kHigh + 1));
    }
    if (is_packed(e)) return cast(Type::Index, packed(e, DType::I16)) - (kBias * (kHigh + 1));
    if (e->op != Op::Cast || e->args[0]->type != Type::I32 || e->range.lo < 0 || !format_of(e))
      return part(e, 0) + part(e, 1) * kHigh;
    return cast(Type::Index, join(part(e->args[0], 0), part(e->args[0], 1), DType::I16));
  }

  static Expr join(Expr low, Expr high, DType dtype) {
    return intern({.op = Op::Join, .type = Type::I32, .value = static_cast<int64_t>(dtype), .args = {low, high}});
  }

  Expr packed(Expr e, DType dtype) {
    if (const auto found = words_.find(e); found != words_.end()) return found->second;
    if (e->op == Op::Var) return carry_variable(e, kBoth);
    if (e->op == Op::FoldResult) return fold_result(e, kBoth);
    const Expr first = word(e->args[e->args.size() - 2], dtype);
    const Expr second = word(e->args.back(), dtype);
    if (e->op != Op::Select) return words_[e] = blend(test(e->op, e->args[0], e->args[1]), second, first);
    const Expr condition = e->args[0];
    return words_[e] =
               uses(condition, kUsesHalf) ? blend(mask(condition), first, second) : select(condition, first, second);
  }

  Expr test(Op op, Expr a, Expr b) {
    const std::optional<DType> dtype = format_of_both(a, b);
    if (!dtype) return {};
    return intern({.op = Op::PairTest,
                   .type = Type::I32,
                   .value = static_cast<int64_t>(*dtype),
                   .args = {word(a, *dtype), word(b, *dtype)},
                   .ints = {static_cast<int64_t>(op)}});
  }

  /// Null unless the condition compares halves.
  Expr mask(Expr condition) {
    const Exprs& args = condition->args;
    if (condition->op >= Op::Less && condition->op <= Op::NotEqual) return test(condition->op, args[0], args[1]);
    if (condition->op != Op::Or || args[0]->op != Op::Less) return {};
    const Expr lower = args[0]->args[0];
    const Expr higher = args[0]->args[1];
    if (args[1] == is_nan(higher)) return test(Op::Greatest, lower, higher);
    return args[1] == is_nan(lower) ? test(Op::Least, higher, lower) : Expr();
  }

  static Expr carry_variable(Expr e, int which) {
    Node node = *e;
    node.value = -1 - (3 * e->value) - which;
    node.uses &= ~kUsesHalf;
    return which == kBoth ? variable(VarKind::Carry, node.value, node.uses, {}, Type::I32) : intern(std::move(node));
  }

  /// Each carried value becomes one word, or two values.
  Expr fold_result(Expr e, int which) {
    const Expr fold = e->args[0];
    MILLPOND_CHECK(!uses(fold->args[1], kUsesHalf));
    Exprs args{fold->args[0], fold->args[1]};
    Node result = which == kBoth ? Node{.op = Op::FoldResult, .type = Type::I32} : *e;
    for (const auto& [variable, initial, next] : carries_of(fold)) {
      if (variable == carries_of(fold)[e->value].variable) result.value = (count(args) / 3) + (which % kBoth);
      if (is_packed(variable)) {
        const DType dtype = *format_of(variable);
        args.insert(args.end(), {packed(variable, dtype), word(initial, dtype), word(next, dtype)});
        continue;
      }
      for (const int i : {0, 1}) args.insert(args.end(), {part(variable, i), part(initial, i), part(next, i)});
    }
    result.args = {intern({.op = Op::Fold, .args = std::move(args)})};
    result.uses = 0;
    return intern(std::move(result));
  }

  static constexpr int kBoth = 2;
  std::unordered_map<Expr, Expr> parts_[2];
  std::unordered_map<Expr, Expr> words_;
};

}  // namespace

Block split_pairs(const Block& stores, const std::vector<Memory>& memories) {
  Pairer pairer;
  Block block;
  for (const Statement& store : stores) {
    for (const int which : {0, 1}) {
      Statement s = store;
      s.predicate = pairer.part(s.predicate, which);
      if (is_false(s.predicate)) continue;
      s.address = pairer.part(s.address, which);
      s.values = {pairer.stored_part(s.values[0], which, memories[s.memory].dtype)};
      block.push_back(std::move(s));
    }
  }
  return block;
}

}  // namespace millpond
