#include "expr/expr.h"

#include <bit>
#include <cmath>
#include <utility>

#include "support/check.h"

namespace millpond {

struct ExprArena::Storage {
  struct Slot {
    uint64_t hash = 0;
    const Node* node = nullptr;
  };
  static constexpr int64_t kSmall = 256;

  Storage* outer = nullptr;
  uint32_t first_id = 1;
  std::vector<std::vector<Node>> chunks;
  uint32_t size = 0;
  std::vector<Slot> table = std::vector<Slot>(1024);
  std::vector<const Node*> small_indices = std::vector<const Node*>(2 * kSmall);

  Slot& find(uint64_t hash, const Node& node) {
    for (size_t at = hash;; ++at) {
      Slot& slot = table[at & (table.size() - 1)];
      if (slot.node == nullptr || (slot.hash == hash && same(*slot.node, node))) return slot;
    }
  }

  const Node* add(Node&& node) {
    constexpr size_t chunk = 256;
    if (size % chunk == 0) chunks.emplace_back().reserve(chunk);
    node.id = first_id + size++;
    return &chunks.back().emplace_back(std::move(node));
  }

  void grow() {
    const std::vector<Slot> old = std::exchange(table, std::vector<Slot>(table.size() * 4));
    for (const Slot& slot : old) {
      if (slot.node != nullptr) find(slot.hash, *slot.node) = slot;
    }
  }

  static bool same(const Node& a, const Node& b) {
    return a.op == b.op && a.type == b.type && a.value == b.value && a.args == b.args && a.ints == b.ints &&
           a.range.lo == b.range.lo && a.range.hi == b.range.hi && a.exact_in == b.exact_in && a.uses == b.uses;
  }
};

namespace {
thread_local ExprArena::Storage* current = nullptr;
}

ExprArena::ExprArena() : storage_(std::make_unique<Storage>()) {
  storage_->outer = std::exchange(current, storage_.get());
  if (storage_->outer != nullptr) storage_->first_id = storage_->outer->first_id + storage_->outer->size;
}

ExprArena::~ExprArena() { current = storage_->outer; }

Expr intern(Node&& node) {
  ExprArena::Storage* arena = current;
  MILLPOND_CHECK(arena != nullptr);
  uint64_t hash =
      mix_hash((static_cast<uint64_t>(node.op) << 56) + (static_cast<uint64_t>(node.type) << 48), node.value);
  uint32_t newest = 0;
  for (const Expr arg : node.args) {
    newest = std::max(newest, arg->id);
    hash = mix_hash(hash, arg->id);
    node.uses |= arg->uses;
  }
  node.depth = 0;
  for (const Expr arg : node.args) node.depth = std::max(node.depth, uses(arg, kUsesMemory) ? arg->depth + 1 : 0);
  for (const int64_t number : node.ints) hash = mix_hash(hash, number);
  if (node.op == Op::Var) hash = mix_hash(hash, node.range.hi);
  if (node.op == Op::Fold) node.uses &= ~node.args[0]->uses;
  if (size_t{arena->size} * 2 > arena->table.size()) arena->grow();
  ExprArena::Storage::Slot& slot = arena->find(hash, node);
  if (slot.node != nullptr) return Expr(slot.node);
  for (const ExprArena::Storage* inner = arena; inner->outer != nullptr && newest < inner->first_id;
       inner = inner->outer) {
    if (const Node* known = inner->outer->find(hash, node).node) return Expr(known);
  }
  slot = {hash, arena->add(std::move(node))};
  return Expr(slot.node);
}

const Node* Expr::index_constant(int64_t value) {
  constexpr int64_t small = ExprArena::Storage::kSmall;
  if (current == nullptr || value < -small || value >= small) return &*integer(Type::Index, value);
  const Node*& cached = current->small_indices[value + small];
  if (cached == nullptr) cached = &*integer(Type::Index, value);
  return cached;
}

double Node::real() const { return std::bit_cast<double>(value); }

Type compute_type(DType dtype) {
  switch (dtype) {
    case DType::Bool: return Type::Bool;
    case DType::I64: return Type::I64;
    case DType::F64: return Type::F64;
    default: return is_float(dtype) ? Type::F32 : Type::I32;
  }
}

Expr variable(VarKind kind, int64_t number, Uses uses, Range range, Type type) {
  return intern({.op = Op::Var,
                 .type = type,
                 .value = number,
                 .ints = {static_cast<int64_t>(kind)},
                 .range = range,
                 .uses = uses});
}

Expr symbol(int64_t number, Range range) { return variable(VarKind::Symbol, number, kUsesSymbol, range); }

Expr axis(int number) {
  MILLPOND_CHECK(number >= 0 && number < kMaxRank);
  return variable(VarKind::Axis, number, uses_axis(number), {.lo = 0});
}

Exprs axes(int rank) {
  Exprs all(rank);
  for (int number = 0; number < rank; ++number) all[number] = axis(number);
  return all;
}

Expr position() { return variable(VarKind::Position, 0, kUsesPosition); }
Expr lane(int lanes) { return variable(VarKind::Lane, 0, kUsesLane, {0, lanes - 1}); }
Expr half() { return variable(VarKind::Half, 0, kUsesHalf, {0, 1}); }

Expr boolean(bool value) { return integer(Type::Bool, value ? 1 : 0); }

Expr constant(Type type, double value) {
  if (type == Type::Bool) return boolean(value != 0);
  if (!is_float(type)) {
    const bool fits = value > -0x1p63 && value < 0x1p63;
    return integer(type, fits ? static_cast<int64_t>(value) : INT64_MIN);
  }
  if (std::isnan(value)) value = NAN;  // Payloads mean nothing, and rounding relies on their absence.
  if (type == Type::F32) value = static_cast<float>(value);
  return intern({.op = Op::Const, .type = type, .value = std::bit_cast<int64_t>(value)});
}

Expr integer(Type type, int64_t value) {
  if (is_float(type)) return constant(type, static_cast<double>(value));
  if (type == Type::I32) value = static_cast<int32_t>(value);
  if (type == Type::Bool) value = value != 0 ? 1 : 0;
  const int64_t bound = std::clamp(value, -kUnbounded, kUnbounded);
  return intern({.op = Op::Const, .type = type, .value = value, .range = {bound, bound}});
}

}  // namespace millpond
