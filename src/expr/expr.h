// Scalar expressions. They are immutable and interned, so two equal expressions are one node, and building a
// value twice shares it. Every builder simplifies, using the range that each integer node carries.
#pragma once

#include <absl/container/inlined_vector.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "millpond/dtype.h"
#include "support/integers.h"

namespace millpond {

/// How a value is held while computing. Index is a mathematical integer: sizes, coordinates and addresses.
enum class Type : uint8_t { Bool, Index, I32, I64, F32, F64 };

constexpr bool is_float(Type type) { return type >= Type::F32; }
Type compute_type(DType dtype);

// clang-format off
enum class Op : uint8_t {
  Const, Var,
  Sum,          // value + the sum of ints[i] * args[i]
  Product, FloorDiv, Min, Max,
  NonNegative,  // The only inequality between indices.
  Add, Sub, Mul, Div, Neg, Abs, Sqrt, Rsqrt, Exp, Log, Erf, Tanh, Pow,
  Greatest, Least,  // NaN wins, and a tie goes to the first operand.
  Quotient,     // args[0] / args[1], given about 1 / args[1] in args[2]
  Cast,
  Round,        // To the dtype in `value` and back.
  Less, LessEqual, Equal, NotEqual, And, Or, Not, Select,
  Read,         // Component ints[0] of stage `value`, at the coordinates in args.
  // The rest appear in kernels only.
  Load,         // From memory `value`; args: address, predicate, fill; ints: width, whether lanes are adjacent
  Element,      // Element `value` of a wide load, or of a pair.
  Join,         // A pair: two values of the dtype in `value`, in the halves of one I32.
  PairTest,     // Compares pairs of the dtype in `value` by the op in ints[0], and fills each half with the answer.
  Blend,        // The bits of args[1] where args[0] has ones, and of args[2] elsewhere.
  Shuffle,      // Lane i is lane ints[i] of the args laid end to end.
  Fold,         // A loop. args: counter, trips, then (carry, initial, next) for each carried value
  FoldResult,   // Carried value `value` after the loop.
  DivMultiplier, DivShift,  // Division by a size, as a multiplication prepared on the host.
};
// clang-format on

struct Node;

class Expr {
 public:
  Expr() = default;
  explicit Expr(const Node* node) : node_(node) {}
  /// An index constant.
  template <std::integral Integer>
    requires(!std::same_as<Integer, bool>)
  Expr(Integer value) : node_(index_constant(static_cast<int64_t>(value))) {}  // NOLINT(google-explicit-constructor)

  const Node* operator->() const { return node_; }
  const Node& operator*() const { return *node_; }
  explicit operator bool() const { return node_ != nullptr; }
  /// Whether these are the same expression, not whether their values are equal.
  bool operator==(const Expr&) const = default;

 private:
  static const Node* index_constant(int64_t value);
  const Node* node_ = nullptr;
};

/// Short lists stay off the heap, which halves the time that a schedule search takes.
using Exprs = absl::InlinedVector<Expr, 4>;

/// A set of the things that an expression can depend on, one bit for each.
using Uses = uint64_t;
constexpr int kMaxRank = 12;
constexpr int kMaxFolds = 32;
constexpr Uses kUsesSymbol = 1;    // A number known on the host before the launch.
constexpr Uses kUsesPosition = 2;  // A window's tap.
constexpr Uses kUsesThread = 4;
constexpr Uses kUsesMemory = 8;
constexpr Uses kUsesLane = 16;
constexpr Uses uses_axis(int axis) { return Uses{32} << axis; }
constexpr Uses uses_loop(int depth) { return uses_axis(kMaxRank) << depth; }
constexpr Uses kUsesHalf = Uses{1} << (63 - kMaxFolds);
constexpr Uses uses_fold(int number) { return Uses{1} << (64 - kMaxFolds + number); }
constexpr Uses kUsesAnyAxis = uses_axis(kMaxRank) - uses_axis(0);
constexpr Uses kUsesAnyFold = ~(uses_fold(0) - 1);

struct Range {
  int64_t lo = -kUnbounded;
  int64_t hi = kUnbounded;
};

enum class VarKind : uint8_t { Symbol, Axis, Position, Lane, Half, Thread, Group, Loop, Counter, Carry };

struct Node {
  Op op = Op::Const;
  Type type = Type::Index;
  /// A dtype that holds every value of this node exactly, so that storing it there needs no rounding.
  std::optional<DType> exact_in;
  int64_t value = 0;
  Exprs args;
  absl::InlinedVector<int64_t, 4> ints;
  Range range;
  Uses uses = 0;
  uint32_t id = 0;
  /// The most steps from any load to here.
  int depth = 0;

  double real() const;  // Of a float constant.
  VarKind kind() const { return static_cast<VarKind>(ints[0]); }
};

/// Owns the expressions that this thread builds while it lives. An inner arena also sees those of the outer ones, and
/// keeps a trial's many nodes from piling up.
class ExprArena {
 public:
  ExprArena();
  ~ExprArena();
  ExprArena(const ExprArena&) = delete;
  ExprArena& operator=(const ExprArena&) = delete;

  struct Storage;

 private:
  std::unique_ptr<Storage> storage_;
};

/// The one node equal to `node`, without simplification. Adds what the args use to `uses`.
Expr intern(Node&& node);

Expr variable(VarKind kind, int64_t number, Uses uses, Range range = {}, Type type = Type::Index);
Expr symbol(int64_t number, Range range);
Expr axis(int number);
Exprs axes(int rank);
Expr position();
Expr lane(int lanes);
/// 0 and 1 at once, for the two halves of a pair.
Expr half();

Expr boolean(bool value);
Expr constant(Type type, double value);
Expr integer(Type type, int64_t value);

inline bool is_constant(Expr e) { return e->op == Op::Const; }
inline std::optional<int64_t> as_integer(Expr e) {
  return is_constant(e) && !is_float(e->type) ? std::optional(e->value) : std::nullopt;
}
inline bool is_true(Expr e) { return as_integer(e) == 1; }
inline bool is_false(Expr e) { return as_integer(e) == 0; }
inline bool uses(Expr e, Uses what) { return (e->uses & what) != 0; }
inline void remove_if(Exprs& list, const std::function<bool(Expr)>& unwanted) {
  list.erase(std::remove_if(list.begin(), list.end(), unwanted), list.end());
}
inline bool known_on_host(Expr e) { return !uses(e, ~kUsesSymbol); }

}  // namespace millpond

template <>
struct std::hash<millpond::Expr> {
  size_t operator()(millpond::Expr e) const { return e ? e->id : 0; }
};
