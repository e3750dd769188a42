// What an op's lowering sees: its arguments by name, the shapes, and the loops built so far.
#pragma once

#include <unordered_map>

#include "graph/shapes.h"
#include "loop/loop.h"
#include "millpond/graph.h"
#include "support/check.h"

namespace millpond {

/// A tensor of the graph, as an expression of its axes.
struct Tensor {
  DType dtype = DType::F32;
  Exprs sizes;
  Expr value;
  /// The condition under which PyTorch would give it this axis order in memory rather than the usual one.
  Expr prefers_order;
  std::vector<int> preferred_order;
  /// Of an input: its strides as the caller gave them.
  Exprs given_strides;
  /// Of a pool's indices: a size that they are known to lie below.
  Expr index_bound;
  /// Of a concatenation: the pieces, which can each be stored in place.
  std::vector<Tensor> pieces;
  int pieces_axis = 0;

  int rank() const { return count(sizes); }
};

/// An integer of the graph is held as an Expr.
using Result = std::variant<Tensor, Expr>;
using Results = std::vector<Result>;

struct Allocation {
  DType dtype = DType::F32;
  Exprs sizes;
  Exprs strides;
  /// If set, this is one zeroed int64 in which kernels report an index outside `[0, fault_limit)`. Without a limit,
  /// they report that a bet on the indices is lost, and that the results are wrong.
  std::string fault_op;
  Expr fault_limit;

  bool is_bet() const { return !fault_op.empty() && !fault_limit; }
};

/// Along one axis of a plane, source `i` has the `size` places from `i * stride - before` on.
struct Cell {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t before = 0;
};

/// Of indices into a plane, where each names a place in its own cell.
struct Cells {
  Exprs sources;
  Exprs plane;
  std::vector<Cell> axes;
  /// Counts through the cell.
  Expr place;
};

/// What ops may assume of given indices, if a kernel reports when it is not so. Each lost bet is a step down.
enum class Bets : uint8_t { None, OverlappingCells, SeparateCells };

struct LoweringOptions {
  /// Compiles in every size, whatever the graph says.
  bool fix_sizes = false;
  /// Its wide accesses make alignment worth a guard, and the host must wait for it to learn of a lost bet.
  bool is_for_gpu = false;
  /// Without masks and wide vectors, scattering is quicker than asking several cells.
  bool gathers_quickly = true;
  Bets bets = Bets::None;
  /// That of another plan for the same call, whose bits this one is to keep.
  std::optional<std::vector<int64_t>> grouping;

  /// Even a window that covers its plane is then summed as a plan that could not tell would sum it.
  bool sums_by_axis() const { return grouping && grouping->empty(); }
};

/// A graph as loops. Slots number the input tensors first, then the allocations, which begin with the outputs.
struct Lowered {
  Loops loops;
  int inputs = 0;
  std::vector<Allocation> allocations;
  LoweringOptions options;
  /// By the value of the indices.
  std::unordered_map<Expr, Cells> known_cells;
};

class Call {
 public:
  Call(const Graph::Call& call, const std::vector<Results>& results, Shapes& shapes, Lowered& lowered)
      : call_(call), results_(results), shapes_(shapes), lowered_(lowered) {}

  const std::string& op() const { return call_.op; }
  Shapes& shapes() const { return shapes_; }
  Loops& loops() const { return lowered_.loops; }
  const LoweringOptions& options() const { return lowered_.options; }
  bool may_bet(Bets kind) const { return options().bets >= kind; }
  std::unordered_map<Expr, Cells>& known_cells() const { return lowered_.known_cells; }

  bool has(std::string_view name) const;
  const Argument& argument(std::string_view name) const;
  /// Null where the argument is not a tensor.
  const Tensor* as_tensor(const Argument& argument) const;
  const Tensor& tensor(std::string_view name) const;
  std::vector<Tensor> tensors(std::string_view name) const;
  Expr as_integer(std::string_view name, const Argument& argument) const;
  Expr integer(std::string_view name) const { return as_integer(name, argument(name)); }
  /// A single integer counts as a list of one, and a missing argument as an empty list.
  Exprs integers(std::string_view name) const;
  /// Integers that can be a tensor's sizes.
  Exprs sizes(std::string_view name) const;
  /// A number, or a tensor without axes, in the given type.
  Expr scalar(std::string_view name, Type type) const;
  double real(std::string_view name, double otherwise) const;
  bool flag(std::string_view name, bool otherwise = false) const;
  std::string word(std::string_view name) const;
  DType dtype(DType otherwise) const;
  /// An axis of a tensor of this rank, counted from the end if negative.
  int wrap_axis(Expr given, int rank) const;
  int axis_argument(std::string_view name, int rank) const { return wrap_axis(has(name) ? integer(name) : 0, rank); }

  /// Adds a stage and returns its value as a tensor.
  Tensor add_stage(DType dtype, Exprs sizes, decltype(Stage::body) body) const;
  /// A place for kernels to report an index outside `[0, limit)`, which then raises; or with none, a lost bet.
  Buffer fault_buffer(const Exprs& sizes, Expr limit) const;

  template <typename... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) const {
    millpond::refuse(call_.op, message, std::forward<Args>(args)...);
  }
  std::vector<int64_t> hints(const Exprs& sizes) const { return shapes_.hints(sizes); }
  void require_sizes(std::string_view name, const Exprs& expected) const;

 private:
  const Result* result_of(const Argument& argument) const;

  const Graph::Call& call_;
  const std::vector<Results>& results_;
  Shapes& shapes_;
  Lowered& lowered_;
};

}  // namespace millpond
