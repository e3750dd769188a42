// The kernel IR: loops, memories and barriers around expressions. An expression that uses lane() is a vector.
#pragma once

#include <string>

#include "expr/expr.h"

namespace millpond {

constexpr int kLineBytes = 64;

struct Memory {
  static constexpr int kScratch = -1;

  DType dtype = DType::F32;
  int slot = kScratch;
  Expr scratch_offset;  // In bytes.
  bool written = false;
  /// Whether accesses of up to kAlignment bytes may assume that it begins at a multiple of that.
  bool aligned = false;
  Expr span;
  /// A CPU's stores to it bypass the caches, provided that it begins at a cache line.
  bool streamed = false;

  bool is_scratch() const { return slot == kScratch; }
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum class Kind : uint8_t {
    Let,       // Computes `values[0]`, whose operands are computed already.
    Bind,      // variable = values[0]
    Store,     // Adjacent elements `values` at `address`, if `predicate`.
    Update,    // Adds or assigns values[0] at `address`, if `predicate`. Threads take effect in their order.
    Copy,      // A chunk to `address`, from `values[0]` in memory `source`. Done by the next barrier.
    Queue,     // A CPU's copy of `values[1]` lines, which is done by the next Queue from that source, or by the end.
    Drain,     // Copies the next `values[0]` lines that are queued from `source`, if there are so many.
    Prefetch,  // The cache line at `address`, which may lie outside the memory.
    For,       // variable from values[0] up to values[1] by values[2], carrying the values of `folds`.
    If,
    Barrier,
  };

  Kind kind = Kind::Let;
  Expr variable;
  Exprs values;
  int memory = 0;
  int source = 0;
  Expr address;
  Expr predicate;
  bool adjacent_lanes = false;  // Each lane's elements follow those of the lane before.
  bool adds = false;
  Exprs folds;
  Block body;
};

struct Kernel {
  std::string name;
  std::vector<Memory> memories;
  /// What the host computes for each launch.
  Exprs scalars;
  /// The body runs once for each value of group_index() below this, in any order.
  Expr groups;
  int threads = 1;
  int lanes = 1;
  Expr scratch_bytes;
  /// Where scratch is too large for a GPU's shared memory, each group has a part of this allocation instead.
  std::optional<int> workspace_slot;
  /// Indices need 64 bits.
  bool wide = false;
  Block body;

  /// The slots that it takes as arguments, in order.
  std::vector<int> slots() const;
};

/// The size of the table through which the threads of an Update take turns, in int32 entries.
constexpr int kClaims = 2048;
constexpr int kClaimBytes = (4 * kClaims) + 16;

Expr group_index();
Expr thread_index(int threads);
Expr division_multiplier(Expr divisor);
Expr division_shift(Expr divisor);
/// Whether a kernel does this FloorDiv with a multiplier that the host prepared.
bool is_prepared_division(const Kernel& kernel, Expr e);

struct LoadParts {
  int memory;
  Expr address;
  Expr predicate;
  Expr fill;
  int width = 1;
  bool adjacent_lanes = false;
};
Expr load(const LoadParts& parts, std::optional<DType> exact_in);
LoadParts parts_of(Expr load);

struct Carry {
  Expr variable;
  Expr initial;
  Expr next;
};
std::vector<Carry> carries_of(Expr fold);

Statement loop(Expr variable, Expr begin, Expr end, Expr step, Block body);
Statement bind(Expr variable, Expr value);
Statement when(Expr condition, Block body);

/// The expressions that a statement uses itself, without those of its body.
Exprs expressions_of(const Statement& statement);
Exprs expressions_of(const Block& block);
bool contains(const Block& block, Statement::Kind kind);
/// A Sum's terms, with those that change least often first, so that partial sums can be shared and hoisted.
std::vector<std::pair<Expr, int64_t>> ordered_terms(Expr sum);

std::string to_string(const Kernel& kernel);

}  // namespace millpond
