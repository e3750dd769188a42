// The loop IR. A stage defines one tensor as an expression of its own axes, which reads earlier stages. Views, pads
// and elementwise ops need no stage: they are expressions.
#pragma once

#include <string>
#include <variant>

#include "loop/reducer.h"

namespace millpond {

/// A strided view of one of a plan's allocations.
struct Buffer {
  int slot = 0;
  DType dtype = DType::F32;
  Exprs sizes;
  Exprs strides;  // In elements, never negative.
  Expr offset;
  Expr span;  // Elements in the whole allocation.
  bool aligned = true;
};

struct Pointwise {
  Expr value;
  /// Why it must not fuse with its readers; empty if it may.
  std::string_view stored_because;
};

/// Reduces the taps `start + i * step` for `0 <= i < taps` along one axis, skipping those outside `[0, limit)`.
/// A reduction is a window that covers the whole axis. The operands are expressions of position() and the other axes.
///
/// Beside its value, a window can yield a code. For Max and Min that is `(winner - start) * radix + code`, so a chain
/// of windows composes one small number that locates the winner. Route passes on the code of any tap that it summed.
struct Window {
  int axis = 0;
  Reducer reducer = Reducer::Sum;
  Expr start;
  Expr taps;
  Expr max_taps;  // Free of the axes.
  int64_t step = 1;
  Expr limit;
  /// The pattern of taps repeats after this many outputs.
  int64_t period = 1;

  Expr value;
  Expr identity;
  Expr code;  // Null where nothing needs it.
  Expr radix;
  /// Codes and keys count places in units of this many. It exceeds 1 where the window steps over a merged axis.
  int64_t unit = 1;
  /// A reduction of floats, or a part of one. It adds in groups of one size, so only how it is split decides its bits.
  bool adds_in_groups = false;
  /// The taps do not come in the order of their codes, so ties must compare codes.
  bool unordered = false;
  /// Route sums the taps for which `key_origin + key / radix` is the output's coordinate. The keys must be the codes of
  /// a Max or Min, or negative.
  Expr key;
  Expr key_origin;
  /// A key that names no output.
  Expr no_key;
};

inline bool picks(const Window& window) { return picks(window.reducer); }

/// Only the `length` sources from `first` on may name the target at position(). `first` never falls as that rises.
struct Reach {
  Expr first;
  Expr length;
};

/// Starts from `initial`, then adds or assigns each source element to `target` along one axis, in source order.
struct Scatter {
  int axis = 0;
  bool adds = true;
  Expr initial;
  Exprs source_sizes;
  Expr target;  // These three are expressions of the source's axes.
  Expr value;
  Expr mask;
  /// Where to report a target outside the axis. Without it, such elements are dropped.
  std::optional<Buffer> fault;
  /// With this, tiles can share out the axis.
  std::optional<Reach> reach;
};

struct Stage {
  std::string op;
  DType dtype = DType::F32;
  Exprs sizes;
  std::variant<Buffer, Pointwise, Window, Scatter> body;

  template <typename Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&body);
  }
};

enum class Part : uint8_t { Value, Code };

struct Output {
  Buffer buffer;
  Expr value;
  Expr when;  // Null: always.
};

/// Stages in the order in which they can be computed, and what to store.
struct Loops {
  std::vector<Stage> stages;
  std::vector<Output> outputs;

  int add(Stage stage);
  Expr read(int stage, Exprs coordinates, Part part = Part::Value) const;
};

inline int stage_of(Expr read) { return static_cast<int>(read->value); }
inline Part part_of(Expr read) { return static_cast<Part>(read->ints[0]); }

/// Pointers to the non-null expressions in a stage's body that may use its axes or read other stages.
std::vector<Expr*> expressions_of(Stage& stage);
Exprs expressions_of(const Stage& stage);
Exprs expressions_of(const std::vector<Output>& outputs);
Exprs reads_in(const Exprs& roots);

/// What a winner at this place adds to a code.
Expr code_at(const Window& window, Expr place);
/// From the first tap to the last, inclusive.
Expr extent_of(const Window& window);
bool is_reduction(const Stage& stage);
/// Numbers that tell how the reductions of floats are split. Where they agree, so do the bits of those sums.
Exprs grouping_of(const Loops& loops);
Exprs dense_strides(const Exprs& sizes, const std::vector<int>& order);
/// Nonzero for every index outside its axis, so that a zeroed buffer means no fault.
Expr encode_fault(Expr index);
inline int64_t decode_fault(int64_t code) { return code > 0 ? code - 1 : code; }
/// The smallest dtype that holds every number in the range.
DType dtype_holding(Range range);
/// The smallest dtype known to hold the value unchanged.
DType storage_dtype(Expr value);
DType dtype_of(Type type);

/// Only the stages that the outputs need, renumbered, without the codes that nothing reads.
Loops prune(const std::vector<Stage>& stages, std::vector<Output> outputs);

std::string to_string(const Loops& loops);

}  // namespace millpond
