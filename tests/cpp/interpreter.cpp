#include "interpreter.h"

#include <cmath>
#include <numeric>

#include "expr/index.h"
#include "support/check.h"

namespace millpond {
namespace {

using Point = std::vector<int64_t>;

struct Cell {
  double value = 0;
  double code = 0;
};

void for_each_point(const Exprs& sizes, const std::function<void(const Point&)>& visit) {
  Point point(sizes.size());
  for (int64_t flat = 0; flat < product(sizes)->value; ++flat) {
    int64_t rest = flat;
    for (int d = count(sizes) - 1; d >= 0; rest /= sizes[d--]->value) point[d] = rest % sizes[d]->value;
    visit(point);
  }
}

int64_t address_of(const Buffer& buffer, const Point& point) {
  return (dot(Exprs(point.begin(), point.end()), buffer.strides) + buffer.offset)->value;
}

class Interpreter {
 public:
  Interpreter(const Loops& loops, Slots& slots) : slots_(slots) {
    for (const Stage& stage : loops.stages) {
      std::map<Point, Cell> cells;
      for_each_point(stage.sizes, [&](const Point& p) {
        cells[p] = std::visit([&](const auto& body) { return compute(body, p); }, stage.body);
      });
      stages_.push_back(std::move(cells));
    }
    for (const Output& output : loops.outputs) {
      std::vector<double>& slot = slots[output.buffer.slot];
      slot.resize(output.buffer.span->value);
      for_each_point(output.buffer.sizes,
                     [&](const Point& p) { slot[address_of(output.buffer, p)] = at(output.value, p); });
    }
  }

 private:
  double at(Expr e, const Point& point, int64_t tap = 0) const {
    std::vector<double> x(e->args.size());
    std::ranges::transform(e->args, x.begin(), [&](Expr arg) { return at(arg, point, tap); });
    switch (e->op) {
      case Op::Const: return is_float(e->type) ? e->real() : static_cast<double>(e->value);
      case Op::Var: return static_cast<double>(e == position() ? tap : point[e->value]);
      case Op::Sum: return std::inner_product(x.begin(), x.end(), e->ints.begin(), static_cast<double>(e->value));
      case Op::Product:
      case Op::Mul:
      case Op::And: return std::reduce(x.begin(), x.end(), 1.0, std::multiplies());
      case Op::FloorDiv: return std::floor(x[0] / x[1]);
      case Op::Min: return std::min(x[0], x[1]);
      case Op::Max:
      case Op::Or: return std::max(x[0], x[1]);
      case Op::NonNegative: return x[0] >= 0 ? 1 : 0;
      case Op::Add: return x[0] + x[1];
      case Op::Div:
      case Op::Quotient: return x[0] / x[1];
      case Op::Cast:
      case Op::Round: return x[0];
      case Op::Less: return x[0] < x[1] ? 1 : 0;
      case Op::Equal: return x[0] == x[1] ? 1 : 0;
      case Op::Not: return 1 - x[0];
      case Op::Select: return x[0] != 0 ? x[1] : x[2];
      case Op::Read: {
        // A pad reads outside its source, and then discards the value.
        const std::map<Point, Cell>& cells = stages_[stage_of(e)];
        const auto found = cells.find(Point(x.begin(), x.end()));
        return found == cells.end() ? NAN : part_of(e) == Part::Code ? found->second.code : found->second.value;
      }
      default: MILLPOND_UNREACHABLE();
    }
  }

  Cell compute(const Buffer& buffer, const Point& p) const {
    return {slots_.at(buffer.slot).at(address_of(buffer, p))};
  }
  Cell compute(const Pointwise& pointwise, const Point& p) const { return {at(pointwise.value, p)}; }

  Cell compute(const Window& w, const Point& p) const {
    Cell result{at(w.identity, p), w.reducer == Reducer::Route ? -1.0 : 0.0};
    const auto start = static_cast<int64_t>(at(w.start, p));
    for (int64_t tap = start; tap < start + (static_cast<int64_t>(at(w.taps, p)) * w.step); tap += w.step) {
      if (tap < 0 || tap >= w.limit->value) continue;
      const Cell next{at(w.value, p, tap), w.code ? at(w.code, p, tap) : 0};
      if (w.reducer == Reducer::Sum) {
        result.value += next.value;
      } else if (w.reducer == Reducer::Route) {
        if (at(w.key_origin + floor_div(w.key, w.radix) * w.unit, p, tap) == static_cast<double>(p[w.axis]))
          result = {result.value + next.value, next.code};
      } else if (std::isnan(next.value) ||
                 (w.reducer == Reducer::Max ? next.value > result.value : next.value < result.value)) {
        result = {next.value, static_cast<double>(code_at(w, tap - start)->value) + next.code};
      }
    }
    return result;
  }

  Cell compute(const Scatter& s, const Point& p) const {
    Cell result{at(s.initial, p)};
    Point source = p;
    for (source[s.axis] = 0; source[s.axis] < s.source_sizes[s.axis]->value; ++source[s.axis]) {
      if (at(s.mask, source) == 0 || at(s.target, source) != static_cast<double>(p[s.axis])) continue;
      result.value = (s.adds ? result.value : 0) + at(s.value, source);
    }
    return result;
  }

  const Slots& slots_;
  std::vector<std::map<Point, Cell>> stages_;
};

}  // namespace

void interpret(const Loops& loops, Slots& slots) { const Interpreter interpreter(loops, slots); }

}  // namespace millpond
