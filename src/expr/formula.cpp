#include "expr/formula.h"

#include <bit>
#include <unordered_map>

namespace millpond {
namespace {

int64_t division_shift(int64_t divisor) {
  return std::bit_width(static_cast<uint64_t>(std::max<int64_t>(divisor, 1) - 1));
}

/// For 0 <= a < 2^31, a / divisor is (mulhi(a, multiplier) + a) >> shift (Granlund and Montgomery).
int64_t division_multiplier(int64_t divisor) {
  const auto d = static_cast<uint64_t>(std::clamp<int64_t>(divisor, 1, INT32_MAX));
  return static_cast<int32_t>(((((uint64_t{1} << division_shift(static_cast<int64_t>(d))) - d) << 32) / d) + 1);
}

bool is_integer_op(Expr e) {
  return e->op <= Op::NonNegative || e->op >= Op::DivMultiplier || (e->op >= Op::Equal && e->op <= Op::Select);
}

}  // namespace

Formula::Formula(const Exprs& results, const Exprs& extra, int first_extra) {
  std::unordered_map<Expr, int> step_of;
  const auto compile = [&](const auto& self, Expr e) -> int {
    if (const auto found = step_of.find(e); found != step_of.end()) return found->second;
    Step step{.op = e->op, .value = e->value, .first_operand = 0, .operands = 0};
    if (const auto given = std::ranges::find(extra, e); given != extra.end()) {
      step.op = Op::Var;
      step.value = first_extra + (given - extra.begin());
    } else if (!is_integer_op(e) || (e->op == Op::Var && e->kind() != VarKind::Symbol)) {
      step.op = Op::Const;
      step.value = 0;
    } else {
      std::vector<Operand> operands(e->args.size());
      for (int i = 0; i < count(e->args); ++i)
        operands[i] = {self(self, e->args[i]), e->op == Op::Sum ? e->ints[i] : 1};
      step.first_operand = count(operands_);
      step.operands = count(operands);
      operands_.insert(operands_.end(), operands.begin(), operands.end());
    }
    steps_.push_back(step);
    return step_of[e] = count(steps_) - 1;
  };
  for (const Expr result : results) results_.push_back(compile(compile, result));
}

std::vector<int64_t> Formula::operator()(std::span<const int64_t> inputs) const {
  std::vector<int64_t> values(steps_.size());
  for (int at = 0; at < count(steps_); ++at) {
    const Step& step = steps_[at];
    const std::span operands(operands_.data() + step.first_operand, step.operands);
    const auto arg = [&](int i) { return values[operands[i].step]; };
    int64_t result = step.value;
    switch (step.op) {
      case Op::Var: result = inputs[step.value]; break;
      case Op::Sum:
        for (const Operand& term : operands)
          result = saturating_add(result, saturating_multiply(values[term.step], term.scale));
        break;
      case Op::Product:
      case Op::And:
        result = 1;
        for (const Operand& factor : operands) result = saturating_multiply(result, values[factor.step]);
        break;
      case Op::FloorDiv: result = arg(1) <= 0 ? 0 : floor_divide(arg(0), arg(1)); break;
      case Op::Min: result = std::min(arg(0), arg(1)); break;
      case Op::Max:
      case Op::Or: result = std::max(arg(0), arg(1)); break;
      case Op::NonNegative: result = arg(0) >= 0 ? 1 : 0; break;
      case Op::Equal: result = arg(0) == arg(1) ? 1 : 0; break;
      case Op::Not: result = 1 - arg(0); break;
      case Op::Select: result = arg(0) != 0 ? arg(1) : arg(2); break;
      case Op::DivMultiplier: result = division_multiplier(arg(0)); break;
      case Op::DivShift: result = division_shift(arg(0)); break;
      default: break;
    }
    values[at] = result;
  }
  std::vector<int64_t> results(results_.size());
  std::ranges::transform(results_, results.begin(), [&](int step) { return values[step]; });
  return results;
}

int64_t evaluate(Expr e, std::span<const int64_t> symbols) {
  return is_constant(e) ? e->value : Formula({e})(symbols)[0];
}

}  // namespace millpond
