#include "schedule/item_cost.h"

#include <bit>
#include <set>
#include <unordered_set>

#include "expr/formula.h"
#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "schedule/prefetch.h"

namespace millpond {
namespace {

constexpr int kCacheSets = 64;
constexpr int kEasyWays = 6;
constexpr int kEasyRuns = 8;
constexpr int kLinesPerReduction = 8;

struct Access {
  int memory;
  Expr address;
  Expr predicate;
  int width;
  bool adjacent_lanes;
  bool stores;
};

bool is_whole_word(Expr low, Expr high) {
  return low->op == Op::Element && high->op == Op::Element && low->args[0] == high->args[0] && low->value % 2 == 0 &&
         high->value == low->value + 1;
}

std::pair<Work, double> work_of(Expr e, const Machine& machine) {
  const bool is_gpu = machine.is_gpu;
  switch (e->op) {
    case Op::Const:
    case Op::Var:
    case Op::Fold:
    case Op::FoldResult:
    case Op::Load: return {kLogic, 0};
    case Op::Sum: return {kArithmetic, e->value != 0 ? 0.2 : 1};
    case Op::Add:
    case Op::Sub:
    case Op::Mul: return {kArithmetic, 1};
    case Op::Element: return {kNarrow, 0};
    case Op::Join: return {kLogic, is_whole_word(e->args[0], e->args[1]) ? 0 : 1};
    case Op::PairTest: return {kLogic, !machine.has_pairs ? 10 : static_cast<Op>(e->ints[0]) < Op::Less ? 2 : 1};
    case Op::Cast: return {kSlow, is_float(e->type) || is_float(e->args[0]->type) ? 2 : 0};
    case Op::And:
    case Op::Or:
    case Op::Not: return {kLogic, e->op == Op::Or && !is_gpu ? 0 : 0.4};
    case Op::Select: return {kLogic, e->args[1]->op == Op::Add && e->args[1]->args[0] == e->args[2] ? 0 : 1};
    case Op::Greatest:
    case Op::Least: return {kLogic, is_float(e->type) && is_gpu ? 2 : 1};
    case Op::NotEqual: return {kLogic, is_gpu ? 1 : 0.2};
    case Op::FloorDiv:
      return {kLogic, is_constant(e->args[1]) && std::has_single_bit(static_cast<uint64_t>(e->args[1]->value)) ? 1 : 3};
    case Op::Quotient: return {kArithmetic, is_gpu ? 5 : 3};
    case Op::Round: return {kLogic, is_gpu ? 1 : 5};
    case Op::Div:
    case Op::Sqrt: return {kSlow, 10};
    case Op::Rsqrt: return {kSlow, is_gpu ? 2 : 15};
    case Op::Exp:
    case Op::Log: return {kSlow, is_gpu ? 15 : 40};
    case Op::Erf:
    case Op::Tanh: return {kSlow, is_gpu ? 25 : 70};
    case Op::Pow: return {kSlow, 90};
    case Op::Shuffle: return {kShuffles, 1};
    default: return {kLogic, 1};
  }
}

class Counter {
 public:
  Counter(const Item& item, const Schedule& schedule, const Phase& phase, const Layout& layout, const Machine& machine,
          const Shapes& shapes)
      : item_(item), schedule_(schedule), phase_(phase), layout_(layout), machine_(machine), shapes_(shapes) {}

  ItemCost run() {
    for (const Statement& s : item_.statements) {
      for (const Expr e : expressions_of(s)) visit(e);
      for (const Expr e : s.values) {
        use(e);
        if (size_of(layout_.memories[s.memory].dtype) < 4) cost_.work[kNarrow] += e->op == Op::Element ? 0.2 : 1;
      }
      count_access({s.memory, s.address, s.predicate, count(s.values), s.adjacent_lanes, true}, 1);
    }
    count_lines();
    cost_.registers = peak_registers();
    cost_.code_size +=
        static_cast<int>(std::ranges::count_if(lives_, [](const auto& life) { return life.first->op != Op::Element; }) +
                         extracted_.size());
    for (const auto& [loop, trips] : waits_) cost_.work[kWaits] += trips;
    return cost_;
  }

 private:
  struct Life {
    int born;
    int last_use;
  };

  double repeats(Expr e) const {
    double times = 1;
    for (Uses bits = e->uses & kUsesAnyFold; bits != 0; bits &= bits - 1)
      times *= trips_[std::countr_zero(bits) - (64 - kMaxFolds)];
    return times;
  }

  void use(Expr e) { lives_.at(e).last_use = static_cast<int>(lives_.size()); }

  void visit(Expr e) {
    if (lives_.contains(e)) return;
    if (e->op == Op::Fold) {
      double& trips = trips_[e->args[0]->value];
      const double outer = std::exchange(trips, std::max<double>(1, static_cast<double>(shapes_.hint(e->args[1]))));
      for (const Expr arg : e->args) visit(arg);
      trips = outer;
    }
    for (const Expr arg : phase_.lanes > 1 ? deepest_first(e) : e->args) visit(arg);
    for (const Expr arg : e->args) use(arg);
    for (const Expr arg : e->args) {
      // Elements that are only joined again are never taken out of their words.
      const bool is_narrow = arg->op == Op::Element && arg->exact_in && size_of(*arg->exact_in) < 4;
      if (is_narrow && e->op != Op::Join && extracted_.insert(arg).second) cost_.work[kNarrow] += repeats(arg);
    }
    lives_[e] = {static_cast<int>(lives_.size()), 0};
    if (known_on_host(e)) return;
    const auto [kind, amount] = work_of(e, machine_);
    const bool is_scalar = !machine_.is_gpu && !uses(e, kUsesLane);
    cost_.work[is_scalar && !uses(e, kUsesMemory) ? kScalar : kind] +=
        amount * repeats(e) * (e->type == Type::F64 || e->type == Type::I64 ? 2 : 1);
    if (e->op != Op::Load) return;
    const LoadParts p = parts_of(e);
    count_access({p.memory, p.address, p.predicate, p.width, p.adjacent_lanes, false}, repeats(e));
    if (!layout_.memories[p.memory].is_scratch()) waits_[e->uses & kUsesAnyFold] = repeats(e);
  }

  int peak_registers() const {
    std::vector<int> changes(lives_.size() + 2);
    int loaded = 0;
    for (const auto& [e, life] : lives_) {
      if (!uses(e, kUsesMemory) || e->type == Type::Bool || (e->op == Op::Sum && e->args.size() == 1)) continue;
      int words = e->type == Type::F64 || e->type == Type::I64 ? 2 : 1;
      if (e->op == Op::Load && machine_.is_gpu) {
        words = std::max(parts_of(e).width * size_of(layout_.memories[e->value].dtype) / 4, 1);
        loaded += words;
      }
      changes[life.born] += words;
      changes[std::max(life.last_use, life.born)] -= words;
    }
    int live = 0;
    int peak = 0;
    for (const int change : changes) peak = std::max(peak, live += change);
    // A GPU's compiler issues loads early, and keeps addresses in registers too.
    return machine_.is_gpu ? 18 + std::max(peak, std::min(loaded, 48)) : peak;
  }

  void count_access(const Access& a, double times) {
    const Memory& memory = layout_.memories[a.memory];
    const int bytes = size_of(memory.dtype);
    Amounts& work = cost_.work;
    const Work kinds[2][2] = {{kBufferLoads, kScratchLoads}, {kBufferStores, kScratchStores}};
    work[kinds[a.stores ? 1 : 0][memory.is_scratch() ? 1 : 0]] += times * (bytes == 8 && a.adjacent_lanes ? 2 : 1);
    const auto is_uniform = [](Expr part) { return !uses(part, kUsesLane); };
    if (uses(a.predicate, kUsesLane)) work[kMasked] += times * (bytes * a.width < machine_.maskable_bytes ? 6 : 1);
    if (std::ranges::any_of(conjuncts_of(a.predicate), is_uniform))
      work[kGuarded] += times * std::max(a.stores ? 1 : a.width * bytes / 4, 1);
    if (bytes < 4 && a.width == 1) work[kNarrow] += times * (machine_.is_gpu ? (a.stores ? 0 : 1) : a.stores ? 1 : 2);
    if (!machine_.is_gpu) {
      if (!memory.is_scratch()) addresses_[{a.memory, a.stores, times}].push_back(a.address);
      if (uses(a.address, kUsesLane)) {
        work[kGathered] += times * phase_.lanes;
        cost_.code_size += phase_.lanes;
      }
      const bool is_aligned = step_of(a.address) % phase_.lanes == 0 && offset_of(a.address) % phase_.lanes == 0;
      if (a.adjacent_lanes && !is_aligned)
        work[kMisaligned] += times * std::min(bytes * a.width, 4) / 4 * (a.stores ? 2 : 1);
      return;
    }
    const auto [found, fresh] = patterns_.try_emplace({a.memory, a.width, a.stores});
    if (fresh) found->second = simulate(a, memory);
    work[memory.is_scratch() ? kScratchWavefronts : kBufferWavefronts] += times * found->second.first;
    work[a.stores ? kStoredSectors : kLoadedSectors] += times * found->second.second;
  }

  void count_lines() {
    for (const auto& [key, addresses] : addresses_) {
      const auto [memory, stores, times] = key;
      std::set<int64_t> lines;
      for (const int64_t address : Formula(addresses)(shapes_.example()))
        lines.insert(floor_divide(address, kLineBytes / size_of(layout_.memories[memory].dtype)));
      const auto runs = std::ranges::count_if(lines, [&](int64_t line) { return !lines.contains(line - 1); });
      // Many short runs that feed few results leave the core nothing to do while it waits.
      const bool is_reducing = times * count(lines) > kLinesPerReduction * count(item_.statements);
      if (runs > kEasyRuns && is_reducing && cost_.work[kShuffles] == 0)
        cost_.work[kJumps] += times * static_cast<double>(runs);
      std::array<int, kCacheSets> sets{};
      for (const int64_t line : lines) {
        // Lines a multiple of a page apart evict each other, which costs most where they were written.
        if (++sets[floor_modulo(line, kCacheSets)] > kEasyWays) cost_.work[kCrowded] += times * (stores ? 5 : 1);
      }
    }
  }

  /// The wavefronts and the 32-byte sectors of one access by a warp.
  std::pair<double, double> simulate(const Access& a, const Memory& memory) const {
    const std::vector<int64_t> items = shapes_.hints(layout_.regions[&phase_ - schedule_.phases.data()].counts);
    Signature inputs = shapes_.example();
    const int first = count(inputs);
    inputs.resize(first + items.size());
    Exprs variables = item_.variables;
    for (Expr& variable : variables) variable = is_constant(variable) ? position() : variable;
    const Formula address({a.address}, variables, first);
    const int bytes = a.width * size_of(memory.dtype);
    std::set<int64_t> lines;
    std::set<int64_t> sectors;
    std::map<std::pair<int, int64_t>, std::set<int64_t>> banks;
    for (int thread = 0; thread < kWarp; ++thread) {
      int64_t rest = thread + (3 * kWarp);
      for (int i = count(items) - 1; i >= 0; --i) {
        const int d = phase_.order[i];
        inputs[first + d] = rest % items[d];
        rest /= items[d];
      }
      const int64_t byte = address(inputs)[0] * size_of(memory.dtype);
      lines.insert(byte >> 7);
      sectors.insert(byte >> 5);
      banks[{thread * std::max(bytes, 4) / 128, (byte >> 2) & 31}].insert(byte >> 2);
    }
    if (!memory.is_scratch()) return {std::max(count(lines), bytes / 4), count(sectors)};
    std::map<int, int> conflicts;
    for (const auto& [bank, words] : banks) conflicts[bank.first] = std::max(conflicts[bank.first], count(words));
    double wavefronts = 0;
    for (const auto& [pass, ways] : conflicts) wavefronts += ways;
    return {wavefronts, 0};
  }

  const Item& item_;
  const Schedule& schedule_;
  const Phase& phase_;
  const Layout& layout_;
  const Machine& machine_;
  const Shapes& shapes_;
  ItemCost cost_;
  std::unordered_map<Expr, Life> lives_;
  std::unordered_set<Expr> extracted_;
  std::array<double, kMaxFolds> trips_{};
  std::map<Uses, double> waits_;
  /// In buffers, by memory, whether they are stored to, and how often.
  std::map<std::tuple<int, bool, double>, Exprs> addresses_;
  std::map<std::tuple<int, int, bool>, std::pair<double, double>> patterns_;
};

}  // namespace

ItemCost cost_of(const Item& item, const Schedule& schedule, const Phase& phase, const Layout& layout,
                 const Machine& machine, const Shapes& shapes) {
  return Counter(item, schedule, phase, layout, machine, shapes).run();
}

}  // namespace millpond
